"""Grouped and latent attention. They differ only in how they make queries, keys and values."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchModule, Inputs
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.position import rotate, slopes
from tomlm.compiler.layers.step import Devices, Step
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.attention import Attention, GroupedAttention, LatentAttention, QkNorm
from tomlm.compiler.plan.position import Alibi, Position
from tomlm.core.kernels.operands import AttentionShape, Pool
from tomlm.core.kernels.xla.linear import contract

CacheDtype = Literal["float32", "bfloat16", "int8"]
Heads = Float[Array, "tokens _heads _width"]


def attention_shape(plan: Attention, position: Position, devices: Devices, cache_dtype: CacheDtype) -> AttentionShape:
    if isinstance(plan, LatentAttention):
        kv_heads, key_dim, value_dim = 1, plan.kv_rank + plan.rotary_dim, plan.kv_rank
        query_dim = plan.plain_dim + plan.rotary_dim
    else:
        kv_heads, key_dim, value_dim = plan.key_heads, plan.head_dim, plan.value_dim or plan.head_dim
        query_dim = key_dim
    return AttentionShape(
        heads=devices.units_here(plan.heads),
        kv_heads=devices.units_here(kv_heads),
        key_dim=key_dim,
        value_dim=value_dim,
        scale=plan.score_scale or query_dim**-0.5,
        cache_dtype=cache_dtype,
        latent=isinstance(plan, LatentAttention),
        window=plan.window,
        aligned_window=plan.window is not None and plan.window_type == "chunked",
        cap=plan.cap,
        sinks=plan.sinks,
        alibi=isinstance(position, Alibi),
    )


class AttentionModule(BranchModule):
    def __init__(self, plan: Attention, position: Position, shape: AttentionShape, hidden: int, value_dim: int):
        super().__init__(plan, "attention", hidden)
        self.common, self.position, self.shape = plan, position, shape
        heads, width = plan.heads, plan.heads * value_dim
        gate = Part("attention.gate", heads if plan.gate == "head" else width, heads)
        out_bias = plan.bias if plan.out_bias is None else plan.out_bias
        self.sinks = vector("attention.sinks", heads, heads) if plan.sinks else None
        self.gate = None if plan.gate == "none" else Linear(hidden, gate, bias=plan.gate_bias)
        self.inner_norm = Normalizer(plan.inner_norm, "attention.inner_norm", width, units=heads)
        self.out = Linear(width, Part("attention.out", hidden), bias=out_bias, input_units=heads)

    def project(self, x: Float[Array, "tokens hidden"], step: Step) -> tuple[Heads, Heads | None, Heads | None]:
        raise NotImplementedError

    def expand(self, mixed: Heads) -> Heads:
        return mixed

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        plan, x, memory = self.common, inputs.normed, inputs.memory
        queries, keys, values = self.project(x, step)
        if plan.query_scale:
            queries *= apply(plan.query_scale, position=step.batch.positions)[:, None, None]
        keys, values = (None if each is None else step.as_operand(each) for each in (keys, values))
        sinks = None if self.sinks is None else self.sinks.get_value()
        alibi = None
        if isinstance(self.position, Alibi):
            alibi = step.devices.share(slopes(self.position, plan.heads), 0, plan.heads)
        mixed, pool = step.devices.kernels.attend(
            self.shape, step.as_operand(queries), keys, values, memory.pool, memory.table, step.batch, sinks, alibi
        )
        mixed = self.expand(mixed)
        if self.gate is not None:
            gate = apply(plan.gate_activation, x=self.gate(x, step))
            mixed = mixed.astype(jnp.float32) * gate.reshape(*mixed.shape[:2], -1)
        return self.out(self.inner_norm(mixed.reshape(x.shape[0], -1), step), step), pool


class Grouped(AttentionModule):
    def __init__(self, plan: GroupedAttention, position: Position, shape: AttentionShape, hidden: int):
        super().__init__(plan, position, shape, hidden, shape.value_dim)
        self.plan = plan
        parts = [Part("attention.q", plan.heads * plan.head_dim, plan.heads)]
        if makes_keys := plan.kv_from is None:
            parts.append(Part("attention.k", plan.key_heads * plan.head_dim, plan.key_heads))
        if makes_keys and not plan.values_from_keys:
            parts.append(Part("attention.v", plan.key_heads * shape.value_dim, plan.key_heads))
        self.qkv = Linear(hidden, *parts, bias=plan.bias)
        self.q_norm = _head_norm(plan.qk_norm, "attention.q_norm", plan.heads, plan.head_dim)
        self.k_norm = _head_norm(
            plan.qk_norm if makes_keys else None, "attention.k_norm", plan.key_heads, plan.head_dim
        )
        self.v_norm = Normalizer(plan.value_norm if makes_keys else None, "attention.v_norm", shape.value_dim)

    def project(self, x: Float[Array, "tokens hidden"], step: Step) -> tuple[Heads, Heads | None, Heads | None]:
        queries, *rest = self.qkv.by_part(x, step)
        queries = self._position(queries, self.q_norm, step)
        if not rest:
            return queries, None, None
        values = self.v_norm(rest[-1].reshape(x.shape[0], -1, self.shape.value_dim), step)
        return queries, self._position(rest[0], self.k_norm, step), self._clip(values)

    def _position(self, flat: Float[Array, "tokens width"], norm: Normalizer, step: Step) -> Heads:
        heads = flat.reshape(flat.shape[0], -1, self.plan.head_dim)
        if self.plan.qk_norm and self.plan.qk_norm.after_rope:
            return norm(rotate(self._clip(heads), self.position, step.rotation), step)
        return rotate(self._clip(norm(heads, step)), self.position, step.rotation)

    def _clip(self, heads: Heads) -> Heads:
        return heads if self.plan.clip is None else jnp.clip(heads, -self.plan.clip, self.plan.clip)


def _head_norm(plan: QkNorm | None, role: str, heads: int, head_dim: int) -> Normalizer:
    if plan is None or plan.scope == "head":
        return Normalizer(plan, role, head_dim)
    return Normalizer(plan, role, heads * head_dim, span=head_dim if plan.scope == "each_head" else None, units=heads)


class Latent(AttentionModule):
    """The maps up from the latent are applied to queries and results, so keys and values are never expanded."""

    def __init__(self, plan: LatentAttention, position: Position, shape: AttentionShape, hidden: int):
        super().__init__(plan, position, shape, hidden, plan.value_dim)
        self.plan, heads = plan, plan.heads
        parts = [Part("attention.kv_down", plan.kv_rank), Part("attention.k_rotary", plan.rotary_dim)]
        if plan.query_rank:
            parts.append(Part("attention.q_down", plan.query_rank))
        self.down = Linear(hidden, *parts, bias=plan.bias)
        query_norm = plan.latent_norm if plan.query_rank else None
        self.q_norm = Normalizer(query_norm, "attention.q_latent_norm", plan.query_rank or 0)
        self.kv_norm = Normalizer(plan.latent_norm, "attention.kv_latent_norm", plan.kv_rank)
        self.q = Linear(
            plan.query_rank or hidden, Part("attention.q", heads * (plan.plain_dim + plan.rotary_dim), heads)
        )
        self.k_up = Weight(Slot("operand", (Part("attention.k_up", heads * plan.plain_dim, heads),), plan.kv_rank))
        self.v_up = Weight(Slot("operand", (Part("attention.v_up", heads * plan.value_dim, heads),), plan.kv_rank))

    def project(self, x: Float[Array, "tokens hidden"], step: Step) -> tuple[Heads, Heads | None, Heads | None]:
        plan = self.plan
        latent, rotary_key, *query_latent = self.down.by_part(x, step)
        queries = self.q(self.q_norm(query_latent[0], step) if query_latent else x, step)
        plain, rotary = jnp.split(queries.reshape(x.shape[0], self.shape.heads, -1), [plan.plain_dim], axis=-1)
        k_up = self.k_up.get_value().reshape(-1, plan.plain_dim, plan.kv_rank)
        queries = jnp.concatenate(
            [_by_head("thd,hdr->htr", step.as_operand(plain), k_up), rotate(rotary, self.position, step.rotation)],
            axis=-1,
        )
        keys = [self.kv_norm(latent, step)[:, None], rotate(rotary_key[:, None], self.position, step.rotation)]
        return queries, jnp.concatenate(keys, axis=-1), None

    def expand(self, mixed: Heads) -> Heads:
        v_up = self.v_up.get_value().reshape(-1, self.plan.value_dim, self.plan.kv_rank)
        return _by_head("thr,hdr->htd", mixed, v_up)


def _by_head(subscripts: str, x: Heads, maps: Float[Array, "heads width rank"]) -> Heads:
    """A batched product puts heads first. A GPU moves them back for free only if the last axis stays last."""
    return contract(subscripts, x, maps).swapaxes(0, 1)
