"""Decides what each step runs. No choice depends on the clock or on chance, so a run can be repeated exactly.

The scheduler keeps each sequence's tokens. `RunningSet` starts and stops sequences, and `StepBuilder` fills a step.

`Scheduler.check` asserts these invariants:
- A sequence is running, waiting, or yet to be forked from one that is. Only running ones hold pages or an adapter slot.
- The references to each page are exactly those in the running sequences' block tables.
"""

import itertools
from collections import Counter, abc
from typing import NamedTuple

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.cache.moves import PageMove
from tomlm.runtime.schedule.cache.offload import PageStore
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.running import RunningSet
from tomlm.runtime.schedule.sequence import Sequence, Ticket
from tomlm.runtime.schedule.step import ONE_TOKEN, Chunk, ScheduledStep, Speculation
from tomlm.runtime.schedule.step_builder import StepBuilder
from tomlm.runtime.schedule.work import WorkItem


class Decoding(NamedTuple):
    """A sequence that could take a draft."""

    item: WorkItem
    tokens: abc.Sequence[int]
    """The tokens that the host knows. This view is valid until the scheduler is next changed."""
    room: int
    """The length of the longest draft that it could take."""


class Usage(NamedTuple):
    running: int
    waiting: int
    pages: int
    adapters: int


class Scheduler:
    """Turns work items into steps. When `plan` is called, at most one earlier step may be yet to reach `accept`."""

    def __init__(self, manifest: Manifest, pages: tuple[int, ...], store: PageStore | None = None) -> None:
        self.policy = Policy(manifest)
        self._running = RunningSet(manifest, self.policy, pages, store)
        self._lineup = self._running.lineup
        self._sequences: dict[WorkItem, Sequence] = {}
        self._numbers = itertools.count()

    @property
    def preemptions(self) -> int:
        return self._running.preemptions

    @property
    def prefix_hit_tokens(self) -> int:
        return self._running.prefix_hit_tokens

    def count_on_from(self, earlier: "Scheduler") -> None:
        """Take over the totals of the scheduler that this one replaces."""
        self._running.preemptions, self._running.prefix_hit_tokens = earlier.preemptions, earlier.prefix_hit_tokens

    def add(self, items: abc.Sequence[WorkItem], shared: int = 0) -> None:
        """Queue items whose first `shared` tokens are the same. The first runs those, and the others fork from it."""
        ticket = Ticket(len(items), items[0].is_background)
        for item in items:
            allocation = self._running.new_allocation(item, len(item.prompt))
            tokens = list(item.prompt)
            self._sequences[item] = Sequence(item, ticket, next(self._numbers), tokens, len(tokens), allocation)
        first, *forks = (self._sequences[item] for item in items)
        first.forks, first.fork_at = forks, shared
        hit = self._running.cache.prefix.find(first.allocation, first.tokens, first.reusable_tokens)
        self._lineup.add(first, cost=first.length - hit.length + sum(fork.length - shared for fork in forks))

    def remove(self, item: WorkItem) -> None:
        """Forget an item, if it is known. Items that have not forked yet may only be removed all together."""
        sequence = self._sequences.pop(item, None)
        if sequence is None:
            return
        if sequence.is_running:
            self._running.evict(sequence)
        self._running.cache.prefix.forget_swap(sequence.allocation)
        self._lineup.forget(sequence)

    def plan(self, speculation: Speculation = ONE_TOKEN) -> ScheduledStep | None:
        """Choose the next step and reserve its pages. Return None if nothing can run."""
        self._running.requeue_outdated()
        self._lineup.promote()
        self._running.make_way()
        return StepBuilder(self._running, self.policy, speculation).build()

    def take_page_moves(self) -> list[PageMove]:
        """Hand over the moves that would have gone with the next step, for when there is none."""
        return self._running.cache.take_moves()

    def accept(self, chunk: Chunk, tokens: abc.Sequence[Token]) -> None:
        """Record that a chunk has run, and the tokens to keep from it. A burst's tokens are given one at a time."""
        sequence = self._sequences[chunk.item]
        sequence.reads_answered += len(chunk.reads)
        if chunk.rows:
            for token in tokens:
                sequence.tokens.append(token.id)
            sequence.length += len(tokens) - 1  # One was counted when the chunk was planned.
        if chunk.rows > 1:
            self._truncate(sequence, len(sequence.tokens) - 1)  # The rest of the draft was rejected.

    def rewrite(self, item: WorkItem, tokens: list[int], tentative: int) -> None:
        """Replace a sequence's tokens, of which a later call may change the last `tentative`. It then samples again."""
        sequence = self._sequences[item]
        same = len(sequence.tokens) - sequence.tentative
        while same < min(len(tokens), len(sequence.tokens)) and tokens[same] == sequence.tokens[same]:
            same += 1
        self._truncate(sequence, min(same, len(tokens) - 1))
        sequence.tokens, sequence.length, sequence.tentative = tokens.copy(), len(tokens), tentative
        sequence.rewritten_from = len(tokens) - tentative - 1

    def restart(self, pages: tuple[int, ...] | None = None) -> None:
        """Start over with an empty pool, of a new size if one is given. Each sequence is prefilled again.

        The device may have lost its adapters and its pending steps too.
        """
        self._running.restart(self._sequences.values(), pages)

    def grow_adapter_slots(self, count: int) -> None:
        """Note that the device has this many adapter slots now, all of them empty."""
        self._running.adapters.grow(count)

    def decoding(self) -> list[Decoding]:
        """The sequences whose next step samples from one new token."""
        return [
            Decoding(sequence.item, sequence.tokens, self.policy.room(sequence))
            for sequence in self._lineup.active()
            if sequence.is_decoding
        ]

    def is_waiting(self, item: WorkItem) -> bool:
        return not self._sequences[item].is_running

    @property
    def running(self) -> int:
        """How many running sequences want a part in the next steps."""
        return len(self._lineup.active())

    def usage(self) -> Usage:
        """What is in use now. Any thread may call this."""
        running = self._lineup.running.copy()
        adapters = {sequence.adapter_slot for sequence in running} - {NO_SLOT}
        return Usage(len(running), self._lineup.waiting_count, self._running.cache.pages_held, len(adapters))

    def check(self) -> None:
        running, waiting = self._lineup.running, self._lineup.waiting
        unforked = [fork for sequence in running + waiting for fork in sequence.forks]
        assert sorted(map(id, running + waiting + unforked)) == sorted(map(id, self._sequences.values()))
        assert set(running) == {sequence for sequence in self._sequences.values() if sequence.is_running}
        counts = Counter(sequence.ticket for sequence in running)
        assert all(sequence.ticket.running == counts[sequence.ticket] for sequence in running + waiting)
        assert all(sequence.cached == 0 and sequence.adapter_slot == NO_SLOT for sequence in waiting)
        self._running.cache.check([sequence.allocation for sequence in running])

    def _truncate(self, sequence: Sequence, length: int) -> None:
        """Take back all that is cached or hashed of the tokens from `length` on."""
        cache = self._running.cache
        cache.prefix.forget_from(sequence.allocation, length)
        if length < sequence.cached:
            cache.truncate(sequence.allocation, length)
            sequence.cached = length
