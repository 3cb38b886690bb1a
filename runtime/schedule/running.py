"""Starts and stops sequences. A running sequence holds pages, and perhaps an adapter slot and penalty counts."""

from collections import abc

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.schedule.adapter_slots import NO_SLOT, AdapterSlots
from tomlm.runtime.schedule.cache.allocation import Allocation, CacheHit
from tomlm.runtime.schedule.cache.manager import KVCacheManager
from tomlm.runtime.schedule.cache.offload import PageStore
from tomlm.runtime.schedule.lineup import Lineup
from tomlm.runtime.schedule.penalty_counts import PenaltyCounts
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.schedule.step import Chunk
from tomlm.runtime.schedule.work import WorkItem


class RunningSet:
    """Moves sequences between the queue and the device, and keeps the books of what they hold there."""

    def __init__(self, manifest: Manifest, policy: Policy, pages: tuple[int, ...], store: PageStore | None) -> None:
        self._manifest, self._policy, self._store = manifest, policy, store
        self.lineup = Lineup(policy.max_rows)
        self.adapters = AdapterSlots(manifest.adapter_slots)
        self.counts = PenaltyCounts(policy.max_rows)
        self.preemptions = self.prefix_hit_tokens = 0
        self._empty_cache(pages)

    def new_allocation(self, item: WorkItem, length: int) -> Allocation:
        return self.cache.new_allocation(item, self._hash_seed(item, length))

    def admit(self, sequence: Sequence, placed: abc.Mapping[Sequence, Chunk]) -> bool:
        """Start a waiting sequence, if there is room for all its tokens. `placed` is the step so far."""
        if sequence.in_flight or not sequence.runnable:
            return False
        item, prefix = sequence.item, self.cache.prefix
        if self._is_outdated(sequence):
            prefix.forget_swap(sequence.allocation)
            sequence.allocation = self.new_allocation(item, sequence.length)
        allocation, reusable = sequence.allocation, sequence.reusable_tokens
        cached = slot = None
        while cached is None:
            hit = prefix.find(allocation, sequence.tokens, reusable)
            if self._is_being_cached(placed, sequence, hit.blocks):  # One step's wait saves the work.
                return False
            if self._has_room(sequence, hit) and (slot := self._take_adapter_slot(item)) is not None:
                cached = prefix.adopt(allocation, hit, reusable, item.max_length)
            elif victim := self._policy.next_to_displace(self.lineup):
                self.preempt(victim)
            else:
                return False
        if cached == allocation.published * prefix.block_size:
            cached += prefix.adopt_partial_page(allocation, sequence.tokens, reusable)
        self.lineup.start(sequence)
        assert slot is not None
        sequence.adapter_slot, sequence.cached = slot, cached
        if sequence.prefix_hit is None:
            sequence.prefix_hit = cached
            self.prefix_hit_tokens += cached
        return True

    def make_way(self) -> None:
        """Preempt samples of larger requests until the next waiting sequence has room, or none of them is left."""
        waiting = self.lineup.next_to_start()
        if waiting is None or waiting.in_flight:
            return
        while victim := self._policy.next_to_make_way(self.lineup, waiting):
            hit = self.cache.prefix.find(waiting.allocation, waiting.tokens, waiting.reusable_tokens)
            if self._has_room(waiting, hit):
                return
            self.preempt(victim)

    def fork(self, parent: Sequence) -> list[Sequence]:
        """Start the parent's forks if it has cached what they share, and return those that now run."""
        if not parent.forks or parent.cached != parent.fork_at:
            return []
        forks, parent.forks = parent.forks, []
        self.lineup.start_forks(parent, forks)
        for fork in forks:
            fork.allocation = self.cache.fork(parent.allocation, parent.cached)
            fork.cached, fork.adapter_slot, fork.prefix_hit = parent.cached, parent.adapter_slot, parent.prefix_hit
        for fork in reversed(forks):
            if self._is_outdated(fork):
                self.requeue(fork)
        return [fork for fork in forks if fork.is_running]

    def preempt(self, sequence: Sequence) -> None:
        """Take a running sequence's pages for another, and put it back in the queue."""
        self.preemptions += 1
        self.evict(sequence, swaps_out=True)
        self.lineup.enqueue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Free a sequence's pages. It waits to be prefilled again, with all that it has generated."""
        self.evict(sequence)
        self.lineup.enqueue(sequence)

    def requeue_outdated(self) -> None:
        """Requeue each sequence that has grown past `prefill_again_past`, where cached tokens change their meaning."""
        if self._manifest.prefill_again_past is None:
            return
        for sequence in reversed(self.lineup.running.copy()):
            if sequence.runnable and self._is_outdated(sequence):
                self.requeue(sequence)

    def evict(self, sequence: Sequence, swaps_out: bool = False) -> None:
        """Stop a sequence and free all that it holds. With `swaps_out`, its pages are marked for it to resume from."""
        prefix, allocation = self.cache.prefix, sequence.allocation
        # An ended sequence's last token is left out, because a burst that meets a stop id may not cache it.
        prefix.publish(allocation, sequence.tokens if swaps_out else sequence.tokens[:-1], sequence.cached)
        prefix.retire(allocation)
        if swaps_out:
            prefix.swap_out(allocation, sequence.cached)
        self.cache.release(allocation)
        self.counts.release(sequence.item)
        self.lineup.stop(sequence)
        sequence.cached, sequence.adapter_slot = 0, NO_SLOT

    def restart(self, sequences: abc.Iterable[Sequence], pages: tuple[int, ...] | None) -> None:
        """Stop every sequence, and start over with an empty pool and empty adapter slots."""
        for sequence in reversed(self.lineup.running.copy()):
            self.requeue(sequence)
        for sequence in sequences:
            self.cache.prefix.forget_swap(sequence.allocation)
            sequence.length, sequence.reads_planned = len(sequence.tokens), sequence.reads_answered
        self._empty_cache(pages or self._pages)
        self.adapters = AdapterSlots(self.adapters.count)

    def _empty_cache(self, pages: tuple[int, ...]) -> None:
        hash_ahead = int(self._policy.hashes_next_token)
        self._pages, self.cache = pages, KVCacheManager(self._manifest.cache_groups, pages, self._store, hash_ahead)
        if self._store is not None:
            self._store.drop_unfinished()

    def _is_being_cached(self, placed: abc.Mapping[Sequence, Chunk], sequence: Sequence, block: int) -> bool:
        """Whether the step caches this block of the sequence for another, and the sequence could then adopt it."""
        prefix, end = self.cache.prefix, (block + 1) * self.cache.prefix.block_size
        return end <= sequence.reusable_tokens and any(
            prefix.shares_block(sequence.allocation, other.allocation, block)
            for other, chunk in placed.items()
            if chunk.start < end <= chunk.stop
        )

    def _has_room(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Running prompts keep their claim to the pages that they have yet to take."""
        prefilling = [(each.allocation, each.length) for each in self.lineup.active() if each.runnable > 1]
        return self.cache.has_room(hit, sequence.length, sequence.item.max_length, prefilling)

    def _take_adapter_slot(self, item: WorkItem) -> int | None:
        if item.adapter is None:
            return NO_SLOT
        return self.adapters.acquire(item.adapter, {sequence.adapter_slot for sequence in self.lineup.running})

    def _is_outdated(self, sequence: Sequence) -> bool:
        """Whether the sequence is on the other side of `prefill_again_past` from the one that its allocation is for."""
        return sequence.allocation.hash_seed != self._hash_seed(sequence.item, sequence.length)

    def _hash_seed(self, item: WorkItem, length: int) -> bytes:
        threshold = self._manifest.prefill_again_past
        is_long = threshold is not None and length > threshold
        return bytes([is_long]) + (b"" if item.adapter is None else item.adapter.digest.encode())
