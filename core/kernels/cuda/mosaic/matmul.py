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

from tomlm.core.formats.encodings import Encoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.cuda.mosaic import unpack, warpgroup
from tomlm.core.kernels.cuda.mosaic.warpgroup import ROWS, SHARED_BYTES, Ref, blocks_to_fill, largest_divisor
from tomlm.core.kernels.cuda.tiles import Tiles
from tomlm.core.kernels.machine import Card

MAX_TILE_ROWS = 128
MAX_SPLITS = 8
MAX_STAGES = 6


def obstacle(matrix: Matrix) -> str | None:
    """Returns why the kernel does not cover this matrix or stack, or None if it does."""
    outputs, inputs = matrix.shape[-2:]
    if matrix.encoding == "plain" and matrix.values.dtype != jnp.bfloat16:
        return f"the weights are {matrix.values.dtype}"
    if matrix.encoding != "plain" and matrix.encoding not in unpack.PER_WORD:
        return f"it cannot unpack {matrix.encoding}"
    if inputs % 64 or outputs % 16:
        return f"{outputs} x {inputs} is not a whole number of 16 x 64 tiles"
    if 0 < matrix.group < inputs and (matrix.group not in (32, 64, 128) or inputs % matrix.group):
        return f"{inputs} inputs in groups of {matrix.group}"
    return None


def tile(matrix: Matrix) -> Matrix:
    """Views the values as 32-bit words, and transposes the scales so that those of a strip lie side by side."""
    if isinstance(matrix.values, jax.ShapeDtypeStruct):
        tiled: Matrix = jax.eval_shape(tile, matrix)
        return tiled
    return dataclasses.replace(
        matrix, values=_compact(matrix.values).view("int32"), scales=_compact(matrix.scales.mT), tiled=True
    )


def take(matrix: Matrix, ids: Int[Array, " rows"]) -> Matrix:
    """Returns some rows of a tiled matrix, untiled."""
    shape = (ids.size, matrix.shape[-1])
    stored = Matrix.abstract(shape, jnp.bfloat16, matrix.encoding, matrix.group).values.dtype
    return Matrix(matrix.values[ids].view(stored), matrix.scales[:, ids].T, shape, matrix.encoding, matrix.group)


@functools.partial(jax.jit, static_argnames="card")
def linear(
    x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""], card: Card
) -> Float[Array, "rows outputs"]:
    rows = x.shape[0]
    size = _tile_rows(rows)
    tiles = jnp.pad(x, ((0, -rows % size), (0, 0))).reshape(-1, size, x.shape[1])
    experts = jnp.zeros(tiles.shape[0], jnp.int32)
    filled = live - size * jnp.arange(tiles.shape[0])
    stack = jax.tree.map(lambda leaf: leaf[None], matrix)
    parts = _multiply(tiles, stack, experts, filled, jnp.float32, card)
    return functools.reduce(jnp.add, [part[:rows] for part in parts])


