"""The last few tokens' values, which each sequence keeps in a ring: slot `p` is in row `p % rows` of its page."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.operands import Batch


def look_back(
    x: Float[Array, "tokens channels"],
    lags: Sequence[int],
    fill: float,
    tails: Float[Array, "pages rows channels"],
    pages: Int[Array, " sequences"],
    batch: Batch,
) -> tuple[Float[Array, "tokens lags channels"], Float[Array, "pages rows channels"]]:
    """Each token's `x` from so many tokens ago, and the pool of each sequence's latest values after the step."""
    tokens, reach, ring_rows = x.shape[0], max(*lags, 1), tails.shape[1]
    slots = (batch.lengths - jnp.diff(batch.offsets))[:, None] + jnp.arange(-reach, 0)[None]
    before = jnp.where((slots >= 0)[:, :, None], tails[pages[:, None], slots % ring_rows], fill)
    # A GPU would otherwise fuse this read into the results' readers, and copy the whole pool to keep it for them.
    known = jax.lax.optimization_barrier(jnp.concatenate([x, before.reshape(-1, x.shape[1])]))

    # Place 0 is a sequence's first row in this step, and negative places reach into its tail.
    rows = jnp.arange(tokens)[:, None] - jnp.array([lags])
    places = rows - batch.offsets[batch.owners][:, None]
    rows = jnp.where(places >= 0, rows, tokens + (batch.owners[:, None] + 1) * reach + places)
    earlier = known.at[rows].get(mode="clip")

    is_kept = batch.is_live & (batch.slots >= batch.lengths[batch.owners] - ring_rows)
    written = jnp.where(is_kept, pages[batch.owners], tails.shape[0]), batch.slots % ring_rows
    # These are rows of `x`. Taken from `known`, they show XLA that the pool is read first, so it is written in place.
    latest = known[jnp.where(is_kept, jnp.arange(tokens), 0)]
    return earlier, tails.at[written].set(latest, mode="drop")
