"""Softmax attention over the cached keys and values of earlier tokens.

The plain kind goes to the tuned attention kernels. The rest goes to `core/kernels/sparse`, in pages of its own format.
"""

import math
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.functions.axes import Join, spread
from tomlm.compiler.layers.equations.functions.keys import Every, LayerNumber, pair_function, tokens_for_a_key
from tomlm.compiler.layers.equations.functions.stored import new_rows, page_shapes, paged_rows, to_be_stored
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Pick, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint, show
from tomlm.compiler.plan.base import Positive, Size
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Mask
from tomlm.core.kernels.sparse.attention import PagedAttention
from tomlm.core.kernels.sparse.pages import RowFormat

WindowType = Literal["sliding", "chunked"]
VALUES, LOGSUM = Pick(result=0), Pick(result=1)


class Attend(Operation):
    """Softmax attention. It has two results: the weighted values, and the log of the softmax's denominator."""

    is_local: ClassVar[bool] = False
    closes: ClassVar[str | None] = "keys"
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True
    also_reads: ClassVar[tuple[str, ...]] = ("kv",)

    label: str
    given: tuple[Literal["q", "k", "v", "sinks", "bias", "keys"], ...]
    """What each operand is. A latent cache has no `v`, and one that an earlier layer fills has no `k` either."""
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
    sinks_by_token: bool
    every: Every
    kv_from: LayerNumber | None
    mask: Mask

    @property
    def token_mask(self) -> Mask:
        return self.mask

    def cuts(self, site: OperationSite) -> tuple[Axis | None, Axis | None]:
        """The axis along which `--tp` cuts the queries, and the one for the keys and values.

        If the devices cannot each get whole groups of queries with their KV heads, neither is cut.
        """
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
            cache_dtype=site.devices.kernels.dtype if self.mask == "full" else site.cache_dtype,
            latent=self.latent,
            window=self.window,
            aligned_window=self.window is not None and self.window_type == "chunked",
            cap=self.cap,
            sinks="sinks" in self.given,
            mask=self.mask,
        )

    def _beyond_plain(self, site: OperationSite) -> list[str]:
        """What this call asks for that the tuned kernels lack."""
        asked = {
            "keys": "keys" in self.given,
            "bias": "bias" in self.given,
            "every": self.every > 1,
            "sinks for each token": self.sinks_by_token,
            "logsum": any(reader.operation == LOGSUM for reader in site.readers),
        }
        return [name for name, is_asked in asked.items() if is_asked]

    def _row_formats(self, site: OperationSite) -> list[RowFormat]:
        shape = self.shape(site)
        widths = [shape.key_dim] if self.latent else [shape.key_dim, shape.value_dim]
        return [RowFormat((shape.kv_heads, width), shape.cache_dtype, self.every) for width in widths]

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        assert site.layer is not None
        if self.mask == "full":
            return ()
        layout, label = site.layer.kv.layout, self.label
        if self._beyond_plain(site):
            pools = [page_shapes(form, site) for form in self._row_formats(site)]
            label += f" (every={self.every})"
        else:
            pools = [site.devices.kernels.page_shapes(self.shape(site))]
        return tuple(CacheNeed(layout, pages, self.window, label, self.kv_from) for pages in pools)

    def attention_shapes(self, site: OperationSite) -> tuple[AttentionShape, ...]:
        return () if self._beyond_plain(site) else (self.shape(site),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        if asked := self._beyond_plain(site):
            reads = "only the selected keys" if "keys" in asked else "every visible key"
            verdict = kernels.describe(kernels.sparse_verdict("bias" in asked))
            return {f"{self.label}, with {', '.join(asked)}, over {reads}": verdict}
        if self.mask == "full":
            return {self.label: kernels.explain_attention(self.shape(site), False)}
        return {
            f"{self.label} in prefill": kernels.explain_attention(self.shape(site), False),
            f"{self.label} in decode": kernels.explain_attention(self.shape(site), True),
        }

    def evaluate(self, run: Run, *operands: Any) -> tuple[NamedArray, ...]:
        site, given = run.site, dict(zip(self.given, operands, strict=True))
        cut, kv_cut = self.cuts(site)
        heads, kv_heads = site.sharding.sizes_here(self.heads, cut), site.sharding.sizes_here(self.kv_heads, kv_cut)

        def by_head(name: str, along: Axis | None, sizes: dict[str, int], width: Axes) -> Array:
            return run.step.as_operand(new_rows(run, given[name]).as_array(site, along, sizes, sizes, names_of(width)))

        queries = by_head("q", cut, heads, (self.key,))
        widths = {"k": (self.key,), "v": self.value}
        new = {name: by_head(name, kv_cut, kv_heads, width) for name, width in widths.items() if name in given}
        read = self._read_rows if self._beyond_plain(site) else self._read_plain
        mixed, *logsum = read(run, given, queries, new)
        sizes = {TOKEN: -1} | heads
        values = NamedArray.of(mixed, sizes | dict(self.value), cut).as_float()
        return values, *(NamedArray.of(each, sizes, cut) for each in logsum)

    def _read_plain(self, run: Run, given: dict[str, Any], queries: Array, new: dict[str, Array]) -> tuple[Array, ...]:
        site, kernels, batch, (cut, _) = run.site, run.step.devices.kernels, run.step.batch, self.cuts(run.site)
        sinks = None
        if "sinks" in given:
            heads = site.sharding.sizes_here(self.heads, cut)
            sinks = site.sharding.recut(given["sinks"], cut).as_float().expanded(heads).flattened(heads)
        if self.mask == "full":
            return (kernels.attend_uncached(self.shape(site), queries, new["k"], new.get("v"), batch, sinks),)
        (cache,) = run.caches
        mixed, pool = kernels.attend(
            self.shape(site), queries, new.get("k"), new.get("v"), cache.pool, cache.block_table, batch, sinks
        )
        run.pools = (pool,)
        return (mixed,)

    def _read_rows(self, run: Run, given: dict[str, Any], queries: Array, new: dict[str, Array]) -> tuple[Array, ...]:
        site, kernels, (cut, kv_cut) = run.site, run.step.devices.kernels, self.cuts(run.site)
        heads, kv_heads = site.sharding.sizes_here(self.heads, cut), site.sharding.sizes_here(self.kv_heads, kv_cut)
        stored = [paged_rows(*each, kernels) for each in zip(self._row_formats(site), run.caches, strict=True)]
        for place, (name, rows) in enumerate(new.items()):
            stored[place] = stored[place].write(rows, new_rows(run, given[name]).batch)
        run.pools = tuple(each.pool for each in stored)

        picks = bias = sinks = None
        if "keys" in given:
            chosen = run.for_each_token(site.sharding.recut(given["keys"], kv_cut))
            own_heads = kv_heads if kv_heads.keys() & set(chosen.axes) else {}
            listed = chosen.sizes_without([TOKEN, *kv_heads])
            picks = chosen.expanded(own_heads).flattened([TOKEN], own_heads, listed).astype(jnp.int32)
        if "bias" in given:
            bias = pair_function(run, given["bias"], heads, cut)
        if "sinks" in given:
            sinks = new_rows(run, given["sinks"]).as_array(site, cut, heads, heads).astype(jnp.float32)
        attention = PagedAttention(self.shape(site), stored[0], None if self.latent else stored[1], picks, bias, sinks)
        return kernels.sparse(bias is not None).attend(attention, queries, run.step.batch)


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


def for_query_heads(call: Call, name: str, term: Term | None, heads: Axes, kv_heads: Axes) -> Term | None:
    """A bias or sinks, on the axes of the queries' heads. What is given for a KV head serves that head's queries."""
    if term is None:
        return None
    if not set(term.axes) <= {*heads, *kv_heads}:
        allowed = show(joint(heads, kv_heads))
        raise ExpressionError(f"{name} may have the axes of the heads, {allowed}, and has {show(term.axes)}.")
    if set(term.axes) <= set(heads):
        return term
    return spread(call, term, kv_heads[-1], heads[len(kv_heads) - 1])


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
    bias: Term | None = None,
    keys: Term | None = None,
    every: Every = 1,
    kv_from: LayerNumber | None = None,
    mask: Mask = "causal",
) -> Term:
    (key,) = joint(q.require(axis), k.require(axis))
    heads, kv_heads = head_axes(q, k, key)
    value = v.without(*kv_heads)
    if set(value) & set(heads):
        raise ExpressionError(f"values with the axes {show(v.axes)} have heads that keys with {show(k.axes)} lack.")
    sinks = for_query_heads(call, "sinks", sinks, heads, kv_heads)
    bias = for_query_heads(call, "bias", bias, heads, kv_heads)
    if keys is not None and set(keys.axes) & set(heads) - set(kv_heads):
        raise ExpressionError(
            f"keys may differ by KV head, {show(kv_heads)}, and has {show(keys.axes)}. Sum the score over the others."
        )
    if bias is not None and every % tokens_for_a_key(bias):
        raise ExpressionError("the bias reads a value that is kept for fewer tokens than the keys are. Match `every`.")
    sinks_by_token = sinks is not None and sinks.per_token
    if mask != "causal" and (keys is not None or bias is not None or every > 1 or sinks_by_token):
        raise ExpressionError(f"keys, bias, every and sinks for each token need the causal mask, not '{mask}'.")
    if mask == "full" and kv_from is not None:
        raise ExpressionError("kv_from reads a cache, which attention with a full mask does not have. Remove one.")
    latent = starts_with(k, v, key) and size_of(kv_heads) == 1
    given = {"q": q, "k": k, "v": None if latent else v, "sinks": sinks, "keys": keys}
    for name, term in given.items():
        if term is not None and term.loop == "keys":
            raise ExpressionError(f"attend's {name} cannot read kept(...) or key_position. Only its bias can.")
        if term is not None and name in ("k", "v"):
            given[name] = to_be_stored(call, term, every) if kv_from is None else None
    operands = {name: term for name, term in (given | {"bias": bias}).items() if term is not None}
    operation = Attend(
        label=call.label,
        given=tuple(operands),
        heads=heads,
        kv_heads=kv_heads,
        key=key,
        value=value,
        latent=latent,
        scale=scale or key.size**-0.5,
        window=window,
        window_type=window_type,
        cap=cap,
        sinks_by_token=sinks_by_token,
        every=every,
        kv_from=kv_from,
        mask=mask,
    )
    return call.emit(VALUES, call.emit(operation, *operands.values(), axes=(), per_token=True), axes=(*heads, *value))


@builtin("logsum")
def _logsum(call: Call, attended: Term) -> Term:
    if attended.operation != VALUES or not isinstance(attend := attended.operands[0].operation, Attend):
        raise ExpressionError("logsum takes a result of attend(...), with nothing else applied to it.")
    if attend.mask != "causal":
        raise ExpressionError(f"logsum needs attention with the causal mask, not '{attend.mask}'.")
    return call.emit(LOGSUM, attended.operands[0], axes=attend.heads)
