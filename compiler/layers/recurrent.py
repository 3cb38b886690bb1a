"""Recurrent mixers. Each is a short convolution, and two of them then run one linear recurrence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tomlm.compiler.layers.branch import BranchModule, Inputs, Memory
from tomlm.compiler.layers.linear import Linear, split
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.step import Devices, Step
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.recurrent import DeltaNet, Recurrent, ShortConv, StateSpace
from tomlm.compiler.spec.formulas import apply
from tomlm.kernels.operands import Pool
from tomlm.kernels.xla.recurrence import causal_conv, linear_recurrence

Widths = dict[str, tuple[int, int]]
"""For each role, its heads and the width of one."""


def _parts(widths: Widths, prefix: str = "") -> tuple[Part, ...]:
    return tuple(Part(f"recurrent.{prefix}{role}", heads * width, heads) for role, (heads, width) in widths.items())


class RecurrentModule(BranchModule):
    def __init__(self, plan: Recurrent, hidden: int, convolved: Widths, others: Widths):
        super().__init__(plan, "recurrent", hidden)
        self.taps, self.convolved = plan.taps, _parts(convolved, "conv_")
        heads, width = convolved["v"]
        self.state_dims = (heads, convolved["k"][1], width) if "k" in convolved else None
        self.project = Linear(hidden, *_parts(convolved | others), bias=plan.bias)
        self.conv = Weight(Slot("array", self.convolved, plan.taps))
        self.conv_bias = Weight(Slot("bias", self.convolved)) if plan.conv_bias else None
        self.out = Linear(heads * width, Part("recurrent.out", hidden), bias=plan.bias, input_units=heads)

    def page_shapes(self, devices: Devices) -> tuple[jax.ShapeDtypeStruct, ...]:
        """One sequence's state on one device."""
        channels = sum(devices.size_here(part) for part in self.convolved)
        shapes: list[tuple[int, ...]] = [(self.taps - 1, channels)]
        if self.state_dims:
            shapes.append((devices.units_here(self.state_dims[0]), *self.state_dims[1:]))
        return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)

    def convolve(self, parts: list[Array], activation: str, memory: Memory, step: Step) -> tuple[list[Array], Array]:
        x = jnp.concatenate(parts, axis=-1)
        y, tails = causal_conv(x, self.conv.get_value(), memory.pool[0], memory.table[:, 0], step.batch)
        if self.conv_bias is not None:
            y += self.conv_bias.get_value()[None]
        return split(apply(activation, x=y), self.convolved, step), tails


class Delta(RecurrentModule):
    def __init__(self, plan: DeltaNet, hidden: int):
        heads, keys, values = plan.value_heads, (plan.key_heads, plan.key_dim), (plan.value_heads, plan.value_dim)
        others = {"gate": values, "step": (heads, 1), "strength": (heads, 1)}
        super().__init__(plan, hidden, {"q": keys, "k": keys, "v": values}, others)
        self.plan = plan
        self.step_bias = vector("recurrent.step_bias", heads, heads)
        self.log_rate = vector("recurrent.log_rate", heads, heads)
        self.inner_norm = Normalizer(plan.inner_norm, "recurrent.inner_norm", plan.value_dim)

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        plan, memory = self.plan, inputs.memory
        *qkv, gate, steps, strength = self.project.each(inputs.normed, step)
        (queries, keys, values), tails = self.convolve(qkv, plan.activation, memory, step)
        queries, keys = (_unit(_for_heads(each, plan.key_dim, steps.shape[1])) for each in (queries, keys))
        steps = jax.nn.softplus(steps + self.step_bias.get_value()[None])
        mixed, states = linear_recurrence(
            queries * plan.key_dim**-0.5,
            keys,
            values.reshape(*steps.shape, -1),
            -jnp.exp(self.log_rate.get_value())[None] * steps,
            apply(plan.strength, x=strength),
            memory.pool[1],
            memory.table[:, 0],
            step.batch,
        )
        gated = self.inner_norm(mixed, step).reshape(gate.shape) * apply(plan.gate_activation, x=gate)
        return self.out(gated, step), (tails, states)


class Ssm(RecurrentModule):
    def __init__(self, plan: StateSpace, hidden: int):
        heads, keys, values = plan.heads, (plan.groups, plan.state), (plan.heads, plan.head_dim)
        super().__init__(plan, hidden, {"q": keys, "k": keys, "v": values}, {"gate": values, "step": (heads, 1)})
        self.plan, width = plan, heads * plan.head_dim
        self.step_bias = vector("recurrent.step_bias", heads, heads)
        self.log_rate = vector("recurrent.log_rate", heads, heads)
        self.skip = vector("recurrent.skip", heads, heads)
        span = width // plan.norm_groups
        self.inner_norm = Normalizer(plan.inner_norm, "recurrent.inner_norm", width, span=span, units=heads)

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        plan, memory = self.plan, inputs.memory
        *qkv, gate, steps = self.project.each(inputs.normed, step)
        (queries, keys, values), tails = self.convolve(qkv, plan.activation, memory, step)
        steps, values = apply(plan.step, x=steps + self.step_bias.get_value()[None]), values.reshape(*steps.shape, -1)
        mixed, states = linear_recurrence(
            _for_heads(queries, plan.state, steps.shape[1]),
            _for_heads(keys, plan.state, steps.shape[1]),
            values * steps[..., None],
            -jnp.exp(self.log_rate.get_value())[None] * steps,
            None,
            memory.pool[1],
            memory.table[:, 0],
            step.batch,
        )
        mixed += self.skip.get_value()[None, :, None] * values
        return self.out(self.inner_norm(mixed.reshape(gate.shape) * jax.nn.silu(gate), step), step), (tails, states)


class Conv(RecurrentModule):
    def __init__(self, plan: ShortConv, hidden: int):
        super().__init__(plan, hidden, {"v": (hidden, 1)}, {"k": (hidden, 1), "q": (hidden, 1)})

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        values, before, after = self.project.each(inputs.normed, step)
        (mixed,), tails = self.convolve([before * values], "x", inputs.memory, step)
        return self.out(after * mixed, step), (tails,)


def _for_heads(flat: Float[Array, "tokens width"], dim: int, heads: int) -> Float[Array, "tokens heads dim"]:
    shared = flat.reshape(flat.shape[0], -1, dim)
    return jnp.repeat(shared, heads // shared.shape[1], axis=1)


def _unit(x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