@functools.partial(jax.jit, static_argnames="card")
def grouped_linear(
    x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"], card: Card
) -> Float[Array, "rows outputs"]:
    rows = x.shape[0]
    # Room for twice an even share, since an expert that needs a second tile is read twice.
    tiles = Tiles.cut(sizes, rows, _tile_rows(min(2 * rows // sizes.size, rows)))
    parts = _multiply(x[tiles.rows], matrix, tiles.runs, tiles.filled, x.dtype, card)
    return functools.reduce(jnp.add, [part[tiles.slots] for part in parts]).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Blocking:
    """How a product is cut into blocks, and a block's work into the steps of its pipeline."""

    encoding: Encoding
    group: int
    """How many inputs share a scale, or 0 if a row has at most one scale."""
    strip: int
    """How many outputs a block computes."""
    depth: int
    """How many inputs a step takes."""
    steps: int
    """How many steps a block takes. Blocks split the inputs between them if they would not fill the card otherwise."""

    @property
    def columns(self) -> int:
        """How many stored elements of a row of weights a step takes."""
        return self.depth // unpack.PER_WORD.get(self.encoding, 1)

    @property
    def scales(self) -> int:
        """How many scales of a row of weights a step takes."""
        return self.depth // self.group if self.group else 1


def _blocking(matrix: Matrix, tiles: int, tile_rows: int, card: Card) -> _Blocking:
    outputs, inputs = matrix.shape[-2:]
    group = matrix.group if matrix.group < inputs else 0
    unit = max(group, 64)
    # Few rows leave registers and shared memory for deep steps. Many rows want a wide strip, to be read less often.
    has_few_rows = tile_rows <= 32
    strip = ROWS if has_few_rows or outputs <= ROWS else 2 * ROWS
    deepest = 256 if has_few_rows else unit
    depth = unit * largest_divisor(inputs // unit, at_most=deepest // unit)
    wanted = blocks_to_fill(card) // (tiles * pl.cdiv(outputs, strip))
    splits = largest_divisor(inputs // depth, at_most=min(wanted, MAX_SPLITS))
    return _Blocking(matrix.encoding, group, strip, depth, inputs // depth // splits)


def _multiply(tiles: Array, stack: Matrix, experts: Array, filled: Array, dtype: DTypeLike, card: Card) -> list[Array]:
    """Returns each split's partial product, as `[tiles * size, outputs]`. A tile with no rows filled gives zeros."""
    count, size, inputs = tiles.shape
    outputs = stack.shape[-2]
    blocking = _blocking(stack, count, size, card)
    splits, strips = inputs // blocking.depth // blocking.steps, pl.cdiv(outputs, blocking.strip)
    stage_bytes = size * blocking.depth * 2 + blocking.strip * blocking.columns * stack.values.dtype.itemsize
    stages = min(max(SHARED_BYTES // (stage_bytes + 1024), 2), MAX_STAGES, blocking.steps)
    products = plgpu.kernel(
        functools.partial(_kernel, blocking),
        out_type=jax.ShapeDtypeStruct(
            (splits, count, size, strips * blocking.strip), dtype if splits == 1 else jnp.float32
        ),
        scratch_types=(
            warpgroup.shared((stages, size, blocking.depth), jnp.bfloat16),
            warpgroup.shared((stages, blocking.strip, blocking.columns), stack.values.dtype),
            plgpu.SMEM((stages, blocking.scales, blocking.strip), stack.scales.dtype) if stack.tiled else None,
            plgpu.Barrier(num_arrivals=3 if stack.tiled else 2, num_barriers=stages),
        ),
        # Tiles of one expert are neighbours, and so meet in the L2 cache.
        grid=(splits, strips, count),
        grid_names=("split", "strip", "tile"),
        kernel_name=f"matmul_{stack.encoding}",
    )(_in_unpacking_order(blocking, tiles.astype(jnp.bfloat16), outputs), stack.values, stack.scales, experts, filled)
    return [part.reshape(count * size, -1)[:, :outputs] for part in products]


def _in_unpacking_order(blocking: _Blocking, tiles: Array, outputs: int) -> Array:
    """Reorders the inputs as unpacking yields the weights: the first of every word of a step, then the second."""
    per_word = blocking.depth // blocking.columns
    if per_word == 1:
        return tiles
    # To save a launch, this should fuse into what made the rows. XLA fuses only a transpose into a norm, and only a
    # gather into an activation. A map that narrows its rows usually follows an activation.
    count, size, inputs = tiles.shape
    if inputs <= outputs:
        return tiles.reshape(count, size, -1, blocking.columns, per_word).mT.reshape(tiles.shape)
    step, place = jnp.divmod(jnp.arange(inputs), blocking.depth)
    element, word = jnp.divmod(place, blocking.columns)
    return tiles.at[:, :, step * blocking.depth + word * per_word + element].get(mode="promise_in_bounds")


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
    """Does one block's work. The references up to `out` are in global memory, and those after it are shared."""
    split, tile = lax.axis_index("split"), lax.axis_index("tile")
    strip, expert = pl.ds(lax.axis_index("strip") * blocking.strip, blocking.strip), experts[tile]

    def fetch(step: Array, stage: Array) -> None:
        def window(width: int) -> pl.Slice:
            return pl.Slice((split * blocking.steps + step) * width, width)

        plgpu.copy_gmem_to_smem(all_rows.at[tile, :, window(blocking.depth)], rows.at[stage], arrived.at[stage])
        source = all_weights.at[expert, strip, window(blocking.columns)]
        plgpu.copy_gmem_to_smem(source, weights.at[stage], arrived.at[stage])
        if all_scales is not None and scales is not None:
            source = all_scales.at[expert, window(blocking.scales) if blocking.group else slice(None), strip]
            plgpu.copy_gmem_to_smem(source, scales.at[stage], arrived.at[stage])

    def visit(_: Array, stage: Array, total: Array) -> Array:
        left = weights.at[stage] if scales is None else _unpack(blocking, weights.at[stage], scales.at[stage])
        return warpgroup.multiply_add(total, left, rows.at[stage].transpose((1, 0)))

    steps = jnp.where(filled[tile] > 0, blocking.steps, 0)
    total = warpgroup.pipeline(steps, arrived, fetch, visit, warpgroup.full((blocking.strip, rows.shape[1]), 0))
    out.at[split, tile, :, strip].transpose((1, 0))[...] = plgpu.layout_cast(
        total.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED
    )


def _unpack(blocking: _Blocking, weights: Ref, scales: Ref) -> Array:
    """Returns one step's weights, rounded exactly as `Matrix.unpack` rounds them."""
    per_word, words_per_scale = unpack.PER_WORD[blocking.encoding], blocking.columns // blocking.scales
    columns = [unpack.scale(blocking.encoding, warpgroup.load(scales.at[i])) for i in range(blocking.scales)]
    pieces = [warpgroup.spread(column, max(words_per_scale, 8)) for column in columns]
    if words_per_scale < 8:  # Registers are laid out eight columns at a time, so two groups share a piece.
        is_first = warpgroup.iota((blocking.strip, 8), 1) < words_per_scale
        pieces = [jnp.where(is_first, *pair) for pair in zip(pieces[::2], pieces[1::2], strict=True)]
    scale = jnp.concatenate(pieces, axis=1)
    words = warpgroup.load(weights)
    unpacked = [unpack.value(blocking.encoding, words, index) * scale for index in range(per_word)]
    return jnp.concatenate([piece.astype(jnp.bfloat16) for piece in unpacked], axis=1)


def _tile_rows(rows: int) -> int:
    return min(max(pl.next_power_of_2(max(rows, 1)), 8), MAX_TILE_ROWS)


def _compact(array: Array) -> Array:
    """Lays an array out in row-major order, whether it is NumPy's or JAX's."""
    return array.reshape(-1).reshape(array.shape)
