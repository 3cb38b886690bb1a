"""Matrix products in Triton that read only the experts chosen, and unpack weights in registers.

A block multiplies a strip of one expert's outputs by one tile of rows. The weights are the left operand, because only
that one may stay in registers on Hopper, and because the right one may then be as narrow as eight rows. When that makes
too few blocks to fill the card, they split the inputs too, and XLA adds their sums in a fixed order.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tomlm.core.formats.affine import Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.cuda.triton import affine_tiling, matmul_tiling
from tomlm.core.kernels.cuda.triton.affine_tiling import AffineLayout
from tomlm.core.kernels.cuda.triton.affine_unpack import unpack_piece
from tomlm.core.kernels.cuda.triton.launch import launch
from tomlm.core.kernels.cuda.triton.matmul_tiling import WordLayout
from tomlm.core.kernels.cuda.triton.unpack import UNPACKERS
from tomlm.core.kernels.machine import Card

STEP_WORDS = tl.constexpr(matmul_tiling.STEP_WORDS)
PIECE = tl.constexpr(matmul_tiling.PIECE)
BAND = tl.constexpr(8)
"""This many tiles of rows go through all the strips together, so that they stay in the L2 cache."""

PLAIN_DEPTH = 64
MIN_TILE_ROWS, MAX_TILE_ROWS = 8, 128
MAX_SPLITS = 8
MAX_REGISTERS = 255
MIN_STEPS_PER_SPLIT = 4


def obstacle(matrix: Matrix) -> str | None:
    """Says why the kernel does not cover this matrix or stack, if it does not."""
    if matrix.encoding == "plain":
        return None if matrix.values.dtype == jnp.bfloat16 else f"the weights are {matrix.values.dtype}"
    if isinstance(matrix.encoding, Affine):
        return AffineLayout.of(matrix).obstacle
    if matrix.encoding not in UNPACKERS:
        return f"it cannot unpack {matrix.encoding}"
    if matrix.group >= matrix.shape[-1]:
        return None
    if matrix.group % 2:
        return f"weights are unpacked in pairs, and {matrix.group} share a scale"
    layout = WordLayout.of(matrix)
    is_word_within_step = matrix.group % matmul_tiling.PIECE == 0 and layout.depth % layout.inputs_per_scale_word == 0
    if layout.scale_dtype.itemsize < 4 and not is_word_within_step:
        return f"{matrix.encoding} in groups of {matrix.group}"
    return None


def tile(matrix: Matrix) -> Matrix:
    return (affine_tiling.tile if isinstance(matrix.encoding, Affine) else matmul_tiling.tile)(matrix)


def take(matrix: Matrix, ids: Int[Array, " rows"]) -> Matrix:
    return (affine_tiling.take if isinstance(matrix.encoding, Affine) else matmul_tiling.take)(matrix, ids)


def _layout_of(matrix: Matrix) -> AffineLayout | WordLayout | None:
    if matrix.encoding == "plain":
        return None
    return AffineLayout.of(matrix) if isinstance(matrix.encoding, Affine) else WordLayout.of(matrix)


@functools.partial(jax.jit, static_argnames="card")
def linear(
    x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""], card: Card
) -> Float[Array, "rows outputs"]:
    """Returns `x @ matrix.T` in float32, with zeros from row `live` on."""
    blocking = TritonBlocking.choose(x.shape[0], matrix, card)
    return _multiply(x, matrix, live.reshape(1), blocking, card, jnp.float32)


@functools.partial(jax.jit, static_argnames="card")
def grouped_linear(
    x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"], card: Card
) -> Float[Array, "rows outputs"]:
    """Applies each expert to its run of rows. The results for rows left over are never written."""
    return _multiply(x, matrix, sizes, TritonBlocking.choose(x.shape[0], matrix, card), card, x.dtype)


@dataclasses.dataclass(frozen=True)
class TritonBlocking:
    """How a product is shared among blocks."""

    tile_rows: int
    tiles: int
    """As many as the rows could need, however they fall among the experts."""
    strip: int
    """The outputs of a block."""
    strips: int
    depth: int
    """The inputs that a block takes in one step of its loop."""
    steps_per_split: int
    splits: int
    warps: int
    stages: int
    registers: int | None
    """The most that a thread may use, or None to leave that to ptxas."""

    @classmethod
    def choose(cls, rows: int, matrix: Matrix, card: Card) -> "TritonBlocking":
        outputs, inputs = matrix.shape[-2:]
        experts = math.prod(matrix.shape[:-2])
        # A tile has room for twice an even share, since an expert that needs a second tile is read twice.
        expected = min(rows, math.ceil(2 * rows / experts))
        tile_rows = min(max(triton.next_power_of_2(expected), MIN_TILE_ROWS), MAX_TILE_ROWS)
        tiles = (rows + min(experts, rows) * (tile_rows - 1)) // tile_rows
        # Few rows want many small blocks, to keep loads in flight. Many rows want a wide strip, to be read less often.
        strip, blocks_per_core = (64, 4) if tile_rows <= 32 else (128, 1)
        warps = strip // 16  # One for each 16 outputs, the height of a tensor core's operand.
        strips = math.ceil(outputs / strip)

        layout = _layout_of(matrix)
        depth = layout.depth if layout else PLAIN_DEPTH
        steps = math.ceil(inputs / depth)
        # Most of a stack's tiles may be spare, as when one sequence decodes, so only those that the rows fill count.
        wanted = blocks_per_core * card.cores // (math.ceil(rows / tile_rows) * strips)
        most_splits = max(min(wanted, MAX_SPLITS, steps // MIN_STEPS_PER_SPLIT), 1)
        steps_per_split = math.ceil(steps / most_splits)
        splits = math.ceil(steps / steps_per_split)

        # Shared memory holds a step's weights and rows for each stage but the last.
        bytes_per_output = layout.bytes_per_step if layout else 2 * depth
        step_bytes = strip * bytes_per_output + tile_rows * 2 * depth
        room = card.shared_bytes_per_block // step_bytes
        stages = 4 if room >= 4 else 2 if room < 3 and isinstance(layout, AffineLayout) else 3
        # ptxas would rather spill than give such a block a whole core's registers.
        registers = MAX_REGISTERS if isinstance(layout, AffineLayout) and warps > 4 else None
        return cls(tile_rows, tiles, strip, strips, depth, steps_per_split, splits, warps, stages, registers)


def _multiply(x: Array, matrix: Matrix, sizes: Array, blocking: TritonBlocking, card: Card, dtype: DTypeLike) -> Array:
    rows, (outputs, inputs) = x.shape[0], matrix.shape[-2:]
    layout = _layout_of(matrix)
    named = layout if isinstance(layout, WordLayout) else None
    (sums,) = launch(
        matmul,
        card,
        (blocking.tiles * blocking.strips, blocking.splits),
        [jax.ShapeDtypeStruct((blocking.splits, rows, outputs), dtype if blocking.splits == 1 else jnp.float32)],
        warps=blocking.warps,
        stages=blocking.stages,
        registers=blocking.registers,
        x=x.astype(jnp.bfloat16),
        weights=matrix.values,
        scales=matrix.scales,
        factors=matrix.factors,
        sizes=sizes.astype(jnp.int32),
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        EXPERTS=sizes.size if len(matrix.shape) == 3 else None,
        TILE_ROWS=blocking.tile_rows,
        TILES=blocking.tiles,
        STRIP=blocking.strip,
        DEPTH=blocking.depth,
        STEPS_PER_SPLIT=blocking.steps_per_split,
        UNPACK=UNPACKERS[str(matrix.encoding)] if named else None,
        GROUP=named.inputs_per_scale if named else None,
        SPAN=named.inputs_per_scale_word if named else None,
        AFFINE=layout if isinstance(layout, AffineLayout) else None,
    )
    # XLA fuses plain additions into whatever reads the result. A reduction would be a launch of its own.
    total: Array = functools.reduce(jnp.add, list(sums))
    return total.astype(dtype)


@triton.jit
def matmul(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    sizes: tl.tensor,
    sums: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILES: tl.constexpr,
    STRIP: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS_PER_SPLIT: tl.constexpr,
    UNPACK: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    AFFINE: tl.constexpr,
) -> None:
    """Writes one split's share of the product of a tile and a strip to `sums`, which is `[splits, rows, outputs]`.

    `sizes` holds each expert's rows, or the live rows if `EXPERTS` is None. An affine matrix has its layout in
    `AFFINE`. Other packed weights have an `UNPACK`: `GROUP` inputs share a scale, and `SPAN` inputs a word of scales.
    """
    STRIPS: tl.constexpr = triton.cdiv(OUTPUTS, STRIP)
    STEPS: tl.constexpr = triton.cdiv(INPUTS, DEPTH)
    block, split = tl.program_id(0), tl.program_id(1)
    tile, strip = tl.swizzle2d(block // STRIPS, block % STRIPS, TILES, STRIPS, BAND)
    if EXPERTS is None:
        expert, first_row, live_end, written_end = 0, tile * TILE_ROWS, tl.load(sizes), ROWS
    else:
        expert, first_row, live_end = _find_expert(sizes, tile, EXPERTS, TILE_ROWS)
        written_end = live_end
        if first_row >= live_end:
            return

    expert = tl.cast(expert, tl.int64)  # A stack may hold more than 2**31 weights.
    rows = first_row + tl.arange(0, TILE_ROWS)
    is_live = rows < live_end
    outputs = strip * STRIP + tl.arange(0, STRIP)
    # The last strip may hang over the edge. It reads the last output again, and stores nothing for it.
    read_outputs = outputs if OUTPUTS % STRIP == 0 else tl.minimum(outputs, OUTPUTS - 1)
    x += rows.to(tl.int64)[None, :] * INPUTS
    if AFFINE is not None:
        weights += (expert * STEPS * OUTPUTS + read_outputs[:, None]) * AFFINE.step_words
        scales += expert * AFFINE.groups.row_words * OUTPUTS + read_outputs[:, None]
        if factors is not None:
            factors += expert * AFFINE.blocks.row_words * OUTPUTS + read_outputs[:, None]
    elif UNPACK is None:
        weights += (expert * OUTPUTS + read_outputs[:, None]) * INPUTS
    else:
        weights += (expert * STEPS * OUTPUTS + read_outputs[:, None]) * STEP_WORDS + tl.arange(0, STEP_WORDS)[None, :]
        scales += expert * triton.cdiv(STEPS * DEPTH, SPAN) * OUTPUTS + read_outputs[:, None]

    total = tl.zeros((STRIP, TILE_ROWS), tl.float32)
    first_step = split * STEPS_PER_SPLIT
    last_step = tl.where(first_row < live_end, tl.minimum(first_step + STEPS_PER_SPLIT, STEPS), first_step)
    for step in range(first_step, last_step):
        if AFFINE is not None:
            first_words = weights + tl.cast(step, tl.int64) * (OUTPUTS * AFFINE.step_words)
            for piece in tl.static_range(DEPTH // PIECE):
                first, second = unpack_piece(first_words, scales, factors, step, piece, OUTPUTS, AFFINE)
                inputs = step * DEPTH + piece * PIECE + tl.arange(0, PIECE)
                total = tl.dot(tl.interleave(first, second), _load_rows(x, inputs, is_live, INPUTS, DEPTH), total)
        elif UNPACK is None:
            inputs = step * DEPTH + tl.arange(0, DEPTH)
            left = tl.load(weights + inputs[None, :], (inputs < INPUTS)[None, :], other=0)
            total = tl.dot(left, _load_rows(x, inputs, is_live, INPUTS, DEPTH), total)
        else:
            words = tl.load(weights + tl.cast(step, tl.int64) * (OUTPUTS * STEP_WORDS))
            # One product for each piece also makes Triton divide the warps by outputs alone, so no two unpack alike.
            for piece in tl.static_range(DEPTH // PIECE):
                first, second = UNPACK(words, piece, _load_scales(scales, step, piece, OUTPUTS, DEPTH, GROUP, SPAN))
                inputs = step * DEPTH + piece * PIECE + tl.arange(0, PIECE)
                total = tl.dot(tl.interleave(first, second), _load_rows(x, inputs, is_live, INPUTS, DEPTH), total)

    places = (split * ROWS + rows.to(tl.int64))[None, :] * OUTPUTS + outputs[:, None]
    tl.store(sums + places, total, (rows < written_end)[None, :] & (outputs < OUTPUTS)[:, None])


@triton.jit
def _find_expert(sizes: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr) -> tl.tuple:
    """Returns a tile's expert, the tile's first row, and the end of that expert's rows. A spare tile gets no rows."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    rows = tl.load(sizes + experts, experts < EXPERTS, other=0)
    tiles = tl.cdiv(rows, TILE_ROWS)
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    rows_before, tiles_before = tl.sum(tl.where(is_earlier, rows, 0)), tl.sum(tl.where(is_earlier, tiles, 0))
    own_rows = tl.load(sizes + expert, expert < EXPERTS, other=0)
    return expert, rows_before + (tile - tiles_before) * TILE_ROWS, rows_before + own_rows


@triton.jit
def _load_rows(
    x: tl.tensor, inputs: tl.tensor, is_live: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Returns `[inputs, rows]`, with zeros for padding of either kind."""
    is_input = (inputs < INPUTS) | (INPUTS % DEPTH == 0)
    return tl.load(x + inputs[:, None], is_input[:, None] & is_live[None, :], other=0)


@triton.jit
def _load_scales(
    scales: tl.tensor,
    step: tl.tensor,
    piece: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Returns a piece's scales in the low bits of words: one an output, or one a pair if groups cut the piece."""
    if GROUP % PIECE == 0:
        # Pieces that share a word ask for it by the same input, so that it is loaded once.
        SHARED: tl.constexpr = _gcd(SPAN, DEPTH)
        inputs = step * DEPTH + piece * PIECE // SHARED * SHARED
    else:
        inputs = step * DEPTH + piece * PIECE + 2 * tl.arange(0, STEP_WORDS)[None, :]
    words = tl.load(scales + (inputs.to(tl.uint32) // SPAN).to(tl.int64) * OUTPUTS)
    BITS: tl.constexpr = 32 * GROUP // SPAN
    PLACE: tl.constexpr = (piece * PIECE % SPAN) // GROUP
    return words >> (PLACE * BITS)


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)
