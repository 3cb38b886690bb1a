"""Matrix products for Hopper that read only the experts chosen, and unpack weights in registers.

A block multiplies a strip of one expert's weights by one tile of rows. The weights are the left operand, because only
that one may come from registers, and because the right one may then be as narrow as eight rows.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Encoding, Matrix
from tomlm.core.kernels.cuda.mosaic import common as mosaic
from tomlm.core.kernels.cuda.mosaic import packed
from tomlm.core.kernels.cuda.mosaic.common import ROWS, Ref
from tomlm.core.kernels.cuda.tiles import Tiles

MAX_TILE_ROWS = 128
MAX_SPLITS = 8


def obstacle(matrix: Matrix) -> str | None:
    """Why the kernel does not cover this matrix or stack, if it does not."""
    outputs, inputs = matrix.shape[-2:]
    if matrix.encoding == "plain" and matrix.values.dtype != jnp.bfloat16:
        return f"the weights are {matrix.values.dtype}"
    if inputs % 64 or outputs % 16:
        return f"{outputs} x {inputs} is not a whole number of 16 x 64 tiles"
    if 0 < matrix.group < inputs and (matrix.group not in (32, 64, 128) or inputs % matrix.group):
        return f"{inputs} inputs in groups of {matrix.group}"
    return None


def tile(matrix: Matrix) -> Matrix:
    """The values stay where they are, seen as words. The scales are turned so that a strip's lie side by side."""
    if isinstance(matrix.values, jax.ShapeDtypeStruct):
        tiled: Matrix = jax.eval_shape(tile, matrix)
        return tiled
    return dataclasses.replace(
        matrix, values=_compact(matrix.values).view("int32"), scales=_compact(matrix.scales.mT), tiled=True
    )


def take(matrix: Matrix, ids: Int[Array, " rows"]) -> Matrix:
    """Rows of a tiled matrix, untiled."""
    shape = (ids.size, matrix.shape[-1])
    stored = Matrix.abstract(shape, jnp.bfloat16, matrix.encoding, matrix.group).values.dtype
    return Matrix(matrix.values[ids].view(stored), matrix.scales[:, ids].T, shape, matrix.encoding, matrix.group)


@jax.jit
def linear(x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]) -> Float[Array, "rows outputs"]:
    rows = x.shape[0]
    size = _tile_rows(rows)
    tiles = jnp.pad(x, ((0, -rows % size), (0, 0))).reshape(-1, size, x.shape[1])
    experts = jnp.zeros(tiles.shape[0], jnp.int32)
    filled = live - size * jnp.arange(tiles.shape[0])
    stack = jax.tree.map(lambda leaf: leaf[None], matrix)
    parts = _multiply(tiles, stack, experts, filled, jnp.float32)
    return functools.reduce(jnp.add, [part[:rows] for part in parts])


