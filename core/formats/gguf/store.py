"""The tensors of a GGUF file, as they were before llama.cpp's converter rearranged them."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import gguf
import jax.numpy as jnp
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.bits import CHUNK
from tomlm.core.formats.gguf.blocks import BLOCK_TYPES
from tomlm.core.formats.gguf.file import FLOATS, GgufFile
from tomlm.core.formats.matrix import BLOCK_ARRAYS, Matrix
from tomlm.core.formats.stores import SAMPLE_BYTES, Header, Store

logger = logging.getLogger(__name__)

PACKED_DTYPE = jnp.dtype("bfloat16")
"""The precision that a quantised tensor counts as having, when a model's dtype is chosen."""


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """How to undo what the converter did to one tensor."""

    rows: Sequence[int] | None = None
    """Four sizes. The last rows form an array of this shape, whose two middle axes are swapped."""
    columns: Sequence[int] | None = None
    """The same, for all the columns."""
    value: Callable[[np.ndarray], np.ndarray] | None = None
    transposed: bool = False
    unpacked: bool = False


class GgufStore(Store):
    def __init__(self, file: GgufFile, rewrites: Mapping[str, Rewrite]) -> None:
        self._file = file
        self._rewrites = {name: rewrites.get(name, Rewrite()) for name in file.tensors}
        self.headers = {name: self._header(name) for name in file.tensors}
        self._check_other_types()

    def _header(self, name: str) -> Header:
        info, rewrite = self._file.tensors[name], self._rewrites[name]
        shape = info.shape
        _check_fit(f"{self._file.path}: '{name}'", shape, rewrite)
        if rewrite.transposed:
            shape = (*shape[:-2], *reversed(shape[-2:]))
        if info.type in FLOATS:
            return Header(shape, jnp.dtype(np.float32 if rewrite.value else FLOATS[info.type]))
        kind = BLOCK_TYPES.get(info.type)
        needs_numbers = rewrite.value or rewrite.transposed or rewrite.unpacked or len(shape) == 1
        run = rewrite.columns[-1] if rewrite.columns else shape[-1]
        if kind is None or needs_numbers or run % kind.group:
            return Header(shape, PACKED_DTYPE)
        encoding = kind.encoding
        if isinstance(encoding, Affine) and encoding.block:  # Columns that move take their factor with them.
            encoding = dataclasses.replace(encoding, block=math.gcd(encoding.block, run))
        return Header(shape, PACKED_DTYPE, encoding=encoding, group=kind.group)

    def _check_other_types(self) -> None:
        """Refuse a type that cannot be read at all, and warn of any that cannot stay packed."""
        others = [info for info in self._file.tensors.values() if info.type not in (*FLOATS, *BLOCK_TYPES)]
        for kind in {info.type for info in others}:
            try:
                gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
            except NotImplementedError:
                raise TomlmError(
                    f"{self._file.path} holds {kind.name}, which the gguf package cannot unpack. "
                    "Use a file of another quantisation."
                ) from None
        if others:
            logger.warning(
                "%s holds %s, which cannot stay packed. Its %s MB become %s million plain numbers; "
                "a K type or IQ4 would take less memory.",
                self._file.path,
                ", ".join(sorted({info.type.name for info in others})),
                f"{sum(info.nbytes for info in others) / 1e6:,.0f}",
                f"{sum(math.prod(info.shape) for info in others) / 1e6:,.0f}",
            )

    def read(self, name: str) -> np.ndarray:
        rewrite = self._rewrites[name]
        numbers = _swap(_swap(self._file.numbers(name), rewrite.rows, axis=0), rewrite.columns, axis=-1)
        if rewrite.value:
            numbers = rewrite.value(numbers.astype(np.float32))
        return numbers.swapaxes(-1, -2) if rewrite.transposed else numbers

    def read_packed(self, name: str) -> Matrix:
        header, rewrite, stored = self.headers[name], self._rewrites[name], self._file.tensors[name].type
        inputs, block_bytes = header.shape[-1], gguf.GGML_QUANT_SIZES[stored][1]
        rows = _swap(self._file.read(name).reshape(math.prod(header.shape[:-1]), -1), rewrite.rows, axis=0)

        def repack(chunk: np.ndarray) -> Matrix:
            arrays = BLOCK_TYPES[stored].take_apart(chunk.reshape(-1, block_bytes))
            arrays = {field: array.reshape(len(chunk), -1) for field, array in arrays.items()}
            if rewrite.columns:
                arrays = {field: _swap_columns(field, each, header, rewrite.columns) for field, each in arrays.items()}
            return Matrix.from_codes(arrays.pop("codes"), header.encoding, header.group, **arrays)

        step = max(CHUNK // inputs, 1)
        with ThreadPoolExecutor() as threads:
            pieces = list(threads.map(repack, (rows[start : start + step] for start in range(0, len(rows), step))))
        whole = Matrix.concatenate(pieces, axis=0).arrays()
        return Matrix.from_packed(whole.pop("values"), header.shape, header.encoding, header.group, **whole)

    def sample(self, name: str) -> bytes:
        return self._file.read(name, self._file.tensors[name].nbytes // 2, SAMPLE_BYTES).tobytes()


def _check_fit(what: str, shape: tuple[int, ...], rewrite: Rewrite) -> None:
    rows, columns = rewrite.rows or [1], rewrite.columns or [shape[-1]]
    are_sizes = all(type(size) is int and size > 0 for size in (*rows, *columns))
    has_axes = len(shape) >= 2 if rewrite.transposed else len(shape) <= 2 or not rewrite.rows
    if not (are_sizes and has_axes and math.prod(rows) <= shape[0] and math.prod(columns) == shape[-1]):
        raise TomlmError(f"{what} has the shape {list(shape)}, which the file's metadata rules out. Download it again.")


def _swap(array: np.ndarray, sizes: Sequence[int] | None, axis: int) -> np.ndarray:
    """Reorder the last entries along an axis, as `Rewrite.rows` says."""
    if not sizes:
        return array
    order = np.arange(array.shape[axis])
    moved = order[-math.prod(sizes) :]
    moved[:] = moved.reshape(sizes).swapaxes(1, 2).ravel()
    return np.take(array, order, axis)


def _swap_columns(field: str, array: np.ndarray, header: Header, sizes: Sequence[int]) -> np.ndarray:
    """Reorder one of a packed matrix's arrays, in which an entry may stand for many columns."""
    inputs = header.shape[-1]
    if field in BLOCK_ARRAYS and isinstance(header.encoding, Affine):
        array = array.repeat(inputs // header.encoding.block // array.shape[-1], axis=-1)
    return _swap(array, [*sizes[:-1], sizes[-1] * array.shape[-1] // inputs], axis=-1)
