"""Mixers that hold a fixed state for each sequence: a short convolution, and for two types a linear recurrence."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import (
    BranchCache,
    BranchInputs,
    BranchKind,
    BranchModule,
    BranchResult,
    BranchSite,
    CacheNeed,
)
from tomlm.compiler.layers.linear import Linear, split
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.base import NORMED, Formula, NormSlot, Size
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.core.kernels.interface import Kernels

Widths = dict[str, tuple[int, int]]
"""For each role, the number of heads and the width of one."""
ByHead = Float[Array, "tokens heads"]
Heads = Float[Array, "tokens heads _dim"]
Qkv = tuple[Heads, Heads, Heads]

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


def _parts(site: BranchSite, widths: Widths, prefix: str = "") -> tuple[Part, ...]:
    return tuple(Part(site.role(prefix + role), heads * width, heads) for role, (heads, width) in widths.items())


class RecurrentModule(BranchModule):
    """What all three types share: the maps in and out, and the convolution over the `convolved` projections."""

    def __init__(self, plan: BaseRecurrent, site: BranchSite, convolved: Widths, others: Widths):
        super().__init__(plan, site)
        hidden = site.hidden
        self.taps, self.convolved = plan.taps, _parts(site, convolved, "conv_")
        heads, width = convolved["v"]
        self.project = Linear(hidden, *_parts(site, convolved | others), bias=plan.bias)
        self.conv = Weight(Slot("array", self.convolved, plan.taps))
        self.conv_bias = Weight(Slot("bias", self.convolved)) if plan.conv_bias else None
        self.out = Linear(heads * width, Part(site.role("out"), hidden), bias=plan.bias, input_units=heads)

    def cache_needs(self, devices: Devices) -> tuple[CacheNeed, ...]:
        return (CacheNeed("state", self.state_shapes(devices)),)

    def state_shapes(self, devices: Devices) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The arrays of one sequence's state on one device. The first holds the convolution's latest inputs."""
        channels = sum(devices.size_here(part) for part in self.convolved)
        return (jax.ShapeDtypeStruct((self.taps - 1, channels), jnp.float32),)

    def convolve(
        self, parts: list[Array], activation: str, cache: BranchCache, step: StepContext
    ) -> tuple[list[Array], Array]:
        x = jnp.concatenate(parts, axis=-1)
        tails, pages = cache.pool[0], cache.block_table[:, 0]
        y, tails = step.devices.kernels.causal_conv(x, self.conv.get_value(), tails, pages, step.batch)
        if self.conv_bias is not None:
            y += self.conv_bias.get_value()[None]
        return split(apply(activation, x=y), self.convolved, step), tails


class DecayingModule(RecurrentModule):
    """After the convolution, each head adds keys times values to a state that decays, and reads it with queries."""

    def __init__(
        self, plan: BaseRecurrent, site: BranchSite, keys: tuple[int, int], values: tuple[int, int], others: Widths
    ):
        self.heads, self.value_dim = values
        _, self.key_dim = keys
        convolved = {"q": keys, "k": keys, "v": values}
        super().__init__(plan, site, convolved, {"gate": values, "step": (self.heads, 1)} | others)
        self.step_bias = vector(site.role("step_bias"), self.heads, self.heads)
        self.log_rate = vector(site.role("log_rate"), self.heads, self.heads)

    def state_shapes(self, devices: Devices) -> tuple[jax.ShapeDtypeStruct, ...]:
        state = jax.ShapeDtypeStruct((devices.units_here(self.heads), self.key_dim, self.value_dim), jnp.float32)
        return *super().state_shapes(devices), state

    def explain_kernels(self, kernels: Kernels) -> dict[str, str]:
        prefill, decode = (
            kernels.recurrence_verdict(self.key_dim, self.value_dim, decoding) for decoding in (False, True)
        )
        return {"recurrence in prefill": kernels.describe(prefill), "recurrence in decode": kernels.describe(decode)}

    def convolve_heads(
        self, qkv: list[Array], activation: str, cache: BranchCache, step: StepContext
    ) -> tuple[Qkv, Array]:
        """Convolve, and cut into heads. Queries and keys that several heads share are repeated for each."""
        (queries, keys, values), tails = self.convolve(qkv, activation, cache, step)
        values = values.reshape(values.shape[0], -1, self.value_dim)
        queries, keys = (_repeat_heads(each, self.key_dim, values.shape[1]) for each in (queries, keys))
        return (queries, keys, values), tails

    def recur(
        self, qkv: Qkv, steps: ByHead, strength: ByHead | None, cache: BranchCache, step: StepContext
    ) -> tuple[Heads, Array]:
        log_decay = -jnp.exp(self.log_rate.get_value())[None] * steps
        states, pages = cache.pool[1], cache.block_table[:, 0]
        return step.devices.kernels.linear_recurrence(*qkv, log_decay, strength, states, pages, step.batch)


