"""The pages of one cache group, with their reference counts and the block hashes by which they can be found."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

FREE, IDLE, HELD = 0, 1, 2
_IDLE_AS_FREE = bytes.maketrans(bytes([IDLE]), bytes([FREE]))


class PagePool:
    """A page is held (someone refers to it), idle (nobody does, but it has a hash) or free.

    A hash says what a page contains, so a page with one is never written. The lowest free page goes out first, which
    leaves memory that a run doesn't need untouched. When none is free, the longest idle page loses its hash.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.by_hash: dict[bytes, int] = {}
        self._states = bytearray(size)
        """FREE, IDLE or HELD for each page. As bytes, they can be searched at the speed of C."""
        self._references: dict[int, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.size - self.held

    def allocate(self) -> int:
        page = self._states.find(FREE)
        return self._take(page if page >= 0 else next(iter(self._idle)))

    def find_run(self, count: int) -> int | None:
        """Find the first of `count` neighbouring pages that nobody holds."""
        start = self._states.find(bytes(count))
        if start < 0:
            start = self._states.translate(_IDLE_AS_FREE).find(bytes(count))
        return start if start >= 0 else None

    def allocate_run(self, start: int, count: int) -> list[int]:
        return [self._take(page) for page in range(start, start + count)]

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not 0 <= page < self.size:  # The device would clamp it onto somebody else's page.
                raise IndexError(f"Page {page} is outside a pool of {self.size} pages.")
            self._references[page] = self._references.get(page, 0) + 1
            self._states[page] = HELD
            self._idle.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix outlives its continuations.
            self._references[page] -= 1
            if self._references[page] == 0:
                del self._references[page]
                self._states[page] = IDLE if page in self._hashes else FREE
                if page in self._hashes:
                    self._idle[page] = None

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def is_writable(self, page: int) -> bool:
        return self._references[page] == 1 and page not in self._hashes

    def set_hash(self, page: int, block_hash: bytes) -> None:
        if block_hash not in self.by_hash and page not in self._hashes:
            self.by_hash[block_hash], self._hashes[page] = page, block_hash

    def clear_hash(self, page: int) -> None:
        if page in self._hashes:
            del self.by_hash[self._hashes.pop(page)]

    def check(self, held: Iterable[int]) -> None:
        """Assert that these are all the references there are, and that the books agree with each other."""
        assert Counter(held) == self._references, "a page is leaked or booked twice"
        assert {page: block_hash for block_hash, page in self.by_hash.items()} == self._hashes
        assert self._idle.keys() == self._hashes.keys() - self._references.keys()
        states = (
            HELD if page in self._references else IDLE if page in self._idle else FREE for page in range(self.size)
        )
        assert self._states == bytes(states)

    def _take(self, page: int) -> int:
        self.clear_hash(page)
        self.hold([page])
        return page
