"""Mixers that hold a fixed state for each sequence. Each type is shorthand for a block in `model_specs/shorthand/`."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from tomlm.compiler.layers.branch import BranchKind, BranchSite
from tomlm.compiler.layers.equations.block import BlockModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.plan.base import NORMED, Formula, NormSlot, Size
from tomlm.compiler.plan.branch import BranchPlan

ROLES = {
    "q": "The map to queries, or to C.",
    "k": "The map to keys, or to B.",
    "v": "The map to values, or to u.",
    "gate": "The map to the output gate.",
    "step": "The map to each head's step, which sets its decay.",
    "strength": "The map to each head's write strength.",
    "conv_q": "The convolution's taps for `q`.",
    "conv_k": "The convolution's taps for `k`.",
    "conv_v": "The convolution's taps for `v`; in a `conv` mixer, the only ones.",
    "step_bias": "Added to the step.",
    "log_rate": "The log of each head's rate of decay (A).",
    "skip": "Each head's factor on its input (D).",
    "inner_norm": "The norm before the output map.",
    "out": "The output map.",
}


class BaseRecurrent(BranchPlan):
    taps: Annotated[int, Field(gt=1, le=64)]
    """The length of the causal depthwise convolution."""
    bias: bool = False
    """The maps in and out have biases."""
    conv_bias: bool = False
    """The convolution has a bias."""

    def traits(self) -> list[str]:
        return [dict(self)["type"]]


class DeltaNet(BaseRecurrent):
    """The gated delta rule, over convolved and L2-normalised queries and keys."""

    type: Literal["delta"]
    key_heads: Size
    """Query and key heads."""
    value_heads: Size
    """Value heads, each with a state of its own."""
    key_dim: Size
    """The width of a query and of a key."""
    value_dim: Size
    """The width of a value."""
    activation: Formula = "silu(x)"
    """A formula of `x`, applied after the convolution."""
    strength: Formula = "sigmoid(x)"
    """A formula of `x`: how strongly a token writes."""
    inner_norm: NormSlot = NORMED
    """A norm on each head's result, before the gate."""
    gate_activation: Formula = "silu(x)"
    """A formula of `x`, applied to the gate."""

    @model_validator(mode="after")
    def _heads_agree(self) -> "DeltaNet":
        if self.value_heads % self.key_heads:
            raise ValueError(f"value_heads ({self.value_heads}) must be a multiple of key_heads ({self.key_heads}).")
        return self


class StateSpace(BaseRecurrent):
    """A selective state space with one decay for each head (Mamba-2)."""

    type: Literal["ssm"]
    heads: Size
    """Heads, each with a state of its own."""
    head_dim: Size
    """The width of a head."""
    state: Size
    """The width of B and of C."""
    groups: Size = 1
    """How many distinct B and C the heads share."""
    activation: Formula = "silu(x)"
    """A formula of `x`, applied after the convolution."""
    step: Formula = "softplus(x)"
    """A formula of `x`, the projected step plus its bias."""
    inner_norm: NormSlot = NORMED
    """A norm on the result, after the gate."""
    norm_groups: Size = 1
    """That norm works on this many equal slices."""

    @model_validator(mode="after")
    def _heads_agree(self) -> "StateSpace":
        if self.heads % self.groups or self.heads % self.norm_groups:
            raise ValueError(f"heads ({self.heads}) must be a multiple of groups and of norm_groups.")
        return self


class ShortConv(BaseRecurrent):
    """`out(c * conv(b * u))`, where `b`, `c` and `u` are projections of the input."""

    type: Literal["conv"]


class RecurrentModule(BlockModule):
    def __init__(self, plan: DeltaNet | StateSpace | ShortConv, site: BranchSite):
        graph = expand(plan.type, site.name, plan, site.model, norm=dict(plan).get("inner_norm"))
        super().__init__(plan, site, graph)


KIND = BranchKind(
    "recurrent",
    dict.fromkeys((DeltaNet, StateSpace, ShortConv), RecurrentModule),
    ROLES,
    mixes_tokens=True,
)
