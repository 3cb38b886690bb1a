"""Pages that last for one step, for sequences that are whole in it."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from tomlm.core.kernels.operands import Batch


def pages_for_step(batch: Batch, page_size: int) -> tuple[int, Int[Array, "sequences width"]]:
    """How many pages hold the step's tokens, however they fall into sequences, and a block table over those pages."""
    tokens = batch.slots.size
    pages = (tokens + batch.lengths.size * (page_size - 1)) // page_size
    counts = -(-jnp.diff(batch.offsets) // page_size)
    firsts = jnp.cumsum(counts) - counts
    return pages, jnp.minimum(firsts[:, None] + jnp.arange(-(-tokens // page_size))[None, :], pages - 1)
