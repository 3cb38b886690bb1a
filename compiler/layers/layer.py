"""One layer: blocks of branches, each block added to the residual stream."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.branch import BranchCache, BranchInputs, BranchSite, CacheDtype, Carry, Surroundings
from tomlm.compiler.layers.branches import kind_called
from tomlm.compiler.layers.equations.block import BlockBranch
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.layer import Block, LayerPlan
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.kernels.operands import Pool

LAYER_ROLES = {"sum_norm": "The norm on a sum of branches.", "gain": "The scalar on the layer's result."}

LayerCaches = dict[str, tuple[BranchCache, ...]]
"""The caches of each branch, by its name."""


class LayerResult(NamedTuple):
    streams: list[Float[Array, "tokens stream"]]
    """The residual stream after each block."""
    pools: dict[str, tuple[Pool, ...]]
    """Each branch's pools after the step."""
    carry: Carry
    """What this layer and the earlier ones hand on."""
    equations: dict[str, Array]
    """The value of each equation of the layer's blocks. One that no program gives out costs nothing."""


class Layer(nnx.Module):
    def __init__(self, plan: LayerPlan, model: ModelSettings, devices: Devices, cache_dtype: CacheDtype):
        self.plan = plan
        modules = {}
        for name in dict.fromkeys([*plan.layer.branches, *plan.branches]):
            branch, site = plan.branches[name], BranchSite(name, plan, model, devices, cache_dtype)
            modules[name] = kind_called(branch.kind).build(branch, site)
        self.branches = nnx.data(modules)
        graphs = (_expand_join(plan, block, model) for block in plan.layer.blocks)
        self.joins = nnx.data([GraphModule(graph, devices) if graph else None for graph in graphs])

    def __call__(
        self, x: Float[Array, "tokens stream"], caches: LayerCaches, step: StepContext, carry: Carry | None = None
    ) -> LayerResult:
        streams = []
        pools: dict[str, tuple[Pool, ...]] = {}

        def run(name: str, x: Array, operands: tuple[Array, ...] = ()) -> tuple[Array, Array]:
            """Return a branch's normed input and its output."""
            branch = self.branches[name]
            normed = branch.pre_norm(x.astype(jnp.float32), step)
            y, pools[name] = branch(BranchInputs(x, normed, caches[name], operands, surroundings), step)
            return normed, branch.post_norm(y, step) * self.plan.branches[name].scale

        def call(name: str, x: Array, operands: tuple[Array, ...]) -> Array:
            _, output = run(name, x, operands)
            return output

        surroundings = Surroundings(dict(carry or {}), call)
        for block, join in zip(self.plan.layer.blocks, self.joins, strict=True):
            normed, outputs = zip(*(run(name, x) for name in block), strict=True)
            y = sum(outputs[1:], outputs[0])
            add_norm = functools.partial(self._add_norm, block, step)
            if join is None:
                x = add_norm(y if self.plan.layer.body else x.astype(jnp.float32) + y)
            else:
                inputs = {"x": x, "y": y, "normed": normed[_normed_residual_at(self.plan, block) or 0]}
                x = join(step, inputs, (), Surroundings(callbacks={"add_norm": add_norm})).out
            streams.append(x)
        return LayerResult(streams, pools, surroundings.carry, surroundings.equations)

    def fill_caches(
        self, x: Float[Array, "tokens hidden"], caches: LayerCaches, step: StepContext
    ) -> dict[str, tuple[Pool, ...]]:
        """Give `x` as its normed input to each branch that has a cache, and return the pools after that."""
        return {
            name: self.branches[name](BranchInputs(x, x, own), step)[1] if own else () for name, own in caches.items()
        }

    def _add_norm(
        self, block: Block, step: StepContext, x: Float[Array, "tokens stream"]
    ) -> Float[Array, "tokens stream"]:
        for name in block:
            x = self.branches[name].add_norm.once(x, step)
        return x


def _expand_join(plan: LayerPlan, block: Block, model: ModelSettings) -> Graph | None:
    """The equations that join a block's output to the stream, unless that is a plain sum."""
    wiring, first = plan.layer, plan.branches[block[0]]
    sum_norm = wiring.sum_norm if len(block) > 1 else None
    gain = wiring.gain and block == wiring.blocks[-1]
    normed_residual = _normed_residual_at(plan, block) is not None
    if not (sum_norm or gain or normed_residual):
        return None
    width = first.graph.out_width if isinstance(first, BlockBranch) else model.hidden
    keys = {"sum_norm": sum_norm, "gain": gain, "normed_residual": normed_residual, "width": width}
    return expand("residual", "layer", wiring, model, norm=sum_norm, constants=keys)


def _normed_residual_at(plan: LayerPlan, block: Block) -> int | None:
    """The place in a block of the last branch that has `normed_residual`."""
    return max((place for place, name in enumerate(block) if plan.branches[name].normed_residual), default=None)
