"""Equations of a query and an earlier key: what they may read of the key, and the choice of keys by their result."""

import dataclasses
import functools
import math
from typing import Annotated, Any, ClassVar

import jax
from jaxtyping import Array
from pydantic import Field

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, size_of
from tomlm.compiler.layers.equations.functions.elementwise import Elementwise
from tomlm.compiler.layers.equations.functions.reductions import Contract, Reduce
from tomlm.compiler.layers.equations.functions.stored import (
    NewRows,
    StoredValue,
    keep_rows,
    page_shapes,
    rewritten,
    to_be_stored,
)
from tomlm.compiler.layers.equations.operation import Deferred, ExtendedFloat, Operation, OperationSite, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, show
from tomlm.compiler.plan.base import Size
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.sparse.pages import RowFormat
from tomlm.core.kernels.sparse.selection import Indexer, KeyChoice, select_keys
from tomlm.core.kernels.sparse.tiles import PairFunction

MAX_PICKS = 2**18
"""The most keys that one token may select, over all its heads."""
MAX_PAIR_ELEMENTS = 2**14
"""Of one tensor, for one query and one key."""

Every = Annotated[int, Field(gt=0, le=2**12)]
LayerNumber = Annotated[int, Field(ge=0)]


class Keep(Operation):
    """A cache of its operand, in pages. With `kv_from` it has no operand, and reads the cache of that layer."""

    is_local: ClassVar[bool] = False
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True
    also_reads: ClassVar[tuple[str, ...]] = ("kv",)

    label: str
    every: Every
    exact: bool
    kv_from: LayerNumber | None

    def _format(self, site: OperationSite) -> RowFormat:
        # A score is more sensitive to rounding than a weighted mean is, so it never reads int8.
        dtype = "float32" if self.exact or site.cache_dtype == "float32" else "bfloat16"
        return RowFormat(tuple(site.sharding.sizes_here(site.axes, site.cut).values()), dtype, self.every)

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        assert site.layer is not None
        pages, label = page_shapes(self._format(site), site), f"kept in {self.label} (every={self.every})"
        return (CacheNeed(site.layer.kv.layout, pages, label=label, lender=self.kv_from),)

    def evaluate(self, run: Run, *operands: NamedArray | NewRows) -> StoredValue:
        return keep_rows(run, self._format(run.site), operands[0] if operands else None)


class AtKey(Operation):
    """A cached value at the key that is being scored. With no operand, the position of that key."""

    opens: ClassVar[str | None] = "keys"


class KeyProducts(Operation):
    """`sum(q * kept(k), axis)`, where `k` has no other axis. A kernel takes this from the pages directly."""

    opens: ClassVar[str | None] = "keys"

    over: str

    def supply(self, run: Run, stored: StoredValue, queries: NamedArray, sequence: Array, slot: Array) -> NamedArray:
        vectors = queries.sizes_without([self.over])
        flat = queries.as_float().flattened(vectors, [self.over])
        products = run.step.devices.kernels.sparse().key_products(
            flat, stored.rows, sequence, slot, run.step.batch.decoding
        )
        return NamedArray.of(products, vectors, queries.cut)


def _as_key_products(call: Call, term: Term) -> Term | None:
    if not isinstance(term.operation, Contract) or term.loop != "keys":
        return None
    queries, key = sorted(term.operands, key=lambda factor: factor.loop is not None)
    is_one_vector = key.operation == AtKey() and key.names == term.operation.over and len(key.axes) == 1
    if queries.loop or not is_one_vector or key.names[0] in call.definitions.split:
        return None
    return call.emit(KeyProducts(over=key.names[0]), key.operands[0], queries, axes=term.axes)


@builtin("kept")
def _kept(call: Call, x: Term, *, every: Every = 1, exact: bool = False, kv_from: LayerNumber | None = None) -> Term:
    operands = [to_be_stored(call, x, every)] if kv_from is None else []
    keep = Keep(label=call.label, every=every, exact=exact, kv_from=kv_from)
    return call.emit(AtKey(), call.emit(keep, *operands, axes=x.axes, per_token=True), axes=x.axes)


@builtin("key_position")
def _key_position(call: Call) -> Term:
    return call.emit(AtKey(), axes=(), per_token=True)


def tokens_for_a_key(term: Term) -> int:
    """How many tokens one key stands for: the least common multiple of `every` over what a term reads with `kept`.

    A term that is too large to work out for every pair of a query and a key is refused.
    """
    sizes, seen, pending = [1], {term}, [term]
    while pending:
        each = pending.pop()
        if isinstance(each.operation, Keep):
            sizes.append(each.operation.every)
        elif each.loop == "keys":
            pending += set(each.operands) - seen
            seen.update(each.operands)
            if size_of(each.axes) > MAX_PAIR_ELEMENTS:
                raise ExpressionError(
                    f"a tensor that differs by key may have {MAX_PAIR_ELEMENTS:,} elements, and one here has the axes "
                    f"{show(each.axes)}. Sum over some of them sooner."
                )
    return math.lcm(*sizes)


