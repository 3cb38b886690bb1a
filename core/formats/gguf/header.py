"""Parse what comes before the tensors' bytes in a GGUF file: its metadata and its list of tensors.

The gguf package supplies the types and their sizes. Its own reader is not used: it needs the whole file on disk, takes
seconds over a large vocabulary, and believes any count that a damaged file states.
"""

import dataclasses
import math
import struct
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.gguf.names import MAGIC

MAX_HEADER_BYTES = 128 * 2**20
MAX_ENTRIES = 2**16
"""The limit on a file's metadata keys, and on its tensors."""
MAX_ITEMS = 2**22
"""The limit on the items of all its arrays together."""
MAX_AXES = 4

_NUMBERS = {kind: np.dtype(scalar).newbyteorder("<") for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """One tensor of a file. Its shape is in NumPy's order, which is the reverse of the file's."""

    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    offset: int
    """Where its bytes start in the file."""

    @property
    def nbytes(self) -> int:
        numbers, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // numbers * block_bytes


@dataclasses.dataclass(frozen=True)
class FileHeader:
    metadata: dict[str, Any]
    """Numbers, texts, and lists of either."""
    tensors: dict[str, TensorInfo]


def parse_header(read: Callable[[int], bytes], size: int, name: str) -> FileHeader:
    """Parse the start of a file of `size` bytes. `read` gives its next bytes, and `name` is for messages."""
    parser = _Parser(read, size, name)
    if (start := read(min(size, len(MAGIC)))) != MAGIC:
        raise TomlmError(f"{name} is not a GGUF file: it starts with {start!r}. Download it again.")
    version = parser.number(_UINT32)
    if version not in (2, 3):
        what = "big-endian" if version and version % 2**16 == 0 else f"version {version} of GGUF"
        raise TomlmError(f"{name} is {what}, and only little-endian files of versions 2 and 3 are read. Use another.")
    tensor_count, key_count = parser.count(MAX_ENTRIES, "tensors"), parser.count(MAX_ENTRIES, "metadata keys")
    metadata = parser.table(key_count, parser.value)
    tensors: dict[str, TensorInfo] = parser.table(tensor_count, parser.tensor)

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise parser.damaged(f"its alignment is {alignment!r:.40}")
    data_start = math.ceil(parser.position / alignment) * alignment
    tensors = {key: dataclasses.replace(each, offset=data_start + each.offset) for key, each in tensors.items()}
    if (needed := max((each.offset + each.nbytes for each in tensors.values()), default=0)) > size:
        raise TomlmError(f"{name} is truncated: it has {size:,} of its {needed:,} bytes. Download it again.")
    return FileHeader(metadata, tensors)


class _Parser:
    """Reads the header's fields in order, and checks each length before it believes it."""

    def __init__(self, read: Callable[[int], bytes], size: int, name: str) -> None:
        self._read, self._size, self._name = read, size, name
        self._end = min(size, MAX_HEADER_BYTES)
        self._items_left = MAX_ITEMS
        self.position = len(MAGIC)

    def damaged(self, why: str) -> TomlmError:
        return TomlmError(f"{self._name} is not a valid GGUF file: {why}. Download it again.")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position <= self._end and len(data := self._read(count)) == count:
            return data
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than the limit of {MAX_HEADER_BYTES:,} bytes")
        raise TomlmError(f"{self._name} is truncated: its {self._size:,} bytes end in its header. Download it again.")

    def number(self, layout: struct.Struct) -> int:
        number: int = layout.unpack(self.take(layout.size))[0]
        return number

    def count(self, limit: int, what: str) -> int:
        if (count := self.number(_UINT64)) > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def text(self) -> str:
        return self.take(self.number(_UINT64)).decode(errors="replace")

    def table(self, count: int, entry: Callable[[str], Any]) -> dict[str, Any]:
        entries = {}
        for _ in range(count):
            if (key := self.text()) in entries:
                raise self.damaged(f"it holds {key!r:.80} twice")
            entries[key] = entry(key)
        return entries

    def value(self, key: str) -> Any:
        kind = self.number(_UINT32)
        if kind != gguf.GGUFValueType.ARRAY:
            (value,) = self._values(key, kind, 1)
            # A float32 stands for the shortest decimal that rounds to it, as in the config that it came from.
            return float(str(np.float32(value))) if kind == gguf.GGUFValueType.FLOAT32 else value
        kind, count = self.number(_UINT32), self.count(self._items_left, f"items in {key!r:.80}")
        self._items_left -= count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: Any, count: int) -> list[Any]:
        if kind == gguf.GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.damaged(f"{key!r:.80} is not a number, a text or a list of those")
        return list(np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind]).tolist())

    def tensor(self, key: str) -> TensorInfo:
        if not 1 <= (axes := self.number(_UINT32)) <= MAX_AXES:
            raise self.damaged(f"the tensor {key!r:.80} has {axes:,} axes")
        shape = tuple(reversed([self.number(_UINT64) for _ in range(axes)]))
        code, offset = self.number(_UINT32), self.number(_UINT64)
        if code not in gguf.GGML_QUANT_SIZES:
            raise TomlmError(
                f"{self._name} stores {key!r:.80} in type {code}, which the gguf package does not know. "
                "Upgrade that package, or use a file of another quantisation."
            )
        kind = gguf.GGMLQuantizationType(code)
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise self.damaged(f"the tensor {key!r:.80} has the shape {list(shape)}, which {kind.name} cannot hold")
        return TensorInfo(shape, kind, offset)
