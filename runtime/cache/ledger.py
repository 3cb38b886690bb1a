"""All cache groups together, and the reuse of prefixes."""

import array
import dataclasses
import hashlib
from collections import OrderedDict

from tomlm.runtime.cache.groups import LAYOUTS, Extent, Holding, State
from tomlm.runtime.contract.manifest import CacheGroup

STATE_BLOCK = 16
REMEMBERED_BLOCKS = 2**16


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


class Ledger:
    """Full blocks of tokens name their pages. A prefix can be reused if each group has the pages it needs to go on."""

    def __init__(self, layouts: tuple[CacheGroup, ...], pages: tuple[int, ...]) -> None:
        self.groups = [LAYOUTS[layout.layout](layout, count) for layout, count in zip(layouts, pages, strict=True)]
        (self.block,) = {layout.page_size for layout in layouts if layout.layout != "state"} or {STATE_BLOCK}
        self.has_state = any(layout.layout == "state" for layout in layouts)
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def lease(self, salt: bytes) -> Lease:
        return Lease(salt, [Holding() for _ in self.groups])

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
            before = lease.names[-1] if block else hashlib.sha256(lease.salt).digest()
            ids = array.array("i", tokens[block * self.block : (block + 1) * self.block])
            lease.names.append(hashlib.sha256(before + ids.tobytes()).digest())
