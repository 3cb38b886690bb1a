"""How GGUF files are named and recognised. Nothing here needs the gguf package, which is slow to import."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tomlm.core.errors import TomlmError, did_you_mean

MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|FP16|F32|[MN][XV]FP4\w*))(?=$|[-./])", re.I)
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|(^|[-._])imatrix(_\w+)?\.gguf$", re.IGNORECASE)
"""Repositories keep an image encoder, a drafting layer and calibration data beside a model, under such names."""


def is_gguf(path: Path) -> bool:
    """Whether a file is meant as GGUF. Some programs keep such files under a hash, with no suffix."""
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def split_parts(name: str) -> list[str]:
    """The names of all the parts of the model that this file belongs to."""
    if not (part := _PART.fullmatch(name)) or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each GGUF model among these files."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({split_parts(name)[0] for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def tag_of(name: str) -> str:
    """The quantisation that a file's name states, such as Q4_K_M, or else the name itself."""
    found = _QUANTISATION.findall(name)
    return str(found[-1]) if found else name


def choose_model(names: Iterable[str], tag: str, where: str) -> str:
    """The first file of the model that a tag, or a file's name, picks from a repository's files."""
    models, wanted = models_among(names), split_parts(tag)[0].lower()
    if not models:
        raise TomlmError(f"{where} has no GGUF model. Leave out ':{tag}', or name a repository of GGUF files.")
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?\.gguf$")
    matches = (
        [name for name in models if wanted in (name.lower(), PurePosixPath(name).name.lower())]
        or [name for name in models if tag_of(name).lower() == wanted]
        or [name for name in models if ending.search(name.lower())]
    )
    if not matches:
        tags = sorted({tag_of(name) for name in models})
        raise TomlmError(f"{where} has no {tag}.{did_you_mean(tag.upper(), tags)} It has {', '.join(tags)}.")
    # A model may be published both whole and in parts.
    whole = {_PART.sub(r"\g<stem>\g<suffix>", name): name for name in sorted(matches, key=len, reverse=True)}
    if len(whole) > 1:
        raise TomlmError(f"{where} has several files for {tag}. Put one after the colon: {', '.join(matches)}.")
    return next(iter(whole.values()))