@jax.jit
def grouped_linear(
    x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    rows = x.shape[0]
    # Room for twice an even share, since an expert that needs a second tile is read twice.
    tiles = Tiles.cut(sizes, rows, _tile_rows(min(2 * rows // sizes.size, rows)))
    parts = _multiply(x[tiles.rows], matrix, tiles.runs, tiles.filled, x.dtype)
    return functools.reduce(jnp.add, [part[tiles.slots] for part in parts]).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Blocking:
    encoding: Encoding
    group: int
    """Inputs to a scale, or 0 when a row has at most one."""
    strip: int
    """Outputs to a block."""
    depth: int
    """Inputs to a step."""
    steps: int
    """Steps to a block. Blocks share out the inputs when there would be too few to fill the chip."""

    @property
    def columns(self) -> int:
        """Elements of the stored weights to a step."""
        return self.depth // packed.PER_WORD.get(self.encoding, 1)

    @property
    def scales(self) -> int:
        return self.depth // self.group if self.group else 1


def _blocking(matrix: Matrix, count: int, size: int) -> _Blocking:
    outputs, inputs = matrix.shape[-2:]
    group = matrix.group if matrix.group < inputs else 0
    unit = max(group, 64)
    # Few rows leave registers and shared memory for deep steps. Many rows want a wide strip, to be read less often.
    strip, deepest = (ROWS, 256) if size <= 32 else (2 * ROWS if outputs > ROWS else ROWS, unit)
    depth = unit * mosaic.largest_divisor(inputs // unit, deepest // unit)
    wanted = mosaic.BLOCKS_TO_FILL // (count * -(-outputs // strip))
    splits = mosaic.largest_divisor(inputs // depth, min(wanted, MAX_SPLITS))
    return _Blocking(matrix.encoding, group, strip, depth, inputs // depth // splits)


def _multiply(tiles: Array, stack: Matrix, experts: Array, filled: Array, dtype: DTypeLike) -> list[Array]:
    """Partial products, each `[tiles * size, outputs]`. A tile with no rows filled gives zeros."""
    (count, size, inputs), outputs = tiles.shape, stack.shape[-2]
    blocking = _blocking(stack, count, size)
    splits, strips = inputs // blocking.depth // blocking.steps, -(-outputs // blocking.strip)
    # Unpacking yields the first element of every word of a step, then the second, so the rows are put in that order.
    by_word = tiles.astype(jnp.bfloat16).reshape(count, size, -1, blocking.columns, blocking.depth // blocking.columns)
    slot_bytes = size * blocking.depth * 2 + blocking.strip * blocking.columns * stack.values.dtype.itemsize
    slots = min(max(mosaic.SHARED_BYTES // (slot_bytes + 1024), 2), 6, blocking.steps)
    products = plgpu.kernel(
        functools.partial(_kernel, blocking),
        out_type=jax.ShapeDtypeStruct(
            (splits, count, size, strips * blocking.strip), dtype if splits == 1 else jnp.float32
        ),
        scratch_types=(
            mosaic.shared((slots, size, blocking.depth), jnp.bfloat16),
            mosaic.shared((slots, blocking.strip, blocking.columns), stack.values.dtype),
            plgpu.SMEM((slots, blocking.scales, blocking.strip), stack.scales.dtype) if stack.tiled else None,
            plgpu.Barrier(num_arrivals=3 if stack.tiled else 2, num_barriers=slots),
        ),
        # Tiles of one expert are neighbours, and so meet in the L2 cache.
        grid=(splits, strips, count),
        grid_names=("split", "strip", "tile"),
        kernel_name=f"matmul_{stack.encoding}",
    )(by_word.mT.reshape(tiles.shape), stack.values, stack.scales, experts, filled)
    return [part.reshape(count * size, -1)[:, :outputs] for part in products]


def _kernel(
    blocking: _Blocking,
    all_rows: Ref,
    all_weights: Ref,
    all_scales: Ref | None,
    experts: Ref,
    filled: Ref,
    out: Ref,
    rows: Ref,
    weights: Ref,
    scales: Ref | None,
    arrived: Ref,
) -> None:
    split, tile = lax.axis_index("split"), lax.axis_index("tile")
    strip, expert = pl.ds(lax.axis_index("strip") * blocking.strip, blocking.strip), experts[tile]

    def fetch(step: Array, slot: Array) -> None:
        def window(width: int) -> pl.Slice:
            return pl.Slice((split * blocking.steps + step) * width, width)

        plgpu.copy_gmem_to_smem(all_rows.at[tile, :, window(blocking.depth)], rows.at[slot], arrived.at[slot])
        source = all_weights.at[expert, strip, window(blocking.columns)]
        plgpu.copy_gmem_to_smem(source, weights.at[slot], arrived.at[slot])
        if all_scales is not None and scales is not None:
            source = all_scales.at[expert, window(blocking.scales) if blocking.group else slice(None), strip]
            plgpu.copy_gmem_to_smem(source, scales.at[slot], arrived.at[slot])

    def visit(_: Array, slot: Array, total: Array) -> Array:
        left = weights.at[slot] if scales is None else _unpack(blocking, weights.at[slot], scales.at[slot])
        return mosaic.multiply_add(total, left, rows.at[slot].transpose((1, 0)))

    steps = jnp.where(filled[tile] > 0, blocking.steps, 0)
    total = mosaic.pipeline(steps, arrived, fetch, visit, mosaic.full((blocking.strip, rows.shape[1]), 0))
    out.at[split, tile, :, strip].transpose((1, 0))[...] = plgpu.layout_cast(
        total.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED
    )


def _unpack(blocking: _Blocking, weights: Ref, scales: Ref) -> Array:
    """One step's weights, rounded exactly as `Matrix.unpack` rounds them."""
    per_word, words_per_scale = packed.PER_WORD[blocking.encoding], blocking.columns // blocking.scales
    columns = [packed.scale(blocking.encoding, mosaic.load(scales.at[i])) for i in range(blocking.scales)]
    pieces = [mosaic.spread(column, max(words_per_scale, 8)) for column in columns]
    if words_per_scale < 8:  # Registers are laid out eight columns at a time, so two groups share a piece.
        is_first = mosaic.iota((blocking.strip, 8), 1) < words_per_scale
        pieces = [jnp.where(is_first, *pair) for pair in zip(pieces[::2], pieces[1::2], strict=True)]
    scale = jnp.concatenate(pieces, axis=1)
    words = mosaic.load(weights)
    unpacked = [packed.value(blocking.encoding, words, index) * scale for index in range(per_word)]
    return jnp.concatenate([piece.astype(jnp.bfloat16) for piece in unpacked], axis=1)


def _tile_rows(rows: int) -> int:
    return min(max(pl.next_power_of_2(max(rows, 1)), 8), MAX_TILE_ROWS)


def _compact(array: Array) -> Array:
    return array.reshape(-1).reshape(array.shape)
