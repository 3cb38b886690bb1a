"""The stateful operations of recurrent mixers, over packed sequences. State is float32, one page a sequence."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.xla.blocks import for_each_block, set_rows
from tomlm.core.kernels.xla.linear import contract
from tomlm.core.kernels.xla.loops import loop

CHUNK = 64
"""Tokens whose recurrence is worked out together, as matrix products. A power of two."""
SHORT_CHUNK = 32
"""The same, where the decay differs within a head."""
DECODE_BLOCK = 32
"""How many of a mixed step's decoding sequences advance at once."""

States = Float[Array, "pages heads key_dim value_dim"]
Results = Float[Array, "tokens heads value_dim"]
Advanced = tuple[Array, Array]
"""Some tokens' results, and the state after them."""


class TokenInputs(NamedTuple):
    """What the recurrence is given for each token and head."""

    queries: Float[Array, "*tokens key_dim"]
    keys: Float[Array, "*tokens key_dim"]
    values: Float[Array, "*tokens value_dim"]
    log_decay: Float[Array, "..."]
    """One number, one for each key channel, or in the selective scan a step for each value channel."""
    strength: Float[Array, "*tokens"] | None


class PreparedChunk(NamedTuple):
    """All of one head's work on a chunk that does not depend on the state `S` with which a sequence enters it.

    The outputs are `local + queries @ S`. Token `i` writes `values[i] - erased[i] @ S` under `keys[i]`, which has
    decayed to the sequence's last token in the chunk, and `kept[i]` is what is left of `S` after it.
    """

    local: Float[Array, "*chunks size value_dim"]
    queries: Float[Array, "*chunks size key_dim"]
    keys: Float[Array, "*chunks size key_dim"]
    values: Float[Array, "*chunks size value_dim"]
    erased: Float[Array, "*chunks size key_dim"] | None
    kept: Float[Array, "*chunks size"]


def linear_recurrence(
    queries: Float[Array, "tokens heads key_dim"],
    keys: Float[Array, "tokens heads key_dim"],
    values: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"] | Float[Array, "tokens heads key_dim"],
    strength: Float[Array, "tokens heads"] | None,
    states: States,
    pages: Int[Array, " sequences"],
    batch: Batch,
) -> tuple[Results, States]:
    """For each token, `S = decay * S + outer(k, u)` and the result is `q @ S`.

    `u` is the value, or with a `strength` the delta rule's `strength * (value - k @ S)`, taken after the decay.
    """
    inputs = TokenInputs(queries, keys, values, log_decay, strength)
    if log_decay.ndim == 2:
        return _advance(inputs, states, pages, batch, lambda decay: decay[..., None, None], _advance_in_chunks)
    every_head = jax.vmap(_channel_decay_chunk, in_axes=(1, 0), out_axes=(1, 0))
    in_chunks = functools.partial(_advance_each_sequence, every_head)
    return _advance(inputs, states, pages, batch, lambda decay: decay[..., None], in_chunks)


def selective_scan(
    queries: Float[Array, "tokens heads key_dim"],
    keys: Float[Array, "tokens heads key_dim"],
    values: Float[Array, "tokens heads value_dim"],
    steps: Float[Array, "tokens heads value_dim"],
    rates: Float[Array, "heads key_dim value_dim"],
    states: States,
    pages: Int[Array, " sequences"],
    batch: Batch,
) -> tuple[Results, States]:
    """For each token, `S = exp(step * rates) * S + outer(k, v)` and the result is `q @ S`."""

    def spread(steps: Float[Array, "rows heads value_dim"]) -> Array:
        return steps[:, :, None, :] * rates[None]

    def compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    def scan_chunk(chunk: TokenInputs, state: Array) -> tuple[Array, Array]:
        written = chunk.keys[..., None] * chunk.values[..., None, :]
        kept, added = jax.lax.associative_scan(compose, (jnp.exp(spread(chunk.log_decay)), written))
        after_each = kept * state[None] + added
        return (chunk.queries[..., None] * after_each).sum(-2), after_each[-1]

    inputs = TokenInputs(queries, keys, values, steps, None)
    return _advance(inputs, states, pages, batch, spread, functools.partial(_advance_each_sequence, scan_chunk))


