"""LoRA updates for the maps that are not a `Linear`: routed experts, and the maps up from an attention latent."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part
from tomlm.core.kernels.xla.linear import contract

ROWS_AT_A_TIME = 64
"""Each row gathers its own expert's factors, so few are done together."""


def expert_update(
    rows: Float[Array, "rows inputs"],
    tokens: Int[Array, " rows"],
    experts: Int[Array, " rows"],
    part: Part,
    input_units: int,
    count: int,
    step: StepContext,
) -> Float[Array, "rows outputs"]:
    """The update of one part, for rows that each belong to one of the step's tokens and one of `count` experts."""
    assert step.adapter_slots is not None
    down, up = step.adapters[part.role]
    slots, rank, _ = down.shape
    down = step.devices.share(down.reshape(slots, rank, count, -1), 3, input_units)
    up = step.devices.share(up.reshape(slots, count, -1, rank), 2, part.units)

    def update(row: tuple[Array, Array, Array]) -> Array:
        x, slot, expert = row
        low = contract("ri,i->r", down[slot, :, expert], x)
        return jnp.where(slot >= 0, contract("or,r->o", up[slot, expert], low), 0)

    each_row = (rows.astype(jnp.float32), step.adapter_slots[tokens], experts)
    updates: Array = jax.lax.map(update, each_row, batch_size=ROWS_AT_A_TIME)
    return updates


def latent_update(
    x: Float[Array, "tokens heads _inputs"], part: Part, step: StepContext, *, transposed: bool
) -> Float[Array, "tokens heads _outputs"]:
    """The update of a map from the latent to each head, or of its transpose, which takes a query into the latent."""
    assert step.adapter_slots is not None
    down, up = step.adapters[part.role]
    slots, rank, _ = down.shape
    up = step.devices.share(up, 1, part.units).reshape(slots, x.shape[1], -1, rank)
    is_chosen = (step.adapter_slots[:, None] == jnp.arange(slots)[None, :])[:, None, :, None]
    if transposed:
        low = contract("thd,shdr->thsr", x.astype(jnp.float32), up)
        return contract("thsr,srl->thl", jnp.where(is_chosen, low, 0), down)
    low = contract("thl,srl->thsr", x.astype(jnp.float32), down)
    return contract("thsr,shdr->thd", jnp.where(is_chosen, low, 0), up)
