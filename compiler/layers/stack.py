"""The layers of a model or of a tower. Those with equal plans share one blueprint, and so are traced once."""

import functools
from collections.abc import Iterable

import jax
from jaxtyping import Array, Float

from tomlm.compiler.layers.blueprint import Blueprint
from tomlm.compiler.layers.branch import BranchModule, CacheDtype, Carry
from tomlm.compiler.layers.layer import Layer, LayerCaches, LayerResult
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.compiled import Weights
from tomlm.core.kernels.operands import AttentionShape, Pool


def build_layers(plan: Plan, devices: Devices, cache_dtype: CacheDtype) -> list[Blueprint[Layer]]:
    distinct = {each: Blueprint(Layer(each, plan.model, devices, cache_dtype)) for each in dict.fromkeys(plan.layers)}
    return [distinct[each] for each in plan.layers]


def branches_of(layers: Iterable[Blueprint[Layer]]) -> list[BranchModule]:
    """The branches of each distinct layer."""
    return [branch for layer in dict.fromkeys(layers) for branch in layer.module.branches.values()]


def distinct_attention_shapes(layers: Iterable[Blueprint[Layer]]) -> list[AttentionShape]:
    return list(dict.fromkeys(shape for branch in branches_of(layers) for shape in branch.attention_shapes()))


@functools.partial(jax.jit, static_argnums=0)
def fill_layer_caches(
    layer: Blueprint[Layer], weights: Weights, x: Float[Array, "tokens hidden"], caches: LayerCaches, step: StepContext
) -> dict[str, tuple[Pool, ...]]:
    # Seeing one input to every layer's product, XLA would join their weights into one matrix, anew at each step.
    x, weights = jax.lax.optimization_barrier((x, weights))
    return layer.fill(weights).fill_caches(x, caches, step)


@functools.partial(jax.jit, static_argnums=0)
def run_layer(
    layer: Blueprint[Layer],
    weights: Weights,
    x: Float[Array, "tokens stream"],
    caches: LayerCaches,
    step: StepContext,
    carry: Carry | None = None,
) -> LayerResult:
    return layer.fill(weights)(x, caches, step, carry)
