"""The blocks that a model may have outside its layers: `model.enter`, `model.leave`, `model.logits` and shorthands."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.branch import Surroundings
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.model import Plan
from tomlm.core.kernels.operands import Batch


class OuterBlocks(nnx.Module):
    """Each method applies the blocks that stand at one place of the forward pass, if the model has any there."""

    def __init__(self, plan: Plan, devices: Devices):
        def module(graph: Graph | None) -> GraphModule | None:
            return GraphModule(graph, devices) if graph else None

        model, side = plan.model, plan.model.side_input
        has_maps = model.head_width != model.hidden
        self.embedding_in = module(expand("embedding_in", "", model, model) if has_maps else None)
        self.embedding_out = module(expand("embedding_out", "", model, model) if has_maps else None)
        self.side = module(expand("side_input", "", side, model, norm=side.norm) if side else None)
        self.enter, self.leave, self.logits = module(plan.enter), module(plan.leave), module(plan.logits)

    def after_lookup(self, x: Float[Array, "tokens width"], step: StepContext) -> Float[Array, "tokens hidden"]:
        return _apply(self.embedding_in, x, step, Surroundings())

    def after_embedding(
        self, x: Float[Array, "tokens hidden"], step: StepContext, surroundings: Surroundings
    ) -> Float[Array, "tokens stream"]:
        return _apply(self.enter, _apply(self.side, x, step, surroundings), step, surroundings)

    def after_layers(
        self, x: Float[Array, "tokens stream"], step: StepContext, surroundings: Surroundings
    ) -> Float[Array, "tokens hidden"]:
        return _apply(self.leave, x, step, surroundings)

    def before_head(self, x: Float[Array, "tokens hidden"], step: StepContext) -> Float[Array, "tokens width"]:
        return _apply(self.embedding_out, x, step, Surroundings())

    def after_head(
        self, x: Float[Array, "rows vocab"], live: Int[Array, ""], devices: Devices
    ) -> Float[Array, "rows vocab"]:
        if self.logits is None:
            return x
        rows = Batch.of(jnp.stack([jnp.zeros_like(live), live]), live[None], len(x), decoding=False)
        return _apply(self.logits, x, StepContext(devices, rows), Surroundings())


def _apply(block: GraphModule | None, x: Array, step: StepContext, surroundings: Surroundings) -> Array:
    return x if block is None else block(step, {"x": x}, (), surroundings).out
