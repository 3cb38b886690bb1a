"""Softmax attention, grouped or latent. The two differ only in how they make queries, keys and values."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from tomlm.compiler.expr.formulas import apply, check_can_be_shared
from tomlm.compiler.layers.branch import (
    BranchInputs,
    BranchKind,
    BranchModule,
    BranchResult,
    BranchSite,
    CacheNeed,
)
from tomlm.compiler.layers.distance_bias import DistanceBias
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.lora import latent_update
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.position import rotate, slopes
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.base import (
    NORMED,
    OVER_DEFAULT_NORM,
    Formula,
    Norm,
    NormSlot,
    Positive,
    Size,
    formula_of,
)
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.position import Alibi
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Mask, PositionBias

Heads = Float[Array, "tokens _heads _width"]

ROLES = {
    "q": "The query map. In latent attention, each head's plain part and then its rotary part.",
    "k": "The key map.",
    "v": "The value map.",
    "gate": "The output gate's map.",
    "out": "The output map.",
    "q_norm": "The norm on queries.",
    "k_norm": "The norm on keys.",
    "v_norm": "The norm on values.",
    "inner_norm": "The norm before the output map.",
    "sinks": "One logit for each head.",
    "distance_bias": "A bias for each bucket of distances and each head.",
    "q_down": "The map to the query latent.",
    "q_latent_norm": "The norm on the query latent.",
    "kv_down": "The map to the key-value latent.",
    "k_rotary": "The map to the shared rotary key.",
    "kv_latent_norm": "The norm on the key-value latent.",
    "k_up": "The map from that latent to each head's plain key.",
    "v_up": "The map from that latent to each head's value.",
}


class QkNorm(Norm):
    """A norm on queries and another on keys."""

    scope: Literal["head", "each_head", "projection"] = "head"
    """Normalise each head with one shared gain, each head with a gain of its own, or all heads together."""
    after_rope: bool = False
    """Normalise after the rotation, not before."""


class BaseAttention(BranchPlan):
    also_reads: ClassVar[tuple[str, ...]] = ("position", "kv")

    heads: Size
    """Query heads."""
    bias: bool = False
    """The maps that read the input have biases."""
    out_bias: bool | None = None
    """The output map has a bias. By default, as `bias`."""
    score_scale: Positive | None = None
    """Multiplies the scores. By default, one over the square root of a query's width."""
    query_scale: Annotated[str, formula_of("position")] | None = None
    """A formula of `position` that multiplies each query."""
    cap: Positive | None = None
    """Scaled scores pass through `cap * tanh(score / cap)`."""
    mask: Mask = "causal"
    """A query sees the keys up to its own; with `spans`, also the rest of its image; with `full`, the whole sequence.
    A `full` layer keeps no cache, and its model cannot generate."""
    window: Size | None = None
    """A query sees this many keys, its own included. With a `full` mask, it sees as many on each side."""
    window_type: Literal["sliding", "chunked"] = "sliding"
    """The window ends at the query, or is the fixed chunk that the query falls in."""
    distance_bias: DistanceBias | None = None
    """A learned bias on each score, by the distance between the key and the query."""
    sinks: bool = False
    """A learned logit for each head joins the softmax and adds no value."""
    gate: Literal["none", "element", "head"] = "none"
    """Multiply each element, or each head, of the result by a projection of the input."""
    gate_activation: Formula = "sigmoid(x)"
    """A formula of `x`, applied to that projection."""
    gate_bias: bool = False
    """That projection has a bias."""
    inner_norm: NormSlot = None
    """A norm on the input of the output map."""

    def traits(self) -> list[str]:
        options = [option for option in ("window", "sinks") if getattr(self, option)]
        return ["encoder", *options] if self.mask == "full" else options

    @property
    def token_mask(self) -> Mask:
        return self.mask


