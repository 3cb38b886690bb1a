"""The order in which the Triton matmul keeps an affine matrix.

As in `matmul_tiling`, a row is cut into steps of four pieces, and a word holds a pair of neighbouring inputs in its two
halves. A code's bits are split into planes of 8, 4, 2 and 1, the lowest bits in the widest, and a step has four words
for each bit. In the narrow planes, several of a piece's 16 pairs share a word.

The values become `[*experts, steps, outputs, words]`. Scales and offsets become records of whole words, one for each
step or for each longer group: `[*experts, words, outputs]`. Factors do the same.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8, UInt32

from tomlm.core.formats import bits
from tomlm.core.formats.affine import SMALLEST_GROUP, Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import regroup
from tomlm.core.kernels.cuda.triton.matmul_tiling import PIECE, STEP_WORDS

PIECES = 4
DEPTH = PIECES * PIECE
"""The inputs in a step."""


@dataclasses.dataclass(frozen=True)
class RecordLayout:
    """Where the numbers of groups, or of blocks, lie.

    A record holds the entries of the first array, and then those of the second. If each half of a piece has its own
    numbers, the words for all the first halves come before those for the second.
    """

    dtypes: tuple[str, ...]
    span: int
    """The inputs that share an entry. It divides a step, or is whole steps."""
    steps: int
    """In a row."""

    @classmethod
    def of(cls, fields: dict[str, np.dtype[Any]], span: int, inputs: int) -> "RecordLayout":
        steps = math.ceil(inputs / DEPTH)
        if not 0 < span < inputs:  # A row's only entry covers the padding too.
            span = steps * DEPTH
        return cls(
            tuple(dtype.name for dtype in fields.values()), math.gcd(span, DEPTH) if span % DEPTH else span, steps
        )

    @property
    def halves(self) -> int:
        return 2 if self.span < PIECE else 1

    @property
    def entries(self) -> int:
        """Of one array, in one half of a record."""
        return max(DEPTH // (self.span * self.halves), 1)

    @property
    def half_words(self) -> int:
        return math.ceil(self.first_byte(len(self.dtypes)) / 4)

    @property
    def steps_per_record(self) -> int:
        return max(self.span // DEPTH, 1)

    @property
    def records(self) -> int:
        return math.ceil(self.steps / self.steps_per_record)

    @property
    def row_words(self) -> int:
        return self.records * self.halves * self.half_words

    @property
    def words_read(self) -> int:
        """What a step reads for one output. With halves, each pair of inputs reads a word of its own."""
        return self.half_words * (STEP_WORDS if self.halves == 2 else 1)

    def first_byte(self, array: int) -> int:
        return self.entries * sum(jnp.dtype(dtype).itemsize for dtype in self.dtypes[:array])

    def byte_of(self, array: int, piece: int) -> int:
        """Where in its half of a record a piece's entry is."""
        return self.first_byte(array) + piece * self.entries // PIECES * jnp.dtype(self.dtypes[array]).itemsize

    def pack(self, arrays: list[np.ndarray]) -> UInt32[np.ndarray, "*experts words outputs"]:
        *rows, _ = arrays[0].shape
        by_half = []
        for array in arrays:
            entries = bits.widened(array, self.records * self.entries * self.halves)
            entries = entries.reshape(*rows, self.records, self.entries, self.halves).swapaxes(-1, -2)
            by_half.append(np.ascontiguousarray(entries).view(np.uint8))
        words = bits.widened(np.concatenate(by_half, axis=-1), 4 * self.half_words).view(np.uint32)
        return np.ascontiguousarray(words.reshape(*rows, -1).swapaxes(-1, -2))

    def unpack(self, words: UInt32[Array, "rows words"], inputs: int) -> Iterator[Array]:
        by_half = words.reshape(len(words), self.records, self.halves, -1).view(np.uint8)
        for index, dtype in enumerate(self.dtypes):
            entries = by_half[..., self.first_byte(index) : self.first_byte(index + 1)].view(dtype)
            yield entries.swapaxes(-1, -2).reshape(len(words), -1)[:, : math.ceil(inputs / self.span)]


@dataclasses.dataclass(frozen=True)
class AffineLayout:
    """All that the kernel must know of a matrix to unpack it."""

    encoding: Affine
    groups: RecordLayout
    blocks: RecordLayout

    @classmethod
    def of(cls, matrix: Matrix) -> "AffineLayout":
        encoding, inputs = matrix.encoding, matrix.shape[-1]
        assert isinstance(encoding, Affine)
        groups = RecordLayout.of(encoding.group_fields, matrix.group, inputs)
        return cls(encoding, groups, RecordLayout.of(encoding.block_fields, encoding.block, inputs))

    @property
    def obstacle(self) -> str | None:
        if min(self.groups.span, self.blocks.span) < SMALLEST_GROUP:
            return f"its groups are not a multiple of {SMALLEST_GROUP} inputs"
        return None

    @property
    def depth(self) -> int:
        return DEPTH

    @property
    def step_words(self) -> int:
        return DEPTH * self.encoding.bits // 32

    @property
    def bytes_per_step(self) -> int:
        """What a step reads for one output. Each pair reads a word of every plane, even if others share it."""
        code_words = STEP_WORDS * sum(math.ceil(width / 4) for width, _ in self.planes)
        return 4 * (code_words + self.groups.words_read + self.blocks.words_read)

    @property
    def planes(self) -> tuple[tuple[int, int], ...]:
        """The width of each plane, and how many of a code's bits the planes before it hold."""
        count = self.encoding.bits
        return tuple((width, count & -2 * width) for width in (8, 4, 2, 1) if count & width)

    @property
    def table_words(self) -> tuple[int, ...]:
        """The table, raised by 128, four entries to a word."""
        return tuple(np.array([value + 128 for value in self.encoding.table], np.uint8).view(np.uint32).tolist())


