"""Mixers that hold a fixed state for each sequence."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tomlm.compiler.plan.base import NORMED, Branch, Formula, NormSlot, Size


class BaseRecurrent(Branch):
    taps: Annotated[int, Field(gt=1, le=64)]
    """The length of the causal depthwise convolution."""
    bias: bool = False
    """The maps in and out have biases."""
    conv_bias: bool = False
    """The convolution has a bias."""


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
    def _heads_agree(self) -> Self:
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
    def _heads_agree(self) -> Self:
        if self.heads % self.groups or self.heads % self.norm_groups:
            raise ValueError(f"heads ({self.heads}) must be a multiple of groups and of norm_groups.")
        return self


class ShortConv(BaseRecurrent):
    """`out(c * conv(b * u))`, where `b`, `c` and `u` are projections of the input."""

    type: Literal["conv"]


Recurrent = Annotated[DeltaNet | StateSpace | ShortConv, Field(discriminator="type")]
