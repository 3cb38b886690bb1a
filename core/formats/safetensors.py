"""Safetensors files, checked from their headers and read a tensor at a time, so that memory holds only one."""

import dataclasses
import json
import logging
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.files import MAX_CONFIG_BYTES, member, read_json, refuse_placeholder
from tomlm.core.formats.stores import SAMPLE_BYTES, Header, Store

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 100 * 2**20
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
PICKLES = "pytorch_model*.bin"
CONVERT_PICKLES = (
    'python -c "import glob, torch, safetensors.torch as s; s.save_file({name: tensor.contiguous().clone() '
    f"for file in glob.glob('{PICKLES}') for name, tensor in torch.load(file, 'cpu', weights_only=True).items()}}, "
    f"'{SINGLE}')\""
)
"""A command that converts the folder that it is run in."""
DTYPES = {
    code: jnp.dtype(name)
    for code, name in {
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
        "BF16": "bfloat16",
        "BOOL": "bool",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}


@dataclasses.dataclass(frozen=True)
class _Located(Header):
    """A tensor, and where its bytes start."""

    file: Path
    offset: int


class SafetensorsStore(Store):
    """The tensors of one or more files."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._located: dict[str, _Located] = {}
        for file in files:
            for name, located in _read_header(file).items():
                if self._located.setdefault(name, located) is not located:
                    raise TomlmError(f"'{name}' is in both {self._located[name].file} and {file}. Remove one of them.")
        self.headers = self._located

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """A checkpoint's shards, or its one file."""
        return cls(_files(folder))

    def read(self, name: str) -> np.ndarray:
        at = self._located[name]
        return read_bytes(at.file, at.offset, at.nbytes).view(at.dtype).reshape(at.shape)

    def mapped(self) -> Store:
        return _MappedStore(self._located)

    def sample(self, name: str) -> bytes:
        at = self._located[name]
        skipped = math.prod(at.shape) // 2 * at.dtype.itemsize
        return read_bytes(at.file, at.offset + skipped, min(SAMPLE_BYTES, at.nbytes - skipped)).tobytes()


class _MappedStore(Store):
    def __init__(self, located: dict[str, _Located]) -> None:
        self.headers = self._located = located

    def read(self, name: str) -> np.ndarray:
        at = self._located[name]
        try:
            data = np.memmap(at.file, np.uint8, "r", at.offset, (at.nbytes,))
        except (OSError, ValueError) as error:
            raise TomlmError(f"Cannot read {at.file}: {error}. Download it again, or check its permissions.") from None
        return np.asarray(data).view(at.dtype).reshape(at.shape)


def shard_names(index: Path) -> list[str]:
    """The files that a shard index lists. They are a stranger's words: open them through `member`."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise TomlmError(f"{index} needs a weight_map from tensor names to file names. Download it again.")
    return sorted(set(shards.values()))


def weight_files(folder: Path, exists: Callable[[str], bool]) -> list[str]:
    """The files that transformers takes: those that the config names, else the single file, else the index's shards.

    `exists` tells whether the checkpoint has a file, which need not be in the folder yet.
    """
    config = read_json(member(folder, "config.json"), MAX_CONFIG_BYTES) if (folder / "config.json").exists() else {}
    chosen = config.get("transformers_weights")
    if not isinstance(chosen, str):
        chosen = INDEX if exists(INDEX) and not exists(SINGLE) else SINGLE
    return shard_names(member(folder, chosen)) if chosen.endswith(".index.json") else [chosen]


def saved_by(folder: Path) -> Any:
    """The library that a checkpoint's first file names as its format, such as "pt" or "mlx", if it names one."""
    try:
        file = member(folder, min(folder.glob("*.safetensors")).name)
        return _read_entries(file)[0]["__metadata__"]["format"]
    except (TomlmError, ValueError, TypeError, KeyError, RecursionError):  # Opening the weights reports their faults.
        return None


def _has_whole_shards(folder: Path) -> bool:
    try:
        return all(member(folder, name).is_file() for name in shard_names(member(folder, INDEX)))
    except TomlmError:
        return False


def _files(folder: Path) -> list[Path]:
    names = weight_files(folder, lambda name: (folder / name).exists())
    if names == [SINGLE] and not (folder / SINGLE).exists():
        names = sorted(path.name for path in folder.glob("*.safetensors"))
    elif names == [SINGLE] and _has_whole_shards(folder) and shard_names(folder / INDEX) != names:
        logger.warning(
            "%s holds both %s and a whole set of shards. Using the single file, as transformers does. "
            "Remove whichever is left over.",
            folder,
            SINGLE,
        )
    if not names and any(folder.glob(PICKLES)):
        raise TomlmError(
            f"{folder} has its weights only as a pickle, which is never opened, since it can run code. "
            f"If you trust it, convert it where torch is installed:\ncd {shlex.quote(str(folder))} && {CONVERT_PICKLES}"
        )
    if not names:
        raise TomlmError(
            f"{folder} has no .safetensors weights, and other formats are not read (a pickle can run code). "
            "Save the model as safetensors, or try the config alone with --random-weights."
        )
    return [member(folder, name) for name in names]


def read_bytes(file: Path, offset: int, count: int) -> np.ndarray:
    try:
        data = np.fromfile(file, np.uint8, count, offset=offset)
    except OSError as error:
        raise TomlmError(
            f"Cannot read {file}: {error.strerror}. Download it again, or check its permissions."
        ) from None
    if data.size < count:
        raise TomlmError(f"{file} is truncated. Download it again.")
    return data


def _read_entries(file: Path) -> tuple[Any, int]:
    """A file's header as it is written, and where the tensors' bytes start."""
    if not file.is_file():
        raise TomlmError(f"{file} is missing. Download it again.")
    start = read_bytes(file, 0, min(file.stat().st_size, 64)).tobytes()
    refuse_placeholder(file, start)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes")
    return json.loads(read_bytes(file, 8, length).tobytes()), 8 + length


def _read_header(file: Path) -> dict[str, _Located]:
    try:
        entries, data_start = _read_entries(file)
        located = {name: _locate(file, data_start, entry) for name, entry in entries.items() if name != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise TomlmError(f"{file} is not a valid safetensors file ({error!r}). Download it again.") from None
    size = file.stat().st_size
    if (needed := max((at.offset + at.nbytes for at in located.values()), default=0)) > size:
        raise TomlmError(f"{file} is truncated: it has {size:,} of its {needed:,} bytes. Download it again.")
    return located


def _locate(file: Path, data_start: int, entry: dict[str, Any]) -> _Located:
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("a shape or offset is not a whole number")
    located = _Located(shape, DTYPES[entry["dtype"]], file, data_start + begin)
    if end - begin != located.nbytes:
        raise ValueError("a tensor's offsets disagree with its shape")
    return located
