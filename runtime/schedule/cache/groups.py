"""The four layouts, as ways to hold pages of a pool. Each can fork a sequence, and all but state can truncate one."""

import dataclasses

from tomlm.core.contract.manifest import CacheGroup
from tomlm.runtime.schedule.cache.pool import PagePool


@dataclasses.dataclass
class Holding:
    """One sequence's pages in one group. `pages[0]` is page number `first` of the sequence."""

    first: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Extent:
    """Positions `start` up to `stop` are about to be written."""

    start: int
    stop: int
    settled: int
    """The sequence will never be truncated below this."""
    limit: int
    """Nor will it grow past this."""


class Paged:
    """Any pages. A fork shares them all, and whoever then writes to a shared page copies it first."""

    def __init__(self, layout: CacheGroup, pages: int) -> None:
        self.layout = layout
        self.pool = PagePool(pages)
        self.copies: list[tuple[int, int]] = []
        """Source and destination pages that the device must copy, in order, before the next step."""

    def fork(self, holding: Holding) -> Holding:
        self.pool.hold(holding.pages)
        return Holding(holding.first, holding.pages.copy())

    def truncate(self, holding: Holding, length: int) -> None:
        kept = -(-length // self.layout.page_size) - holding.first
        self.pool.release(holding.pages[kept:])
        del holding.pages[kept:]

    def has_room(self, holding: Holding, length: int, limit: int) -> bool:
        """Whether the sequence could reach `length` with the pages that nobody holds now."""
        return self.layout.pages_for(length) - len(holding.pages) <= self.pool.available

    def reserve(self, holding: Holding, extent: Extent) -> bool:
        """Make the extent writable, or return False."""
        size = self.layout.page_size
        return self._own(holding, extent.start // size - holding.first, (extent.stop - 1) // size - holding.first + 1)

    def first_needed(self, blocks: int) -> int:
        """To go on from the end of this many blocks, a sequence needs the pages of this block and those after it."""
        return 0

    def adopt(self, names: list[bytes]) -> Holding:
        """Hold the named pages that a sequence needs to go on from the end of these blocks."""
        first = self.first_needed(len(names))
        return self.fork(Holding(first, [self.pool.named[name] for name in names[first:]]))

    def publish(self, holding: Holding, names: list[bytes], start: int) -> None:
        """Name the pages of the full blocks from `start` on."""
        for block in range(max(start, holding.first), len(names)):
            self.pool.name(holding.pages[block - holding.first], names[block])

    def _own(self, holding: Holding, start: int, stop: int) -> bool:
        pages, pool = holding.pages, self.pool
        for index in range(start, stop):
            if index < len(pages) and pool.is_writable(pages[index]):
                continue
            if not pool.available:
                if index == len(pages) or pool.is_shared(pages[index]):
                    return False
                pool.unname(pages[index])
            elif index == len(pages):
                pages.append(pool.allocate())
            else:
                source, pages[index] = pages[index], pool.allocate()
                self.copies.append((source, pages[index]))
                pool.release([source])
        return True


class Ring(Paged):
    """Gives up the pages that fall behind its window. They keep their names, so a prefix can still be found."""

    def reserve(self, holding: Holding, extent: Extent) -> bool:
        behind = self._first_visible(extent.settled) - holding.first
        if behind > 0:
            self.pool.release(holding.pages[:behind])
            del holding.pages[:behind]
            holding.first += behind
        return super().reserve(holding, extent)

    def first_needed(self, blocks: int) -> int:
        return self._first_visible(blocks * self.layout.page_size)

    def _first_visible(self, position: int) -> int:
        assert self.layout.window is not None
        return max(position - self.layout.window + 1, 0) // self.layout.page_size


class Contiguous(Paged):
    """One run, long enough for the sequence's limit. Shared pages are copied into a new run at the first write."""

    def truncate(self, holding: Holding, length: int) -> None:
        """The run stays whole."""

    def has_room(self, holding: Holding, length: int, limit: int) -> bool:
        return self.pool.find_run(self.layout.pages_for(limit)) is not None

    def reserve(self, holding: Holding, extent: Extent) -> bool:
        size, pool, pages = self.layout.page_size, self.pool, holding.pages
        count = self.layout.pages_for(extent.limit)
        written = pages[extent.start // size : self.layout.pages_for(extent.stop)]
        if len(pages) >= count and not any(map(pool.is_shared, written)):
            for page in written:
                pool.unname(page)
            return True
        start = pool.find_run(count)
        if start is None:
            return False
        holding.pages = pool.allocate_run(start, count)
        self.copies += zip(pages[: self.layout.pages_for(extent.start)], holding.pages, strict=False)
        pool.release(pages)
        return True


class State(Paged):
    """One page that each token overwrites. A snapshot is that page under the name of the last block it has seen."""

    def truncate(self, holding: Holding, length: int) -> None:
        raise NotImplementedError("Recurrent state goes back only to a snapshot, through the prefix cache.")

    def has_room(self, holding: Holding, length: int, limit: int) -> bool:
        return self.pool.available > 0

    def reserve(self, holding: Holding, extent: Extent) -> bool:
        return self._own(holding, 0, 1)

    def first_needed(self, blocks: int) -> int:
        return max(blocks - 1, 0)

    def adopt(self, names: list[bytes]) -> Holding:
        return Holding(0, super().adopt(names).pages)

    def publish(self, holding: Holding, names: list[bytes], start: int) -> None:
        """Only `snapshot` names a state."""

    def snapshot(self, holding: Holding, name: bytes) -> None:
        self.pool.name(holding.pages[0], name)


LAYOUTS = {"paged": Paged, "ring": Ring, "contiguous": Contiguous, "state": State}
