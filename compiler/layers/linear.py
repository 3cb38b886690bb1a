"""A linear map: several roles fused into one product, with any adapters and any sum over devices."""

import itertools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.core.kernels.xla.linear import contract


class Linear(nnx.Module):
    """A map from `inputs` to all its parts, end to end. An `exact` one stays float32 and is never quantised."""

    def __init__(self, inputs: int, *parts: Part, bias: bool = False, input_units: int = 0, exact: bool = False):
        self.slot = Slot("exact" if exact else "linear", parts, inputs, input_units)
        self.matrix = Weight(self.slot)
        self.bias = Weight(Slot("bias", parts)) if bias else None

    def __call__(self, x: Float[Array, "tokens inputs"], step: StepContext) -> Float[Array, "tokens outputs"]:
        """The result is float32."""
        matrix = self.matrix.get_value()
        inputs = step.devices.inputs_of(matrix, x, is_split=self.slot.input_units > 0)
        y = step.devices.kernels.linear(inputs, matrix, step.batch.live)
        if self.slot.parts[0].role in step.adapters:
            y += jnp.concatenate([self._adapt(x, part, step) for part in self.slot.parts], axis=-1)
        if self.slot.input_units:
            y = step.devices.sum(y, "tp")
        return y if self.bias is None else y + self.bias.get_value()[None]

    def by_part(self, x: Float[Array, "tokens inputs"], step: StepContext) -> list[Float[Array, "tokens _part"]]:
        return split(self(x, step), self.slot.parts, step)

    def is_bare_product(self, step: StepContext) -> bool:
        """Whether nothing is added to the product: no bias, no adapter and no other device's share."""
        return self.bias is None and self.slot.parts[0].role not in step.adapters and not self.slot.input_units

    def _adapt(self, x: Float[Array, "tokens inputs"], part: Part, step: StepContext) -> Float[Array, "tokens outputs"]:
        """The LoRA update of one part. Every adapter is applied, and each token keeps the result of its own."""
        down, up = step.adapters[part.role]
        assert step.adapter_slots is not None
        low = contract("ti,sri->tsr", x.astype(jnp.float32), step.devices.share(down, 2, self.slot.input_units))
        is_chosen = step.adapter_slots[:, None] == jnp.arange(down.shape[0])[None, :]
        return contract("tsr,sor->to", jnp.where(is_chosen[..., None], low, 0), step.devices.share(up, 1, part.units))


def split(
    y: Float[Array, "tokens outputs"], parts: tuple[Part, ...], step: StepContext
) -> list[Float[Array, "tokens _part"]]:
    """Cut this device's share of a fused result into its parts."""
    sizes = [step.devices.size_here(part) for part in parts]
    return jnp.split(y, list(itertools.accumulate(sizes[:-1])), axis=-1)