def _advance(
    inputs: TokenInputs,
    states: States,
    pages: Int[Array, " sequences"],
    batch: Batch,
    spread: Callable[[Array], Array],
    in_chunks: Callable[[TokenInputs, States, Array, Batch], tuple[Results, States]],
) -> tuple[Results, States]:
    """Run a step. `spread` gives some rows' `log_decay` the axes of their states."""

    def one_token(inputs: TokenInputs, states: States, pages: Array, is_first: Array, is_live: Array) -> Advanced:
        queries, keys, values, log_decay, strength = inputs
        state = jnp.where(is_first[:, None, None, None], 0, states[pages]) * jnp.exp(spread(log_decay))
        if strength is not None:
            values = strength[..., None] * (values - (keys[..., None] * state).sum(-2))
        state += keys[..., None] * values[..., None, :]
        return (queries[..., None] * state).sum(-2), set_rows(states, pages, is_live, state)

    if batch.decoding:
        return one_token(inputs, states, pages, batch.slots == 0, batch.is_live)
    out, states = in_chunks(inputs, states, pages, batch)

    # The chunks leave out the sequences that have one token in this step. Those advance a block at a time.
    is_single = jnp.diff(batch.offsets) == 1
    (singles,) = jnp.nonzero(is_single, size=is_single.size)

    def visit(
        _: Int[Array, ""], listed: Int[Array, " size"], inside: Bool[Array, " size"], carry: Advanced
    ) -> Advanced:
        out, states = carry
        rows = batch.offsets[singles[listed]]
        block = jax.tree.map(lambda array: array[rows], inputs)
        results, states = one_token(block, states, pages[singles[listed]], batch.slots[rows] == 0, inside)
        return set_rows(out, rows, inside, results), states

    one_run = jnp.array([0, is_single.sum()])
    return for_each_block(one_run, pages.size, min(DECODE_BLOCK, pages.size), visit, (out, states))


def _advance_each_sequence(
    advance_chunk: Callable[[TokenInputs, Array], Advanced],
    inputs: TokenInputs,
    states: States,
    pages: Int[Array, " sequences"],
    batch: Batch,
) -> tuple[Results, States]:
    """Advance the sequences that have two or more tokens, one chunk of one sequence at a time.

    This serves decays that differ within a head, whose temporaries are too large to make for all chunks at once.
    """

    def visit(sequence: Int[Array, ""], rows: Int[Array, " size"], inside: Array, carry: Advanced) -> Advanced:
        out, states = carry

        def rows_of(array: Array) -> Array:
            """A row of zeros leaves the state as it was."""
            return jnp.where(inside.reshape(-1, *[1] * (array.ndim - 1)), array[rows], 0)

        state = jnp.where(batch.slots[rows[0]] == 0, 0, states[pages[sequence]])
        results, state = advance_chunk(jax.tree.map(rows_of, inputs), state)
        return set_rows(out, rows, inside, results), states.at[pages[sequence]].set(state)

    size = min(SHORT_CHUNK, len(inputs.values))
    start = jnp.zeros_like(inputs.values), states
    return for_each_block(batch.offsets, len(inputs.values), size, visit, start, shortest=2)


def _channel_decay_chunk(inputs: TokenInputs, state: Float[Array, "key_dim value_dim"]) -> Advanced:
    """Advance one head through a chunk, with a decay for each key channel."""
    queries, keys, values, log_decay, strength = inputs
    sees = jnp.tri(len(keys), dtype=jnp.float32)
    # decay[i, j] is what is left at token i of token j's write. A quotient of two running products would overflow.
    after = jnp.tril(sees, -1)[:, :, None] * log_decay[:, None, :]
    decayed_keys = sees[:, :, None] * jnp.exp(contract("im,mjk->ijk", sees, after)) * keys[None]
    kept = jnp.exp(contract("im,mk->ik", sees, log_decay))

    if strength is not None:
        solve = _invert_unit_lower(strength[:, None] * contract("ik,ijk->ij", keys, decayed_keys)) * strength[None, :]
        values = contract("ij,jv->iv", solve, values - contract("ik,kv->iv", kept * keys, state))
    results = contract("ik,kv->iv", kept * queries, state)
    results += contract("ij,jv->iv", contract("ik,ijk->ij", queries, decayed_keys), values)
    return results, kept[-1][:, None] * state + contract("jk,jv->kv", decayed_keys[-1], values)


