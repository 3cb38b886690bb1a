"""Paged attention for Hopper. One kernel serves both phases.

A block takes 64 rows of queries that share a key head (some tokens of one sequence, times the heads of the group) and
one split of the keys that they see.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.cuda.mosaic import common as mosaic
from tomlm.core.kernels.cuda.mosaic.common import ROWS, Ref, spread
from tomlm.core.kernels.cuda.splits import Splits, merge
from tomlm.core.kernels.cuda.tiles import Tiles
from tomlm.core.kernels.operands import AttentionShape, Batch
from tomlm.core.kernels.xla.attention import MASKED

PAGE = 64
LOG2_E = math.log2(math.e)
MAX_VALUE_COLUMNS = 256  # A wider sum does not fit a warpgroup's registers, so blocks share it out.
MAX_SHARED_BYTES = 224 * 1024


def obstacle(shape: AttentionShape) -> str | None:
    """Why the kernel does not cover this shape, if it does not."""
    if shape.cache_dtype != "bfloat16":
        return f"the cache is {shape.cache_dtype}"
    if shape.key_dim % 64 or shape.value_dim % 64:
        return f"head sizes {shape.key_dim} and {shape.value_dim} are not both multiples of 64"
    if shape.value_dim > shape.key_dim:
        return "values are wider than keys"
    if _page_bytes(shape) * 2 + ROWS * shape.key_dim * 2 > MAX_SHARED_BYTES:
        return f"two pages of head size {shape.key_dim} do not fit in shared memory"
    return None


@functools.partial(jax.jit, static_argnums=0)
def read(
    shape: AttentionShape,
    queries: Float[Array, "tokens heads key_dim"],
    entries: Float[Array, "pages page kv_heads width"],
    table: Int[Array, "sequences table_width"],
    batch: Batch,
    sinks: Float[Array, " heads"] | None,
    slopes: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    tokens = queries.shape[0]
    fold = mosaic.largest_divisor(shape.heads // shape.kv_heads, ROWS)
    folds = shape.heads // fold
    span = 1 if batch.decoding else min(ROWS // fold, tokens)
    if batch.decoding:
        rows = jnp.arange(tokens)
        tiles, tiled = Tiles(rows, batch.is_live.astype(jnp.int32), rows[:, None], rows), queries
    else:
        tiles = Tiles.cut(jnp.diff(batch.offsets), tokens, span)
        tiled = queries[tiles.rows]
    count, used = tiles.runs.size, span * fold
    tiled = tiled.reshape(count, span, folds, fold, -1).swapaxes(1, 2).reshape(count, folds, used, -1)
    stops = batch.positions[tiles.rows] + 1
    starts = shape.first_visible(stops - 1)

    wanted = -(-mosaic.BLOCKS_TO_FILL // (folds * shape.value_dim // _value_columns(shape)))
    # Merging costs in proportion to the most splits that a tile may have, so a bucket with many tiles allows few.
    most = -(-wanted * (8 if batch.decoding else 2) // -(-tokens // span))
    splits = Splits.share(
        starts[:, 0], jnp.where(tiles.filled > 0, stops[:, -1], 0), PAGE, wanted, min(most, wanted, table.shape[1])
    )
    mixed, log_sums = _launch(
        shape,
        _Operands(
            queries=_pad(tiled, 2, mosaic.round_up(used, 8)),
            entries=entries.reshape(entries.shape[0] * PAGE, -1),
            table=table,
            work=jnp.stack([splits.tiles, tiles.runs[splits.tiles], splits.starts, splits.stops], axis=1),
            sight=_pad(jnp.repeat(jnp.stack([starts, stops], axis=1), fold, axis=2), 2, ROWS),
            slopes=None if slopes is None else _pad(jnp.tile(slopes.reshape(folds, fold), span), 1, ROWS),
        ),
    )

    def by_token(results: Array) -> Array:
        """From `[splits, folds, rows]` to `[most, tokens, heads]`."""
        slots = results[:, :, :used].reshape(-1, folds, span, fold, *results.shape[3:])
        taken = slots[splits.of_tile[:, tiles.slots // span], :, tiles.slots % span]
        return taken.reshape(-1, tokens, shape.heads, *results.shape[3:])

    is_real = splits.is_real[:, tiles.slots // span]
    return merge(by_token(mixed), by_token(log_sums), is_real, sinks).astype(queries.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Operands:
    queries: Ref
    """[tiles, folds, rows, key_dim], where a fold is the heads that one block takes."""
    entries: Ref
    """[pages * PAGE, kv_heads * width]"""
    table: Ref
    work: Ref
    """[splits, 4]: the tile, its sequence, and the start and the stop of the split's keys."""
    sight: Ref
    """[tiles, 2, ROWS]: the start and the stop of the keys that each row sees."""
    slopes: Ref | None
    """[folds, ROWS]"""


