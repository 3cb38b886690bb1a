"""Paged attention for every card from Ampere on, in two launches.

The tokens of each sequence are cut into tiles, and the keys that a tile sees are cut into splits when the card would
otherwise have idle cores. One kernel gives each token a partial result for each split, and a second merges them.
The list of that work depends on the step and the layer's shape alone, so XLA computes it once for all like layers.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import triton
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.cuda.splits import Splits
from tomlm.core.kernels.cuda.tiles import Tiles
from tomlm.core.kernels.cuda.triton.attention_blocks import AttentionBlocks, block_side
from tomlm.core.kernels.cuda.triton.attention_kernels import merge_splits, paged_attention
from tomlm.core.kernels.cuda.triton.launch import launch
from tomlm.core.kernels.machine import Card
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias

MAX_KEY_DIM, MAX_VALUE_DIM = 576, 512
MERGED_AT_ONCE = 4096
"""The elements that a program of the merge loads in one step: 64 bytes for each thread."""


def obstacle(shape: AttentionShape, card: Card) -> str | None:
    """Says why the kernel does not cover this shape on this card, if it does not."""
    if card.capability < (8, 0):
        return "the card is older than Ampere"
    if shape.cache_dtype == "float32":
        return "the cache is float32"
    if shape.key_dim > MAX_KEY_DIM or shape.value_dim > MAX_VALUE_DIM:
        return f"head sizes {shape.key_dim} and {shape.value_dim} are not within {MAX_KEY_DIM} and {MAX_VALUE_DIM}"
    return None


@functools.partial(jax.jit, static_argnums=(0, 1))
def read(
    shape: AttentionShape,
    card: Card,
    queries: Float[Array, "tokens heads key_dim"],
    pool: Pool,
    table: Int[Array, "sequences width"],
    batch: Batch,
    sinks: Float[Array, " heads"] | None,
    position_bias: PositionBias | None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attends to a pool that is laid out as the XLA twin's. The queries are bfloat16."""
    blocks, page_size = AttentionBlocks.choose(shape, card, batch.decoding), pool[0].shape[1]
    schedule = _Schedule.of(shape, card, blocks, page_size, batch)
    partials, log_sums = launch(
        paged_attention,
        card,
        (shape.kv_heads * blocks.folds, schedule.work.shape[0]),
        [
            jax.ShapeDtypeStruct((schedule.most_partials, shape.heads, shape.value_dim), queries.dtype),
            jax.ShapeDtypeStruct((schedule.most_partials, shape.heads), jnp.float32),
        ],
        warps=blocks.warps,
        stages=blocks.stages,
        queries=queries,
        entries=pool[0],
        scales=pool[1] if shape.cache_dtype == "int8" else None,
        table=table,
        table_width=table.shape[1],
        work=schedule.work,
        first_visible=None if shape.window is None else shape.first_visible(batch.slots),
        last_visible=batch.last_visible,
        slots=batch.slots if position_bias is not None else None,
        position_bias=position_bias,
        first_partial=schedule.first_partial,
        shape=shape,
        blocks=blocks,
        page_size=page_size,
    )
    return _merge(shape, card, partials, log_sums, schedule, sinks)


def _merge(
    shape: AttentionShape,
    card: Card,
    partials: Float[Array, "partials heads value_dim"],
    log_sums: Float[Array, "partials heads"],
    schedule: "_Schedule",
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    tokens, columns = schedule.partial_counts.size, block_side(shape.value_dim)
    # Few tokens have many splits each, and many tokens have few. So a program takes more heads as tokens grow.
    at_once = MERGED_AT_ONCE // columns
    share = min(-(-tokens * shape.heads // (4 * card.cores)), shape.heads)
    heads_at_once = min(triton.next_power_of_2(share), at_once)
    (out,) = launch(
        merge_splits,
        card,
        (tokens, -(-shape.heads // heads_at_once)),
        [jax.ShapeDtypeStruct((tokens, shape.heads, shape.value_dim), partials.dtype)],
        warps=4,
        stages=1,
        partials=partials,
        log_sums=log_sums,
        first_partial=schedule.first_partial,
        partial_counts=schedule.partial_counts,
        sinks=sinks,
        shape=shape,
        splits_at_once=at_once // heads_at_once,
        heads_at_once=heads_at_once,
        columns=columns,
    )
    return out


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """What each program of the first kernel does, and where the partial results go."""

    work: Int[Array, "splits 6"]
    """A split's sequence, its first token, its count of tokens, its keys' start and stop, and its place in its tile."""
    first_partial: Int[Array, " tokens"]
    partial_counts: Int[Array, " tokens"]
    """A token's partial results are neighbours, one for each split of its tile. Padding has none."""
    most_partials: int

    @classmethod
    def of(
        cls, shape: AttentionShape, card: Card, blocks: AttentionBlocks, page_size: int, batch: Batch
    ) -> "_Schedule":
        tokens = batch.slots.size
        if batch.decoding:
            span, rows = 1, jnp.arange(tokens)
            tiles = Tiles(rows, batch.is_live.astype(jnp.int32), rows[:, None], rows)
        else:
            span = min(blocks.tokens, tokens)
            tiles = Tiles.cut(jnp.diff(batch.offsets), tokens, span)
        first_tokens = tiles.rows[:, 0]
        starts = shape.first_visible(batch.slots[first_tokens])
        stops = jnp.where(tiles.filled > 0, batch.last_visible[first_tokens + tiles.filled - 1] + 1, 0)

        # Several programs for each core even out the load. A full tile costs more to split than a decoding row does.
        programs = card.cores * (4 if batch.decoding else 2)
        wanted = -(-programs // (shape.kv_heads * blocks.folds))
        splits = Splits.share(starts, stops, page_size, wanted, most=min(wanted, card.cores))
        of_tiles = [column[splits.tiles] for column in (tiles.runs, first_tokens, tiles.filled)]
        work = jnp.stack([*of_tiles, splits.starts, splits.stops, splits.turns], axis=1)

        partial_counts = jnp.where(batch.is_live, splits.counts[tiles.slots // span], 0)
        return cls(work, jnp.cumsum(partial_counts) - partial_counts, partial_counts, tokens + wanted * span)
