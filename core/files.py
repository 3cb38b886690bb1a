"""Files: text as people save it, the members of a stranger's folder, and our own cache."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from platformdirs.unix import Unix

from tomlm.core.errors import TomlmError

MAX_TEXT_BYTES = 256 * 2**20
MAX_CONFIG_BYTES = 2**24
LOCAL_SPEC = "tomlm.toml"
"""The name of a spec that lies beside its weights."""
LFS_POINTER = b"version https://git-lfs"
FOREIGN_TOKENIZERS = ("tekken.json", "tokenizer.model", "spiece.model", "tiktoken.model", "*.tiktoken")
"""The tokenizer files of other libraries, in order of preference."""
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
"""The files that say how a checkpoint's images are prepared."""


def cache_folder() -> Path:
    """Where tomlm keeps what it could work out again, such as compiled programs."""
    return Path(os.environ.get("TOMLM_CACHE") or Unix("tomlm").user_cache_dir)


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 into text with no byte-order mark and with Unix line ends."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise TomlmError(f"{source}, line {line}: this is not {name} text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Refuse a file that only stands where the real one should be."""
    if not start:
        raise TomlmError(f"{path} is empty. Download or save it again.")
    if start.startswith(LFS_POINTER):
        raise TomlmError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def read_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TomlmError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > max_bytes:
        raise TomlmError(f"{path} is larger than the limit of {max_bytes:,} bytes. Check that it is the right file.")
    refuse_placeholder(path, data)
    return data


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_file(path, max_bytes), str(path))


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    text = read_text(path, max_bytes)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        repair = "It looks truncated: download or save it again." if cut else "Correct the JSON."
        raise TomlmError(f"{path}, line {error.lineno}: {error.msg}. {repair}") from None
    except (RecursionError, ValueError):
        raise TomlmError(f"{path} is nested too deeply, or holds an absurdly long number. Correct the JSON.") from None
    if not isinstance(value, dict):
        raise TomlmError(f"{path} must hold a JSON object ({{...}}), not {type(value).__name__}.")
    return value


def member(folder: Path, name: str) -> Path:
    """The file `name` of a folder that may come from a stranger. Neither the name nor a link may lead outside it."""
    path, home = folder / name, folder.resolve()
    try:
        place, target = path.parent.resolve(), path.resolve()
        is_special = path.exists() and not (path.is_file() or path.is_dir())
    except (OSError, RuntimeError, ValueError):  # An overlong name, a loop of links, a character that no name may hold.
        raise TomlmError(f"{folder} names {name!r:.200}, which cannot be opened. Download the folder again.") from None
    if not place.is_relative_to(home) or not any(map(target.is_relative_to, (home, *_hub_stores(home)))):
        raise TomlmError(f"{path} leads outside {folder}. Copy the file itself into the folder.")
    if is_special:  # Opening a pipe would wait for ever.
        raise TomlmError(f"{path} is a pipe or a device. Put the file itself in its place.")
    return path


def foreign_tokenizer(folder: Path) -> Path | None:
    """The file in which another library keeps this folder's tokenizer, if there is one."""
    found = (path for pattern in FOREIGN_TOKENIZERS for path in sorted(folder.glob(pattern)))
    return next((member(folder, path.name) for path in found), None)


def _hub_stores(home: Path) -> Iterator[Path]:
    """The hub cache links a snapshot's files to its repository's blobs, and large blobs to a store that all share."""
    for snapshots in home.parents:
        if snapshots.name == "snapshots":
            repository = snapshots.parent
            yield repository / "blobs"
            if repository.name.startswith("models--"):
                yield repository.parent / "blobs"
