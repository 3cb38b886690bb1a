"""Recurrent state that can take back its last few tokens, as it must when a draft is rejected.

A token cannot be taken out of a state, and a copy of the state for each token would be large. So a state takes in only
*settled* tokens. The inputs of the *tentative* ones after them wait in a journal, in the same page. A step then

1. catches up: the state takes in the journal's tokens that were kept;
2. takes in its own settled tokens, which are all of them unless it has a draft;
3. adds its tentative tokens to the journal, and works out their results on a copy of the state, which it drops.

The page records how far its state has come. So, like a page of keys, it needs no repair when a sequence goes back: the
next step just starts earlier. Each part is a call of the recurrence's usual kernel.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.operation import Run
from tomlm.compiler.layers.step import StepContext
from tomlm.core.kernels.operands import Batch, Pool
from tomlm.core.kernels.xla.blocks import for_each_block, set_rows

GPU_GROUP_SIZE = 16

Rows = list[Array]
"""Arrays whose first axis counts a batch's tokens."""
Advance = Callable[[Rows, Pool, Int[Array, " sequences"], Batch], tuple[Rows, Pool]]
"""A recurrence. It takes its operands, the pool of states, each sequence's page and the batch. It gives its results
and the new pool."""
Carry = TypeVar("Carry")


def recurrent_need(states: Sequence[tuple[int, ...]], input_width: int) -> CacheNeed:
    """The need of a recurrence with float32 states of these shapes, which each token feeds `input_width` numbers."""
    pages = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in states)

    def with_rollback(tokens: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        journal = jax.ShapeDtypeStruct((tokens, max(input_width, 1)), jnp.int32)  # A scan may have no inputs.
        return *pages, journal, jax.ShapeDtypeStruct((1,), jnp.int32)

    return CacheNeed("state", pages, with_rollback=with_rollback)


def run_recurrence(run: Run, advance: Advance, inputs: Rows, queries: Sequence[Array] = ()) -> Rows:
    """Run a step of an operation whose cache is a `recurrent_need`, and return its results.

    The recurrence's operands are the `queries`, which only read the state, and then the `inputs`, which change it.
    """
    (cache,), step = run.caches, run.step
    pages = cache.block_table[:, 0]
    if step.settled_lengths is None:
        results, pool = advance([*queries, *inputs], cache.pool, pages, step.batch)
    else:
        recurrence = _JournaledStep(advance, list(queries), inputs, pages, step.batch, _group_size(step))
        results, pool = recurrence.run(cache.pool, step.settled_lengths)
    run.pools = (pool,)
    return results


def _group_size(step: StepContext) -> int:
    """How many sequences are replayed together. A CPU takes them one by one, so that it works on no padding."""
    return 1 if step.devices.profile.is_host else min(GPU_GROUP_SIZE, step.batch.lengths.size)


class _Spans(NamedTuple):
    """A run of slots from each of some of a step's sequences, as a batch of its own."""

    sequences: Int[Array, " spans"]
    batch: Batch

    @classmethod
    def of(cls, sequences: Array, starts: Array, stops: Array, rows: int, decoding: bool = False) -> "_Spans":
        offsets = jnp.pad(jnp.cumsum(stops - starts), (1, 0))
        return cls(sequences, Batch.of(offsets, jnp.where(stops > starts, stops, 0), rows, decoding))

    @property
    def owners(self) -> Int[Array, " rows"]:
        """The step's sequence that each row belongs to."""
        return self.sequences[self.batch.owners]


@dataclasses.dataclass(frozen=True)
class _JournaledStep:
    """One step of a recurrence with rollback. Slot `p` waits in row `p % rows` of its sequence's journal."""

    advance: Advance
    queries: Rows
    inputs: Rows
    pages: Int[Array, " sequences"]
    batch: Batch
    group_size: int

    @property
    def starts(self) -> Int[Array, " sequences"]:
        """Each sequence's first slot in this step."""
        return self.batch.lengths - jnp.diff(self.batch.offsets)

    def run(self, pool: Pool, settled_lengths: Int[Array, " sequences"]) -> tuple[Rows, Pool]:
        states, (journal, state_lengths) = pool[:-2], pool[-2:]
        starts, lengths = self.starts, self.batch.lengths
        before = jnp.where(starts > 0, state_lengths[self.pages, 0], 0)
        after = jnp.clip(settled_lengths, before, lengths)
        states = self._catch_up(states, journal, before, jnp.minimum(after, starts))
        results, states = self._take_settled(states, jnp.maximum(after, starts))
        results, journal = self._try_tentative(states, journal, results, after)
        return results, (*states, journal, set_rows(state_lengths, self.pages, lengths > starts, after[:, None]))

    def _catch_up(self, states: Pool, journal: Array, starts: Array, stops: Array) -> Pool:
        def visit(spans: _Spans, states: Pool) -> Pool:
            queries = [jnp.zeros((spans.batch.slots.size, *each.shape[1:]), each.dtype) for each in self.queries]
            operands = [*queries, *self._read(journal, spans)]
            return self.advance(operands, states, self.pages[spans.sequences], spans.batch)[1]

        return self._for_each_group(starts, stops, journal.shape[1], visit, states)

    def _take_settled(self, states: Pool, stops: Array) -> tuple[Rows, Pool]:
        # A decoding batch must have its live sequences first.
        is_wanted, tokens = stops > self.starts, self.batch.slots.size
        (sequences,) = jnp.nonzero(is_wanted, size=is_wanted.size)
        firsts = self.starts[sequences]
        stops = jnp.where(jnp.arange(sequences.size) < is_wanted.sum(), stops[sequences], firsts)
        spans = _Spans.of(sequences, firsts, stops, tokens, self.batch.decoding)
        rows, _ = self._rows_in_step(spans)
        operands = [each[rows] for each in (*self.queries, *self.inputs)]
        results, states = self.advance(operands, states, self.pages[sequences], spans.batch)
        return [set_rows(jnp.zeros_like(each), rows, spans.batch.is_live, each) for each in results], states

    def _try_tentative(self, states: Pool, journal: Array, results: Rows, starts: Array) -> tuple[Rows, Array]:
        def visit(spans: _Spans, carry: tuple[Rows, Array]) -> tuple[Rows, Array]:
            results, journal = carry
            rows, is_new = self._rows_in_step(spans)  # The others are still tentative from earlier steps.
            journal = self._write(journal, spans, rows, is_new)
            operands = [*(each[rows] for each in self.queries), *self._read(journal, spans)]
            copies = tuple(each[self.pages[spans.sequences]] for each in states)
            new, _ = self.advance(operands, copies, jnp.arange(self.group_size), spans.batch)
            return [set_rows(old, rows, is_new, each) for old, each in zip(results, new, strict=True)], journal

        return self._for_each_group(starts, self.batch.lengths, journal.shape[1], visit, (results, journal))

    def _for_each_group(
        self, starts: Array, stops: Array, longest: int, visit: Callable[[_Spans, Carry], Carry], carry: Carry
    ) -> Carry:
        """Visit the sequences whose span is not empty, a group at a time. With none, this costs almost nothing."""
        is_wanted = stops > starts
        (wanted,) = jnp.nonzero(is_wanted, size=is_wanted.size)

        def visit_group(_: Array, listed: Array, inside: Array, carry: Carry) -> Carry:
            group = wanted[listed]
            ends = jnp.where(inside, stops[group], starts[group])
            return visit(_Spans.of(group, starts[group], ends, self.group_size * longest), carry)

        return for_each_block(jnp.array([0, is_wanted.sum()]), is_wanted.size, self.group_size, visit_group, carry)

    def _rows_in_step(self, spans: _Spans) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
        """Where the step has each token of the spans, and whether it has it at all."""
        places = spans.batch.slots - self.starts[spans.owners]
        is_there = spans.batch.is_live & (places >= 0)
        return jnp.where(is_there, self.batch.offsets[spans.owners] + places, 0), is_there

    def _write(self, journal: Array, spans: _Spans, rows: Int[Array, " rows"], is_new: Bool[Array, " rows"]) -> Array:
        """A journal's row holds a token's float32 and int32 inputs side by side, as bits."""
        if not self.inputs:
            return journal
        entries = jnp.concatenate([each[rows].reshape(rows.size, -1).view(jnp.int32) for each in self.inputs], axis=1)
        pages = jnp.where(is_new, self.pages[spans.owners], journal.shape[0])
        return journal.at[pages, spans.batch.slots % journal.shape[1]].set(entries, mode="drop")

    def _read(self, journal: Array, spans: _Spans) -> Rows:
        """The inputs of the spans' tokens, and zeros for padding."""
        entries = journal[self.pages[spans.owners], spans.batch.slots % journal.shape[1]]
        entries = jnp.where(spans.batch.is_live[:, None], entries, 0)
        edges = itertools.accumulate((math.prod(each.shape[1:]) for each in self.inputs), initial=0)
        return [
            entries[:, start:stop].view(each.dtype).reshape(-1, *each.shape[1:])
            for each, (start, stop) in zip(self.inputs, itertools.pairwise(edges), strict=True)
        ]
