"""One layer: blocks of branches, each block added to the residual stream."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.branch import BranchCache, BranchInputs, BranchSite, CacheDtype
from tomlm.compiler.layers.branches import BRANCH_KINDS
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import vector
from tomlm.compiler.plan.layer import LayerPlan
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.kernels.operands import Pool

LAYER_ROLES = {"sum_norm": "The norm on a sum of branches.", "gain": "The scalar on the layer's result."}

LayerCaches = dict[str, tuple[BranchCache, ...]]
"""The caches of each branch, by its name."""
LayerResult = tuple[list[Float[Array, "tokens hidden"]], dict[str, tuple[Pool, ...]]]
"""The residual stream after each block, and each branch's pools after the step."""


class Layer(nnx.Module):
    def __init__(self, plan: LayerPlan, model: ModelSettings, devices: Devices, cache_dtype: CacheDtype):
        self.plan = plan
        modules = {}
        for name in plan.layer.branches:
            branch, site = plan.branches[name], BranchSite(name, plan, model, devices, cache_dtype)
            modules[name] = BRANCH_KINDS[branch.kind].build(branch, site)
        self.branches = nnx.data(modules)
        has_sum = any(len(block) > 1 for block in plan.layer.blocks)
        self.sum_norm = NormModule(plan.layer.sum_norm if has_sum else None, "layer.sum_norm", model.hidden)
        self.gain = vector("layer.gain", 1) if plan.layer.gain else None

    def __call__(self, x: Float[Array, "tokens hidden"], caches: LayerCaches, step: StepContext) -> LayerResult:
        streams, pools = [], {}
        for block in self.plan.layer.blocks:
            residual, outputs = x.astype(jnp.float32), []
            for name in block:
                plan, branch = self.plan.branches[name], self.branches[name]
                normed = branch.pre_norm(x.astype(jnp.float32), step)
                y, pools[name] = branch(BranchInputs(x, normed, caches[name]), step)
                outputs.append(branch.post_norm(y, step) * plan.scale)
                if plan.normed_residual:
                    residual = normed
            first, *others = outputs
            x = residual + (self.sum_norm(sum(others, first), step) if others else first)
            for name in block:
                x = self.branches[name].add_norm(x, step)
            streams.append(x)
        if self.gain is not None:
            streams[-1] *= self.gain.get_value()[0]
        return streams, pools
