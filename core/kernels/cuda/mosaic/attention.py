"""Paged attention for Hopper: cuts a step into work for the kernel, and puts the results together again.

One kernel serves both phases. A block takes up to 64 rows of queries that share a KV head, which are some tokens of one
sequence times some heads of the group, and one split of the keys that they see.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.cuda.mosaic import attention_kernel as kernel
from tomlm.core.kernels.cuda.mosaic.attention_kernel import PAGE
from tomlm.core.kernels.cuda.mosaic.warpgroup import ROWS, blocks_to_fill, largest_divisor
from tomlm.core.kernels.cuda.splits import Splits, merge
from tomlm.core.kernels.cuda.tiles import Tiles
from tomlm.core.kernels.machine import Card
from tomlm.core.kernels.operands import AttentionShape, Batch

MAX_SHARED_BYTES = 224 * 1024


def obstacle(shape: AttentionShape) -> str | None:
    """Returns why the kernel does not cover this shape, or None if it does."""
    if shape.cache_dtype != "bfloat16":
        return f"the cache is {shape.cache_dtype}"
    if shape.key_dim % 64 or shape.value_dim % 64:
        return f"head sizes {shape.key_dim} and {shape.value_dim} are not both multiples of 64"
    if shape.bias_reach is not None:
        return "scores get a bias from a table"
    if shape.value_dim > shape.key_dim:
        return "values are wider than keys"
    if 2 * kernel.page_bytes(shape) + kernel.query_bytes(shape) > MAX_SHARED_BYTES:
        return f"two pages of head size {shape.key_dim} do not fit in shared memory"
    return None


@functools.partial(jax.jit, static_argnames=("shape", "card"))
def read(
    shape: AttentionShape,
    card: Card,
    queries: Float[Array, "tokens heads key_dim"],
    entries: Float[Array, "pages page kv_heads width"],
    table: Int[Array, "sequences table_width"],
    batch: Batch,
    sinks: Float[Array, " heads"] | None,
    slopes: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attends to a pool that already holds the step's own keys and values."""
    tokens = queries.shape[0]
    block_heads = largest_divisor(shape.heads // shape.kv_heads, at_most=ROWS)
    head_blocks = shape.heads // block_heads
    tile_tokens = 1 if batch.decoding else min(ROWS // block_heads, tokens)
    block_rows = tile_tokens * block_heads

    if batch.decoding:  # Each token is a tile, so nothing has to be gathered.
        rows = jnp.arange(tokens)
        tiles = Tiles(runs=rows, filled=batch.is_live.astype(jnp.int32), rows=rows[:, None], slots=rows)
        tiled_queries = queries
    else:
        tiles = Tiles.cut(jnp.diff(batch.offsets), tokens, tile_tokens)
        tiled_queries = queries[tiles.rows]
    tiled_queries = tiled_queries.reshape(-1, tile_tokens, head_blocks, block_heads, shape.key_dim).swapaxes(1, 2)
    tiled_queries = tiled_queries.reshape(-1, head_blocks, block_rows, shape.key_dim)

    slots = batch.slots[tiles.rows]
    starts, stops = shape.first_visible(slots), batch.last_visible[tiles.rows] + 1
    tile_stops = jnp.where(tiles.filled > 0, stops[:, -1], 0)
    wanted = pl.cdiv(blocks_to_fill(card), head_blocks * kernel.value_parts(shape))
    # Merging costs in proportion to the most splits that a tile may have, so a bucket with many tiles allows few.
    most = pl.cdiv(wanted * (8 if batch.decoding else 2), pl.cdiv(tokens, tile_tokens))
    splits = Splits.share(starts[:, 0], tile_stops, PAGE, wanted, min(most, wanted, table.shape[1]))

    row_slots = jnp.repeat(jnp.stack([starts, stops, slots], axis=1), block_heads, axis=2)
    if slopes is not None:
        slopes = _pad(jnp.tile(slopes.reshape(head_blocks, block_heads), tile_tokens), axis=1, size=ROWS)
    outputs, log_sums = kernel.launch(
        shape,
        kernel.AttentionOperands(
            queries=_pad(tiled_queries, axis=2, size=pl.cdiv(block_rows, 8) * 8),
            entries=entries.reshape(entries.shape[0] * PAGE, -1),
            table=table,
            splits=jnp.stack([splits.tiles, tiles.runs[splits.tiles], splits.starts, splits.stops], axis=1),
            row_slots=_pad(row_slots, axis=2, size=ROWS),
            slopes=slopes,
        ),
    )

    tile_of_token, place_in_tile = jnp.divmod(tiles.slots, tile_tokens)

    def by_token(results: Array) -> Array:
        """Turns `[splits, head_blocks, rows, ...]` into `[most splits, tokens, heads, ...]`."""
        rest = results.shape[3:]
        results = results[:, :, :block_rows].reshape(-1, head_blocks, tile_tokens, block_heads, *rest)
        taken = results[splits.of_tile[:, tile_of_token], :, place_in_tile[None, :]]
        return taken.reshape(-1, tokens, shape.heads, *rest)

    return merge(by_token(outputs), by_token(log_sums), splits.is_real[:, tile_of_token], sinks).astype(queries.dtype)


def _pad(array: Array, axis: int, size: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, padding)
