"""Gives sequences their pages, in all cache groups at once."""

from collections.abc import Sequence

from tomlm.core.contract.manifest import CacheGroup
from tomlm.runtime.schedule.cache.allocation import Allocation, BlockTable, CacheHit
from tomlm.runtime.schedule.cache.groups import LAYOUTS, Extent
from tomlm.runtime.schedule.cache.moves import PageMove
from tomlm.runtime.schedule.cache.offload import PageStore
from tomlm.runtime.schedule.cache.prefix import PrefixCache
from tomlm.runtime.schedule.work import WorkItem


class KVCacheManager:
    """The pools of all the cache groups, and the prefix cache over them. `pages` gives the size of each pool."""

    def __init__(
        self, layouts: tuple[CacheGroup, ...], pages: tuple[int, ...], store: PageStore | None, hash_ahead: int = 0
    ) -> None:
        self._groups = [
            LAYOUTS[layout.layout](index, layout, pages[index], store) for index, layout in enumerate(layouts)
        ]
        self.prefix = PrefixCache(self._groups, store, hash_ahead)

    @property
    def pages_held(self) -> int:
        return sum(group.pool.held for group in self._groups)

    def new_allocation(self, item: WorkItem, hash_seed: bytes) -> Allocation:
        """Make an allocation that holds no page yet."""
        # Part of a page is worth a copy only to a sequence that is all prefill.
        shares_partial_pages = self.prefix.has_partial_pages and item.sampler is None and item.images is None
        tables = [BlockTable() for _ in self._groups]
        return Allocation(hash_seed, tables, item.images, shares_partial_pages=shares_partial_pages)

    def has_room(self, hit: CacheHit, length: int, max_length: int, others: Sequence[tuple[Allocation, int]]) -> bool:
        """Whether a sequence that adopts the hit could reach `length`, and the others their own lengths too."""
        for group, (_, hashes) in zip(self._groups, hit.tables, strict=True):
            lacks = (group.layout.pages_for(goal) - len(each.block_tables[group.index].pages) for each, goal in others)
            if not group.has_room(hashes, length, max_length, promised=sum(max(pages, 0) for pages in lacks)):
                return False
        return True

    def reserve(self, allocation: Allocation, extent: Extent) -> bool:
        """Make the extent writable, or return False. A failed attempt may keep some of the pages that it took."""
        pairs = list(zip(self._groups, allocation.block_tables, strict=True))
        allocation.reserved_until = 0
        if not all(group.reserve(table, extent) for group, table in pairs):
            return False
        allocation.block_rows = tuple(table.as_row(group.layout.table_width) for group, table in pairs)
        allocation.first_tentative = extent.stop - extent.tentative if extent.tentative else None
        # After a longer chunk the sequence must come back, so that a ring gives up the pages behind its window. After
        # a tentative one it must too, since its state may become a snapshot anywhere in a block.
        block_size = self.prefix.block_size
        if extent.stop - extent.settled <= block_size and not (extent.tentative and self.prefix.has_state):
            allocation.reserved_until = -(-extent.stop // block_size) * block_size
        return True

    def fork(self, allocation: Allocation, length: int) -> Allocation:
        """Make a second allocation that shares the `length` tokens which this one has cached."""
        allocation.reserved_until = 0
        tables = [group.fork(table) for group, table in zip(self._groups, allocation.block_tables, strict=True)]
        hashes = allocation.block_hashes[: self.prefix.blocks_within(length)]
        return Allocation(
            allocation.hash_seed,
            tables,
            allocation.images,
            block_hashes=hashes,
            published=min(allocation.published, len(hashes)),
            resume_points=allocation.resume_points,
        )

    def truncate(self, allocation: Allocation, length: int) -> None:
        allocation.reserved_until = 0
        for group, table in zip(self._groups, allocation.block_tables, strict=True):
            group.truncate(table, length)

    def release(self, allocation: Allocation) -> None:
        """Give up every page. The allocation keeps its block hashes, and can be used again."""
        for group, table in zip(self._groups, allocation.block_tables, strict=True):
            group.pool.release(table.pages)
        allocation.block_tables = [BlockTable() for _ in self._groups]
        allocation.published = allocation.reserved_until = 0
        allocation.first_tentative = None

    def take_moves(self) -> list[PageMove]:
        """Hand over what the device must do to pages, after the steps planned so far and before the next."""
        moves = [move for group in self._groups for move in group.moves]
        for group in self._groups:
            group.moves.clear()
        return moves

    def check(self, allocations: list[Allocation]) -> None:
        """Assert that these allocations hold all the pages that are held."""
        for index, group in enumerate(self._groups):
            tables = [allocation.block_tables[index] for allocation in allocations]
            group.pool.check(page for table in tables for page in table.pages)
            assert all(len(table.pages) <= group.layout.table_width for table in tables)