def _launch(shape: AttentionShape, operands: _Operands) -> tuple[Array, Array]:
    """Each split's attention output, and the log of the sum that it was divided by. Empty splits write neither."""
    splits, (_, folds, rows, _) = operands.work.shape[0], operands.queries.shape
    columns = _value_columns(shape)
    slots = min(max((mosaic.SHARED_BYTES - ROWS * shape.key_dim * 2) // _page_bytes(shape), 2), 4)

    def kernel(given: _Operands, *refs: Ref) -> None:
        tile, sequence, start, stop = (given.work[lax.axis_index("split"), index] for index in range(4))
        pl.when(start < stop)(lambda: _attend(shape, tile, sequence, start, stop, given, *refs))

    mixed, log_sums = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((splits, folds, rows, shape.value_dim), jnp.bfloat16),
            jax.ShapeDtypeStruct((splits, folds, ROWS), jnp.float32),
        ),
        scratch_types=(
            mosaic.shared((ROWS, shape.key_dim), jnp.bfloat16),
            mosaic.shared((slots, PAGE, shape.key_dim), jnp.bfloat16),
            None if shape.latent else mosaic.shared((slots, PAGE, columns), jnp.bfloat16),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=1 if shape.latent else 2, num_barriers=slots),
        ),
        # Blocks that read the same pages are neighbours, and so meet in the L2 cache.
        grid=(splits, folds * (shape.value_dim // columns)),
        grid_names=("split", "piece"),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(operands)
    return mixed, log_sums


def _attend(
    shape: AttentionShape,
    tile: Array,
    sequence: Array,
    start: Array,
    stop: Array,
    given: _Operands,
    mixed_out: Ref,
    log_sums_out: Ref,
    queries: Ref,
    keys: Ref,
    values: Ref | None,
    queries_arrived: Ref,
    pages_arrived: Ref,
) -> None:
    _, folds, rows, _ = given.queries.shape
    columns = _value_columns(shape)
    split, piece = lax.axis_index("split"), lax.axis_index("piece")
    fold, part = lax.div(piece, shape.value_dim // columns), lax.rem(piece, shape.value_dim // columns)
    head_column = lax.div(fold, folds // shape.kv_heads) * (given.entries.shape[1] // shape.kv_heads)
    plgpu.copy_gmem_to_smem(given.queries.at[tile, fold], queries.at[:rows], queries_arrived)

    first_page = lax.div(start, PAGE)
    row_starts, row_stops = (mosaic.load(given.sight.at[tile, index]) for index in range(2))
    slopes = None if given.slopes is None else mosaic.load(given.slopes.at[fold])

    def fetch(step: Array, slot: Array) -> None:
        page = pl.ds(given.table[sequence, lax.rem(first_page + step, given.table.shape[1])] * PAGE, PAGE)
        source = given.entries.at[page, pl.ds(head_column, shape.key_dim)]
        plgpu.copy_gmem_to_smem(source, keys.at[slot], pages_arrived.at[slot])
        if values is not None:
            source = given.entries.at[page, pl.ds(head_column + shape.key_dim + part * columns, columns)]
            plgpu.copy_gmem_to_smem(source, values.at[slot], pages_arrived.at[slot])

    def visit(step: Array, slot: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mixed, top, total = carry
        origin = (first_page + step) * PAGE
        page_values = keys.at[slot, :, pl.ds(part * columns, columns)] if values is None else values.at[slot]
        pl.when((origin < start) | (origin + PAGE > stop))(lambda: _clear(page_values, start - origin, stop - origin))

        scores = mosaic.multiply_add(mosaic.full((ROWS, PAGE), 0), queries, keys.at[slot].transpose((1, 0)))
        scores = _scale(shape, scores)
        key = mosaic.iota((ROWS, PAGE), 1)
        ahead = key - spread(row_stops - 1 - origin, PAGE)
        if slopes is not None:
            scores += spread(slopes * LOG2_E, PAGE) * ahead.astype(jnp.float32)
        scores = jnp.where((ahead <= 0) & (key >= spread(row_starts - origin, PAGE)), scores, MASKED)

        new_top = jnp.maximum(top, scores.max(1))
        weights, decay = jnp.exp2(scores - spread(new_top, PAGE)), jnp.exp2(top - new_top)
        total = total * decay + weights.sum(1)
        mixed = mosaic.multiply_add(mixed * spread(decay, columns), weights.astype(jnp.bfloat16), page_values)
        return mixed, new_top, total

    # A row that sees no key keeps a log-sum near MASKED, and so counts for nothing when the splits are merged.
    empty = mosaic.full((ROWS, columns), 0), mosaic.full((ROWS,), MASKED), mosaic.full((ROWS,), 1)
    plgpu.barrier_wait(queries_arrived)
    steps = lax.div(stop + PAGE - 1, PAGE) - first_page
    mixed, top, total = mosaic.pipeline(steps, pages_arrived, fetch, visit, empty)

    @pl.when(part == 0)
    def store_log_sums() -> None:
        log_sums_out[split, fold] = (top + jnp.log2(total)) / LOG2_E

    queries[:, :columns] = (mixed * spread(1 / total, columns)).astype(jnp.bfloat16)
    plgpu.commit_smem()
    for row in range(0, rows, 8):  # A copy's source must be contiguous, and eight rows are.
        target = mixed_out.at[split, fold, row : row + 8, pl.ds(part * columns, columns)]
        plgpu.copy_smem_to_gmem(queries.at[row : row + 8, :columns], target)
    plgpu.wait_smem_to_gmem(0)


def _scale(shape: AttentionShape, products: Array) -> Array:
    """Scores in base 2."""
    if shape.cap is None:
        return products * (shape.scale * LOG2_E)
    # The hardware's tanh has only 11 bits, which the cap would magnify.
    tanh = 1 - 2 / (jnp.exp2(products * (2 * LOG2_E * shape.scale / shape.cap)) + 1)
    return tanh * (shape.cap * LOG2_E)


def _clear(page: Ref, start: Array, stop: Array) -> None:
    """Zero the slots outside `start:stop`. They may hold NaN, which a zero weight would not cancel."""
    slot = mosaic.iota((PAGE, 64), 0)
    for column in range(0, page.shape[1], 64):
        piece = page.at[:, column : column + 64]
        piece[...] = jnp.where((slot >= start) & (slot < stop), piece[...], 0)
    plgpu.commit_smem()


def _value_columns(shape: AttentionShape) -> int:
    return 64 * mosaic.largest_divisor(shape.value_dim // 64, MAX_VALUE_COLUMNS // 64)


def _page_bytes(shape: AttentionShape) -> int:
    return PAGE * (shape.key_dim + (0 if shape.latent else _value_columns(shape))) * 2


def _pad(array: Array, axis: int, size: int) -> Array:
    return jnp.pad(array, [(0, size - length if index == axis else 0) for index, length in enumerate(array.shape)])
