"""Equations that run token by token, and may read their own last values. Any recurrence, at the speed of a loop."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Pick, Run, SelectRows, state_need
from tomlm.compiler.layers.equations.terms import Argument, Call, Term, builtin
from tomlm.compiler.plan.graph import Axes
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.xla.blocks import set_rows
from tomlm.core.kernels.xla.loops import loop

Arrays = list[Array]


class Previous(Operation):
    """A state, as the last token left it."""

    opens: ClassVar[str | None] = "scan"

    label: str


def previous(call: Call, name: str, start: Term, axes: Axes) -> Term:
    if start.per_token:
        raise ExpressionError("the start of prev is a number or a weight, and cannot differ by token.")
    return call.emit(Previous(label=call.role(name)), start, axes=axes, per_token=True)


@builtin("prev")
def _prev(call: Call, name: Argument, start: Term) -> Term:
    return call.previous(name.name, start)


class Scan(Operation):
    """Its operands are the states as `Previous`, their starts, their next values, and then every `scan` equation."""

    is_local: ClassVar[bool] = False
    closes: ClassVar[str | None] = "scan"
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True

    states: tuple[str, ...]

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        return (state_need(*(tuple(_sizes(state).values()) for state in site.operands[: len(self.states)])),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {f"scan of {', '.join(self.states)}": "XLA, in a loop that takes a prompt token by token"}

    def evaluate(self, run: Run, *operands: Any) -> dict[int, NamedArray]:
        scan, batch = _ScanStep(run, len(self.states), operands), run.step.batch
        pools, pages = list(run.caches[0].pool), run.caches[0].block_table[:, 0]
        if batch.decoding:
            states, results = scan.advance(scan.resume(pools, pages, batch.slots == 0), lambda value: value)
            pools = [set_rows(pool, pages, batch.is_live, state) for pool, state in zip(pools, states, strict=True)]
        else:
            pools, results = scan.over_sequences(pools, pages)
        run.pools = (tuple(pools),)
        return {
            place: NamedArray(result, (TOKEN, *names_of(site.axes)), site.cut)
            for (place, site), result in zip(scan.wanted.items(), results, strict=True)
        }


def _sizes(site: OperationSite) -> dict[str, int]:
    return site.sharding.sizes_here(site.axes, site.cut)


def _as_rows(value: NamedArray, site: OperationSite, rows: int) -> Array:
    """The value as `[rows, *axes]`, in the form that it has at this site."""
    sizes = {TOKEN: rows} | _sizes(site)
    return site.sharding.recut(value, site.cut).as_float().expanded(sizes).arranged(list(sizes))


class _ScanStep:
    """One step's work for a scan. States and results are arrays whose first axis counts rows."""

    def __init__(self, run: Run, count: int, operands: tuple[Any, ...]) -> None:
        sites = run.site.operands
        self.run, self.states = run, sites[:count]
        picked = sorted(each.operation.result for each in run.site.readers if isinstance(each.operation, Pick))
        self.wanted = {place: sites[3 * count + place] for place in picked}
        self.starts = operands[count : 2 * count]
        self.targets = [*operands[2 * count : 3 * count], *(operands[3 * count + place] for place in picked)]

    def resume(self, pools: Arrays, pages: Array, is_first: Array) -> Arrays:
        return [
            jnp.where(is_first.reshape(-1, *[1] * len(site.axes)), _as_rows(start, site, pages.size), pool[pages])
            for site, start, pool in zip(self.states, self.starts, pools, strict=True)
        ]

    def advance(self, states: Arrays, select_rows: SelectRows) -> tuple[Arrays, Arrays]:
        """Take one token for each row of the states."""
        known = {site.index: state for site, state in zip(self.states, states, strict=True)}

        def supply(site: OperationSite, *operands: Any) -> NamedArray:
            return NamedArray(known[site.index], (TOKEN, *names_of(site.axes)), site.cut)

        values = self.run.replay(self.targets, supply, select_rows)
        sites = [*self.states, *self.wanted.values()]
        arrays = [_as_rows(value, site, len(states[0])) for value, site in zip(values, sites, strict=True)]
        return arrays[: len(states)], arrays[len(states) :]

    def over_sequences(self, pools: Arrays, pages: Array) -> tuple[Arrays, Arrays]:
        batch = self.run.step.batch
        starts, stops = batch.offsets[:-1], batch.offsets[1:]

        def take_token(row: Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            def select_row(value: NamedArray) -> NamedArray:
                one = jax.lax.dynamic_slice_in_dim(value.array, row, 1, value.axes.index(TOKEN))
                return NamedArray(one, value.axes, value.cut)

            states, new = self.advance(carry[0], select_row)
            return states, [results.at[row].set(each[0]) for results, each in zip(carry[1], new, strict=True)]

        def take_sequence(sequence: Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            pools, results = carry
            start, stop, page = starts[sequence], stops[sequence], pages[sequence][None]
            states = self.resume(pools, page, (batch.lengths[sequence] == stop - start)[None])
            states, results = loop(start, stop, batch.slots.size, take_token, (states, results))
            kept = [
                set_rows(pool, page, (stop > start)[None], state) for pool, state in zip(pools, states, strict=True)
            ]
            return kept, results

        empty = [jnp.zeros((batch.slots.size, *_sizes(site).values()), jnp.float32) for site in self.wanted.values()]
        return loop(0, jnp.sum(starts < batch.live), pages.size, take_sequence, (pools, empty))


def close_loop(call: Call, states: Mapping[str, Term], values: Mapping[str, Term]) -> dict[str, Term]:
    """Each `scan` equation's value at every token, from its value within the loop."""
    if not states:
        raise ExpressionError("no `scan` equation reads prev(...), so none needs the loop. Remove `scan.` from them.")
    starts = [state.operands[0] for state in states.values()]
    operands = [*states.values(), *starts, *(values[name] for name in states), *values.values()]
    whole = call.emit(Scan(states=tuple(states)), *operands, axes=())
    return {
        name: call.emit(Pick(result=place), whole, axes=value.axes)
        for place, (name, value) in enumerate(values.items())
    }
