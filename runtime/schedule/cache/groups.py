"""Each KV layout is one way to hold the pages of a pool. All can fork a sequence, and truncate one."""

import dataclasses
from collections.abc import Mapping

from tomlm.core.contract.manifest import CacheGroup
from tomlm.runtime.schedule.cache.allocation import BlockTable
from tomlm.runtime.schedule.cache.moves import Fill, HostPage, PageCopy, PageMove, Spill
from tomlm.runtime.schedule.cache.offload import PageKey, PageStore
from tomlm.runtime.schedule.cache.pool import PagePool


@dataclasses.dataclass(frozen=True)
class Extent:
    """Positions `start` up to `stop` are about to be written."""

    start: int
    stop: int
    settled: int
    """The sequence will never be truncated below this."""
    max_length: int
    """The sequence will never grow past this."""
    tentative: int = 0
    """How many of the last positions before `stop` may be taken back after the step."""
    lookahead: int = 0
    """How many slots past `stop` a drafter writes too. It has no arrays in rings or in state."""


class Paged:
    """A sequence holds any pages. A fork shares them, and whoever writes to a shared page copies it first."""

    def __init__(self, index: int, layout: CacheGroup, pages: int, store: PageStore | None) -> None:
        self.index, self.layout, self._store = index, layout, store
        self.pool = PagePool(pages) if store is None else PagePool(pages, self.offload)
        self.moves: list[PageMove] = []
        """What the device must do, in order, before the next step."""

    def __contains__(self, block_hash: bytes) -> bool:
        """Whether there is a page with this hash, on the device or offloaded."""
        return block_hash in self.pool.by_hash or (self._store is not None and self.key(block_hash) in self._store)

    def key(self, block_hash: bytes) -> PageKey:
        return PageKey(self.index, block_hash)

    def offload(self, page: int) -> None:
        """Copy a page that has a hash to the store, if there is one and it wants the page."""
        store, pool = self._store, self.pool
        if store is not None and (host := store.put(self.key(pool.hashes[page]), is_spare=page in pool.spare)):
            self.moves.append(Spill(self.index, page, host))

    def fork(self, table: BlockTable) -> BlockTable:
        self.pool.hold(table.pages)
        return BlockTable(table.first, table.pages.copy())

    def truncate(self, table: BlockTable, length: int) -> None:
        kept = -(-length // self.layout.page_size) - table.first
        self.pool.release(table.pages[kept:])
        del table.pages[kept:]

    def has_room(self, hashes: list[bytes], length: int, max_length: int, promised: int) -> bool:
        """Whether a sequence that adopts these pages could reach `length`, and leave `promised` pages for others."""
        return self.layout.pages_for(length) - sum(map(self.pool.is_held, hashes)) + promised <= self.pool.available

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        """Make the extent writable, or return False."""
        stop = extent.stop + extent.lookahead
        if stop > self.layout.table_width * self.layout.page_size:
            return False
        return self._make_slots_writable(table, extent.start, stop)

    def first_needed(self, blocks: int) -> int:
        """To go on from the end of this many blocks, a sequence needs the pages of this block and those after it."""
        return 0

    def longest_hit(self, hashes: list[bytes], blocks: int) -> int:
        """The most blocks, up to this number, from whose end a sequence could go on with the pages that are there."""
        while True:
            needed = range(self.first_needed(blocks), blocks)
            missing = next((block for block in needed if hashes[block] not in self), None)
            if missing is None:
                return blocks
            blocks = missing

    def adopt(
        self, first: int, hashes: list[bytes], offloaded: Mapping[bytes, HostPage], max_length: int
    ) -> BlockTable | None:
        """Hold the pages with these hashes, after `has_room`. Return None if they can't be put where they must be."""
        pool = self.pool
        pool.hold([pool.by_hash[each] for each in hashes if each not in offloaded])
        self._fill({each: pool.allocate() for each in offloaded}, offloaded)
        return BlockTable(first, [pool.by_hash[each] for each in hashes])

    def publish(self, table: BlockTable, hashes: list[bytes], start: int) -> None:
        """Give their hashes to the pages of the full blocks from `start` on."""
        for block in range(max(start, table.first), len(hashes)):
            self.pool.set_hash(table.pages[block - table.first], hashes[block])

    def _fill(self, pages: Mapping[bytes, int], offloaded: Mapping[bytes, HostPage]) -> None:
        for block_hash, host in offloaded.items():
            self.moves.append(Fill(self.index, pages[block_hash], host))
            self.pool.set_hash(pages[block_hash], block_hash)

    def _make_slots_writable(self, table: BlockTable, start: int, stop: int) -> bool:
        first, last = start // self.layout.page_size, (stop - 1) // self.layout.page_size
        return self._make_writable(table, first - table.first, last + 1 - table.first)

    def _make_writable(self, table: BlockTable, start: int, stop: int) -> bool:
        """Make these entries of the table pages that only this sequence holds, and that have no hash."""
        pages, pool = table.pages, self.pool
        for index in range(start, stop):
            if index < len(pages) and pool.is_writable(pages[index]):
                continue
            if not pool.available:
                if index == len(pages) or pool.is_shared(pages[index]):
                    return False
                if pages[index] in pool.pinned:
                    self.offload(pages[index])
                pool.clear_hash(pages[index])  # With no page for a copy, the prefix cache loses this one.
            elif index == len(pages):
                pages.append(pool.allocate())
            else:
                source, pages[index] = pages[index], pool.allocate()
                self.moves.append(PageCopy(self.index, source, pages[index]))
                pool.release([source])
        return True


class Ring(Paged):
    """A sequence gives up the pages behind its window. They keep their hashes, so a prefix can still be found."""

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        behind = self._first_visible(extent.settled) - table.first
        if behind > 0:
            self.pool.release(table.pages[:behind])
            del table.pages[:behind]
            table.first += behind
        return self._make_slots_writable(table, extent.start, extent.stop)

    def first_needed(self, blocks: int) -> int:
        return self._first_visible(blocks * self.layout.page_size)

    def _first_visible(self, position: int) -> int:
        assert self.layout.window is not None
        return max(position - self.layout.window + 1, 0) // self.layout.page_size


class Contiguous(Paged):
    """A sequence holds one run, enough for its greatest length. Its first write copies shared pages to a new run."""

    def truncate(self, table: BlockTable, length: int) -> None:
        """The run stays whole."""

    def has_room(self, hashes: list[bytes], length: int, max_length: int, promised: int) -> bool:
        return self.pool.find_run(self.layout.pages_for(max_length)) is not None

    def adopt(
        self, first: int, hashes: list[bytes], offloaded: Mapping[bytes, HostPage], max_length: int
    ) -> BlockTable | None:
        """The pages are copied into a new run at once."""
        pool, count = self.pool, self.layout.pages_for(max_length)
        sources = {each: pool.by_hash[each] for each in hashes if each not in offloaded}
        pool.hold(sources.values())
        start = pool.find_run(count)
        pool.release(list(sources.values()))
        if start is None:
            if self._store is None:
                return None
            # The run must cover some of the pages, so they go by way of the host.
            spills = {each: Spill(self.index, page, HostPage()) for each, page in sources.items()}
            self.moves += spills.values()
            sources, offloaded = {}, {**offloaded, **{each: spill.host for each, spill in spills.items()}}
            start = pool.find_run(count)
            assert start is not None
        run = pool.allocate_run(start, count)
        targets = dict(zip(hashes, run, strict=False))
        self.moves += [PageCopy(self.index, page, targets[each]) for each, page in sources.items()]
        self._fill(targets, offloaded)
        return BlockTable(0, run)

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        size, pool, pages = self.layout.page_size, self.pool, table.pages
        count, stop = self.layout.pages_for(extent.max_length), extent.stop + extent.lookahead
        if stop > count * size:
            return False
        written = pages[extent.start // size : self.layout.pages_for(stop)]
        if len(pages) >= count and not any(map(pool.is_shared, written)):
            for page in written:
                pool.clear_hash(page)
            return True
        start = pool.find_run(count)
        if start is None:
            return False
        table.pages = pool.allocate_run(start, count)
        copied = zip(pages[: self.layout.pages_for(extent.start)], table.pages, strict=False)
        self.moves += [PageCopy(self.index, source, target) for source, target in copied]
        pool.release(pages)
        return True


class State(Paged):
    """A sequence holds one page, which each token overwrites. A snapshot is that page under its last block's hash."""

    def truncate(self, table: BlockTable, length: int) -> None:
        """The page stays as it is. It keeps tentative tokens apart, so the next step may start at any of them."""

    def has_room(self, hashes: list[bytes], length: int, max_length: int, promised: int) -> bool:
        return self.pool.available > promised

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        return self._make_writable(table, 0, 1)

    def first_needed(self, blocks: int) -> int:
        return max(blocks - 1, 0)

    def adopt(
        self, first: int, hashes: list[bytes], offloaded: Mapping[bytes, HostPage], max_length: int
    ) -> BlockTable | None:
        return super().adopt(0, hashes, offloaded, max_length)

    def snapshot(self, table: BlockTable, block_hash: bytes) -> None:
        self.pool.set_hash(table.pages[0], block_hash)


LAYOUTS = {"paged": Paged, "ring": Ring, "contiguous": Contiguous, "state": State}
