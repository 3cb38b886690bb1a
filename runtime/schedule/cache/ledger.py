"""All cache groups together, and the reuse of prefixes."""

import array
import dataclasses
import hashlib
import itertools
import operator
from collections import OrderedDict

from tomlm.core.contract.manifest import CacheGroup
from tomlm.runtime.schedule.cache.groups import LAYOUTS, Extent, Holding, State

STATE_BLOCK = 16
REMEMBERED_BLOCKS = 2**16
REMEMBERED_SEQUELS = 2**12


@dataclasses.dataclass
class Lease:
    """One sequence's share of the cache."""

    salt: bytes
    """All that decides the cached values, other than the tokens."""
    holdings: list[Holding]
    names: list[bytes] = dataclasses.field(default_factory=list)
    """For each full block of tokens, a digest of the salt and of every token up to the block's end."""
    published: int = 0
    """How many blocks have been offered for reuse."""
    checkpoints: tuple[int, ...] = ()
    """Positions at which prefill should pause, so that recurrent state can be kept for later prompts."""
    shares_parts: bool = False
    """Whether it takes, and offers, pages of which only the start matches."""


class Ledger:
    """Full blocks of tokens name their pages. A prefix can be reused if each group has the pages it needs to go on."""

    def __init__(self, layouts: tuple[CacheGroup, ...], pages: tuple[int, ...]) -> None:
        self.groups = [LAYOUTS[layout.layout](layout, count) for layout, count in zip(layouts, pages, strict=True)]
        (self.block,) = {layout.page_size for layout in layouts if layout.layout != "state"} or {STATE_BLOCK}
        self.has_state = any(layout.layout == "state" for layout in layouts)
        self._has_parts = all(layout.layout in ("paged", "ring") for layout in layouts)
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._sequels: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()
        """By a block's name, the name and tokens of the block that last came after it."""

    def lease(self, salt: bytes, shares_parts: bool) -> Lease:
        return Lease(salt, [Holding() for _ in self.groups], shares_parts=shares_parts and self._has_parts)

    def adopt(self, lease: Lease, tokens: list[int], most: int) -> int:
        """Give an empty lease the longest cached prefix of at most `most` tokens, and return its length."""
        self._name_blocks(lease, tokens, len(tokens))
        names = lease.names[: most // self.block]
        usable = set(range(1, len(names) + 1))
        for group in self.groups:
            present_from = 0
            for blocks, name in enumerate(names, 1):
                if name not in group.pool.named:
                    present_from = blocks
                if present_from > group.first_needed(blocks):
                    usable.discard(blocks)
        lease.published = max(usable, default=0)
        lease.holdings = [group.adopt(names[: lease.published]) for group in self.groups]
        if self.has_state:
            # Where this prompt parts from earlier ones, others probably will too.
            familiar = max((blocks for blocks, name in enumerate(names, 1) if name in self._seen), default=0)
            lease.checkpoints = (familiar * self.block, len(names) * self.block)
        return lease.published * self.block

    def adopt_part(self, lease: Lease, tokens: list[int]) -> int:
        """After `adopt`, take a page that starts with some of the next tokens, and return how many.

        The page has a name, so the first write copies it.
        """
        if not lease.shares_parts:
            return 0
        name, cached = self._sequels.get(_name_before(lease, lease.published), (b"", []))
        if not all(name in group.pool.named for group in self.groups):
            return 0
        same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, tokens, cached)))
        if same:
            for group, holding in zip(self.groups, lease.holdings, strict=True):
                holding.pages.append(group.pool.named[name])
                group.pool.hold(holding.pages[-1:])
        return same

    def publish(self, lease: Lease, tokens: list[int], cached: int) -> None:
        """Offer the full blocks that are both known and cached for reuse."""
        blocks = min(cached, len(tokens)) // self.block
        if blocks <= lease.published:
            return
        self._name_blocks(lease, tokens, cached)
        names = lease.names[:blocks]
        for group, holding in zip(self.groups, lease.holdings, strict=True):
            group.publish(holding, names, lease.published)
            if isinstance(group, State) and cached == blocks * self.block < len(tokens):
                group.snapshot(holding, names[-1])
        if self.has_state:
            self._seen.update(dict.fromkeys(names[lease.published :]))
            while len(self._seen) > REMEMBERED_BLOCKS:
                self._seen.popitem(last=False)
        if lease.shares_parts:
            self._note_sequels(lease, tokens, range(lease.published, blocks))
        lease.published = blocks

    def has_room(self, lease: Lease, length: int, limit: int) -> bool:
        return all(group.has_room(held, length, limit) for group, held in zip(self.groups, lease.holdings, strict=True))

    def reserve(self, lease: Lease, extent: Extent) -> bool:
        return all(group.reserve(held, extent) for group, held in zip(self.groups, lease.holdings, strict=True))

    def fork(self, lease: Lease, length: int) -> Lease:
        """A second lease on the `length` tokens that this one has cached."""
        holdings = [group.fork(held) for group, held in zip(self.groups, lease.holdings, strict=True)]
        return Lease(lease.salt, holdings, lease.names[: length // self.block], lease.published)

    def truncate(self, lease: Lease, length: int) -> None:
        for group, holding in zip(self.groups, lease.holdings, strict=True):
            group.truncate(holding, length)
        del lease.names[length // self.block :]
        lease.published = min(lease.published, length // self.block)

    def release(self, lease: Lease) -> None:
        for group, holding in zip(self.groups, lease.holdings, strict=True):
            group.pool.release(holding.pages)
        lease.holdings, lease.published = [Holding() for _ in self.groups], 0

    def take_copies(self) -> list[tuple[int, int, int]]:
        """The group, source page and destination page of each copy that is owed."""
        copies = [(index, *copy) for index, group in enumerate(self.groups) for copy in group.copies]
        for group in self.groups:
            group.copies.clear()
        return copies

    def check(self, leases: list[Lease]) -> None:
        for index, group in enumerate(self.groups):
            group.pool.check(page for lease in leases for page in lease.holdings[index].pages)
            assert all(len(lease.holdings[index].pages) <= group.layout.table_width for lease in leases)

    def _name_blocks(self, lease: Lease, tokens: list[int], length: int) -> None:
        for block in range(len(lease.names), min(length, len(tokens)) // self.block):
            ids = array.array("i", tokens[block * self.block : (block + 1) * self.block])
            lease.names.append(hashlib.sha256(_name_before(lease, block) + ids.tobytes()).digest())

    def _note_sequels(self, lease: Lease, tokens: list[int], blocks: range) -> None:
        for block in blocks:
            before = _name_before(lease, block)
            self._sequels[before] = lease.names[block], tokens[block * self.block : (block + 1) * self.block]
            self._sequels.move_to_end(before)
        while len(self._sequels) > REMEMBERED_SEQUELS:
            self._sequels.popitem(last=False)


def _name_before(lease: Lease, block: int) -> bytes:
    return lease.names[block - 1] if block else hashlib.sha256(lease.salt).digest()