class GroupedAttention(BaseAttention):
    """Multi-head, grouped-query or multi-query attention."""

    type: Literal["mha", "gqa", "mqa"]
    head_dim: Size
    """The width of a query and of a key."""
    kv_heads: Size | None = None
    """Key and value heads, for `gqa`."""
    value_dim: Size | None = None
    """The width of a value. By default, `head_dim`."""
    clip: Positive | None = None
    """Clip queries, keys and values to this magnitude, after any norm that comes before the rotation."""
    qk_norm: Annotated[QkNorm | None, OVER_DEFAULT_NORM] = None
    """Norms on queries and keys."""
    value_norm: NormSlot = None
    """A norm on each head of the values."""
    values_from_keys: bool = False
    """There is no value map: the key map's raw output serves."""
    kv_from: Annotated[int, Field(ge=0)] | None = None
    """Read the keys and values of this earlier layer, and make none."""

    @property
    def key_heads(self) -> int:
        return self.kv_heads or (1 if self.type == "mqa" else self.heads)

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        return (self.head_dim,)

    @property
    def cache_from(self) -> int | None:
        return self.kv_from

    def traits(self) -> list[str]:
        return ["attention", *super().traits()]

    def check_in_model(self, model: ModelSettings, earlier: Sequence[BranchPlan | None]) -> None:
        if self.kv_from is None:
            return
        if self.mask == "full":
            raise ValueError("kv_from reads a cache, which a layer with a full mask does not have.")
        lender = earlier[self.kv_from] if self.kv_from < len(earlier) else None
        if (
            not isinstance(lender, GroupedAttention)
            or lender.kv_from is not None
            or lender.mask == "full"
            or lender._cache_form() != self._cache_form()
        ):
            raise ValueError(
                f"layer {len(earlier)} reads the keys of layer {self.kv_from}, which must come earlier, make its own, "
                "and have the same KV heads, widths and window."
            )

    def _cache_form(self) -> tuple[object, ...]:
        return self.key_heads, self.head_dim, self.value_dim or self.head_dim, self.window, self.window_type

    @model_validator(mode="after")
    def _heads_agree(self) -> "GroupedAttention":
        if (self.kv_heads is not None) != (self.type == "gqa"):
            raise ValueError("kv_heads is needed for type 'gqa', and only there.")
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.key_heads}).")
        if self.values_from_keys and self.value_dim not in (None, self.head_dim):
            raise ValueError("values_from_keys needs value_dim to equal head_dim.")
        return self


class LatentAttention(BaseAttention):
    """Keys and values expand from one low-rank latent. Only that and one shared rotary key are cached."""

    type: Literal["mla"]
    kv_rank: Size
    """The width of the latent."""
    query_rank: Size | None = None
    """If set, queries too pass through a latent."""
    plain_dim: Size
    """The part of a query and a key that is not rotated."""
    rotary_dim: Size
    """The part that is."""
    value_dim: Size
    """The width of a value."""
    latent_norm: NormSlot = NORMED
    """The norm on each latent."""

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        return (self.rotary_dim,)

    def traits(self) -> list[str]:
        return ["latent attention", *super().traits()]


def _attention_shape(plan: GroupedAttention | LatentAttention, site: BranchSite) -> AttentionShape:
    if isinstance(plan, LatentAttention):
        kv_heads, key_dim, value_dim = 1, plan.kv_rank + plan.rotary_dim, plan.kv_rank
        query_dim = plan.plain_dim + plan.rotary_dim
    else:
        kv_heads, key_dim, value_dim = plan.key_heads, plan.head_dim, plan.value_dim or plan.head_dim
        query_dim = key_dim
    return AttentionShape(
        heads=site.devices.units_here(plan.heads),
        kv_heads=site.devices.units_here(kv_heads),
        key_dim=key_dim,
        value_dim=value_dim,
        scale=plan.score_scale or query_dim**-0.5,
        cache_dtype=site.devices.kernels.dtype if plan.mask == "full" else site.cache_dtype,
        latent=isinstance(plan, LatentAttention),
        window=plan.window,
        aligned_window=plan.window is not None and plan.window_type == "chunked",
        cap=plan.cap,
        sinks=plan.sinks,
        alibi=isinstance(site.layer.position, Alibi),
        bias_reach=plan.distance_bias.max_distance if plan.distance_bias else None,
        mask=plan.mask,
    )


