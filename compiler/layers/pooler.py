"""The pooler, which turns the states of each text's tokens into one vector, and that into the text's result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part
from tomlm.compiler.plan.output import DenseStep, NormStep, Pooler, Pooling, TokenScoreStep, width_after
from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.xla.linear import contract

OUTPUT_ROLES = {
    "dense": "The classifier's square map.",
    "norm": "The classifier's norm.",
    "scores": "The classifier's map to a score for each label. By default, `score`.",
}

Logits = Callable[[Float[Array, "texts width"], Int[Array, ""]], Float[Array, "texts vocab"]]
"""The LM head, as a function of some rows and how many of them are live."""


class DenseModule(nnx.Module):
    def __init__(self, plan: DenseStep, inputs: int):
        self.plan = plan
        self.map = Linear(inputs, Part(plan.role, plan.width), bias=plan.bias, exact=True)
        needs_map = plan.residual and inputs != plan.width
        self.residual = Linear(inputs, Part(f"{plan.role}.residual", plan.width), exact=True) if needs_map else None

    def __call__(self, x: Float[Array, "texts inputs"], step: StepContext) -> Float[Array, "texts outputs"]:
        y = apply(self.plan.activation, x=self.map(x, step))
        if not self.plan.residual:
            return y
        return y + (x if self.residual is None else self.residual(x, step))


class PoolerModule(nnx.Module):
    def __init__(self, plan: Pooler, hidden: int):
        self.plan = plan
        modules: dict[str, DenseModule | NormModule] = {}
        width = hidden * len(plan.poolings)
        for index, step in enumerate(plan.steps):
            if isinstance(step, DenseStep):
                modules[str(index)] = DenseModule(step, width)
            elif isinstance(step, NormStep):
                modules[str(index)] = NormModule(step.norm, step.role, width)
            width = width_after(step, width)
        self.pooler = nnx.data(modules)  # Weights are named after attributes, so these are `pooler.0.map` and so on.

    def __call__(
        self,
        hidden: Float[Array, "tokens hidden"],
        ids: Int[Array, " tokens"],
        prompt_lengths: Int[Array, " texts"] | None,
        step: StepContext,
        logits: Logits,
    ) -> Float[Array, "texts width"]:
        batch, texts = step.batch, step.batch.lengths.size
        is_pooled = batch.is_live
        if prompt_lengths is not None:
            is_pooled &= batch.slots >= prompt_lengths[batch.owners]
        if self.plan.pad_id is not None:
            is_pooled &= (ids != self.plan.pad_id) | (batch.slots == 0)
        members = (batch.owners[None, :] == jnp.arange(texts)[:, None]) & is_pooled[None, :]
        x = jnp.concatenate([_pool(each, hidden.astype(jnp.float32), members, batch) for each in self.plan.poolings], 1)

        live = jnp.sum(batch.lengths > 0, dtype=jnp.int32)
        rows = Batch.of(jnp.minimum(jnp.arange(texts + 1), live), jnp.ones(texts, jnp.int32), texts, decoding=True)
        for index, each in enumerate(self.plan.steps):
            if isinstance(each, DenseStep | NormStep):
                x = self.pooler[str(index)](x, StepContext(step.devices, rows))
            elif isinstance(each, TokenScoreStep):
                scores = logits(step.as_operand(x), live)
                x = scores[:, each.true_id, None] - (0 if each.false_id is None else scores[:, each.false_id, None])
            else:
                x /= jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12)
        return x[:, : self.plan.info.width]


def _pool(
    pooling: Pooling, hidden: Float[Array, "tokens hidden"], members: Bool[Array, "texts tokens"], batch: Batch
) -> Float[Array, "texts hidden"]:
    """Join the states of the tokens that are `members` of each text."""
    texts, has_members = members.shape[0], members.any(axis=1, keepdims=True)
    if pooling == "first":
        return hidden[jnp.where(has_members[:, 0], members.argmax(axis=1), batch.offsets[:-1])]
    if pooling == "last":
        return jnp.where(has_members, hidden[hidden.shape[0] - 1 - members[:, ::-1].argmax(axis=1)], 0)
    if pooling == "max":
        owners = jnp.where(members.any(axis=0), batch.owners, texts)  # A segment past the last is dropped.
        return jnp.where(has_members, jax.ops.segment_max(hidden, owners, texts), 0)
    weights = jnp.where(members, batch.slots[None, :] + 1 if pooling == "weighted_mean" else 1, 0).astype(jnp.float32)
    totals = jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
    return contract("st,th->sh", weights, hidden) / (jnp.sqrt(totals) if pooling == "sqrt_mean" else totals)
