"""Choose the keys that each query attends to."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.sparse.pages import PagedRows
from tomlm.core.kernels.sparse.tiles import PairFunction, PairTiling, QueryBlock, map_pairs, map_query_blocks


class Shortlist(NamedTuple):
    """The best candidates so far, and then empty places, whose score is -infinity. Their order is the kernel's own."""

    scores: Float[Array, "*rows count"]
    numbers: Int[Array, "*rows count"]


KeepBest = Callable[[Shortlist, Float[Array, "*rows offered"], Int[Array, ""]], Shortlist]


@dataclasses.dataclass(frozen=True)
class KeyChoice:
    count: int
    """How many keys, or blocks, a query takes."""
    heads: int = 1
    """How many scores a pair has. Each makes a choice of its own."""
    every: int = 1
    """There is one key for each group of this many tokens, in the slot of the group's last."""
    block: int = 1
    """Take runs of this many tokens, each scored by its best key. Above 1, it is a multiple of `every`."""
    open_score: float = -math.inf
    """The score of the first group that has not yet closed."""


class Indexer(NamedTuple):
    """The usual score of a key: the sum over some heads of `weight * relu(query @ key)`."""

    queries: Float[Array, "tokens heads width"]
    weights: Float[Array, "tokens heads"]
    keys: PagedRows
    """Rows of `[width]`."""


def select_keys(
    selection: KeyChoice, score: PairFunction, batch: Batch, tiling: PairTiling, keep_best: KeepBest
) -> Int[Array, "tokens heads count block"]:
    """The slots of each query's best visible keys, in no set order, and then -1 for any places left.

    Of equal scores the earlier wins. A score of -infinity or NaN is never taken.
    """
    count, heads, every, block = selection.count, selection.heads, selection.every, selection.block
    keys_in_block = max(block // every, 1)
    candidates = -(-tiling.scored_keys // keys_in_block)
    tile_keys = candidates * keys_in_block

    def choose(queries: QueryBlock) -> Int[Array, "rows heads count block"]:
        rows, slots = queries.rows.size, batch.slots[queries.rows]
        closed = ((slots + 1) // every)[:, None, None]

        def visit(tile: Int[Array, ""], best: Shortlist) -> Shortlist:
            keys = tile * tile_keys + jnp.arange(tile_keys)
            key_slots = jnp.broadcast_to(keys * every + every - 1, (queries.sequences.size, tile_keys))
            scores = jax.lax.stop_gradient(map_pairs(score, queries, key_slots))
            scores = scores.reshape(rows, tile_keys, heads).swapaxes(1, 2)
            unseen = jnp.where(keys[None, None] == closed, selection.open_score, -jnp.inf)
            scores = jnp.where(keys[None, None] < closed, scores, unseen)
            return keep_best(best, scores.reshape(rows, heads, candidates, keys_in_block).max(-1), tile * candidates)

        empty = Shortlist(jnp.full((rows, heads, count), -jnp.inf), jnp.zeros((rows, heads, count), jnp.int32))
        last_key = closed.max() - int(selection.open_score == -math.inf)
        best: Shortlist = jax.lax.fori_loop(0, last_key // tile_keys + 1, visit, empty)
        return chosen_slots(selection, best, slots)

    nothing = jnp.full((batch.slots.size, heads, count, block), -1, jnp.int32)
    return map_query_blocks(choose, nothing, batch, tiling, share_keys=True)


def chosen_slots(
    selection: KeyChoice, best: Shortlist, query_slots: Int[Array, " rows"]
) -> Int[Array, "rows heads count block"]:
    """The slots that the candidates of finished shortlists stand for, and -1 for the empty places."""
    numbers, is_taken = best.numbers[..., None], best.scores[..., None] > -jnp.inf
    if selection.block == 1:
        return jnp.where(is_taken, (numbers + 1) * selection.every - 1, -1)
    chosen = numbers * selection.block + jnp.arange(selection.block)[None, None, None]
    return jnp.where(is_taken & (chosen <= query_slots[:, None, None, None]), chosen, -1)
