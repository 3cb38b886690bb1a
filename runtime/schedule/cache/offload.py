"""Where pages go when the device has no room for them: the interface, and the store in host memory."""

import abc
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tomlm.runtime.schedule.cache.moves import HostPage


class PageKey(NamedTuple):
    group: int
    block_hash: bytes


class PageStore(abc.ABC):
    """Holds at most `size` bytes of pages, and drops those that were used longest ago. One thread calls it."""

    is_durable = False
    """Whether pages outlive the process. They are then stored when they are computed, and not only when evicted."""

    def __init__(self, size: int, page_bytes: tuple[int, ...]) -> None:
        self.size, self.page_bytes = size, page_bytes
        self.tower_identity = b""
        """A hash of the image tower, which is loaded only later. It goes into the hash of a block that has an image."""

    @abc.abstractmethod
    def __contains__(self, key: PageKey) -> bool: ...

    @abc.abstractmethod
    def get(self, key: PageKey) -> HostPage | None:
        """Return the page. If it turns out to be lost or damaged, return None, and don't claim to hold it again."""

    @abc.abstractmethod
    def put(self, key: PageKey, is_spare: bool = False) -> HostPage | None:
        """Return a page for a spill to set, or None if none is wanted. A spare page is less likely to be used again."""

    @abc.abstractmethod
    def discard(self, key: PageKey) -> None: ...

    @abc.abstractmethod
    def drop_unfinished(self) -> None:
        """Forget the pages whose spills were lost with a failed step."""

    @abc.abstractmethod
    def invalidate(self) -> None:
        """Never give out a page that was computed with other weights than the device has now."""

    def touch(self, keys: Sequence[PageKey]) -> None:  # noqa: B027
        """Note that a sequence has used these pages. A durable store keeps the earlier ones longer."""

    def flush(self) -> None:  # noqa: B027
        """Wait until every page that has arrived is safely stored."""


class MemoryStore(PageStore):
    """A store in host memory. Spare pages are dropped first, and never displace the others."""

    def __init__(self, size: int, page_bytes: tuple[int, ...]) -> None:
        super().__init__(size, page_bytes)
        self._pages: OrderedDict[PageKey, HostPage] = OrderedDict()
        self._spare: OrderedDict[PageKey, None] = OrderedDict()
        self.used = 0

    def __contains__(self, key: PageKey) -> bool:
        return key in self._pages

    def get(self, key: PageKey) -> HostPage | None:
        if key in self._pages:
            self._refresh(key)
        return self._pages.get(key)

    def put(self, key: PageKey, is_spare: bool = False) -> HostPage | None:
        if key in self._pages:
            if not is_spare:
                self._refresh(key)
            return None
        while self.used + self.page_bytes[key.group] > self.size:
            droppable = self._spare if self._spare or is_spare else self._pages
            if not droppable:
                return None
            self.discard(next(iter(droppable)))
        if is_spare:
            self._spare[key] = None
        self.used += self.page_bytes[key.group]
        return self._pages.setdefault(key, HostPage())

    def discard(self, key: PageKey) -> None:
        if self._pages.pop(key, None) is not None:
            self._spare.pop(key, None)
            self.used -= self.page_bytes[key.group]

    def drop_unfinished(self) -> None:
        for key in [key for key, page in self._pages.items() if not page.done()]:
            self.discard(key)

    def invalidate(self) -> None:
        self._pages.clear()
        self._spare.clear()
        self.used = 0

    def _refresh(self, key: PageKey) -> None:
        self._pages.move_to_end(key)
        self._spare.pop(key, None)
