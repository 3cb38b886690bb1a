"""The pages of one cache group, with their reference counts and the block hashes by which they can be found."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

FREE, IDLE, HELD = 0, 1, 2
_IDLE_AS_FREE = bytes.maketrans(bytes([IDLE]), bytes([FREE]))


class PagePool:
    """A page is held (someone refers to it), idle (nobody does, but it has a hash) or free.

    A hash says what a page contains, so a page with one is never written. The lowest free page goes out first, which
    leaves memory that a run doesn't need untouched. When none is free, the longest idle page is evicted, and
    `on_evict` is told of it first. Spare pages, which a sequence only passed through, go before all the others.
    """

    def __init__(self, size: int, on_evict: Callable[[int], None] = lambda page: None) -> None:
        self.size, self._on_evict = size, on_evict
        self.by_hash: dict[bytes, int] = {}
        self.hashes: dict[int, bytes] = {}
        self.spare: set[int] = set()
        self.pinned: set[int] = set()
        """Pages that never become spare. They are still evicted in their turn."""
        self._states = bytearray(size)
        """FREE, IDLE or HELD for each page. As bytes, they can be searched at the speed of C."""
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_spare: OrderedDict[int, None] = OrderedDict()

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.size - self.held

    def allocate(self) -> int:
        page = self._states.find(FREE)
        return self._take(page if page >= 0 else next(iter(self._idle_spare or self._idle)))

    def find_run(self, count: int) -> int | None:
        """Find the first of `count` neighbouring pages that nobody holds."""
        start = self._states.find(bytes(count))
        if start < 0:
            start = self._states.translate(_IDLE_AS_FREE).find(bytes(count))
        return start if start >= 0 else None

    def allocate_run(self, start: int, count: int) -> list[int]:
        # The last go first, as in `release`.
        return [self._take(page) for page in reversed(range(start, start + count))][::-1]

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not 0 <= page < self.size:  # The device would clamp it onto somebody else's page.
                raise IndexError(f"Page {page} is outside a pool of {self.size} pages.")
            self._references[page] = self._references.get(page, 0) + 1
            self._states[page] = HELD
            self._idle.pop(page, None)
            self._idle_spare.pop(page, None)
            self.spare.discard(page)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix outlives its continuations.
            self._references[page] -= 1
            if self._references[page] == 0:
                del self._references[page]
                self._states[page] = IDLE if page in self.hashes else FREE
                if page in self.hashes:
                    (self._idle_spare if page in self.spare else self._idle)[page] = None

    def is_held(self, block_hash: bytes) -> bool:
        return self.by_hash.get(block_hash) in self._references

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def is_writable(self, page: int) -> bool:
        return self._references[page] == 1 and page not in self.hashes

    def set_hash(self, page: int, block_hash: bytes) -> None:
        """Give a held page its hash. An idle twin is freed, since it would be evicted sooner."""
        if page in self.hashes or self.is_held(block_hash):
            return
        if block_hash in self.by_hash:
            self.clear_hash(self.by_hash[block_hash])
        self.by_hash[block_hash], self.hashes[page] = page, block_hash

    def clear_hash(self, page: int) -> None:
        if page not in self.hashes:
            return
        del self.by_hash[self.hashes.pop(page)]
        (self._idle_spare if page in self.spare else self._idle).pop(page, None)
        self.spare.discard(page)
        self.pinned.discard(page)
        if self._states[page] == IDLE:
            self._states[page] = FREE

    def make_spare(self, page: int) -> None:
        if page not in self.pinned:
            self.spare.add(page)
            if page in self._idle:
                self._idle_spare[page] = self._idle.pop(page)

    def pin(self, page: int) -> None:
        self.hold([page])
        self.pinned.add(page)
        self.release([page])

    def check(self, held: Iterable[int]) -> None:
        """Assert that these are all the references there are, and that the books agree with each other."""
        assert Counter(held) == self._references, "a page is leaked or booked twice"
        assert {page: block_hash for block_hash, page in self.by_hash.items()} == self.hashes
        idle = self.hashes.keys() - self._references.keys()
        assert (set(self._idle), set(self._idle_spare)) == (idle - self.spare, idle & self.spare)
        assert self.spare | self.pinned <= self.hashes.keys()
        states = (HELD if page in self._references else IDLE if page in idle else FREE for page in range(self.size))
        assert self._states == bytes(states)

    def _take(self, page: int) -> int:
        if page in self.hashes:
            self._on_evict(page)
            self.clear_hash(page)
        self.hold([page])
        return page
