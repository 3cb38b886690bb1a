"""Values on their way into pages, for every token or only for those that end a group.

Where only a group's last token is stored, whatever that token works out from `past` is worked out for it alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array
from pydantic import field_validator

from tomlm.compiler.layers.branch import BranchCache, CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray
from tomlm.compiler.layers.equations.functions.history import Past
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run
from tomlm.compiler.layers.equations.terms import Call, Term
from tomlm.compiler.plan.base import Size
from tomlm.compiler.plan.graph import Axis
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.sparse.pages import PagedRows, RowFormat, closing_tokens


class NewRows(NamedTuple):
    """A value at the tokens that are to be stored, and the batch of those tokens."""

    value: NamedArray
    batch: Batch

    def as_array(self, site: OperationSite, cut: Axis | None, sizes: dict[str, int], *groups: Iterable[str]) -> Array:
        """The value as `[tokens, *groups]`, cut along `cut` and repeated along those of `sizes` that it lacks."""
        whole = site.sharding.recut(self.value, cut).expanded({TOKEN: self.batch.slots.size} | sizes)
        return whole.flattened([TOKEN], *groups)


class StoredValue(NamedTuple):
    """A value in pages. Each row has these axes."""

    rows: PagedRows
    sizes: dict[str, int]
    cut: Axis | None

    def read(self, sequences: Array, slots: Array, *leading: str) -> NamedArray:
        """The value in these slots, whose own axes are called `leading`."""
        array = self.rows.read(sequences, slots, jnp.float32)
        return NamedArray.of(array, dict(zip(leading, array.shape, strict=False)) | self.sizes, self.cut)


def paged_rows(form: RowFormat, cache: BranchCache, kernels: Kernels) -> PagedRows:
    return PagedRows(form, kernels.page_size, cache.pool, cache.block_table)


def page_shapes(form: RowFormat, site: OperationSite) -> tuple[Any, ...]:
    kernels = site.devices.kernels
    return form.page_shapes(kernels.page_size, kernels.platform)


def new_rows(run: Run, operand: NamedArray | NewRows) -> NewRows:
    return operand if isinstance(operand, NewRows) else NewRows(operand, run.step.batch)


def keep_rows(run: Run, form: RowFormat, operand: NamedArray | NewRows | None) -> StoredValue:
    """Write an operand to the operation's one cache, and return all that the cache holds. With None, only read it."""
    site = run.site
    sizes = site.sharding.sizes_here(site.axes, site.cut)
    rows = paged_rows(form, run.caches[0], site.devices.kernels)
    if operand is not None:
        new = new_rows(run, operand)
        rows = rows.write(new.as_array(site, site.cut, sizes, *([name] for name in sizes)), new.batch)
    run.pools = (rows.pool,)
    return StoredValue(rows, sizes, site.cut)


class RecentValues(Operation):
    """A cache of its operand for the last few tokens, in a ring of pages."""

    is_local: ClassVar[bool] = False
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True

    window: Size

    def _format(self, site: OperationSite) -> RowFormat:
        return RowFormat(tuple(site.sharding.sizes_here(site.axes, site.cut).values()), "float32")

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        return (CacheNeed("ring", page_shapes(self._format(site), site), self.window),)

    def evaluate(self, run: Run, *operands: NamedArray) -> StoredValue:
        return keep_rows(run, self._format(run.site), operands[0])


class PastAtGroupEnds(Operation):
    """A `Past` that is worked out only for the tokens that end a group, from `RecentValues`."""

    opens: ClassVar[str | None] = "groups"

    past: Past

    @field_validator("past", mode="before")
    @classmethod
    def _without_its_name(cls, past: Any) -> Any:
        """A stored operation also holds the name of its class, which is not one of its settings."""
        return {key: value for key, value in past.items() if key != "op"} if isinstance(past, dict) else past

    def supply(self, recent: StoredValue, batch: Batch) -> NamedArray:
        slots = batch.slots[:, None] - jnp.array([self.past.lags])
        new = self.past.new.name if self.past.new else "@lag"
        earlier = recent.read(batch.owners[:, None], slots, TOKEN, new)
        exists = NamedArray((slots >= 0) & batch.is_live[:, None], (TOKEN, new)).arranged(earlier.axes)
        # A padding row that was all -inf would make a NaN, which is never stored but would reach the gradients.
        fill = NamedArray(jnp.where(batch.is_live, self.past.fill, 0.0), (TOKEN,)).arranged(earlier.axes)
        sizes = {name: size for name, size in earlier.sizes.items() if name != "@lag"}
        return NamedArray.of(jnp.where(exists, earlier.array, fill), sizes, earlier.cut)


class AtGroupEnds(Operation):
    """Its operand, worked out only for the last token of each group of `every`."""

    is_local: ClassVar[bool] = False
    closes: ClassVar[str | None] = "groups"
    shards_itself: ClassVar[bool] = True

    every: Size

    def evaluate(self, run: Run, *operands: Any) -> NewRows:
        rows, batch = closing_tokens(run.step.batch, self.every)

        def supply(site: OperationSite, recent: StoredValue) -> NamedArray:
            assert isinstance(site.operation, PastAtGroupEnds)
            return site.operation.supply(recent, batch)

        def select_rows(value: NamedArray) -> NamedArray:
            return dataclasses.replace(value, array=jnp.take(value.array, rows, value.axes.index(TOKEN), mode="clip"))

        return NewRows(run.replay(operands, supply, select_rows)[0], batch)


def to_be_stored(call: Call, x: Term, every: int) -> Term:
    """The term whose value `new_rows` takes, to store `x` for the last token of each group of `every`."""

    def deferred(term: Term) -> Term | None:
        if not isinstance(past := term.operation, Past):
            return None
        (source,) = term.operands
        recent = call.emit(RecentValues(window=max(past.lags) + 1), source, axes=source.axes, per_token=True)
        return call.emit(PastAtGroupEnds(past=past), recent, axes=term.axes)

    if every == 1:
        return x
    return call.emit(AtGroupEnds(every=every), rewritten(call, x, deferred), axes=x.axes, per_token=True)


def rewritten(call: Call, root: Term, replacement: Callable[[Term], Term | None]) -> Term:
    """The same local operations, with some of the terms that they read replaced."""

    @functools.cache
    def visit(term: Term) -> Term:
        if (replaced := replacement(term)) is not None:
            return replaced
        operands = tuple(map(visit, term.operands)) if term.operation.is_local else term.operands
        return term if operands == term.operands else call.emit(term.operation, *operands, axes=term.axes)

    return visit(root)