class DeltaNetModule(DecayingModule):
    def __init__(self, plan: DeltaNet, site: BranchSite):
        keys, values = (plan.key_heads, plan.key_dim), (plan.value_heads, plan.value_dim)
        super().__init__(plan, site, keys, values, {"strength": (plan.value_heads, 1)})
        self.plan = plan
        self.inner_norm = NormModule(plan.inner_norm, site.role("inner_norm"), plan.value_dim)

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        plan, cache = self.plan, inputs.caches[0]
        *projected, gate, steps, strength = self.project.by_part(inputs.normed, step)
        (queries, keys, values), tails = self.convolve_heads(projected, plan.activation, cache, step)
        steps = jax.nn.softplus(steps + self.step_bias.get_value()[None])
        qkv = _l2_normalize(queries) * plan.key_dim**-0.5, _l2_normalize(keys), values
        mixed, states = self.recur(qkv, steps, apply(plan.strength, x=strength), cache, step)
        gated = self.inner_norm(mixed, step).reshape(gate.shape) * apply(plan.gate_activation, x=gate)
        return self.out(gated, step), ((tails, states),)


class StateSpaceModule(DecayingModule):
    def __init__(self, plan: StateSpace, site: BranchSite):
        super().__init__(plan, site, (plan.groups, plan.state), (plan.heads, plan.head_dim), {})
        self.plan, heads, width = plan, plan.heads, plan.heads * plan.head_dim
        self.skip = vector(site.role("skip"), heads, heads)
        span = width // plan.norm_groups
        self.inner_norm = NormModule(plan.inner_norm, site.role("inner_norm"), width, span=span, units=heads)

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        plan, cache = self.plan, inputs.caches[0]
        *projected, gate, steps = self.project.by_part(inputs.normed, step)
        (queries, keys, values), tails = self.convolve_heads(projected, plan.activation, cache, step)
        steps = apply(plan.step, x=steps + self.step_bias.get_value()[None])
        mixed, states = self.recur((queries, keys, values * steps[..., None]), steps, None, cache, step)
        mixed += self.skip.get_value()[None, :, None] * values
        gated = mixed.reshape(gate.shape) * jax.nn.silu(gate)
        return self.out(self.inner_norm(gated, step), step), ((tails, states),)


class ShortConvModule(RecurrentModule):
    def __init__(self, plan: ShortConv, site: BranchSite):
        channels = (site.hidden, 1)
        super().__init__(plan, site, {"v": channels}, {"k": channels, "q": channels})

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        values, before, after = self.project.by_part(inputs.normed, step)
        (mixed,), tails = self.convolve([before * values], "x", inputs.caches[0], step)
        return self.out(after * mixed, step), ((tails,),)


def _repeat_heads(flat: Float[Array, "tokens width"], dim: int, heads: int) -> Float[Array, "tokens heads dim"]:
    shared = flat.reshape(flat.shape[0], -1, dim)
    return jnp.repeat(shared, heads // shared.shape[1], axis=1)


def _l2_normalize(x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


KIND = BranchKind(
    "recurrent",
    {DeltaNet: DeltaNetModule, StateSpace: StateSpaceModule, ShortConv: ShortConvModule},
    ROLES,
    mixes_tokens=True,
)
