"""Norms, always computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.base import Norm


class NormModule(nnx.Module):
    """A norm over each run of `span` elements, and then a gain of `size` elements, which is repeated to fit.

    With no plan, it changes nothing. `units` is set where devices share the gain out.
    """

    def __init__(self, plan: Norm | None, role: str, size: int, *, span: int | None = None, units: int = 0):
        self.plan, self.size, self.span, self.units = plan, size, span or size, units
        self.gain = vector(role, size, units) if plan and plan.gain != "none" else None
        self.bias = Weight(Slot("bias", (Part(role, size, units),))) if plan and plan.bias else None

    def __call__(self, x: Float[Array, "tokens *width"], step: StepContext) -> Float[Array, "tokens *width"]:
        if self.plan is None:
            return x
        tokens = x.shape[0]
        runs = x.astype(jnp.float32).reshape(tokens, -1, min(self.span, x.size // tokens))

        def mean(values: Array) -> Array:
            local = values.mean(-1, keepdims=True)
            if runs.shape[-1] == self.span:
                return local
            # The run is sharded over neighbouring devices.
            sharing = step.devices.tp * self.span // self.size
            means = jax.lax.all_gather(local, "tp")
            return jax.lax.dynamic_slice_in_dim(means, step.devices.index("tp") // sharing * sharing, sharing).mean(0)

        if self.plan.type == "layer":
            runs -= mean(runs)
        y = runs * jax.lax.rsqrt(mean(jnp.square(runs)) + self.plan.eps)
        if self.gain is not None:
            gain = self.gain.get_value()[None]
            y = y.reshape(-1, gain.size) * (1 + gain if self.plan.gain == "one_plus" else gain)
        if self.bias is not None:
            bias = self.bias.get_value()[None]
            y = y.reshape(-1, bias.size) + bias
        return y.reshape(x.shape)

    def once(self, x: Float[Array, "tokens *width"], step: StepContext) -> Float[Array, "tokens *width"]:
        """Apply the norm inside a `cond`, which alone keeps XLA:CPU from fusing it into what reads it.

        XLA would work out a norm of the residual stream again inside each later norm, at a cost that grows with
        the square of the depth. And it would not vectorise a loop that norms each head and then joins the heads.
        """
        if self.plan is None or step.batch.decoding or not step.devices.profile.is_host:
            return self(x, step)
        normed: Array = jax.lax.cond(step.batch.live > 0, lambda: self(x, step), lambda: x.astype(jnp.float32))
        return normed
