"""Reorder an affine matrix for the C++ kernels. src/affine_format.h describes the order."""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Int32, UInt8, UInt32

from tomlm.core.formats import bits
from tomlm.core.formats.affine import SMALLEST_GROUP, Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import regroup
from tomlm.core.kernels.cpu.tiling import LINE, PANEL, aligned_bytes

UNIT = 32
"""The inputs whose codes are read together."""
LONGEST_BLOCK = 256
"""A row's only factor is repeated at least this often, so that scales lie near their codes."""
NUMBERS = (None, "float16", "bfloat16", "float32", "int8", "float8_e4m3fn", "uint8")
"""The dtypes of scales, offsets and factors, in the order of `Number` in src/affine.h."""


@dataclasses.dataclass(frozen=True)
class BlockLayout:
    """The groups and blocks in which the kernels read a matrix. Each lies within one of the matrix's own."""

    encoding: Affine
    group: int
    block: int

    @classmethod
    def of(cls, matrix: Matrix) -> "BlockLayout":
        encoding, inputs = matrix.encoding, matrix.shape[-1]
        assert isinstance(encoding, Affine)
        padded = inputs + -inputs % UNIT
        group = padded if matrix.group >= inputs else matrix.group
        if group % UNIT:
            group = math.gcd(group, SMALLEST_GROUP)
        if 0 < encoding.block < inputs:
            return cls(encoding, group, encoding.block)
        return cls(encoding, group, math.lcm(group, math.gcd(padded, LONGEST_BLOCK) if encoding.factor_dtype else UNIT))

    @property
    def obstacle(self) -> str | None:
        if self.group % SMALLEST_GROUP:
            return f"its groups are not a multiple of {SMALLEST_GROUP} inputs"
        if self.block % math.lcm(self.group, UNIT):
            return f"its blocks are not a multiple of {UNIT} inputs"
        return None

    @property
    def form(self) -> Int32[np.ndarray, " words"]:
        """What a handler is told. The kernels multiply unsigned bytes, so a table is raised, and has a zero."""
        encoding = self.encoding
        zero = encoding.zero - min(encoding.table, default=0)
        table = np.array([value + zero for value in encoding.table], np.uint8).view(np.int32)
        dtypes = {name: dtype.name for name, dtype in (encoding.group_fields | encoding.block_fields).items()}
        numbers = [NUMBERS.index(dtypes.get(name)) for name in ("scales", "offsets", "factors")]
        return np.array([encoding.bits, self.group, self.block, zero, *numbers, *table], np.int32)


def tile(matrix: Matrix) -> Matrix:
    """Every array but the order moves in among the values, which become bytes: `[*experts, panels, bytes]`."""
    layout, (*experts, outputs, inputs) = BlockLayout.of(matrix), matrix.shape
    encoding, groups = layout.encoding, layout.block // layout.group
    panels, blocks = math.ceil(outputs / PANEL), math.ceil(inputs / layout.block)
    first_group = PANEL * sum(dtype.itemsize for dtype in encoding.block_fields.values())
    first_unit = first_group + groups * PANEL * sum(dtype.itemsize for dtype in encoding.group_fields.values())
    block_bytes = first_unit + layout.block // UNIT * encoding.bits * LINE
    shape = (*experts, panels, blocks * block_bytes)
    tiled = dataclasses.replace(matrix, scales=None, offsets=None, factors=None, offset_factors=None, tiled=True)
    if isinstance(matrix.values, jax.ShapeDtypeStruct):
        return dataclasses.replace(tiled, values=jax.ShapeDtypeStruct(shape, np.uint8))

    regrouped = regroup(matrix, layout.group, layout.block, range(inputs))
    arrays = regrouped.arrays()
    tiles = aligned_bytes(math.prod(shape)).reshape(*experts, panels, blocks, block_bytes)

    def by_block(array: np.ndarray, chunk: slice, count: int) -> UInt8[np.ndarray, "panels blocks count bytes"]:
        """Some panels' rows, with `count` entries to a block, and each entry's 16 rows side by side."""
        rows = bits.widened(array[chunk.start * PANEL : chunk.stop * PANEL], blocks * count)
        rows = np.pad(rows.view(f"uint{8 * rows.itemsize}"), ((0, -len(rows) % PANEL), (0, 0)))
        return np.ascontiguousarray(rows.reshape(-1, PANEL, blocks, count).transpose(0, 2, 3, 1)).view(np.uint8)

    for expert in np.ndindex(*experts):

        def convert(chunk: slice, expert: tuple[int, ...] = expert) -> None:
            own = tiles[expert][chunk]
            for index, name in enumerate(encoding.block_fields):
                size = first_group // len(encoding.block_fields)
                own[..., index * size : (index + 1) * size] = by_block(arrays[name][expert], chunk, 1)[:, :, 0]
            numbers = [by_block(arrays[name][expert], chunk, groups) for name in encoding.group_fields]
            own[..., first_group:first_unit] = np.concatenate(numbers, axis=-1).reshape(len(own), blocks, -1)
            words = _planes(arrays["values"][expert][chunk.start * PANEL : chunk.stop * PANEL], encoding.bits)
            lines = by_block(words, slice(0, len(own)), layout.block // UNIT * encoding.bits)
            own[..., first_unit:] = lines.reshape(len(own), blocks, -1)

        bits.in_chunks(convert, panels, PANEL * inputs)
    return dataclasses.replace(tiled, values=tiles.reshape(shape))


def _planes(packed: UInt8[np.ndarray, "rows bytes"], width: int) -> UInt32[np.ndarray, "rows words"]:
    """Each unit of a row as `width` words: those of its widest plane first."""
    packed = bits.widened(packed, packed.shape[-1] + -packed.shape[-1] % (4 * width))
    if width == 4:  # Packed nibbles are in this order already.
        return packed.view(np.uint32)
    pairs = bits.unpack(packed, width).view(np.uint16)
    # A word of even inputs and one of odd inputs, for each eight: `[2, rows, units, 4]`.
    steps = (
        np.stack([pairs.astype(np.uint8), (pairs >> 8).astype(np.uint8)]).view(np.uint32).reshape(2, len(packed), -1, 4)
    )
    words, lower = np.zeros((*steps.shape[1:3], width), np.uint32), 0
    for plane in (plane for plane in (8, 4, 2, 1) if width & plane):
        fields = steps >> lower & ((1 << plane) - 1) * 0x01010101
        for step in range(8):
            word, shift = divmod(step * plane, 8)
            words[..., lower + word] |= fields[step % 2, ..., step // 2] << shift
        lower += plane
    return words.reshape(len(packed), -1)
