"""One sequence's share of the KV cache."""

import dataclasses

import numpy as np
from jaxtyping import Int32

from tomlm.runtime.prompt_images import PromptImages

BlockRows = tuple[Int32[np.ndarray, " _pages"], ...]
"""For each cache group, a sequence's row of the device's block table. A row is replaced, never changed."""


@dataclasses.dataclass
class BlockTable:
    """One sequence's pages in one cache group. `pages[0]` holds block number `first` of the sequence."""

    first: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)

    def as_row(self, width: int) -> Int32[np.ndarray, " pages"]:
        """The start of the sequence's row on the device, in which block `b` is entry `b % width`."""
        if self.first == 0:
            return np.array(self.pages, np.int32)
        row = np.zeros(width, np.int32)
        row[np.arange(self.first, self.first + len(self.pages)) % width] = self.pages
        return row


@dataclasses.dataclass(frozen=True)
class CacheHit:
    """Pages, on the device or offloaded, from which a sequence can go on after its first `length` tokens."""

    length: int
    blocks: int
    """How many full blocks of it the prefix cache knows."""
    tables: list[tuple[int, list[bytes]]]
    """For each cache group, the number of the first block that is needed, and the hashes of the pages from there on."""
    swap_hashes: tuple[bytes, ...] = ()
    """Those of the hashes that were made up in order to swap the sequence out. No prompt leads to them."""


@dataclasses.dataclass(slots=True)
class Allocation:
    """A sequence's block tables, and what the prefix cache knows about its tokens."""

    hash_seed: bytes
    """All that decides the cached values, other than the tokens and the images."""
    block_tables: list[BlockTable]
    """A block table for each cache group."""
    images: PromptImages | None = None
    block_rows: BlockRows = ()
    """The block tables as they were after the last reservation."""
    reserved_until: int = 0
    """The sequence may go on decoding up to this position with no new reservation."""
    first_tentative: int | None = None
    """If the last reservation had tentative positions, the first of them. Recurrent state can go back as far."""

    # The rest is the prefix cache's.
    block_hashes: list[bytes] = dataclasses.field(default_factory=list)
    """For each full block of tokens, a digest of the seed and of every token up to the block's end."""
    published: int = 0
    """How many blocks have been offered for reuse."""
    resume_points: tuple[int, ...] = ()
    """Later prompts are likely to go on from the end of this many blocks, so windows and state are kept there."""
    swapped: CacheHit | None = None
    """Where to find the pages that it held when it was preempted, if they are offloaded when evicted."""
    shares_partial_pages: bool = False
    """Whether it takes, and offers, pages of which only the start matches."""
