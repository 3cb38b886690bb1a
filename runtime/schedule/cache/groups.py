"""Each KV layout is one way to hold the pages of a pool. All can fork a sequence, and all but state can truncate."""

import dataclasses

from tomlm.core.contract.manifest import CacheGroup
from tomlm.runtime.schedule.cache.allocation import BlockTable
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


class Paged:
    """A sequence holds any pages. A fork shares them, and whoever writes to a shared page copies it first."""

    def __init__(self, layout: CacheGroup, pages: int) -> None:
        self.layout = layout
        self.pool = PagePool(pages)
        self.copies: list[tuple[int, int]] = []
        """Source and destination pages that the device must copy, in order, before the next step."""

    def fork(self, table: BlockTable) -> BlockTable:
        self.pool.hold(table.pages)
        return BlockTable(table.first, table.pages.copy())

    def truncate(self, table: BlockTable, length: int) -> None:
        kept = -(-length // self.layout.page_size) - table.first
        self.pool.release(table.pages[kept:])
        del table.pages[kept:]

    def has_room(self, table: BlockTable, length: int, max_length: int) -> bool:
        """Whether the sequence could reach `length` with the pages that nobody holds now."""
        return self.layout.pages_for(length) - len(table.pages) <= self.pool.available

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        """Make the extent writable, or return False."""
        first, last = extent.start // self.layout.page_size, (extent.stop - 1) // self.layout.page_size
        return self._make_writable(table, first - table.first, last + 1 - table.first)

    def first_needed(self, blocks: int) -> int:
        """To go on from the end of this many blocks, a sequence needs the pages of this block and those after it."""
        return 0

    def adopt(self, hashes: list[bytes]) -> BlockTable:
        """Hold the cached pages that a sequence needs to go on from the end of these blocks."""
        first = self.first_needed(len(hashes))
        return self.fork(BlockTable(first, [self.pool.by_hash[each] for each in hashes[first:]]))

    def publish(self, table: BlockTable, hashes: list[bytes], start: int) -> None:
        """Give their hashes to the pages of the full blocks from `start` on."""
        for block in range(max(start, table.first), len(hashes)):
            self.pool.set_hash(table.pages[block - table.first], hashes[block])

    def _make_writable(self, table: BlockTable, start: int, stop: int) -> bool:
        """Make these entries of the table pages that only this sequence holds, and that have no hash."""
        pages, pool = table.pages, self.pool
        for index in range(start, stop):
            if index < len(pages) and pool.is_writable(pages[index]):
                continue
            if not pool.available:
                if index == len(pages) or pool.is_shared(pages[index]):
                    return False
                pool.clear_hash(pages[index])  # With no page for a copy, the prefix cache loses this one.
            elif index == len(pages):
                pages.append(pool.allocate())
            else:
                source, pages[index] = pages[index], pool.allocate()
                self.copies.append((source, pages[index]))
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
        return super().reserve(table, extent)

    def first_needed(self, blocks: int) -> int:
        return self._first_visible(blocks * self.layout.page_size)

    def _first_visible(self, position: int) -> int:
        assert self.layout.window is not None
        return max(position - self.layout.window + 1, 0) // self.layout.page_size


class Contiguous(Paged):
    """A sequence holds one run, enough for its greatest length. Its first write copies shared pages to a new run."""

    def truncate(self, table: BlockTable, length: int) -> None:
        """The run stays whole."""

    def has_room(self, table: BlockTable, length: int, max_length: int) -> bool:
        return self.pool.find_run(self.layout.pages_for(max_length)) is not None

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        size, pool, pages = self.layout.page_size, self.pool, table.pages
        count = self.layout.pages_for(extent.max_length)
        written = pages[extent.start // size : self.layout.pages_for(extent.stop)]
        if len(pages) >= count and not any(map(pool.is_shared, written)):
            for page in written:
                pool.clear_hash(page)
            return True
        start = pool.find_run(count)
        if start is None:
            return False
        table.pages = pool.allocate_run(start, count)
        self.copies += zip(pages[: self.layout.pages_for(extent.start)], table.pages, strict=False)
        pool.release(pages)
        return True


class State(Paged):
    """A sequence holds one page, which each token overwrites. A snapshot is that page under its last block's hash."""

    def truncate(self, table: BlockTable, length: int) -> None:
        raise NotImplementedError("Recurrent state goes back only to a snapshot, through the prefix cache.")

    def has_room(self, table: BlockTable, length: int, max_length: int) -> bool:
        return self.pool.available > 0

    def reserve(self, table: BlockTable, extent: Extent) -> bool:
        return self._make_writable(table, 0, 1)

    def first_needed(self, blocks: int) -> int:
        return max(blocks - 1, 0)

    def adopt(self, hashes: list[bytes]) -> BlockTable:
        return BlockTable(0, super().adopt(hashes).pages)

    def snapshot(self, table: BlockTable, block_hash: bytes) -> None:
        self.pool.set_hash(table.pages[0], block_hash)


LAYOUTS = {"paged": Paged, "ring": Ring, "contiguous": Contiguous, "state": State}
