"""Reorder a matrix for the C++ kernels. src/formats.h describes the order."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tomlm.core.formats.matrix import Matrix

PANEL = 16
"""The rows that a kernel multiplies at once."""
WORD, LINE = 4, 64
"""Sizes in bytes. One word from each row of a panel fills a cache line."""
BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
"""The bits in one weight of each format, in the order of `Encoding` in src/kernels.h."""


def format_of(matrix: Matrix) -> str:
    return matrix.values.dtype.name if matrix.encoding == "plain" else str(matrix.encoding)


def group_of(matrix: Matrix) -> int:
    """How many inputs form a block. A plain row is one block. A group that is longer than its row is cut short."""
    inputs = matrix.shape[-1]
    return inputs if matrix.encoding == "plain" else min(matrix.group, max(inputs, 32))


def tile(matrix: Matrix) -> Matrix:
    """The scales move in among the values, which become `[*experts, panels, items]` in their own dtype."""
    *experts, outputs, inputs = matrix.shape
    panels, blocks = -(-outputs // PANEL), -(-inputs // group_of(matrix))
    group_bytes = group_of(matrix) * BITS[format_of(matrix)] // 8
    lines = -(-group_bytes // WORD)
    scale_bytes = 0 if matrix.scales is None else matrix.scales.dtype.itemsize
    block_bytes = PANEL * scale_bytes + lines * LINE
    # A plain matrix is known by its dtype. The bits of the others no longer mean anything to JAX.
    dtype = np.dtype(matrix.values.dtype if matrix.encoding == "plain" else np.uint8)
    shape = (*experts, panels, blocks * block_bytes // dtype.itemsize)
    if isinstance(matrix.values, jax.ShapeDtypeStruct):
        return dataclasses.replace(matrix, values=jax.ShapeDtypeStruct(shape, dtype), scales=None, tiled=True)

    def by_panel(leaf: Any, used: int, room: int) -> NDArray[np.uint8]:
        """`[experts, panels, blocks, PANEL, room]`, with `used` bytes of a row in each block and zeros elsewhere."""
        rows = np.ascontiguousarray(leaf).view(np.uint8).reshape(math.prod(experts), outputs, -1)
        rows = _grow(rows, panels * PANEL, blocks * used).reshape(-1, blocks, used)
        return _grow(rows, blocks, room).reshape(-1, panels, PANEL, blocks, room).swapaxes(2, 3)

    tiles = aligned_bytes(math.prod(shape) * dtype.itemsize).reshape(-1, panels, blocks, block_bytes)
    scales, words = tiles[..., : PANEL * scale_bytes], tiles[..., PANEL * scale_bytes :].view(np.uint32)
    if scale_bytes:
        scales[...] = by_panel(matrix.scales, scale_bytes, scale_bytes).reshape(scales.shape)
    by_line = by_panel(matrix.values, group_bytes, lines * WORD).view(np.uint32).swapaxes(3, 4)
    words.reshape(by_line.shape)[...] = by_line
    return dataclasses.replace(matrix, values=tiles.view(dtype).reshape(shape), scales=None, tiled=True)


def _grow(array: NDArray[np.uint8], rows: int, columns: int) -> NDArray[np.uint8]:
    if array.shape[1:] == (rows, columns):
        return array
    return np.pad(array, ((0, 0), (0, rows - array.shape[1]), (0, columns - array.shape[2])))


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """JAX adopts an array that starts on a cache line, and copies any other."""
    spare = np.empty(count + LINE, np.uint8)
    start = -spare.ctypes.data % LINE
    return spare[start : start + count]
