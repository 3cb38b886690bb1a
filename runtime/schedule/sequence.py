"""The running state of a work item. Only the scheduler writes it, and it never leaves this package."""

import dataclasses

from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.cache.allocation import Allocation
from tomlm.runtime.schedule.work import WorkItem


@dataclasses.dataclass(eq=False, slots=True)
class Ticket:
    """What the sequences of one request share. Steps are divided fairly among tickets, and not among sequences."""

    sequences: int
    """How many of them have not ended."""
    is_background: bool
    running: int = 0
    """How many of them are running."""
    due: float = 0
    """The virtual time by which a fair share of the steps would have run its prompt."""


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """One work item's tokens, pages and progress. A token is in flight until its step's results are on the host."""

    item: WorkItem
    ticket: Ticket
    number: int
    """Sequences are numbered in order of arrival."""
    tokens: list[int]
    """The tokens that the host knows."""
    length: int
    """The number of tokens, counting those in flight."""
    allocation: Allocation
    is_running: bool = False
    cached: int = 0
    """How many tokens are in the cache once the planned steps have run."""
    prefix_hit: int | None = None
    """How many tokens the prefix cache supplied. It is None until the sequence first runs."""
    result_row: int = 0
    """Where the last token in flight is in its step's results."""
    tentative: int = 0
    """How many of the last tokens may yet be taken back."""
    rewritten_from: int | None = None
    """If its tokens may be rewritten, the first position that a later step could run again."""
    adapter_slot: int = NO_SLOT
    reads_planned: int = 0
    """How many of the item's reads are in the steps planned so far."""
    reads_answered: int = 0
    forks: "list[Sequence]" = dataclasses.field(default_factory=list)
    """Sequences that start from this one's pages, once it has cached `fork_at` tokens."""
    fork_at: int = 0

    @property
    def in_flight(self) -> int:
        """How many tokens the planned steps sample that have not reached the host."""
        return self.length - len(self.tokens)

    @property
    def runnable(self) -> int:
        """How many tokens a step could run now. A sample's last token is never run."""
        if self.item.sampler is not None and self.length >= self.item.max_length:
            return 0
        return self.length - self.cached

    @property
    def is_decoding(self) -> bool:
        """Whether its next step samples from one new token."""
        return self.cached + 1 == self.length < self.item.max_length and not self.forks

    @property
    def settled(self) -> int:
        """Once a step has sampled from it, no later step starts before this position."""
        return self.length if self.rewritten_from is None else self.rewritten_from

    @property
    def reusable_tokens(self) -> int:
        """How many of its first tokens may come from the prefix cache."""
        # A ring adopts only what it needs to go on, so it could not go back over adopted tokens to take them back.
        most = self.fork_at if self.forks else self.length - self.tentative - 1
        unread = self.item.reads[self.reads_planned :]
        return min(most, unread[0].position) if unread else most

    @property
    def least_chunk(self) -> int:
        """The fewest tokens that its next chunk may have."""
        images = self.item.images
        if images is None or not images.sees_whole_tiles:
            return 1
        return max((tile.span.stop - self.cached for tile in images.within(self.cached, self.cached + 1)), default=1)
