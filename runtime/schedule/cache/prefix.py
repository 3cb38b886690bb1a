"""Prefix caching: a prompt takes the pages that an earlier sequence computed for the same tokens."""

import array
import hashlib
import itertools
import os
from collections import OrderedDict

from tomlm.runtime.schedule.cache.allocation import Allocation, BlockTable, CacheHit
from tomlm.runtime.schedule.cache.groups import Paged, State
from tomlm.runtime.schedule.cache.moves import HostPage
from tomlm.runtime.schedule.cache.offload import PageStore

STATE_BLOCK_SIZE = 16
"""The block size of a model that has only recurrent state, and so no pages of tokens."""
REMEMBERED_BLOCKS = 2**16
REMEMBERED_NEXT_BLOCKS = 2**12
OPENING_TOKENS = 4
"""A chat template may open the reply with up to this many tokens, such as `<think>`, which the next turn leaves out."""
BLOCKS_PER_STORED_SNAPSHOT = 16
"""Between resume points, a durable store is given at most one snapshot in this many blocks."""
LONGEST_STORED_SHARE = 0.8
"""A durable store is given no more of one sequence than fills this share of it, or the end would push out the start."""


class PrefixCache:
    """Finds pages by the hashes of full blocks of tokens. A prefix is a hit if each group has what it needs to go on.

    Recurrent state is found the same way, as a snapshot under the hash of the last block that it has seen. A page that
    has gone on past that block's end serves too, if all of its later tokens are tentative.

    A sequence leaves many windows and snapshots behind it. Those at its resume points and its latest one are what a
    chat's next turn needs. The others become spare, so that they are evicted first.

    Some drafters cache in each slot what depends on the next token. A block's hash then covers `hash_ahead` more.
    """

    def __init__(self, groups: list[Paged], store: PageStore | None, hash_ahead: int = 0) -> None:
        self._groups, self._store, self._hash_ahead = groups, store, hash_ahead
        page_sizes = {group.layout.page_size for group in groups if not isinstance(group, State)}
        (self.block_size,) = page_sizes or {STATE_BLOCK_SIZE}
        self.has_partial_pages = all(group.layout.layout in ("paged", "ring") for group in groups)
        self.has_state = any(isinstance(group, State) for group in groups)
        self._bounded = [group for group in groups if group.layout.is_bounded]
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        """The hashes of recent blocks, whether or not their pages are still there."""
        self._next_blocks: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()
        """By a block's hash, the hash and tokens of the block that last came after it."""

    def blocks_within(self, tokens: int) -> int:
        """How many blocks have hashes that depend on no more than this many tokens."""
        return max(tokens - self._hash_ahead, 0) // self.block_size

    def find(self, allocation: Allocation, tokens: list[int], most: int) -> CacheHit:
        """Find the pages that were swapped out for the sequence, or else its longest prefix of up to `most` tokens."""
        self._hash_blocks(allocation, tokens, self.blocks_within(len(tokens)))
        if swapped := allocation.swapped:
            pairs = zip(self._groups, swapped.tables, strict=True)
            if all(each in group for group, (_, hashes) in pairs for each in hashes):
                return swapped
            self.forget_swap(allocation)
        hashes = allocation.block_hashes
        # One group's shorter hit may end where another lacks a window or a snapshot, so repeat until all agree.
        blocks, agreed = min(most // self.block_size, len(hashes)), None
        while blocks != agreed:
            agreed = blocks
            for group in self._groups:
                blocks = group.longest_hit(hashes, blocks)
        return self._hit(allocation, blocks)

    def adopt(self, allocation: Allocation, hit: CacheHit, most: int, max_length: int) -> int | None:
        """Give an empty allocation the hit's pages, and return how many tokens they hold.

        If an offloaded page turns out to be lost, nothing is done and None is returned. A new `find` will avoid it.
        """
        offloaded = [self._fetch(group, hashes) for group, (_, hashes) in zip(self._groups, hit.tables, strict=True)]
        tables: list[BlockTable] = []
        for group, (first, hashes), pages in zip(self._groups, hit.tables, offloaded, strict=True):
            if pages is None or (table := group.adopt(first, hashes, pages, max_length)) is None:
                for earlier, taken in zip(self._groups, tables, strict=False):
                    earlier.pool.release(taken.pages)
                if pages is None:
                    return None
                # The pool holds the sequence, but not a copy of its prefix as well, so it starts with no hit.
                return self.adopt(allocation, self._hit(allocation, 0), most, max_length)
            tables.append(table)
        allocation.block_tables, allocation.published = tables, hit.blocks
        self.forget_swap(allocation)
        if self._bounded and not hit.swap_hashes:
            self._choose_resume_points(allocation, most)
        return hit.length

    def swap_out(self, allocation: Allocation, cached: int) -> None:
        """Before a preempted sequence gives up its pages, give each a hash, so that eviction offloads all of them."""
        if self._store is None or not cached:
            return
        tables, made_up = [], []
        for group, table in zip(self._groups, allocation.block_tables, strict=True):
            pages = table.pages[: -(-cached // group.layout.page_size) - table.first]
            for page in pages:
                if page not in group.pool.hashes:
                    # It must be unlike any other process's too. No choice depends on it.
                    made_up.append(os.urandom(32))
                    group.pool.set_hash(page, made_up[-1])
                group.pool.spare.discard(page)
            tables.append((table.first, [group.pool.hashes[page] for page in pages]))
        allocation.swapped = CacheHit(cached, allocation.published, tables, tuple(made_up))

    def forget_swap(self, allocation: Allocation) -> None:
        """Drop the pages that only this sequence could have found."""
        swapped, allocation.swapped = allocation.swapped, None
        if swapped is None or self._store is None:
            return
        for group, (_, hashes) in zip(self._groups, swapped.tables, strict=True):
            for each in set(hashes).intersection(swapped.swap_hashes):
                self._store.discard(group.key(each))
                if each in group.pool.by_hash:
                    group.pool.clear_hash(group.pool.by_hash[each])

    def adopt_partial_page(self, allocation: Allocation, tokens: list[int], most: int) -> int:
        """After `adopt`, take a page that starts with some of the next tokens, and return how many it has.

        The page has a hash, so the first write copies it.
        """
        known = self._next_blocks.get(_parent_hash(allocation, allocation.published))
        if known is None or not allocation.shares_partial_pages:
            return 0
        block_hash, block = known
        if not all(block_hash in group.pool.by_hash for group in self._groups):
            return 0
        start = allocation.published * self.block_size
        wanted = tokens[start : min(start + self.block_size - 1, most)]
        same = next((index for index, token in enumerate(wanted) if token != block[index]), len(wanted))
        same = max(same - self._hash_ahead, 0)
        if same:
            for group, table in zip(self._groups, allocation.block_tables, strict=True):
                page = group.pool.by_hash[block_hash]
                group.pool.hold([page])
                table.pages.append(page)
        return same

    def shares_block(self, allocation: Allocation, other: Allocation, block: int) -> bool:
        """After `find`, whether this full block of the allocation's is also one of the other's."""
        own, others = allocation.block_hashes, other.block_hashes
        return block < min(len(own), len(others)) and own[block] == others[block]

    def next_snapshot(self, allocation: Allocation, start: int, stop: int, fills_step: bool) -> int:
        """Where a chunk from `start` should end, at `stop` or before it, so that recurrent state can be kept."""
        if not self.has_state:
            return stop
        pauses = [blocks * self.block_size for blocks in allocation.resume_points]
        if fills_step:
            pauses.append(stop - stop % self.block_size)
        return min((pause for pause in pauses if start < pause < stop), default=stop)

    def publish(self, allocation: Allocation, tokens: list[int], cached: int) -> None:
        """Offer for reuse the full blocks whose tokens are both known and cached."""
        start, blocks = allocation.published, min(cached // self.block_size, self.blocks_within(len(tokens)))
        if blocks <= start:
            return
        self._hash_blocks(allocation, tokens, blocks)
        hashes = allocation.block_hashes[:blocks]
        earliest_state = cached if allocation.first_tentative is None else allocation.first_tentative
        for group, table in zip(self._groups, allocation.block_tables, strict=True):
            if not isinstance(group, State):
                group.publish(table, hashes, start)
            elif earliest_state <= blocks * self.block_size:
                group.snapshot(table, hashes[-1])
        allocation.published = blocks
        if self._bounded:
            self._rank_pages(allocation, start)
            self._seen.update(dict.fromkeys(hashes[start:]))
            while len(self._seen) > REMEMBERED_BLOCKS:
                self._seen.popitem(last=False)
        if allocation.shares_partial_pages:
            self._note_next_blocks(allocation, tokens, range(start, blocks))
        if self._store is not None and self._store.is_durable:
            self._write_through(self._store, allocation, start)

    def retire(self, allocation: Allocation) -> None:
        """Before a sequence gives up its pages, make sure that a durable store has what is needed to go on from it."""
        if self._store is None or not self._store.is_durable:
            return
        blocks = min(allocation.published, self._longest_stored(self._store))
        needed = list(zip(self._groups, self._hit(allocation, blocks).tables, strict=True))
        for group, (_, hashes) in needed:
            if isinstance(group, State):
                _offload(group, hashes)
        self._store.touch([group.key(each) for group, (_, hashes) in needed for each in hashes])

    def forget_from(self, allocation: Allocation, length: int) -> None:
        """Drop the hashes that depend on the tokens from `length` on, which are about to change."""
        blocks = self.blocks_within(length)
        del allocation.block_hashes[blocks:]
        allocation.published = min(allocation.published, blocks)

    def _hit(self, allocation: Allocation, blocks: int) -> CacheHit:
        firsts = [group.first_needed(blocks) for group in self._groups]
        tables = [(first, allocation.block_hashes[first:blocks]) for first in firsts]
        return CacheHit(blocks * self.block_size, blocks, tables)

    def _fetch(self, group: Paged, hashes: list[bytes]) -> dict[bytes, HostPage] | None:
        """Those of these pages that are not on the device, or None if one is lost."""
        if self._store is None:
            return {}
        # The first is asked for last, so that the store keeps it longest.
        found = {each: self._store.get(group.key(each)) for each in hashes[::-1] if each not in group.pool.by_hash}
        pages = {each: page for each, page in reversed(found.items()) if page is not None}
        return pages if len(pages) == len(found) else None

    def _choose_resume_points(self, allocation: Allocation, most: int) -> None:
        """Choose the end of the prompt, and where it parts from earlier prompts, since others probably will too."""
        hashes = allocation.block_hashes[: most // self.block_size]
        familiar = max((blocks for blocks, each in enumerate(hashes, 1) if each in self._seen), default=0)
        before_opening = (most + 1 - OPENING_TOKENS) // self.block_size
        allocation.resume_points = (familiar if familiar > allocation.published else 0, before_opening, len(hashes))
        self._pin_resume_points(allocation, 0)

    def _rank_pages(self, allocation: Allocation, start: int) -> None:
        """Pin the pages of resume points, and give up the others that were needed after `start` blocks but not now."""
        self._pin_resume_points(allocation, start)
        is_decoding = start > max(allocation.resume_points, default=0)
        for group in self._bounded:
            behind = allocation.block_hashes[group.first_needed(start) : group.first_needed(allocation.published)]
            for page in _pages_of(group, behind):
                if is_decoding and isinstance(group, State) and page not in group.pool.pinned:
                    group.pool.clear_hash(page)  # With one for each block, replies would soon touch the whole pool.
                else:
                    group.pool.make_spare(page)

    def _pin_resume_points(self, allocation: Allocation, start: int) -> None:
        for group, point in itertools.product(self._bounded, allocation.resume_points):
            blocks = slice(max(group.first_needed(point), start), min(point, allocation.published))
            for page in _pages_of(group, allocation.block_hashes[blocks]):
                group.pool.pin(page)

    def _write_through(self, store: PageStore, allocation: Allocation, start: int) -> None:
        blocks, period = allocation.published, BLOCKS_PER_STORED_SNAPSHOT
        stop = min(blocks, self._longest_stored(store))
        for group in self._groups:
            if not isinstance(group, State):
                _offload(group, allocation.block_hashes[start:stop])
            elif blocks in allocation.resume_points or start // period < blocks // period:
                _offload(group, allocation.block_hashes[blocks - 1 : stop])

    def _longest_stored(self, store: PageStore) -> int:
        """How many blocks of one sequence a durable store is given."""
        sizes = zip(self._groups, store.page_bytes, strict=True)
        per_block = sum(
            size / BLOCKS_PER_STORED_SNAPSHOT if isinstance(group, State) else size for group, size in sizes
        )
        return int(store.size * LONGEST_STORED_SHARE / per_block)

    def _hash_blocks(self, allocation: Allocation, tokens: list[int], blocks: int) -> None:
        for block in range(len(allocation.block_hashes), blocks):
            start, stop = block * self.block_size, (block + 1) * self.block_size + self._hash_ahead
            content, images = array.array("i", tokens[start:stop]).tobytes(), allocation.images
            if images is not None and (digests := images.digests(start, stop)):
                content += digests + (b"" if self._store is None else self._store.tower_identity)
            allocation.block_hashes.append(hashlib.sha256(_parent_hash(allocation, block) + content).digest())

    def _note_next_blocks(self, allocation: Allocation, tokens: list[int], blocks: range) -> None:
        for block in blocks:
            parent = _parent_hash(allocation, block)
            start = block * self.block_size
            self._next_blocks[parent] = allocation.block_hashes[block], tokens[start : start + self.block_size]
            self._next_blocks.move_to_end(parent)
        while len(self._next_blocks) > REMEMBERED_NEXT_BLOCKS:
            self._next_blocks.popitem(last=False)


def _pages_of(group: Paged, hashes: list[bytes]) -> list[int]:
    """The pages on the device that have these hashes."""
    return [group.pool.by_hash[each] for each in hashes if each in group.pool.by_hash]


def _offload(group: Paged, hashes: list[bytes]) -> None:
    for page in _pages_of(group, hashes):
        group.offload(page)


def _parent_hash(allocation: Allocation, block: int) -> bytes:
    return allocation.block_hashes[block - 1] if block else hashlib.sha256(allocation.hash_seed).digest()
