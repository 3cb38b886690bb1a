"""Decides what each step runs. No choice depends on the clock or on chance, so a run can be repeated exactly.

`Scheduler.check` asserts these invariants:
- A sequence is running, waiting, or yet to be forked from one that is. Only running ones hold pages or an adapter slot.
- The references to each page are exactly those in the running sequences' block tables.

No step writes to a page that another sequence holds, or that the prefix cache offers.
"""

import bisect
import dataclasses
import itertools
from collections import abc
from typing import NamedTuple

from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.adapter_slots import NO_SLOT, AdapterSlots
from tomlm.runtime.schedule.cache.allocation import CacheHit
from tomlm.runtime.schedule.cache.groups import Extent
from tomlm.runtime.schedule.cache.manager import KVCacheManager
from tomlm.runtime.schedule.cache.moves import PageMove
from tomlm.runtime.schedule.cache.offload import PageStore
from tomlm.runtime.schedule.lineup import Lineup, place_in_line
from tomlm.runtime.schedule.penalty_counts import PenaltyCounts
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.sequence import Sequence, Ticket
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


@dataclasses.dataclass(slots=True)
class _Plan:
    """The step that is being filled."""

    tokens_left: int
    rows_left: int
    chunks: dict[Sequence, Chunk] = dataclasses.field(default_factory=dict)
    is_short_of_pages: bool = False

    def add(self, sequence: Sequence, chunk: Chunk) -> None:
        self.chunks[sequence] = chunk
        self.tokens_left -= len(chunk.tokens)
        self.rows_left -= chunk.rows or 1


