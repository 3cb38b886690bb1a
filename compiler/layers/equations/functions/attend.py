"""Softmax attention over the cached keys and values of earlier tokens."""

import math
from typing import ClassVar, Literal

from jaxtyping import Array

from tomlm.compiler.expr.expressions import ExpressionError
from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.functions.axes import Join
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint, show
from tomlm.compiler.plan.base import Positive, Size
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape

WindowType = Literal["sliding", "chunked"]


class Attend(Operation):
    """Its operands are the queries, the keys, the values unless the cache is latent, and any sinks."""

    is_local: ClassVar[bool] = False
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True
    also_reads: ClassVar[tuple[str, ...]] = ("kv",)

    label: str
    heads: Axes
    """The queries' heads, in an order in which neighbours share a KV head."""
    kv_heads: Axes
    key: Axis
    value: Axes
    latent: bool
    scale: Positive
    window: Size | None
    window_type: WindowType
    cap: Positive | None
    sinks: bool

    def cuts(self, site: OperationSite) -> tuple[Axis | None, Axis | None]:
        """How the queries are cut, and how the keys and values are."""
        cut = site.sharding.cut_of(self.heads)
        if cut is None or cut in self.kv_heads:
            return cut, cut
        grouped = [axis for axis in self.kv_heads if axis not in self.heads]
        if not grouped or cut != self.heads[len(self.kv_heads) - 1]:
            return cut, None
        tp = site.devices.tp
        return (cut, grouped[0]) if grouped[0].size % tp == 0 or tp % grouped[0].size == 0 else (None, None)

    def shape(self, site: OperationSite) -> AttentionShape:
        cut, kv_cut = self.cuts(site)
        return AttentionShape(
            heads=math.prod(site.sharding.sizes_here(self.heads, cut).values()),
            kv_heads=math.prod(site.sharding.sizes_here(self.kv_heads, kv_cut).values()),
            key_dim=self.key.size,
            value_dim=size_of(self.value),
            scale=self.scale,
            cache_dtype=site.cache_dtype,
            latent=self.latent,
            window=self.window,
            aligned_window=self.window is not None and self.window_type == "chunked",
            cap=self.cap,
            sinks=self.sinks,
        )

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        assert site.layer is not None
        return (CacheNeed(site.layer.kv.layout, site.devices.kernels.page_shapes(self.shape(site)), self.window),)

    def attention_shapes(self, site: OperationSite) -> tuple[AttentionShape, ...]:
        return (self.shape(site),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {
            f"{self.label} in prefill": kernels.explain_attention(self.shape(site), False),
            f"{self.label} in decode": kernels.explain_attention(self.shape(site), True),
        }

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        sharding, step, cache = run.site.sharding, run.step, run.caches[0]
        cut, kv_cut = self.cuts(run.site)
        heads, kv_heads = sharding.sizes_here(self.heads, cut), sharding.sizes_here(self.kv_heads, kv_cut)

        def by_head(x: NamedArray, along: Axis | None, sizes: dict[str, int], width: Axes) -> Array:
            whole = run.for_each_token(sharding.recut(x, along)).expanded(sizes)
            return step.as_operand(whole.flattened([TOKEN], sizes, names_of(width)))

        queries, keys = (
            by_head(operands[0], cut, heads, (self.key,)),
            by_head(operands[1], kv_cut, kv_heads, (self.key,)),
        )
        values = None if self.latent else by_head(operands[2], kv_cut, kv_heads, self.value)
        sinks = sharding.recut(operands[-1], cut).as_float().expanded(heads).flattened(heads) if self.sinks else None
        mixed, pool = step.devices.kernels.attend(
            self.shape(run.site), queries, keys, values, cache.pool, cache.block_table, step.batch, sinks
        )
        run.pools = (pool,)
        return NamedArray.of(mixed, {TOKEN: -1} | heads | dict(self.value), cut).as_float()


def head_axes(q: Term, k: Term, key: Axis) -> tuple[Axes, Axes]:
    """The queries' heads and the keys' heads. An axis of the keys alone groups the first one of the queries alone."""
    shared = tuple(axis for axis in k.without(key) if axis in q.axes)
    q_only, k_only = q.without(key, *shared), k.without(key, *shared)
    if k_only and (len(k_only) > 1 or not q_only or q_only[0].size % k_only[0].size):
        raise ExpressionError(
            f"keys with the axes {show(k.axes)} do not fit queries with {show(q.axes)}. Keys may have one axis that "
            "queries lack, whose size divides that of the queries' heads."
        )
    return (*shared, *q_only), (*shared, *k_only)


def starts_with(k: Term, v: Term, key: Axis) -> bool:
    """Whether the values are the keys, or the first of the pieces that the keys are joined from."""
    is_joined = isinstance(k.operation, Join) and k.operation.new == key.name and k.operands[0] is v
    return v is k or (is_joined and len(v.axes) == len(k.axes))


@builtin("attend")
def _attend(
    call: Call,
    q: Term,
    k: Term,
    v: Term,
    axis: Axis,
    *,
    scale: Positive | None = None,
    window: Size | None = None,
    window_type: WindowType = "sliding",
    cap: Positive | None = None,
    sinks: Term | None = None,
) -> Term:
    (key,) = joint(q.require(axis), k.require(axis))
    heads, kv_heads = head_axes(q, k, key)
    value = v.without(*kv_heads)
    if set(value) & set(heads):
        raise ExpressionError(f"values with the axes {show(v.axes)} have heads that keys with {show(k.axes)} lack.")
    if sinks is not None and (sinks.per_token or not set(sinks.axes) <= set(heads)):
        raise ExpressionError(f"sinks are a weight for each of the heads {show(heads)}, not {show(sinks.axes)}.")
    latent = starts_with(k, v, key) and size_of(kv_heads) == 1
    operation = Attend(
        label=call.label,
        heads=heads,
        kv_heads=kv_heads,
        key=key,
        value=value,
        latent=latent,
        scale=scale or key.size**-0.5,
        window=window,
        window_type=window_type,
        cap=cap,
        sinks=sinks is not None,
    )
    operands = [q, k, *([] if latent else [v]), *([] if sinks is None else [sinks])]
    return call.emit(operation, *operands, axes=(*heads, *value), per_token=True)
