"""What every branch of a layer shares."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.step import Step
from tomlm.compiler.plan.base import Branch
from tomlm.core.kernels.operands import Pool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Memory:
    """A branch's cache arrays, and each sequence's pages in them."""

    pool: Pool
    table: Int[Array, "sequences width"]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A branch's input, before and after its `pre_norm`, and its cache if it has one."""

    residual: Float[Array, "tokens hidden"]
    normed: Float[Array, "tokens hidden"]
    memory: Any


class BranchModule(nnx.Module):
    def __init__(self, plan: Branch, name: str, hidden: int):
        self.pre_norm = Normalizer(plan.pre_norm, f"{name}.pre_norm", hidden)
        self.post_norm = Normalizer(plan.post_norm, f"{name}.post_norm", hidden)
        self.add_norm = Normalizer(plan.add_norm, f"{name}.add_norm", hidden)

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        """The branch's output, and its cache arrays after the step."""
        raise NotImplementedError