class Scheduler:
    """Turns work items into steps. When `plan` is called, at most one earlier step may be yet to reach `accept`."""

    def __init__(self, manifest: Manifest, pages: tuple[int, ...], store: PageStore | None = None) -> None:
        self.policy, self.store = Policy(manifest), store
        self.preemptions = self.prefix_hit_tokens = 0
        self._cache_groups = manifest.cache_groups
        self._prefill_again_past = manifest.prefill_again_past
        self._empty_cache(pages)
        self._adapters = AdapterSlots(manifest.adapter_slots)
        self._counts = PenaltyCounts(self.policy.max_rows)
        self._sequences: dict[WorkItem, Sequence] = {}
        self._lineup = Lineup(self.policy.max_rows)
        self._numbers = itertools.count()

    def add(self, items: abc.Sequence[WorkItem], shared: int = 0) -> None:
        """Queue items whose first `shared` tokens are the same. The first runs those, and the others fork from it."""
        ticket = Ticket(len(items), items[0].is_background)
        for item in items:
            allocation = self._cache.new_allocation(item, self._hash_seed(item, len(item.prompt)))
            tokens = list(item.prompt)
            self._sequences[item] = Sequence(item, ticket, next(self._numbers), tokens, len(tokens), allocation)
        first, *forks = (self._sequences[item] for item in items)
        first.forks, first.fork_at = forks, shared
        hit = self._cache.prefix.find(first.allocation, first.tokens, _reusable_tokens(first))
        self._lineup.add(first, cost=first.length - hit.length + sum(fork.length - shared for fork in forks))

    def remove(self, item: WorkItem) -> None:
        """Forget an item, if it is known. Items that have not forked yet may only be removed all together."""
        sequence = self._sequences.pop(item, None)
        if sequence is None:
            return
        if sequence.is_running:
            self._evict(sequence)
        self._cache.prefix.forget_swap(sequence.allocation)
        self._lineup.forget(sequence)

    def plan(self, drafts: Drafts | None = None, may_burst: bool = False) -> ScheduledStep | None:
        """Choose the next step and reserve its pages. Return None if nothing can run."""
        self._requeue_outdated()
        lineup, plan = self._lineup, _Plan(self.policy.max_tokens, self.policy.max_rows)
        lineup.promote()
        decoding, prompts = [], []
        for sequence in lineup.active():
            if sequence.is_decoding:
                decoding.append(sequence)
            elif sequence.runnable:
                prompts.append(sequence)
        prompts.sort(key=place_in_line)
        backlog = len(prompts) + len(lineup.startable)

        first, later = self.policy.divide_rows(decoding, prompts, next(iter(lineup.startable), None))
        if prompts:  # An image that can't be cut may need most of a step.
            first = first[: plan.tokens_left - prompts[0].least_chunk]
        self._place_decodes(plan, first, drafts or {})
        if backlog or plan.is_short_of_pages:
            self._place_prompts(plan, prompts, backlog)
        self._place_decodes(plan, later, {})
        if not plan.chunks:
            return None
        lineup.advance(self.policy.max_tokens - plan.tokens_left, backlog)
        nothing_waits = not backlog and not plan.is_short_of_pages and len(plan.chunks) == len(decoding)
        return self._commit(plan.chunks, may_burst and nothing_waits)

    def take_page_moves(self) -> list[PageMove]:
        """Hand over the moves that would have gone with the next step, for when there is none."""
        return self._cache.take_moves()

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

    def restart(self, pages: tuple[int, ...] | None = None) -> None:
        """Start over with an empty pool, of a new size if one is given. Each sequence is prefilled again.

        The device may have lost its adapters and its pending steps too.
        """
        for sequence in reversed(self._lineup.running.copy()):
            self._requeue(sequence)
        for sequence in self._sequences.values():
            self._cache.prefix.forget_swap(sequence.allocation)
            sequence.length, sequence.reads_planned = len(sequence.tokens), sequence.reads_answered
        self._empty_cache(pages or self._pages)
        self._adapters = AdapterSlots(self._adapters.count)

    def grow_adapter_slots(self, count: int) -> None:
        """Note that the device has this many adapter slots now, all of them empty."""
        self._adapters.grow(count)

    def decoding(self) -> list[Decoding]:
        """The sequences whose next step samples from one new token."""
        return [
            Decoding(sequence.item, sequence.tokens, self._room(sequence))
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
        return Usage(len(running), self._lineup.waiting_count, self._cache.pages_held, len(adapters))

    def check(self) -> None:
        running, waiting = self._lineup.running, self._lineup.waiting
        unforked = [fork for sequence in running + waiting for fork in sequence.forks]
        assert sorted(map(id, running + waiting + unforked)) == sorted(map(id, self._sequences.values()))
        assert set(running) == {sequence for sequence in self._sequences.values() if sequence.is_running}
        assert all(sequence.cached == 0 and sequence.adapter_slot == NO_SLOT for sequence in waiting)
        self._cache.check([sequence.allocation for sequence in running])

    def _empty_cache(self, pages: tuple[int, ...]) -> None:
        self._pages, self._cache = pages, KVCacheManager(self._cache_groups, pages, self.store)
        if self.store is not None:
            self.store.drop_unfinished()

    def _place_decodes(self, plan: _Plan, sequences: list[Sequence], drafts: Drafts) -> None:
        for index, sequence in enumerate(sequences):
            if not (plan.rows_left and plan.tokens_left):
                return
            if not sequence.is_running:  # It has just been preempted.
                continue
            draft = drafts.get(sequence.item, ()) if drafts else ()
            if draft:
                draft = draft[: max(min(plan.rows_left, plan.tokens_left) - (len(sequences) - index), 0)]
            chunk = None if draft else _steady_decode(sequence)
            if chunk := chunk or self._place(plan, sequence, sequence.length, draft):
                plan.add(sequence, chunk)

    def _place_prompts(self, plan: _Plan, prompts: list[Sequence], backlog: int) -> None:
        """Give chunks to running prompts and start waiting ones, whichever is due first, until the budget is spent."""
        lineup, policy, spent, may_start = self._lineup, self.policy, 0.0, True
        line = prompts[::-1]
        while plan.rows_left and plan.tokens_left:
            # A sequence that was alone and preempted itself starts again, in an empty pool.
            may_start = may_start and not (plan.is_short_of_pages and lineup.running)
            head = next(iter(lineup.startable), None) if may_start else None
            sequence = min([*line[-1:], *filter(None, [head])], key=place_in_line, default=None)
            if sequence is None:
                return
            is_shared = lineup.has_interactive and next(iter(plan.chunks), sequence).ticket is not sequence.ticket
            budget = policy.prefill_budget(backlog, is_shared) - spent
            if budget <= 0:
                return
            if line and sequence is line[-1]:
                line.pop()
            elif self._admit(plan, sequence):
                line += self._fork(sequence)[::-1]
            else:
                may_start = False
            if not sequence.is_running or sequence in plan.chunks:
                continue
            start = sequence.cached
            stop = self._chunk_stop(sequence, policy.longest_chunk(start, budget), plan.tokens_left)
            if stop > start and (chunk := self._place(plan, sequence, stop)):
                plan.add(sequence, chunk)
                spent += (stop - start) * policy.token_cost(start)

    def _place(self, plan: _Plan, sequence: Sequence, stop: int, draft: abc.Sequence[int] = ()) -> Chunk | None:
        """Reserve pages for a sequence's next chunk, preempting others for them. Return None if it gets none."""
        item, start = sequence.item, sequence.cached
        sampler = item.sampler if stop == sequence.length else None
        # A block's last token may have been in flight until now, and this chunk overwrites its state.
        self._cache.prefix.publish(sequence.allocation, sequence.tokens, start)
        while not self._cache.reserve(sequence.allocation, _extent(sequence, stop + len(draft))):
            if draft:
                draft = ()
                continue
            plan.is_short_of_pages = True
            victim = self.policy.next_to_preempt(self._lineup, sequence, plan.chunks)
            if victim is not None:
                self._preempt(victim)
            if victim is None or victim is sequence:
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

    def _chunk_stop(self, sequence: Sequence, longest: int, tokens_left: int) -> int:
        """Where a prompt's next chunk ends. That is where it starts if it must wait for a step with more room."""
        start, least, images = sequence.cached, sequence.least_chunk, sequence.item.images
        if least > tokens_left:
            return start
        limit = start + min(longest, tokens_left)
        stop = min(sequence.fork_at if sequence.forks else sequence.length, limit)
        stop = self._cache.prefix.next_snapshot(sequence.allocation, start, stop, fills_step=stop == limit)
        return max(stop if images is None else images.chunk_stop(start, stop), start + least)

    def _reserve_burst(self, chunks: dict[Sequence, Chunk], bucket: Bucket) -> int:
        """Reserve pages for as many tokens as this decode step can give each of its sequences, and return how many."""
        burst, prefix = self.policy.burst(list(chunks), bucket), self._cache.prefix
        if burst == 1:
            return 1
        burst = min(burst, 1 + min(map(self._room, chunks)))
        if prefix.has_state:  # It is kept at the end of each block, for a chat's next turn.
            burst = min(burst, *(prefix.block_size - sequence.cached % prefix.block_size for sequence in chunks))
        for sequence, chunk in chunks.items():
            if chunk.start + burst > sequence.allocation.reserved_until:
                if not self._cache.reserve(sequence.allocation, _extent(sequence, chunk.start + burst)):
                    return 1
                chunks[sequence] = dataclasses.replace(chunk, block_rows=sequence.allocation.block_rows)
        return burst

    def _commit(self, chunks: dict[Sequence, Chunk], may_burst: bool) -> ScheduledStep:
        """Count the step as run. Later steps queue behind it on the device, so they may rely on what it writes."""
        tokens = drafted = 0
        needs_prefill = False
        for chunk in chunks.values():
            tokens += chunk.stop - chunk.start
            if chunk.rows > 1:
                drafted += chunk.rows - 1
            if chunk.reads or (chunk.item.images and chunk.has_images):
                needs_prefill = True
        bucket = self.policy.bucket(tokens, len(chunks) + drafted, tokens == len(chunks) and not needs_prefill)
        burst = self._reserve_burst(chunks, bucket) if may_burst and bucket.phase == "decode" else 1
        page_moves = self._cache.take_moves()  # Those that are asked for below must come after this step.

        prefix, penalised, rows = self._cache.prefix, [], 0
        is_masked = bans_stops = has_biases = ends_block = False
        for sequence, chunk in chunks.items():
            sequence.cached = chunk.stop + burst - 1
            if chunk.rows and (sampler := chunk.item.sampler):
                if sampler.has_penalty:
                    penalised.append((sequence, chunk, rows))
                is_masked = is_masked or sampler.is_masked
                bans_stops = bans_stops or chunk.total_length < sampler.min_length
                has_biases = has_biases or sampler.biases is not None
                sequence.length += burst
                sequence.result_row = rows
                rows += chunk.rows
            if sequence.cached // prefix.block_size > sequence.allocation.published:
                ends_block = True
                prefix.publish(sequence.allocation, sequence.tokens, sequence.cached)
            if sequence.forks:
                self._fork(sequence)
        # Penalty counts and the hash of a snapshot each need all of a burst's tokens.
        needs_burst = burst > 1 and (bool(penalised) or (ends_block and prefix.has_state))
        return ScheduledStep(
            bucket=bucket,
            chunks=list(chunks.values()),
            page_moves=page_moves,
            adapter_loads=self._adapters.take_loads(),
            count_updates=self._counts.update(penalised, rows) if penalised else None,
            is_masked=is_masked,
            bans_stops=bans_stops,
            has_biases=has_biases,
            has_drafts=drafted > 0,
            burst=burst,
            is_awaited=is_masked or drafted > 0 or needs_burst or self.policy.is_long(tokens * burst),
        )

    def _admit(self, plan: _Plan, sequence: Sequence) -> bool:
        """Start a waiting sequence, if there is room for all the tokens that it has."""
        if sequence.in_flight or not sequence.runnable:
            return False
        item, prefix = sequence.item, self._cache.prefix
        if self._is_outdated(sequence):
            prefix.forget_swap(sequence.allocation)
            sequence.allocation = self._cache.new_allocation(item, self._hash_seed(item, sequence.length))
        allocation, reusable = sequence.allocation, _reusable_tokens(sequence)
        cached = slot = None
        while cached is None:
            hit = prefix.find(allocation, sequence.tokens, reusable)
            if self._is_being_cached(plan, sequence, hit.blocks):  # One step's wait saves the work.
                return False
            if self._has_room(sequence, hit) and (slot := self._take_adapter_slot(item)) is not None:
                cached = prefix.adopt(allocation, hit, reusable, item.max_length)
            elif victim := self.policy.next_to_displace(self._lineup):
                self._preempt(victim)
            else:
                return False
        if cached == allocation.published * prefix.block_size:
            cached += prefix.adopt_partial_page(allocation, sequence.tokens, reusable)
        self._lineup.start(sequence)
        assert slot is not None
        sequence.adapter_slot, sequence.cached = slot, cached
        if sequence.prefix_hit is None:
            sequence.prefix_hit = cached
            self.prefix_hit_tokens += cached
        return True

    def _is_being_cached(self, plan: _Plan, sequence: Sequence, block: int) -> bool:
        """Whether the step caches this block of the sequence for another, and the sequence could then adopt it."""
        prefix, end = self._cache.prefix, (block + 1) * self._cache.prefix.block_size
        return end <= _reusable_tokens(sequence) and any(
            prefix.shares_block(sequence.allocation, other.allocation, block)
            for other, chunk in plan.chunks.items()
            if chunk.start < end <= chunk.stop
        )

    def _has_room(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Running prompts keep their claim to the pages that they have yet to take."""
        prefilling = [(each.allocation, each.length) for each in self._lineup.active() if each.runnable > 1]
        return self._cache.has_room(hit, sequence.length, sequence.item.max_length, prefilling)

    def _take_adapter_slot(self, item: WorkItem) -> int | None:
        if item.adapter is None:
            return NO_SLOT
        return self._adapters.acquire(item.adapter, {sequence.adapter_slot for sequence in self._lineup.running})

    def _fork(self, parent: Sequence) -> list[Sequence]:
        """Start the parent's forks if it has cached what they share, and return those that now run."""
        if not parent.forks or parent.cached != parent.fork_at:
            return []
        forks, parent.forks = parent.forks, []
        self._lineup.start_forks(parent, forks)
        for fork in forks:
            fork.allocation = self._cache.fork(parent.allocation, parent.cached)
            fork.cached, fork.adapter_slot, fork.prefix_hit = parent.cached, parent.adapter_slot, parent.prefix_hit
        for fork in reversed(forks):
            if self._is_outdated(fork):
                self._requeue(fork)
        return [fork for fork in forks if fork.is_running]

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
        for sequence in reversed(self._lineup.running.copy()):
            if sequence.runnable and self._is_outdated(sequence):
                self._requeue(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._evict(sequence, swaps_out=True)
        self._lineup.enqueue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        """Free a sequence's pages. It waits to be prefilled again, with all that it has generated."""
        self._evict(sequence)
        self._lineup.enqueue(sequence)

    def _evict(self, sequence: Sequence, swaps_out: bool = False) -> None:
        prefix, allocation = self._cache.prefix, sequence.allocation
        # An ended sequence's last token is left out, because a burst that meets a stop id may not cache it.
        prefix.publish(allocation, sequence.tokens if swaps_out else sequence.tokens[:-1], sequence.cached)
        prefix.retire(allocation)
        if swaps_out:
            prefix.swap_out(allocation, sequence.cached)
        self._cache.release(allocation)
        self._counts.release(sequence.item)
        self._lineup.stop(sequence)
        sequence.cached, sequence.adapter_slot = 0, NO_SLOT

    def _is_outdated(self, sequence: Sequence) -> bool:
        """Whether the sequence is on the other side of `prefill_again_past` from the one that its allocation is for."""
        return sequence.allocation.hash_seed != self._hash_seed(sequence.item, sequence.length)

    def _hash_seed(self, item: WorkItem, length: int) -> bytes:
        is_long = self._prefill_again_past is not None and length > self._prefill_again_past
        return bytes([is_long]) + (b"" if item.adapter is None else item.adapter.digest.encode())


def _steady_decode(sequence: Sequence) -> Chunk | None:
    """A decoding sequence's chunk in the usual case: a generated token, for a page that is already reserved."""
    item, start, length, allocation = sequence.item, sequence.cached, sequence.length, sequence.allocation
    if not len(item.prompt) <= start < allocation.reserved_until or item.sampler is None or item.sampler.is_masked:
        return None
    token = sequence.tokens[start] if start < len(sequence.tokens) else ~sequence.result_row
    slot, hit = sequence.adapter_slot, sequence.prefix_hit or 0
    return Chunk(item, start, length, (token,), length, 1, allocation.block_rows, slot, hit)


def _extent(sequence: Sequence, stop: int) -> Extent:
    # Tokens in flight count as unsettled, so that a ring holds on to their pages until these have hashes.
    settled = min(sequence.cached, len(sequence.tokens), max(sequence.length - sequence.tentative - 1, 0))
    return Extent(sequence.cached, stop, settled, sequence.item.max_length)


def _reusable_tokens(sequence: Sequence) -> int:
    """How many of a sequence's first tokens may come from the prefix cache."""
    # A ring adopts only what it needs to go on, so it could not go back over adopted tokens to take them back.
    most = sequence.fork_at if sequence.forks else sequence.length - sequence.tentative - 1
    unread = sequence.item.reads[sequence.reads_planned :]
    return min(most, unread[0].position) if unread else most