def pair_function(run: Run, operand: Deferred | NamedArray, sizes: dict[str, int], cut: Axis | None) -> PairFunction:
    """The operand for one query and one key, as a flat array over these axes."""

    def function(row: Array, sequence: Array, slot: Array) -> Array:
        def supply(site: OperationSite, stored: StoredValue | None = None, queries: Any = None) -> NamedArray:
            if stored is None:
                return NamedArray(slot, ())
            if isinstance(site.operation, KeyProducts):
                own = select_row(queries) if TOKEN in queries.axes else queries
                return site.operation.supply(run, stored, own, sequence, slot)
            return stored.read(sequence, slot)

        def select_row(value: NamedArray) -> NamedArray:
            array = jax.lax.dynamic_index_in_dim(value.array, row, value.axes.index(TOKEN), keepdims=False)
            return dataclasses.replace(value, array=array, axes=tuple(name for name in value.axes if name != TOKEN))

        (value,) = run.replay([operand], supply, select_row)
        return run.site.sharding.recut(value, cut).as_float().expanded(sizes).flattened(sizes)

    return function


class Select(Operation):
    """The positions of the keys that score best for each query."""

    is_local: ClassVar[bool] = False
    closes: ClassVar[str | None] = "keys"
    shards_itself: ClassVar[bool] = True

    label: str
    heads: Axes
    best: Axis
    block: Axis | None
    every: Size
    open_score: ExtendedFloat

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {f"selection in {self.label}": kernels.describe(kernels.sparse_verdict())}

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        cut = run.site.sharding.cut_of(self.heads)
        heads = run.site.sharding.sizes_here(self.heads, cut)
        block = self.block.size if self.block else 1
        selection = KeyChoice(self.best.size, math.prod(heads.values()), self.every, block, self.open_score)
        picks = self._pick(run, selection, *operands)
        return NamedArray.of(picks, {TOKEN: -1} | heads | dict(filter(None, [self.best, self.block])), cut)

    def _pick(self, run: Run, selection: KeyChoice, *operands: Any) -> Array:
        kernel, cut = run.step.devices.kernels.sparse(), run.site.sharding.cut_of(self.heads)
        score = pair_function(run, operands[0], run.site.sharding.sizes_here(self.heads, cut), cut)
        return select_keys(selection, score, run.step.batch, kernel.tiling, kernel.keep_best)


class SelectIndexed(Select):
    """A selection by `sum(w * relu(sum(q * kept(k), e)), i)`, which has a kernel. Its operands are `k`, `q` and `w`."""

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {f"indexer and selection in {self.label}": kernels.describe(kernels.sparse_verdict())}

    def _pick(self, run: Run, selection: KeyChoice, *operands: Any) -> Array:
        keys, *by_query = operands
        queries, weights = (run.for_each_token(run.site.sharding.recut(x, None)).as_float() for x in by_query)
        heads = queries.sizes_without([TOKEN, *keys.sizes])
        indexer = Indexer(
            queries.flattened([TOKEN], heads, keys.sizes), weights.expanded(heads).flattened([TOKEN], heads), keys.rows
        )
        return run.step.devices.kernels.sparse().select_indexed(selection, indexer, run.step.batch)


def _indexer_operands(call: Call, score: Term) -> tuple[Term, ...] | None:
    """The operands of a `SelectIndexed`, if the score has that form. Weights that it lacks are 1."""
    if isinstance(score.operation, Contract):
        weights, rectified = sorted(score.operands, key=lambda factor: factor.loop is not None)
    elif isinstance(score.operation, Reduce) and score.operation.reducer == "sum":
        weights, rectified = call.as_term(1.0), score.operands[0]
    else:
        return None
    is_shared_out = not set(rectified.names).isdisjoint(call.definitions.split)
    if score.axes or weights.loop or is_shared_out or rectified.operation != Elementwise(function="relu"):
        return None
    (products,) = rectified.operands
    return (*products.operands, weights) if isinstance(products.operation, KeyProducts) else None


@builtin("select")
def _select(call: Call, score: Term, best: Axis, *, block: Axis | None = None, open: float = -math.inf) -> Term:
    if score.loop != "keys":
        raise ExpressionError("select needs a score that differs by key. Read kept(...) or key_position in it.")
    every, axes = tokens_for_a_key(score), (*score.axes, best, *([block] if block else []))
    if block and block.size > 1 and block.size % every:
        raise ExpressionError(f"the block {block} must be a multiple of {every}, the tokens for each kept value.")
    if open != -math.inf and every == 1:
        raise ExpressionError("open=... scores a group that has not yet ended, so it needs kept(..., every=...).")
    if size_of(axes) > MAX_PICKS:
        raise ExpressionError(f"a token may select {MAX_PICKS:,} keys, and this takes {show(axes)}. Select fewer.")
    score = rewritten(call, score, functools.partial(_as_key_products, call))
    indexer = None if block and block.size > every else _indexer_operands(call, score)
    kind, operands = (SelectIndexed, indexer) if indexer else (Select, (score,))
    operation = kind(label=call.label, heads=score.axes, best=best, block=block, every=every, open_score=open)
    return call.emit(operation, *operands, axes=axes, per_token=True)