def _advance_in_chunks(
    inputs: TokenInputs, states: States, pages: Int[Array, " sequences"], batch: Batch
) -> tuple[Results, States]:
    """Advance the sequences that have two or more tokens, with one decay for each head.

    The packed tokens are cut into chunks wherever the sequences' edges fall, and all chunks are prepared at once. Only
    the state's pass is in order: a loop over spans, each the part of one sequence that lies in one chunk.
    """
    tokens, heads, value_dim = inputs.values.shape
    size = min(CHUNK, 1 << (tokens - 1).bit_length())

    def chunked(array: Array, padding: int = 0) -> Array:
        widths = [(0, -tokens % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=padding).reshape(-1, size, *array.shape[1:])

    owners = chunked(jnp.where(batch.is_live, batch.owners, -1), padding=-1)
    prepare_heads = jax.vmap(_prepare_chunk, in_axes=(1, None))
    chunks = jax.vmap(prepare_heads)(jax.tree.map(chunked, inputs), owners)

    starts, stops = batch.offsets[:-1], batch.offsets[1:]
    span_counts = jnp.where(stops - starts > 1, (stops - 1) // size - starts // size + 1, 0)
    span_ends, most_spans = jnp.cumsum(span_counts), len(owners) + pages.size - 1

    def pass_state(span: Int[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, states = carry
        sequence = jnp.sum(span_ends <= span)
        turn = span - span_ends[sequence] + span_counts[sequence]
        index = starts[sequence] // size + turn
        chunk = jax.tree.map(lambda array: array[index], chunks)
        inside = (owners[index] == sequence)[None, :, None]
        is_first = (turn == 0) & (batch.slots[starts[sequence]] == 0)
        state = jnp.where(is_first, 0, states[pages[sequence]])

        results = chunk.local + contract("hik,hkv->hiv", chunk.queries, state)
        written = chunk.values if chunk.erased is None else chunk.values - contract("hik,hkv->hiv", chunk.erased, state)
        last = jnp.minimum(stops[sequence] - index * size, size) - 1
        state = chunk.kept[:, last, None, None] * state
        state += contract("hik,hiv->hkv", chunk.keys, jnp.where(inside, written, 0))
        return out.at[index].set(jnp.where(inside, results, out[index])), states.at[pages[sequence]].set(state)

    out, states = loop(0, span_ends[-1], most_spans, pass_state, (jnp.zeros_like(chunks.local), states))
    return out.swapaxes(1, 2).reshape(-1, heads, value_dim)[:tokens], states


def _prepare_chunk(inputs: TokenInputs, owners: Int[Array, " size"]) -> PreparedChunk:
    """Prepare one head's chunk, in which tokens of different sequences do not see each other."""
    # Zero times NaN is NaN, so a broken token would reach other sequences through the products. It is taken out here,
    # and spoils its own sequence through `kept`.
    columns = jnp.column_stack(jax.tree.leaves(inputs))
    is_finite = jnp.isfinite(columns).all(axis=1)
    queries, keys, values, log_decay, strength = jax.tree.map(
        lambda array: jnp.where(is_finite.reshape(-1, *[1] * (array.ndim - 1)), array, 0), inputs
    )

    same_sequence = owners[:, None] == owners[None, :]
    sees = jnp.tril(same_sequence)
    # decay[i, j] is what is left at token i of token j's write. Summing each span by itself avoids cancellation.
    after = jnp.tril(jnp.broadcast_to(log_decay[:, None], sees.shape), -1)
    decay = jnp.where(sees, jnp.exp(contract("im,mj->ij", sees.astype(jnp.float32), after)), 0)
    kept = jnp.exp(jnp.where(sees, log_decay[None, :], 0).sum(axis=1))
    left_at_end = jnp.exp(jnp.where(same_sequence, after, 0).sum(axis=0))

    scores = contract("ik,jk->ij", queries, keys) * decay
    erased = None
    if strength is not None:
        # Each write corrects for those before it, which makes a triangular system.
        solve = _invert_unit_lower(strength[:, None] * contract("ik,jk->ij", keys, keys) * decay) * strength[None, :]
        values, erased = contract("ij,jv->iv", solve, values), contract("ij,jk->ik", solve, kept[:, None] * keys)

    kept = jnp.where((sees & ~is_finite[None, :]).any(axis=1), jnp.nan, kept)
    queries = kept[:, None] * queries
    if erased is not None:
        queries -= contract("ij,jk->ik", scores, erased)
    return PreparedChunk(
        contract("ij,jv->iv", scores, values), queries, left_at_end[:, None] * keys, values, erased, kept
    )


def _invert_unit_lower(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of the identity plus the part of `matrix` that is below the diagonal.

    Each round joins the inverses of neighbouring diagonal blocks into one of twice the size. Products stay in a CUDA
    graph, which `triangular_solve` does not, and unlike a power series they stay exact when keys are alike.
    """
    size = len(matrix)
    inverse = jnp.eye(size, dtype=matrix.dtype)
    for level in range((size - 1).bit_length()):
        block = jnp.arange(size) >> level
        is_corner = (block[:, None] == block[None, :] + 1) & (block[:, None] % 2 == 1)
        corners = jnp.where(is_corner, matrix, 0)
        if level > 0:  # Until then the inverse is the identity.
            corners = contract("ij,jk->ik", inverse, contract("ij,jk->ik", corners, inverse))
        inverse -= corners
    return inverse