class AttentionModule(BranchModule):
    """What both types share: the cache, the attention kernel, the gate and the output map."""

    def __init__(self, plan: GroupedAttention | LatentAttention, site: BranchSite, value_dim: int):
        super().__init__(plan, site)
        self.common, self.shape = plan, _attention_shape(plan, site)
        self.position, self.kv_layout = site.layer.position, site.layer.kv.layout
        hidden, heads, width = site.hidden, plan.heads, plan.heads * value_dim
        gate = Part(site.role("gate"), heads if plan.gate == "head" else width, heads)
        out_bias = plan.bias if plan.out_bias is None else plan.out_bias
        self.sinks = vector(site.role("sinks"), heads, heads) if plan.sinks else None
        self.distance_bias = None
        if plan.distance_bias:
            if self.shape.alibi:
                raise TomlmError("A layer has both ALiBi and a distance_bias. Remove one of them from the spec.")
            buckets = Part(site.role("distance_bias"), plan.distance_bias.buckets)
            self.distance_bias = nnx.data(Weight(Slot("array", (buckets,), heads)))
        if plan.gate != "none":
            check_can_be_shared(plan.gate_activation, site.devices.tp)
        self.gate = None if plan.gate == "none" else Linear(hidden, gate, bias=plan.gate_bias)
        self.inner_norm = NormModule(plan.inner_norm, site.role("inner_norm"), width, units=heads)
        self.out = Linear(width, Part(site.role("out"), hidden), bias=out_bias, input_units=heads)

    def project(self, x: Float[Array, "tokens hidden"], step: StepContext) -> tuple[Heads, Heads | None, Heads | None]:
        """The queries, and the keys and values to be cached."""
        raise NotImplementedError

    def expand(self, mixed: Heads, step: StepContext) -> Heads:
        """Each head's result at its full width."""
        return mixed

    def rotate(self, heads: Heads, step: StepContext) -> Heads:
        return rotate(heads, self.position, step.rotations.get(heads.shape[-1]))

    def _position_bias(self, step: StepContext) -> PositionBias | None:
        plan = self.common
        if isinstance(self.position, Alibi):
            return step.devices.share(slopes(self.position, plan.heads), 0, plan.heads)
        if plan.distance_bias is None or self.distance_bias is None:
            return None
        by_distance = self.distance_bias.get_value()[plan.distance_bias.bucket_by_distance()]
        return step.devices.share(by_distance.T, 0, plan.heads)

    def cache_needs(self, devices: Devices) -> tuple[CacheNeed, ...]:
        if self.shape.mask == "full":
            return ()
        return (CacheNeed(self.kv_layout, devices.kernels.page_shapes(self.shape), self.shape.window),)

    def attention_shapes(self) -> tuple[AttentionShape, ...]:
        return (self.shape,)

    def explain_kernels(self, kernels: Kernels) -> dict[str, str]:
        if self.shape.mask == "full":
            return {"attention": kernels.explain_attention(self.shape, False)}
        return {
            "attention in prefill": kernels.explain_attention(self.shape, False),
            "attention in decode": kernels.explain_attention(self.shape, True),
        }

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        plan, x, kernels = self.common, inputs.normed, step.devices.kernels
        queries, keys, values = self.project(x, step)
        if plan.query_scale:
            queries *= apply(plan.query_scale, position=step.batch.positions)[:, None, None]
        keys, values = (None if each is None else step.as_operand(each) for each in (keys, values))
        sinks = None if self.sinks is None else self.sinks.get_value()
        bias = self._position_bias(step)
        queries, pools = step.as_operand(queries), []
        if self.shape.mask == "full":
            assert keys is not None
            mixed = kernels.attend_uncached(self.shape, queries, keys, values, step.batch, sinks, bias)
        else:
            cache = inputs.caches[0]
            mixed, pool = kernels.attend(
                self.shape, queries, keys, values, cache.pool, cache.block_table, step.batch, sinks, bias
            )
            pools.append(pool)
        mixed = self.expand(mixed, step)
        if self.gate is not None:
            gate = apply(plan.gate_activation, x=self.gate(x, step))
            mixed = mixed.astype(jnp.float32) * gate.reshape(*mixed.shape[:2], -1)
        return self.out(self.inner_norm(mixed.reshape(x.shape[0], -1), step), step), tuple(pools)


class GroupedAttentionModule(AttentionModule):
    def __init__(self, plan: GroupedAttention, site: BranchSite):
        value_dim, makes_keys = plan.value_dim or plan.head_dim, plan.kv_from is None
        super().__init__(plan, site, value_dim)
        self.plan = plan
        self.qkv = _qkv_maps(plan, site)
        self.q_norm = _head_norm(plan.qk_norm, site.role("q_norm"), plan.heads, plan.head_dim)
        self.k_norm = _head_norm(
            plan.qk_norm if makes_keys else None, site.role("k_norm"), plan.key_heads, plan.head_dim
        )

    def project(self, x: Float[Array, "tokens hidden"], step: StepContext) -> tuple[Heads, Heads | None, Heads | None]:
        queries, *keys_and_values = self.qkv.by_part(x, step)
        queries = self._norm_and_rotate(queries, self.q_norm, step)
        if not keys_and_values:
            return queries, None, None
        keys, values = keys_and_values
        values = values.reshape(x.shape[0], -1, self.shape.value_dim)
        return queries, self._norm_and_rotate(keys, self.k_norm, step), self._clip(values)

    def _norm_and_rotate(self, flat: Float[Array, "tokens width"], norm: NormModule, step: StepContext) -> Heads:
        heads = flat.reshape(flat.shape[0], -1, self.plan.head_dim)
        if self.plan.qk_norm and self.plan.qk_norm.after_rope:
            return norm(self.rotate(self._clip(heads), step), step)
        return self.rotate(self._clip(norm(heads, step)), step)

    def _clip(self, heads: Heads) -> Heads:
        return heads if self.plan.clip is None else jnp.clip(heads, -self.plan.clip, self.plan.clip)


