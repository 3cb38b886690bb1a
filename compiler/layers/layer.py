"""One layer: blocks of branches, each block added to the residual stream."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers import attention, ffn, moe, recurrent
from tomlm.compiler.layers.branch import BranchModule, Inputs, Memory
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.step import Devices, Step
from tomlm.compiler.layers.weight import vector
from tomlm.compiler.plan.attention import GroupedAttention, LatentAttention
from tomlm.compiler.plan.base import Branch
from tomlm.compiler.plan.ffn import Ffn, Moe, Side
from tomlm.compiler.plan.model import LayerPlan, Model
from tomlm.compiler.plan.recurrent import DeltaNet, ShortConv, StateSpace
from tomlm.core.kernels.operands import Pool


class Layer(nnx.Module):
    def __init__(self, plan: LayerPlan, model: Model, devices: Devices, cache_dtype: attention.CacheDtype):
        self.plan = plan
        self.branches = nnx.Dict(
            {name: _build(getattr(plan, name), plan, model, devices, cache_dtype) for name in plan.layer.branches}
        )
        has_sum = any(len(block) > 1 for block in plan.layer.blocks)
        self.sum_norm = Normalizer(plan.layer.sum_norm if has_sum else None, "layer.sum_norm", model.hidden)
        self.gain = vector("layer.gain", 1) if plan.layer.gain else None

    def __call__(
        self, x: Float[Array, "tokens hidden"], memories: dict[str, Memory], step: Step
    ) -> tuple[list[Float[Array, "tokens hidden"]], dict[str, Pool]]:
        """The residual stream after each block, and each branch's cache arrays."""
        streams = []
        pools: dict[str, Pool] = {}
        for block in self.plan.layer.blocks:
            residual, outputs = x.astype(jnp.float32), []
            for name in block:
                plan, branch = getattr(self.plan, name), self.branches[name]
                normed = branch.pre_norm(x.astype(jnp.float32), step)
                y, pools[name] = branch(Inputs(x, normed, memories.get(name)), step)
                outputs.append(branch.post_norm(y, step) * plan.scale)
                residual = normed if plan.normed_residual else residual
            x = residual + (self.sum_norm(sum(outputs[1:], outputs[0]), step) if outputs[1:] else outputs[0])
            for name in block:
                x = self.branches[name].add_norm(x, step)
            streams.append(x)
        if self.gain is not None:
            streams[-1] *= self.gain.get_value()[0]
        return streams, pools


def _build(
    plan: Branch, layer: LayerPlan, model: Model, devices: Devices, cache_dtype: attention.CacheDtype
) -> BranchModule:
    match plan:
        case GroupedAttention() | LatentAttention():
            shape = attention.attention_shape(plan, layer.position, devices, cache_dtype)
            if isinstance(plan, LatentAttention):
                return attention.Latent(plan, layer.position, shape, model.hidden)
            return attention.Grouped(plan, layer.position, shape, model.hidden)
        case DeltaNet():
            return recurrent.Delta(plan, model.hidden)
        case StateSpace():
            return recurrent.Ssm(plan, model.hidden)
        case ShortConv():
            return recurrent.Conv(plan, model.hidden)
        case Ffn():
            return ffn.Dense(plan, model.hidden)
        case Moe():
            return moe.Routed(plan, model.hidden)
    assert isinstance(plan, Side)
    assert model.side_input is not None
    return ffn.SideGate(plan, model.hidden, model.side_input.width)
