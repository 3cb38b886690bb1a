"""Decides what each step runs. It reads no clock and draws no random number, so a run can be repeated exactly.

`Scheduler.check` asserts these invariants:
- A sequence is running, waiting, or yet to be forked from one that is. Only running ones hold pages or an adapter slot.
- The references to each page are exactly those in the running sequences' block tables.

No step writes to a page that another sequence holds, or that the prefix cache offers.
"""

import bisect
import dataclasses
from collections import OrderedDict, abc
from typing import NamedTuple

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.adapter_slots import NO_SLOT, AdapterSlots
from tomlm.runtime.schedule.cache.groups import Extent
from tomlm.runtime.schedule.cache.manager import KVCacheManager
from tomlm.runtime.schedule.penalty_counts import PenaltyCounts
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.schedule.step import Chunk, ScheduledStep
from tomlm.runtime.schedule.work import WorkItem

Drafts = abc.Mapping[WorkItem, abc.Sequence[int]]
"""Guesses at some sequences' next tokens, for a step to verify."""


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

    def __init__(self, manifest: Manifest, pages: tuple[int, ...]) -> None:
        self.policy = Policy(manifest)
        self.preemptions = self.prefix_hit_tokens = 0
        self._cache_groups, self._pages = manifest.cache_groups, pages
        self._prefill_again_past = manifest.prefill_again_past
        self._cache = KVCacheManager(self._cache_groups, pages)
        self._adapters = AdapterSlots(manifest.adapter_slots)
        self._counts = PenaltyCounts(self.policy.max_rows)
        self._sequences: dict[WorkItem, Sequence] = {}
        self._running: list[Sequence] = []
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()

    def add(self, items: abc.Sequence[WorkItem], shared: int = 0) -> None:
        """Queue items whose first `shared` tokens are the same. The first runs those, and the others fork from it."""
        for item in items:
            allocation = self._cache.new_allocation(item, self._hash_seed(item, len(item.prompt)))
            self._sequences[item] = Sequence(item, list(item.prompt), len(item.prompt), allocation)
        first, *forks = (self._sequences[item] for item in items)
        first.forks, first.fork_at = forks, shared
        self._waiting[first] = None

    def remove(self, item: WorkItem) -> None:
        """Forget an item, if it is known. Items that have not forked yet may only be removed all together."""
        sequence = self._sequences.pop(item, None)
        if sequence is None:
            return
        if sequence in self._waiting:
            del self._waiting[sequence]
        elif sequence in self._running:
            self._evict(sequence)

    def plan(self, drafts: Drafts | None = None, may_burst: bool = False) -> ScheduledStep | None:
        """Choose the next step and reserve its pages. Return None if nothing can run."""
        self._requeue_outdated()
        placed = self._fill_step(drafts or {})
        if not placed:
            return None
        return self._commit(placed, self._reserve_burst(*placed[0]) if may_burst else 1)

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

    def restart(self) -> None:
        """Start over after the device has lost its state and its pending steps. Each sequence is prefilled again."""
        for sequence in reversed(self._running.copy()):
            self._requeue(sequence)
        for sequence in self._sequences.values():
            sequence.length, sequence.reads_planned = len(sequence.tokens), sequence.reads_answered
        self._cache = KVCacheManager(self._cache_groups, self._pages)
        self._adapters = AdapterSlots(self._adapters.count)

    def grow_adapter_slots(self, count: int) -> None:
        """Note that the device has this many adapter slots now, all of them empty."""
        self._adapters.grow(count)

    def decoding(self) -> list[Decoding]:
        """The sequences whose next step samples from one new token."""
        return [
            Decoding(sequence.item, sequence.tokens, self._room(sequence))
            for sequence in self._running
            if sequence.item.sampler is not None and sequence.runnable == 1 and not sequence.forks
        ]

    def is_waiting(self, item: WorkItem) -> bool:
        return self._sequences[item] in self._waiting

    @property
    def running(self) -> int:
        return len(self._running)

    def usage(self) -> Usage:
        """What is in use now. Any thread may call this."""
        running = self._running.copy()
        adapters = {sequence.adapter_slot for sequence in running} - {NO_SLOT}
        return Usage(len(running), len(self._waiting), self._cache.pages_held, len(adapters))

    def check(self) -> None:
        queued = [*self._running, *self._waiting]
        unforked = [fork for sequence in queued for fork in sequence.forks]
        assert sorted(map(id, queued + unforked)) == sorted(map(id, self._sequences.values()))
        assert all(sequence.cached == 0 and sequence.adapter_slot == NO_SLOT for sequence in self._waiting)
        self._cache.check([sequence.allocation for sequence in self._running])

    def _fill_step(self, drafts: Drafts) -> list[tuple[Sequence, Chunk]]:
        """Give a chunk to each running sequence in turn, and then start waiting ones, until the step is full."""
        placed: list[tuple[Sequence, Chunk]] = []
        running, index = self._running, 0
        tokens_left, rows_left = self.policy.max_tokens, self.policy.max_rows
        while tokens_left and rows_left and (index < len(running) or self._admit(placed)):
            sequence = running[index]
            index += 1
            chunk = _steady_decode(sequence)
            if chunk is None:
                if not sequence.runnable:
                    continue
                chunk = self._place(sequence, drafts.get(sequence.item, ()), tokens_left, rows_left)
            if chunk is not None:
                placed.append((sequence, chunk))
                tokens_left -= len(chunk.tokens)
                rows_left -= chunk.rows or 1
            elif running:
                break
            else:
                index = 0  # It was alone and preempted itself, so it starts again in an empty pool.
        return placed

    def _place(self, sequence: Sequence, draft: abc.Sequence[int], tokens_left: int, rows_left: int) -> Chunk | None:
        """Reserve pages for a sequence's next chunk, preempting others for them. Return None if it is preempted."""
        item, start, stop = sequence.item, sequence.cached, self._chunk_stop(sequence, tokens_left)
        sampler = item.sampler if stop == sequence.length else None
        draft = draft[: min(start + tokens_left - stop, rows_left - 1)] if sampler else ()
        settled = min(start, max(sequence.length - sequence.tentative - 1, 0))
        while not self._cache.reserve(sequence.allocation, Extent(start, stop + len(draft), settled, item.max_length)):
            if draft:
                draft = ()
                continue
            victim = self.policy.next_to_preempt(self._running)
            self._requeue(victim)
            self.preemptions += 1
            if victim is sequence:
                return None
        in_flight = [~sequence.result_row] if stop > len(sequence.tokens) else []
        first_read = sequence.reads_planned
        sequence.reads_planned = bisect.bisect_left(item.reads, stop, first_read, key=lambda read: read.position)
        return Chunk(
            item=item,
            start=start,
            stop=stop + len(draft),
            tokens=(*sequence.tokens[start:stop], *in_flight, *draft),
            total_length=sequence.length,
            rows=1 + len(draft) if sampler else 0,
            block_rows=sequence.allocation.block_rows,
            adapter_slot=sequence.adapter_slot,
            prefix_hit=sequence.prefix_hit or 0,
            reads=item.reads[first_read : sequence.reads_planned],
            history=tuple(sequence.tokens) if sampler and sampler.no_repeat_ngram_size else (),
        )

    def _chunk_stop(self, sequence: Sequence, tokens_left: int) -> int:
        start = sequence.cached
        stop = min(sequence.fork_at if sequence.forks else sequence.length, start + tokens_left)
        return self._cache.prefix.next_snapshot(sequence.allocation, start, stop, stop == start + tokens_left)

    def _reserve_burst(self, sequence: Sequence, chunk: Chunk) -> int:
        """How many tokens the step that starts with this chunk decodes."""
        burst = min(self.policy.burst(self._running, len(self._waiting)), self._room(sequence) + 1)
        if burst <= 1 or not chunk.rows or len(chunk.tokens) > 1:
            return 1
        extent = Extent(chunk.start, chunk.start + burst, chunk.start, chunk.item.max_length)
        return burst if self._cache.reserve(sequence.allocation, extent) else 1

    def _commit(self, placed: list[tuple[Sequence, Chunk]], burst: int) -> ScheduledStep:
        """Count the step as run. Later steps queue behind it on the device, so they may rely on what it writes."""
        prefix = self._cache.prefix
        chunks, penalised = [chunk for _, chunk in placed], []
        tokens = rows = sampling_chunks = 0
        is_masked = bans_stops = has_biases = has_reads = False
        for sequence, chunk in placed:
            tokens += chunk.stop - chunk.start
            sequence.cached = chunk.stop + burst - 1
            if chunk.rows and (sampler := chunk.item.sampler):
                if sampler.has_penalty:
                    penalised.append((sequence, chunk, rows))
                is_masked = is_masked or sampler.is_masked
                bans_stops = bans_stops or chunk.total_length < sampler.min_length
                has_biases = has_biases or sampler.biases is not None
                sequence.length += burst
                sequence.result_row = rows + burst - 1
                rows += chunk.rows
                sampling_chunks += 1
            if chunk.reads:
                has_reads = True
            if sequence.cached // prefix.block_size > sequence.allocation.published:
                prefix.publish(sequence.allocation, sequence.tokens, sequence.cached)
            if sequence.forks:
                self._fork(sequence)
        if burst > 1:  # It may have taken another page.
            chunks = [
                dataclasses.replace(chunk, block_rows=sequence.allocation.block_rows) for sequence, chunk in placed
            ]
        drafted = rows - sampling_chunks
        return ScheduledStep(
            bucket=self.policy.bucket(
                tokens, len(chunks) + drafted, can_decode=tokens == len(chunks) and not has_reads
            ),
            chunks=chunks,
            page_copies=self._cache.take_copies(),
            adapter_loads=self._adapters.take_loads(),
            count_updates=self._counts.update(penalised, rows) if penalised else None,
            is_masked=is_masked,
            bans_stops=bans_stops,
            has_biases=has_biases,
            has_drafts=drafted > 0,
            burst=burst,
        )

    def _admit(self, placed: list[tuple[Sequence, Chunk]]) -> bool:
        """Start the next waiting sequence, if there is room for all the tokens that it has."""
        sequence = self.policy.next_to_start(self._waiting)
        if sequence is None or sequence.in_flight or not sequence.runnable:
            return False
        item, prefix = sequence.item, self._cache.prefix
        if self._is_outdated(sequence):
            sequence.allocation = self._cache.new_allocation(item, self._hash_seed(item, sequence.length))
        allocation, reusable = sequence.allocation, _reusable_tokens(sequence)
        hit = prefix.adopt(allocation, sequence.tokens, reusable)
        fits = self._cache.has_room(allocation, sequence.length, item.max_length)
        if not fits and not self._running:  # The pool holds the sequence, but not a copy of its prefix as well.
            self._cache.release(allocation)
            fits, hit = True, 0
        # If this step caches the sequence's next block for another, then one step's wait saves the work.
        should_wait = hit + prefix.block_size <= reusable and any(
            prefix.shares_next_block(allocation, other.allocation)
            for other, chunk in placed
            if chunk.start < hit + prefix.block_size <= chunk.stop
        )
        slot = self._take_adapter_slot(item) if fits and not should_wait else None
        if slot is None:
            self._cache.release(allocation)
            return False
        hit += prefix.adopt_partial_page(allocation, sequence.tokens, reusable)
        del self._waiting[sequence]
        self._running.append(sequence)
        sequence.adapter_slot, sequence.cached = slot, hit
        if sequence.prefix_hit is None:
            sequence.prefix_hit = hit
            self.prefix_hit_tokens += hit
        self._fork(sequence)
        return True

    def _take_adapter_slot(self, item: WorkItem) -> int | None:
        if item.adapter is None:
            return NO_SLOT
        return self._adapters.acquire(item.adapter, {sequence.adapter_slot for sequence in self._running})

    def _fork(self, parent: Sequence) -> None:
        """Start the parent's forks if it has cached what they share. They run next after it."""
        if not parent.forks or parent.cached != parent.fork_at:
            return
        forks, parent.forks = parent.forks, []
        after = self._running.index(parent) + 1
        self._running[after:after] = forks
        for fork in forks:
            fork.allocation = self._cache.fork(parent.allocation, parent.cached)
            fork.cached, fork.adapter_slot, fork.prefix_hit = parent.cached, parent.adapter_slot, parent.prefix_hit
        for fork in reversed(forks):
            if self._is_outdated(fork):
                self._requeue(fork)

    def _room(self, sequence: Sequence) -> int:
        """How many tokens after its present ones a sequence may run in the same step."""
        room, threshold = sequence.item.max_length - sequence.length - 1, self._prefill_again_past
        if threshold is not None and sequence.length <= threshold:
            return min(room, threshold - sequence.length)  # Past it, the cached tokens mean something else.
        return room

    def _truncate(self, sequence: Sequence, length: int) -> None:
        """Take back all that is cached or hashed of the tokens from `length` on."""
        self._cache.prefix.forget_from(sequence.allocation, length)
        if length < sequence.cached:
            self._cache.truncate(sequence.allocation, length)
            sequence.cached = length

    def _requeue_outdated(self) -> None:
        if self._prefill_again_past is None:
            return
        for sequence in reversed(self._running.copy()):
            if sequence.runnable and self._is_outdated(sequence):
                self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        """Free a sequence's pages. It is first in line to be prefilled again, with all that it has generated."""
        self._evict(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _evict(self, sequence: Sequence) -> None:
        # The last token is left out, because a burst that meets a stop id doesn't cache it.
        self._cache.prefix.publish(sequence.allocation, sequence.tokens[:-1], sequence.cached)
        self._cache.release(sequence.allocation)
        self._counts.release(sequence.item)
        self._running.remove(sequence)
        sequence.cached, sequence.adapter_slot = 0, NO_SLOT

    def _is_outdated(self, sequence: Sequence) -> bool:
        """Whether the sequence is on the other side of `prefill_again_past` from the one that its allocation is for."""
        return sequence.allocation.hash_seed != self._hash_seed(sequence.item, sequence.length)

    def _hash_seed(self, item: WorkItem, length: int) -> bytes:
        is_long = self._prefill_again_past is not None and length > self._prefill_again_past
        return bytes([is_long]) + (b"" if item.adapter is None else item.adapter.digest.encode())


def _steady_decode(sequence: Sequence) -> Chunk | None:
    """The usual chunk, if that is what comes next: one token that is in flight, for a page that is already reserved."""
    item, start, length, allocation = sequence.item, sequence.cached, sequence.length, sequence.allocation
    if not (len(sequence.tokens) < length < item.max_length and start < allocation.reserved_until):
        return None
    tokens, slot, hit = (~sequence.result_row,), sequence.adapter_slot, sequence.prefix_hit or 0
    return Chunk(item, start, length, tokens, length, 1, allocation.block_rows, slot, hit)


def _reusable_tokens(sequence: Sequence) -> int:
    """How many of a sequence's first tokens may come from the prefix cache."""
    # A ring adopts only what it needs to go on, so it could not go back over adopted tokens to take them back.
    most = sequence.fork_at if sequence.forks else sequence.length - sequence.tentative - 1
    unread = sequence.item.reads[sequence.reads_planned :]
    return min(most, unread[0].position) if unread else most