def _qkv_maps(plan: GroupedAttention, site: BranchSite) -> Linear | GraphModule:
    """What makes the queries, and the keys and values unless another layer lends those."""
    parts = [Part(site.role("q"), plan.heads * plan.head_dim, plan.heads)]
    if plan.kv_from is None:
        if plan.values_from_keys or plan.value_norm:
            graph = expand("qkv", site.name, plan, site.model, plan.value_norm, key_heads=plan.key_heads)
            return GraphModule(graph, site.devices)
        parts.append(Part(site.role("k"), plan.key_heads * plan.head_dim, plan.key_heads))
        parts.append(Part(site.role("v"), plan.key_heads * (plan.value_dim or plan.head_dim), plan.key_heads))
    return Linear(site.hidden, *parts, bias=plan.bias)


def _head_norm(plan: QkNorm | None, role: str, heads: int, head_dim: int) -> NormModule:
    if plan is None or plan.scope == "head":
        return NormModule(plan, role, head_dim)
    return NormModule(plan, role, heads * head_dim, span=head_dim if plan.scope == "each_head" else None, units=heads)


class LatentAttentionModule(AttentionModule):
    """The maps up from the latent are applied to queries and results, so keys and values are never expanded."""

    def __init__(self, plan: LatentAttention, site: BranchSite):
        super().__init__(plan, site, plan.value_dim)
        self.plan, heads = plan, plan.heads
        parts = [Part(site.role("kv_down"), plan.kv_rank), Part(site.role("k_rotary"), plan.rotary_dim)]
        if plan.query_rank:
            parts.append(Part(site.role("q_down"), plan.query_rank))
        self.down = Linear(site.hidden, *parts, bias=plan.bias)
        query_norm = plan.latent_norm if plan.query_rank else None
        self.q_norm = NormModule(query_norm, site.role("q_latent_norm"), plan.query_rank or 0)
        self.kv_norm = NormModule(plan.latent_norm, site.role("kv_latent_norm"), plan.kv_rank)
        self.q = Linear(
            plan.query_rank or site.hidden, Part(site.role("q"), heads * (plan.plain_dim + plan.rotary_dim), heads)
        )
        self.k_part = Part(site.role("k_up"), heads * plan.plain_dim, heads)
        self.v_part = Part(site.role("v_up"), heads * plan.value_dim, heads)
        self.k_up = Weight(Slot("operand", (self.k_part,), plan.kv_rank))
        self.v_up = Weight(Slot("operand", (self.v_part,), plan.kv_rank))

    def project(self, x: Float[Array, "tokens hidden"], step: StepContext) -> tuple[Heads, Heads | None, Heads | None]:
        plan = self.plan
        latent, rotary_key, *query_latent = self.down.by_part(x, step)
        queries = self.q(self.q_norm(query_latent[0], step) if query_latent else x, step)
        plain, rotary = jnp.split(queries.reshape(x.shape[0], self.shape.heads, -1), [plan.plain_dim], axis=-1)
        k_up = self.k_up.get_value().reshape(-1, plan.plain_dim, plan.kv_rank)
        in_latent = _by_head(step.as_operand(plain), k_up, step, transposed=True)
        if self.k_part.role in step.adapters:
            in_latent += latent_update(plain, self.k_part, step, transposed=True)
        queries = jnp.concatenate([in_latent, self.rotate(rotary, step)], axis=-1)
        keys = [self.kv_norm(latent, step)[:, None], self.rotate(rotary_key[:, None], step)]
        return queries, jnp.concatenate(keys, axis=-1), None

    def expand(self, mixed: Heads, step: StepContext) -> Heads:
        v_up = self.v_up.get_value().reshape(-1, self.plan.value_dim, self.plan.kv_rank)
        expanded = _by_head(mixed, v_up, step, transposed=False)
        if self.v_part.role in step.adapters:
            expanded += latent_update(mixed, self.v_part, step, transposed=False)
        return expanded


def _by_head(x: Heads, maps: Float[Array, "heads width rank"], step: StepContext, transposed: bool) -> Heads:
    """A batched product puts heads first. A GPU moves them back for free only if the last axis stays last."""
    return step.devices.kernels.block_linear(x, maps, step.batch.live, transposed).swapaxes(0, 1)


KIND = BranchKind(
    "attention",
    {GroupedAttention: GroupedAttentionModule, LatentAttention: LatentAttentionModule},
    ROLES,
    mixes_tokens=True,
)
