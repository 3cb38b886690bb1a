"""A GGUF model on disk, which is one file or the numbered parts of a split one."""

import dataclasses
import threading
from pathlib import Path
from typing import Any, Self

import cachetools
import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from tomlm.core.errors import TomlmError
from tomlm.core.files import LFS_POINTER, member, refuse_placeholder
from tomlm.core.formats.gguf.header import FileHeader, TensorInfo, parse_header
from tomlm.core.formats.gguf.names import split_parts
from tomlm.core.formats.safetensors import read_bytes

FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16", Type.F64: "float64"}


@dataclasses.dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    parts: dict[str, Path]
    """The file that holds each tensor."""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the headers. `path` may be any part of a split model."""
        names = split_parts(path.name)
        paths = [path if name == path.name else member(path.parent, name) for name in names]
        if missing := [each for each in paths if not each.exists()]:
            raise TomlmError(f"{missing[0]} is missing. Put all {len(paths)} parts of the model in one folder.")
        headers = [_read_header(each) for each in paths]
        tensors: dict[str, TensorInfo] = {}
        parts: dict[str, Path] = {}
        for index, (part, header) in enumerate(zip(paths, headers, strict=True)):
            number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if (number, count) != (index, len(paths)) or not tensors.keys().isdisjoint(header.tensors):
                raise TomlmError(
                    f"{part} is not part {index + 1} of {len(paths)} of one model, as its name says. "
                    "Keep the names that a split model's parts were published under, as in NAME-00001-of-00003.gguf."
                )
            tensors |= header.tensors
            parts |= dict.fromkeys(header.tensors, part)
        return cls(paths[0], headers[0].metadata, tensors, parts)

    def read(self, name: str, skip: int = 0, limit: int | None = None) -> np.ndarray:
        """A tensor's bytes, or at most `limit` of them after the first `skip`."""
        info = self.tensors[name]
        return read_bytes(self.parts[name], info.offset + skip, min(info.nbytes - skip, limit or info.nbytes))

    def numbers(self, name: str) -> np.ndarray:
        """A tensor as floats. A quantised one becomes float32."""
        info, data = self.tensors[name], self.read(name)
        if info.type in FLOATS:
            return data.view(jnp.dtype(FLOATS[info.type])).reshape(info.shape)
        return gguf.dequantize(data.reshape(*info.shape[:-1], -1), info.type)


def _version_of(path: Path) -> tuple[Any, ...]:
    stat = path.stat()
    return path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@cachetools.cached(cachetools.TTLCache(16, ttl=60), key=_version_of, lock=threading.Lock())
def _read_header(path: Path) -> FileHeader:
    """The result is kept for a while, since the compiler and the tokenizer each ask for it."""
    try:
        with path.open("rb") as file:
            refuse_placeholder(path, file.read(len(LFS_POINTER)))
            file.seek(0)
            return parse_header(file.read, path.stat().st_size, str(path))
    except OSError as error:
        raise TomlmError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
