"""Work on pairs of a query and a key goes tile by tile, so that scratch does not grow with the context."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.profile import profile_of
from tomlm.core.kernels.xla.blocks import Carry, for_each_block, set_rows


@dataclasses.dataclass(frozen=True)
class PairTiling:
    """The most that one tile holds."""

    shared_rows: int
    """Queries of one sequence, which read the same keys."""
    separate_rows: int
    """Queries that each read keys of their own."""
    scored_keys: int
    read_keys: int


HOST_TILING = PairTiling(shared_rows=64, separate_rows=1, scored_keys=2048, read_keys=256)
GPU_TILING = PairTiling(shared_rows=256, separate_rows=64, scored_keys=4096, read_keys=1024)


def tiling_for(platform: str) -> PairTiling:
    return HOST_TILING if profile_of(platform).is_host else GPU_TILING


class QueryBlock(NamedTuple):
    """Some rows of a step. `sequences` has one element if they share their keys, and otherwise one for each row."""

    rows: Int[Array, " size"]
    sequences: Int[Array, " _shared"]


PairFunction = Callable[[Int[Array, ""], Int[Array, ""], Int[Array, ""]], Array]
"""A function of one query and one key, such as an indexer's score. It is given the query's row in the step, their
sequence, and the key's slot."""


def map_pairs(function: PairFunction, block: QueryBlock, slots: Int[Array, "_shared keys"]) -> Array:
    """The results by row and then by key. Keys that the rows share are read once, for one matrix product."""
    over_keys = jax.vmap(function, in_axes=(None, None, 0))
    if len(slots) == 1:
        return jax.vmap(over_keys, in_axes=(0, None, None))(block.rows, block.sequences[0], slots[0])
    return jax.vmap(over_keys)(block.rows, block.sequences, slots)


def map_query_blocks(
    function: Callable[[QueryBlock], Carry], padding: Carry, batch: Batch, tiling: PairTiling, share_keys: bool
) -> Carry:
    """Call `function` on blocks of the step's live rows, and put its results in their rows of `padding`.

    With `share_keys`, a block holds rows of one sequence, unless they are the only rows of theirs.
    """

    def store(block: QueryBlock, inside: Bool[Array, " size"], out: Carry) -> Carry:
        stored: Carry = jax.tree.map(lambda old, new: set_rows(old, block.rows, inside, new), out, function(block))
        return stored

    def visit_sequence(sequence: Int[Array, ""], rows: Int[Array, " size"], inside: Array, out: Carry) -> Carry:
        return store(QueryBlock(rows, sequence[None]), inside, out)

    def visit_separate(_: Int[Array, ""], listed: Int[Array, " size"], inside: Array, out: Carry) -> Carry:
        rows = separate[listed]
        return store(QueryBlock(rows, batch.owners[rows]), inside, out)

    tokens, out = batch.slots.size, padding
    separate, count = jnp.arange(tokens), batch.live
    if share_keys and not batch.decoding:
        size = min(tiling.shared_rows, tokens)
        if batch.lengths.size == 1:  # A second loop would only add to the time to compile.
            return for_each_block(batch.offsets, tokens, size, visit_sequence, out)
        out = for_each_block(batch.offsets, tokens, size, visit_sequence, out, shortest=2)
        is_single = jnp.diff(batch.offsets) == 1
        separate, count = batch.offsets[jnp.nonzero(is_single, size=is_single.size)[0]], is_single.sum()
    size = min(tiling.separate_rows, separate.size)
    return for_each_block(jnp.array([0, count]), separate.size, size, visit_separate, out)
