"""Recurrent mixers. Each is a short convolution, and two of them then run one linear recurrence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchModule, Inputs, Memory
from tomlm.compiler.layers.linear import Linear, split
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.step import Devices, Step
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.recurrent import DeltaNet, Recurrent, ShortConv, StateSpace
from tomlm.core.kernels.operands import Pool
from tomlm.core.kernels.xla.recurrence import causal_conv, linear_recurrence

Widths = dict[str, tuple[int, int]]
"""For each role, its heads and the width of one."""
ByHead = Float[Array, "tokens heads"]
Heads = Float[Array, "tokens heads _dim"]
Qkv = tuple[Heads, Heads, Heads]


def _parts(widths: Widths, prefix: str = "") -> tuple[Part, ...]:
    return tuple(Part(f"recurrent.{prefix}{role}", heads * width, heads) for role, (heads, width) in widths.items())


class RecurrentModule(BranchModule):
    def __init__(self, plan: Recurrent, hidden: int, convolved: Widths, others: Widths):
        super().__init__(plan, "recurrent", hidden)
        self.taps, self.convolved = plan.taps, _parts(convolved, "conv_")
        heads, width = convolved["v"]
        self.project = Linear(hidden, *_parts(convolved | others), bias=plan.bias)
        self.conv = Weight(Slot("array", self.convolved, plan.taps))
        self.conv_bias = Weight(Slot("bias", self.convolved)) if plan.conv_bias else None
        self.out = Linear(heads * width, Part("recurrent.out", hidden), bias=plan.bias, input_units=heads)

    def page_shapes(self, devices: Devices) -> tuple[jax.ShapeDtypeStruct, ...]:
        """One sequence's state on one device."""
        channels = sum(devices.size_here(part) for part in self.convolved)
        return (jax.ShapeDtypeStruct((self.taps - 1, channels), jnp.float32),)

    def convolve(self, parts: list[Array], activation: str, memory: Memory, step: Step) -> tuple[list[Array], Array]:
        x = jnp.concatenate(parts, axis=-1)
        y, tails = causal_conv(x, self.conv.get_value(), memory.pool[0], memory.table[:, 0], step.batch)
        if self.conv_bias is not None:
            y += self.conv_bias.get_value()[None]
        return split(apply(activation, x=y), self.convolved, step), tails


class Decaying(RecurrentModule):
    """After the convolution, each head adds keys times values to a state that decays, and reads it with queries."""

    def __init__(self, plan: Recurrent, hidden: int, keys: tuple[int, int], values: tuple[int, int], others: Widths):
        (self.heads, self.value_dim), self.key_dim = values, keys[1]
        convolved = {"q": keys, "k": keys, "v": values}
        super().__init__(plan, hidden, convolved, {"gate": values, "step": (self.heads, 1)} | others)
        self.step_bias = vector("recurrent.step_bias", self.heads, self.heads)
        self.log_rate = vector("recurrent.log_rate", self.heads, self.heads)

    def page_shapes(self, devices: Devices) -> tuple[jax.ShapeDtypeStruct, ...]:
        state = jax.ShapeDtypeStruct((devices.units_here(self.heads), self.key_dim, self.value_dim), jnp.float32)
        return *super().page_shapes(devices), state

    def convolve_heads(self, qkv: list[Array], activation: str, memory: Memory, step: Step) -> tuple[Qkv, Array]:
        """Queries and keys that several heads share are repeated."""
        (queries, keys, values), tails = self.convolve(qkv, activation, memory, step)
        values = values.reshape(values.shape[0], -1, self.value_dim)
        queries, keys = (_for_heads(each, self.key_dim, values.shape[1]) for each in (queries, keys))
        return (queries, keys, values), tails

    def recur(
        self, qkv: Qkv, steps: ByHead, strength: ByHead | None, memory: Memory, step: Step
    ) -> tuple[Heads, Array]:
        log_decay = -jnp.exp(self.log_rate.get_value())[None] * steps
        return linear_recurrence(*qkv, log_decay, strength, memory.pool[1], memory.table[:, 0], step.batch)


class Delta(Decaying):
    def __init__(self, plan: DeltaNet, hidden: int):
        keys, values = (plan.key_heads, plan.key_dim), (plan.value_heads, plan.value_dim)
        super().__init__(plan, hidden, keys, values, {"strength": (plan.value_heads, 1)})
        self.plan = plan
        self.inner_norm = Normalizer(plan.inner_norm, "recurrent.inner_norm", plan.value_dim)

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        plan, memory = self.plan, inputs.memory
        *projected, gate, steps, strength = self.project.by_part(inputs.normed, step)
        (queries, keys, values), tails = self.convolve_heads(projected, plan.activation, memory, step)
        steps = jax.nn.softplus(steps + self.step_bias.get_value()[None])
        qkv = _unit(queries) * plan.key_dim**-0.5, _unit(keys), values
        mixed, states = self.recur(qkv, steps, apply(plan.strength, x=strength), memory, step)
        gated = self.inner_norm(mixed, step).reshape(gate.shape) * apply(plan.gate_activation, x=gate)
        return self.out(gated, step), (tails, states)


class Ssm(Decaying):
    def __init__(self, plan: StateSpace, hidden: int):
        super().__init__(plan, hidden, (plan.groups, plan.state), (plan.heads, plan.head_dim), {})
        self.plan, heads, width = plan, plan.heads, plan.heads * plan.head_dim
        self.skip = vector("recurrent.skip", heads, heads)
        span = width // plan.norm_groups
        self.inner_norm = Normalizer(plan.inner_norm, "recurrent.inner_norm", width, span=span, units=heads)

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        plan, memory = self.plan, inputs.memory
        *projected, gate, steps = self.project.by_part(inputs.normed, step)
        (queries, keys, values), tails = self.convolve_heads(projected, plan.activation, memory, step)
        steps = apply(plan.step, x=steps + self.step_bias.get_value()[None])
        mixed, states = self.recur((queries, keys, values * steps[..., None]), steps, None, memory, step)
        mixed += self.skip.get_value()[None, :, None] * values
        return self.out(self.inner_norm(mixed.reshape(gate.shape) * jax.nn.silu(gate), step), step), (tails, states)


class Conv(RecurrentModule):
    def __init__(self, plan: ShortConv, hidden: int):
        super().__init__(plan, hidden, {"v": (hidden, 1)}, {"k": (hidden, 1), "q": (hidden, 1)})

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        values, before, after = self.project.by_part(inputs.normed, step)
        (mixed,), tails = self.convolve([before * values], "x", inputs.memory, step)
        return self.out(after * mixed, step), (tails,)


def _for_heads(flat: Float[Array, "tokens width"], dim: int, heads: int) -> Float[Array, "tokens heads dim"]:
    shared = flat.reshape(flat.shape[0], -1, dim)
    return jnp.repeat(shared, heads // shared.shape[1], axis=1)


def _unit(x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
