"""A mixture of experts, whose work follows the experts that are chosen.

Every device sees every token and runs the experts that it holds, so no routing, however skewed, can drop a token.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchModule, Inputs
from tomlm.compiler.layers.ffn import Activation, MlpModule
from tomlm.compiler.layers.linear import Linear, split
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.step import Step
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.ffn import Moe
from tomlm.core.kernels.operands import Pool

MOST_TO_COUNT = 256


class RouterModule(nnx.Module):
    def __init__(self, moe: Moe, hidden: int):
        self.plan, self.active = moe.router, moe.active
        self.norm = Normalizer(self.plan.norm, "moe.router_norm", hidden)
        self.logits = Linear(hidden, Part("moe.router", moe.experts), bias=self.plan.bias, exact=True)
        self.bias = None if self.plan.selection_bias == "none" else vector("moe.selection_bias", moe.experts)
        self.gain = vector("moe.expert_gain", moe.experts) if self.plan.expert_gain else None

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        """The experts that each token takes, and their weights."""
        plan = self.plan
        logits = self.logits(self.norm(inputs.residual, step) if plan.norm else inputs.normed, step)
        merit = scores = apply(plan.score, x=logits)
        if self.bias is not None:
            merit = (logits if plan.selection_bias == "logits" else scores) + self.bias.get_value()[None]
        if plan.active_groups < plan.groups:
            grouped = merit.reshape(merit.shape[0], plan.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, plan.group_best)[0].sum(-1), plan.active_groups)
            is_active = (best[:, None, :] == jnp.arange(plan.groups)[None, :, None]).any(-1, keepdims=True)
            merit = jnp.where(is_active, grouped, -jnp.inf).reshape(merit.shape)
        weights, chosen = jax.lax.top_k(merit, self.active)
        if self.bias is not None:  # It steers the choice, and is no part of the weights.
            weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if plan.renormalize:
            weights /= weights.sum(-1, keepdims=True) + plan.eps
        if self.gain is not None:
            weights *= self.gain.get_value()[chosen]
        return chosen, weights * plan.scale


class Experts(nnx.Module):
    def __init__(self, plan: Moe, inputs: int):
        self.plan = plan
        self.activation = Activation(plan, "moe")
        up, down = self.activation.parts, (Part("moe.down", inputs),)
        self.up = Weight(Slot("linear", up, inputs, experts=plan.experts))
        self.down = Weight(Slot("linear", down, plan.width, input_units=plan.width, experts=plan.experts))
        self.up_bias = Weight(Slot("bias", up, experts=plan.experts)) if plan.bias else None
        self.down_bias = Weight(Slot("bias", down, experts=plan.experts)) if plan.bias else None

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        chosen: Int[Array, "tokens active"],
        weights: Float[Array, "tokens active"],
        step: Step,
    ) -> Float[Array, "tokens width"]:
        devices, held = step.devices, self.plan.experts // step.devices.ep
        local = chosen - devices.index("ep") * held
        is_ours = (local >= 0) & (local < held) & step.batch.is_live[:, None]
        local = jnp.where(is_ours, local, held).ravel()  # The rest sort last, where no expert reads them.
        places = _places(local)
        order = _invert(places)
        sizes = jnp.sum(local[None, :] == jnp.arange(held)[:, None], axis=1, dtype=jnp.int32)

        def product(rows: Array, matrix: Weight, bias: Weight | None, bias_share: float = 1.0) -> Array:
            y = devices.kernels.grouped_linear(step.as_operand(rows), matrix.get_value(), sizes).astype(jnp.float32)
            return y if bias is None else y + bias_share * bias.get_value().at[local[order]].get(mode="clip")

        rows = x.astype(jnp.float32)[order // self.plan.active]
        if self.plan.weigh == "input":
            rows *= weights.ravel()[order, None]
        inner = self.activation(split(product(rows, self.up, self.up_bias), self.activation.parts, step))
        rows = product(inner, self.down, self.down_bias, 1 / devices.tp)
        rows = rows[places].reshape(*chosen.shape, -1)
        if self.plan.weigh == "output":
            rows *= weights[..., None]
        return devices.sum(jnp.where(is_ours[..., None], rows, 0).sum(1), "ep", "tp")


def _places(keys: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """Where a stable sort puts each key. A few are ranked by counting, in one launch where sorting takes four."""
    if keys.size > MOST_TO_COUNT:
        return _invert(jnp.argsort(keys))
    distinct = keys * keys.size + jnp.arange(keys.size)
    return jnp.sum(distinct[None, :] < distinct[:, None], axis=1)


def _invert(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)


class Routed(BranchModule):
    def __init__(self, plan: Moe, hidden: int):
        super().__init__(plan, "moe", hidden)
        self.router = RouterModule(plan, hidden)
        self.experts = Experts(plan, plan.latent or hidden)
        self.latent_in = Linear(hidden, Part("moe.latent_in", plan.latent)) if plan.latent else None
        self.latent_out = Linear(plan.latent, Part("moe.latent_out", hidden)) if plan.latent else None
        self.shared = MlpModule(plan.shared, "moe.shared", hidden) if plan.shared else None
        self.gating = plan.shared.output_gate if plan.shared else None
        self.shared_gate = Linear(hidden, Part("moe.shared.output_gate", 1), exact=True) if self.gating else None

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        x = inputs.normed
        y = self.experts(x if self.latent_in is None else self.latent_in(x, step), *self.router(inputs, step), step)
        if self.latent_out is not None:
            y = self.latent_out(y, step)
        if self.shared is not None:
            gate = apply(self.gating, x=self.shared_gate(x, step)) if self.gating and self.shared_gate else 1.0
            y += gate * self.shared(x, step)
        return y, ()
