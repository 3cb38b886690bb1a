"""Equations that run token by token, and may read their own last values. Any recurrence, at the speed of a loop."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Pick, Run
from tomlm.compiler.layers.equations.rollback import Rows, recurrent_need, run_recurrence
from tomlm.compiler.layers.equations.terms import Argument, Call, Term, builtin
from tomlm.compiler.plan.graph import Axes
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch, Pool
from tomlm.core.kernels.xla.blocks import set_rows
from tomlm.core.kernels.xla.loops import loop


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
    """The loop over a sequence's tokens that runs a block's `scan` equations.

    Its operands are the states as `Previous`, their starts, their next values, and then every `scan` equation.
    """

    is_local: ClassVar[bool] = False
    closes: ClassVar[str | None] = "scan"
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True

    states: tuple[str, ...]

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        states = [tuple(_sizes(state).values()) for state in site.operands[: len(self.states)]]
        return (recurrent_need(states, sum(math.prod(_sizes(each).values()) for each in _token_inputs(site))),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {f"scan of {', '.join(self.states)}": "XLA, in a loop that takes a prompt token by token"}

    def evaluate(self, run: Run, *operands: Any) -> dict[int, NamedArray]:
        scan, tokens = _ScanStep(run, len(self.states), operands), run.step.batch.slots.size
        inputs = []
        for site in scan.input_sites:
            value = run.values[site.index]
            inputs.append(_as_rows(value if value.array.dtype == jnp.int32 else value.as_float(), site, tokens))
        results = run_recurrence(run, scan.advance, inputs)
        return {place: _named(rows, site) for (place, site), rows in zip(scan.wanted.items(), results, strict=True)}


def _token_inputs(scan: OperationSite) -> list[OperationSite]:
    """The values from outside a scan's loop that it reads, less those that weights and numbers alone decide."""
    sites = [dataclasses.replace(scan, index=index) for index in range(scan.index)]
    instructions, read = scan.graph.instructions, {each.index for each in scan.operands}
    for site in reversed(sites):
        if site.index in read and instructions[site.index].deferred:
            read.update(instructions[site.index].operands)
    constants: set[int] = set()
    for site in sites:
        if site.operation.is_local and constants.issuperset(instructions[site.index].operands):
            constants.add(site.index)
    return [sites[index] for index in sorted(read - constants) if not instructions[index].deferred]


def _sizes(site: OperationSite) -> dict[str, int]:
    return site.sharding.sizes_here(site.axes, site.cut)


def _as_rows(value: NamedArray, site: OperationSite, rows: int) -> Array:
    """The value as `[rows, *axes]`, in the form that it has at this site."""
    sizes = {TOKEN: rows} | _sizes(site)
    return site.sharding.recut(value, site.cut).expanded(sizes).arranged(list(sizes))


def _named(rows: Array, site: OperationSite) -> NamedArray:
    return NamedArray(rows, (TOKEN, *names_of(site.axes)), site.cut)


class _ScanStep:
    """One step's work for a scan. Inputs, states and results are arrays whose first axis counts rows."""

    def __init__(self, run: Run, count: int, operands: tuple[Any, ...]) -> None:
        sites = run.site.operands
        self.run, self.states, self.input_sites = run, sites[:count], _token_inputs(run.site)
        picked = sorted(each.operation.result for each in run.site.readers if isinstance(each.operation, Pick))
        first_start, first_next, first_equation = count, 2 * count, 3 * count  # See `Scan` for the operands' order.
        self.wanted = {place: sites[first_equation + place] for place in picked}
        self.starts = [start.as_float() for start in operands[first_start:first_next]]
        places = [*range(first_next, first_equation), *(first_equation + place for place in picked)]
        self.targets = [(sites[place], operands[place]) for place in places]

    def advance(self, inputs: Rows, pool: Pool, pages: Array, batch: Batch) -> tuple[Rows, Pool]:
        if not batch.decoding:
            return self.over_sequences(inputs, pool, pages, batch)
        states, results = self.take_one_token(inputs, self.resume(pool, pages, batch.slots == 0))
        return results, _store(pool, pages, batch.is_live, states)

    def resume(self, pool: Pool, pages: Array, is_first: Array) -> Rows:
        return [
            jnp.where(is_first.reshape(-1, *[1] * len(site.axes)), _as_rows(start, site, pages.size), states[pages])
            for site, start, states in zip(self.states, self.starts, pool, strict=True)
        ]

    def take_one_token(self, inputs: Rows, states: Rows) -> tuple[Rows, Rows]:
        """Return the states after one token for each of their rows, and the results."""
        known = {site.index: state for site, state in zip(self.states, states, strict=True)}
        given = {site.index: _named(rows, site) for site, rows in zip(self.input_sites, inputs, strict=True)}

        def supply(site: OperationSite, *operands: Any) -> NamedArray:
            return _named(known[site.index], site)

        targets = [given.get(site.index, operand) for site, operand in self.targets]
        values = self.run.replay(targets, supply, lambda value: value, given)
        sites = [*self.states, *self.wanted.values()]
        arrays = [_as_rows(value.as_float(), site, len(states[0])) for value, site in zip(values, sites, strict=True)]
        return arrays[: len(states)], arrays[len(states) :]

    def over_sequences(self, inputs: Rows, pool: Pool, pages: Array, batch: Batch) -> tuple[Rows, Pool]:
        starts, stops = batch.offsets[:-1], batch.offsets[1:]

        def take_token(row: Array, carry: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
            own = [jax.lax.dynamic_slice_in_dim(each, row, 1) for each in inputs]
            states, new = self.take_one_token(own, carry[0])
            return states, [results.at[row].set(each[0]) for results, each in zip(carry[1], new, strict=True)]

        def take_sequence(sequence: Array, carry: tuple[Rows, Pool]) -> tuple[Rows, Pool]:
            results, pool = carry
            start, stop, page = starts[sequence], stops[sequence], pages[sequence][None]
            states = self.resume(pool, page, (batch.lengths[sequence] == stop - start)[None])
            states, results = loop(start, stop, batch.slots.size, take_token, (states, results))
            return results, _store(pool, page, (stop > start)[None], states)

        empty = [jnp.zeros((batch.slots.size, *_sizes(site).values()), jnp.float32) for site in self.wanted.values()]
        return loop(0, jnp.sum(starts < batch.live), pages.size, take_sequence, (empty, pool))


def _store(pool: Pool, pages: Array, is_live: Array, states: Rows) -> Pool:
    return tuple(set_rows(array, pages, is_live, state) for array, state in zip(pool, states, strict=True))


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
