"""One layer: blocks of branches, each block added to the residual stream."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.branch import BranchCache, BranchInputs, BranchSite, CacheDtype, Carry, Surroundings
from tomlm.compiler.layers.branches import kind_called
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import vector
from tomlm.compiler.plan.layer import LayerPlan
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
        has_sum = any(len(block) > 1 for block in plan.layer.blocks)
        self.sum_norm = NormModule(plan.layer.sum_norm if has_sum else None, "layer.sum_norm", model.hidden)
        self.gain = vector("layer.gain", 1) if plan.layer.gain else None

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

        surroundings = Surroundings(dict(carry or {}), lambda *call: run(*call)[1])
        for block in self.plan.layer.blocks:
            residual, outputs = x.astype(jnp.float32), []
            for name in block:
                normed, y = run(name, x)
                outputs.append(y)
                if self.plan.branches[name].normed_residual:
                    residual = normed
            first, *others = outputs
            added = self.sum_norm(sum(others, first), step) if others else first
            x = added if self.plan.layer.body else residual + added
            for name in block:
                x = self.branches[name].add_norm.once(x, step)
            streams.append(x)
        if self.gain is not None:
            streams[-1] *= self.gain.get_value()[0]
        return LayerResult(streams, pools, surroundings.carry, surroundings.equations)
