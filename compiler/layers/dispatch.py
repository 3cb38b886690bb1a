"""Sort a step's rows by the expert that each has chosen, so that an expert map is one grouped product."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Weight

MOST_TO_COUNT = 256
"""Up to this many rows are ranked by counting, and more by sorting."""


class Dispatch:
    """One step's rows, sorted by expert. Each choice of each token is a row, and one of no expert gives zeros."""

    def __init__(self, chosen: Int[Array, "tokens active"], experts: int, step: StepContext) -> None:
        held = experts // step.devices.ep
        local = chosen - step.devices.index("ep") * held
        self._step = step
        self._is_ours = (local >= 0) & (local < held) & step.batch.is_live[:, None]
        self._local = jnp.where(self._is_ours, local, held).ravel()  # The rest sort last, where no expert reads them.
        self._ranks = sort_ranks(self._local)
        self._sizes = jnp.sum(self._local[None, :] == jnp.arange(held)[:, None], axis=1, dtype=jnp.int32)
        self.order = _invert(self._ranks)
        """The row at each place, once they are sorted."""

    def product(
        self, rows: Float[Array, "rows inputs"], matrix: Weight, bias: Weight | None, is_split: bool = False
    ) -> Float[Array, "rows outputs"]:
        """Apply each sorted row's expert. With `is_split`, each device holds some columns, and the caller sums."""
        devices = self._step.devices
        inputs = devices.inputs_of(matrix.get_value(), self._step.as_operand(rows), is_split)
        y = devices.kernels.grouped_linear(inputs, matrix.get_value(), self._sizes).astype(jnp.float32)
        if bias is None:
            return y
        share = 1 / devices.tp if is_split else 1.0
        biases: Array = bias.get_value().at[self._local[self.order]].get(mode="clip")
        return y + share * biases

    def unsort(self, rows: Float[Array, "rows width"]) -> Float[Array, "tokens active width"]:
        """Give sorted rows back to their tokens. Those of another device's experts are zeros."""
        return jnp.where(self._is_ours[..., None], rows[self._ranks].reshape(*self._is_ours.shape, -1), 0)


def sort_ranks(keys: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """Each key's place after a stable sort. Counting ranks a few keys in one launch, where sorting takes four."""
    if keys.size > MOST_TO_COUNT:
        return _invert(jnp.argsort(keys))
    distinct = keys * keys.size + jnp.arange(keys.size)
    return jnp.sum(distinct[None, :] < distinct[:, None], axis=1)


def _invert(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
