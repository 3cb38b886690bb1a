"""What grouped and latent attention share: their common keys, the cache, the kernel's call and the output."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.expr.formulas import apply, check_can_be_shared
from tomlm.compiler.layers.branch import (
    BranchInputs,
    BranchModule,
    BranchResult,
    BranchSite,
    CacheNeed,
)
from tomlm.compiler.layers.distance_bias import DistanceBias
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.position import rotate, slopes
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.base import (
    Formula,
    NormSlot,
    Positive,
    Size,
    formula_of,
)
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.position import Alibi
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Mask, PositionBias

Heads = Float[Array, "tokens _heads _width"]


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


class HeadSizes(NamedTuple):
    """The sizes of a layer's heads, over all devices."""

    kv_heads: int
    cached_key: int
    cached_value: int
    query: int
    """The width of a query as the model defines it, which sets the default scale of the scores."""
    result: int
    """The width of each head's input to the output map."""
    is_latent: bool = False


def _attention_shape(plan: BaseAttention, sizes: HeadSizes, site: BranchSite) -> AttentionShape:
    return AttentionShape(
        heads=site.devices.units_here(plan.heads),
        kv_heads=site.devices.units_here(sizes.kv_heads),
        key_dim=sizes.cached_key,
        value_dim=sizes.cached_value,
        scale=plan.score_scale or sizes.query**-0.5,
        cache_dtype=site.devices.kernels.dtype if plan.mask == "full" else site.cache_dtype,
        latent=sizes.is_latent,
        window=plan.window,
        aligned_window=plan.window is not None and plan.window_type == "chunked",
        cap=plan.cap,
        sinks=plan.sinks,
        alibi=isinstance(site.layer.position, Alibi),
        bias_reach=plan.distance_bias.max_distance if plan.distance_bias else None,
        mask=plan.mask,
    )


class AttentionModule(BranchModule):
    """Attention from the queries, keys and values onward. A subclass makes those, in `project`."""

    def __init__(self, plan: BaseAttention, sizes: HeadSizes, site: BranchSite):
        super().__init__(plan, site)
        self.common, self.shape = plan, _attention_shape(plan, sizes, site)
        self.position, self.kv_layout = site.layer.position, site.layer.kv.layout
        hidden, heads, width = site.hidden, plan.heads, plan.heads * sizes.result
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
