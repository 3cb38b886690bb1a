"""Norms, always computed in float32."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.base import Norm
from tomlm.core.kernels.backends import XLA
from tomlm.core.kernels.xla import norm as xla_norm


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
        gain, bias = (None if weight is None else weight.get_value() for weight in (self.gain, self.bias))
        if gain is not None and self.plan.gain == "one_plus":
            gain = 1 + gain
        norm = step.devices.kernels.norm
        if runs.shape[-1] < self.span:
            norm = functools.partial(xla_norm.norm, mean=functools.partial(self._shared_means, step))
        return norm(runs, self.plan.eps, self.plan.type == "layer", gain, bias).reshape(x.shape)

    def once(self, x: Float[Array, "tokens *width"], step: StepContext) -> Float[Array, "tokens *width"]:
        """Apply the norm so that XLA:CPU can't fuse it into what reads it. With no C++ kernel, that takes a `cond`.

        XLA would work out a norm of the residual stream again inside each later norm, at a cost that grows with
        the square of the depth. And it would not vectorise a loop that norms each head and then joins the heads.
        """
        is_xla_on_host = step.devices.profile.is_host and step.devices.kernels.norm_verdict().backend == XLA.name
        if self.plan is None or step.batch.decoding or not is_xla_on_host:
            return self(x, step)
        normed: Array = jax.lax.cond(step.batch.live > 0, lambda: self(x, step), lambda: x.astype(jnp.float32))
        return normed

    def _shared_means(self, step: StepContext, pieces: Float[Array, "tokens 1 piece"]) -> Float[Array, "tokens 1 1"]:
        """The mean of a run that is sharded over neighbouring devices."""
        sharing = step.devices.tp * self.span // self.size
        means = jax.lax.all_gather(xla_norm.run_means(pieces), "tp")
        return jax.lax.dynamic_slice_in_dim(means, step.devices.index("tp") // sharing * sharing, sharing).mean(0)
