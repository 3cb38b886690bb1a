"""The two stateful operations of recurrent mixers, over packed sequences. State is float32, one page a sequence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.xla.blocks import for_each_block, set_rows
from tomlm.core.kernels.xla.linear import contract

CHUNK = 32


def causal_conv(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    tails: Float[Array, "pages kept channels"],
    pages: Int[Array, " sequences"],
    batch: Batch,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "pages kept channels"]]:
    """A depthwise convolution. `tails` holds each sequence's last `taps - 1` inputs."""
    tokens, kept = x.shape[0], tails.shape[1]
    starts, counts = batch.offsets[:-1], jnp.diff(batch.offsets)
    before = jnp.where((batch.lengths > counts)[:, None, None], tails[pages], 0)
    history = jnp.concatenate([x, before.reshape(-1, x.shape[1])])

    def inputs(sequences: Array, indices: Array) -> Array:
        """Index 0 is a sequence's first row in this step, and negative ones reach into its tail."""
        rows = jnp.where(indices >= 0, starts[sequences] + indices, tokens + (sequences + 1) * kept + indices)
        return history.at[rows].get(mode="clip")

    lags = jnp.arange(-kept, 1)[None, :]
    windows = inputs(batch.owners[:, None], (jnp.arange(tokens) - starts[batch.owners])[:, None] + lags)
    latest = inputs(jnp.arange(pages.size)[:, None], counts[:, None] + lags[:, :-1])
    return (windows * weight.T[None]).sum(1), set_rows(tails, pages, counts > 0, latest)


def linear_recurrence(
    queries: Float[Array, "tokens heads key_dim"],
    keys: Float[Array, "tokens heads key_dim"],
    values: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"],
    strength: Float[Array, "tokens heads"] | None,
    states: Float[Array, "pages heads key_dim value_dim"],
    pages: Int[Array, " sequences"],
    batch: Batch,
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "pages heads key_dim value_dim"]]:
    """For each token, `S = decay * S + outer(k, u)` and the result is `q @ S`.

    `u` is the value, or with a `strength` the delta rule's `strength * (value - k @ S)`, taken after the decay.
    """
    if batch.decoding:
        state = jnp.where((batch.slots > 0)[:, None, None, None], states[pages], 0)
        state *= jnp.exp(log_decay)[..., None, None]
        if strength is not None:
            values = strength[..., None] * (values - (keys[..., None] * state).sum(-2))
        state += keys[..., None] * values[..., None, :]
        return (queries[..., None] * state).sum(-2), set_rows(states, pages, batch.is_live, state)

    def visit(
        sequence: Int[Array, ""], rows: Int[Array, " size"], inside: Bool[Array, " size"], carry: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        def take(array: Array) -> Array:  # Zeros leave the state as it is.
            return jnp.where(inside.reshape(-1, *[1] * (array.ndim - 1)), array[rows], 0).swapaxes(0, 1)

        out, states = carry
        state = jnp.where(batch.slots[rows[0]] > 0, states[pages[sequence]], 0)
        strengths = None if strength is None else take(strength)
        result, state = jax.vmap(_chunk)(take(queries), take(keys), take(values), take(log_decay), strengths, state)
        return set_rows(out, rows, inside, result.swapaxes(0, 1)), states.at[pages[sequence]].set(state)

    return for_each_block(batch.offsets, min(CHUNK, values.shape[0]), visit, (jnp.zeros_like(values), states))


def _chunk(
    queries: Float[Array, "size key_dim"],
    keys: Float[Array, "size key_dim"],
    values: Float[Array, "size value_dim"],
    log_decay: Float[Array, " size"],
    strength: Float[Array, " size"] | None,
    state: Float[Array, "key_dim value_dim"],
) -> tuple[Float[Array, "size value_dim"], Float[Array, "key_dim value_dim"]]:
    """One head's recurrence over a whole chunk, as matrix products."""
    # decay[i, j] is what is left at token i of token j's write. Summing each span by itself avoids cancellation.
    spans = jnp.cumsum(jnp.tril(jnp.broadcast_to(log_decay[:, None], (log_decay.size,) * 2), -1), axis=0)
    decay, state_decay = jnp.tril(jnp.exp(spans)), jnp.exp(jnp.cumsum(log_decay))[:, None]
    if strength is not None:
        # Each write corrects for those before it, which makes a triangular system.
        overlap = strength[:, None] * contract("ik,jk->ij", keys, keys) * decay
        wanted = strength[:, None] * (values - state_decay * contract("ik,kv->iv", keys, state))
        values = jax.lax.linalg.triangular_solve(overlap, wanted, left_side=True, lower=True, unit_diagonal=True)
    within = contract("ij,jv->iv", contract("ik,jk->ij", queries, keys) * decay, values)
    result = state_decay * contract("ik,kv->iv", queries, state) + within
    return result, state_decay[-1:] * state + contract("jk,jv->kv", keys * decay[-1][:, None], values)
