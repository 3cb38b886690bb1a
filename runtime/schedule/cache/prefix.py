"""Prefix caching: a prompt takes the pages that an earlier sequence computed for the same tokens."""

import array
import hashlib
from collections import OrderedDict

from tomlm.runtime.schedule.cache.allocation import Allocation
from tomlm.runtime.schedule.cache.groups import Paged, State

STATE_BLOCK_SIZE = 16
"""The block size of a model that has only recurrent state, and so no pages of tokens."""
REMEMBERED_BLOCKS = 2**16
REMEMBERED_NEXT_BLOCKS = 2**12


class PrefixCache:
    """Finds pages by the hashes of full blocks of tokens. A prefix is a hit if each group has what it needs to go on.

    Recurrent state is found the same way, as a snapshot under the hash of the last block that it has seen.
    """

    def __init__(self, groups: list[Paged]) -> None:
        self._groups = groups
        page_sizes = {group.layout.page_size for group in groups if not isinstance(group, State)}
        (self.block_size,) = page_sizes or {STATE_BLOCK_SIZE}
        self.has_partial_pages = all(group.layout.layout in ("paged", "ring") for group in groups)
        self._has_state = any(isinstance(group, State) for group in groups)
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        """The hashes of recent blocks, whether or not their pages are still there."""
        self._next_blocks: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()
        """By a block's hash, the hash and tokens of the block that last came after it."""

    def adopt(self, allocation: Allocation, tokens: list[int], most: int) -> int:
        """Give an empty allocation the longest cached prefix of at most `most` tokens, and return its length."""
        self._hash_blocks(allocation, tokens, len(tokens) // self.block_size)
        hashes = allocation.block_hashes[: most // self.block_size]
        usable = set(range(1, len(hashes) + 1))
        for group in self._groups:
            present_from = 0
            for blocks, block_hash in enumerate(hashes, 1):
                if block_hash not in group.pool.by_hash:
                    present_from = blocks
                if present_from > group.first_needed(blocks):
                    usable.discard(blocks)
        allocation.published = max(usable, default=0)
        allocation.block_tables = [group.adopt(hashes[: allocation.published]) for group in self._groups]
        if self._has_state:
            # Where this prompt parts from earlier ones, others probably will too.
            familiar = max((blocks for blocks, each in enumerate(hashes, 1) if each in self._seen), default=0)
            allocation.snapshot_positions = (familiar * self.block_size, len(hashes) * self.block_size)
        return allocation.published * self.block_size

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
        if same:
            for group, table in zip(self._groups, allocation.block_tables, strict=True):
                page = group.pool.by_hash[block_hash]
                group.pool.hold([page])
                table.pages.append(page)
        return same

    def shares_next_block(self, allocation: Allocation, other: Allocation) -> bool:
        """After `adopt`, whether the first full block that the allocation lacks is also one of the other's."""
        block = allocation.published
        return block < len(other.block_hashes) and other.block_hashes[block] == allocation.block_hashes[block]

    def next_snapshot(self, allocation: Allocation, start: int, stop: int, fills_step: bool) -> int:
        """Where a chunk from `start` should end, at `stop` or before it, so that recurrent state can be kept."""
        if not self._has_state:
            return stop
        pauses = list(allocation.snapshot_positions)
        if fills_step:
            pauses.append(stop - stop % self.block_size)
        return min((pause for pause in pauses if start < pause < stop), default=stop)

    def publish(self, allocation: Allocation, tokens: list[int], cached: int) -> None:
        """Offer for reuse the full blocks whose tokens are both known and cached."""
        blocks = min(cached, len(tokens)) // self.block_size
        if blocks <= allocation.published:
            return
        self._hash_blocks(allocation, tokens, blocks)
        hashes = allocation.block_hashes[:blocks]
        for group, table in zip(self._groups, allocation.block_tables, strict=True):
            if not isinstance(group, State):
                group.publish(table, hashes, allocation.published)
            elif cached == blocks * self.block_size < len(tokens):
                group.snapshot(table, hashes[-1])
        if self._has_state:
            self._seen.update(dict.fromkeys(hashes[allocation.published :]))
            while len(self._seen) > REMEMBERED_BLOCKS:
                self._seen.popitem(last=False)
        if allocation.shares_partial_pages:
            self._note_next_blocks(allocation, tokens, range(allocation.published, blocks))
        allocation.published = blocks

    def forget_from(self, allocation: Allocation, length: int) -> None:
        """Drop the hashes that depend on the tokens from `length` on, which are about to change."""
        del allocation.block_hashes[length // self.block_size :]
        allocation.published = min(allocation.published, length // self.block_size)

    def _hash_blocks(self, allocation: Allocation, tokens: list[int], blocks: int) -> None:
        for block in range(len(allocation.block_hashes), blocks):
            ids = array.array("i", self._block(tokens, block))
            allocation.block_hashes.append(hashlib.sha256(_parent_hash(allocation, block) + ids.tobytes()).digest())

    def _note_next_blocks(self, allocation: Allocation, tokens: list[int], blocks: range) -> None:
        for block in blocks:
            parent = _parent_hash(allocation, block)
            self._next_blocks[parent] = allocation.block_hashes[block], self._block(tokens, block)
            self._next_blocks.move_to_end(parent)
        while len(self._next_blocks) > REMEMBERED_NEXT_BLOCKS:
            self._next_blocks.popitem(last=False)

    def _block(self, tokens: list[int], block: int) -> list[int]:
        return tokens[block * self.block_size : (block + 1) * self.block_size]


def _parent_hash(allocation: Allocation, block: int) -> bytes:
    return allocation.block_hashes[block - 1] if block else hashlib.sha256(allocation.hash_seed).digest()