def tile(matrix: Matrix) -> Matrix:
    """Reorders a NumPy matrix or stack, or its abstract shapes."""
    layout, (*experts, outputs, inputs) = AffineLayout.of(matrix), matrix.shape
    shape = (*experts, layout.groups.steps, outputs, layout.step_words)
    fields = {"scales": layout.encoding.group_fields, "factors": layout.encoding.block_fields}
    records = {"scales": layout.groups, "factors": layout.blocks}
    tiled = dataclasses.replace(matrix, offsets=None, offset_factors=None, tiled=True)
    if isinstance(matrix.values, jax.ShapeDtypeStruct):
        shapes = {name: (*experts, each.row_words, outputs) for name, each in records.items()} | {"values": shape}
        return tiled.remade(list(shapes), lambda name: jax.ShapeDtypeStruct(shapes[name], np.uint32), matrix.shape)

    words = np.empty(shape, np.uint32)
    for expert in np.ndindex(*experts):

        def convert(rows: slice, expert: tuple[int, ...] = expert) -> None:
            words[expert][:, rows] = _interleave(matrix.values[expert][rows], layout).swapaxes(0, 1)

        bits.in_chunks(convert, outputs, inputs)
    arrays = regroup(matrix, layout.groups.span, layout.blocks.span, range(inputs)).arrays()
    tiled = tiled.remade(
        list(records), lambda name: records[name].pack([arrays[each] for each in fields[name]]), matrix.shape
    )
    return dataclasses.replace(tiled, values=words)


def take(matrix: Matrix, ids: Int[Array, " rows"]) -> Matrix:
    """Returns rows of a tiled matrix, untiled, with a byte for each code."""
    layout, inputs = AffineLayout.of(matrix), matrix.shape[-1]
    words = matrix.values[:, ids].swapaxes(0, 1)
    piece, pair, half = np.indices((PIECES, STEP_WORDS, 2), np.uint32).reshape(3, -1)
    codes = jnp.zeros((*words.shape[:2], DEPTH), np.uint32)
    for width, lower in layout.planes:
        word, shift = place_in_plane(width, piece, pair)
        codes |= (words[..., 4 * lower + word] >> (shift + 16 * half)[None, None] & (1 << width) - 1) << lower
    codes, encoding = codes.reshape(ids.size, -1)[:, : inputs + -inputs % 8], layout.encoding
    if encoding.table:
        codes = jnp.asarray(layout.table_words, np.uint32).view(np.uint8)[codes]
    arrays: dict[str, Any] = dict(
        zip(encoding.group_fields, layout.groups.unpack(matrix.scales[:, ids].T, inputs), strict=True)
    )
    if matrix.factors is not None:
        arrays |= zip(encoding.block_fields, layout.blocks.unpack(matrix.factors[:, ids].T, inputs), strict=True)
    zero = 128 if encoding.table else encoding.zero
    in_bytes = dataclasses.replace(encoding, bits=8, table=(), zero=zero, block=layout.blocks.span)
    return Matrix(
        codes.astype(np.uint8), shape=(ids.size, inputs), encoding=in_bytes, group=layout.groups.span, **arrays
    )


def place_in_plane(width: int, piece: Any, pair: Any) -> tuple[Any, Any]:
    """The word of a plane that holds a pair of a piece, and the pair's shift within each half of that word."""
    if width == 8:
        return piece // 2 * STEP_WORDS + pair, piece % 2 * 8
    return pair % (4 * width), (pair // (4 * width) * PIECES + piece) * width


def _interleave(
    packed: UInt8[np.ndarray, "rows bytes"], layout: AffineLayout
) -> UInt32[np.ndarray, "rows steps words"]:
    steps = layout.groups.steps
    codes = bits.unpack(bits.widened(packed, 4 * steps * layout.step_words), layout.encoding.bits)
    pairs = codes.astype(np.uint16).view(np.uint32).reshape(len(packed), steps, PIECES, STEP_WORDS)
    words = np.zeros((len(packed), steps, layout.step_words), np.uint32)
    for width, lower in layout.planes:
        fields, run = pairs >> lower & ((1 << width) - 1) * 0x00010001, min(4 * width, STEP_WORDS)
        for piece in range(PIECES):
            for pair in range(0, STEP_WORDS, run):
                word, shift = place_in_plane(width, piece, pair)
                words[..., 4 * lower + word :][..., :run] |= fields[:, :, piece, pair : pair + run] << shift
    return words
