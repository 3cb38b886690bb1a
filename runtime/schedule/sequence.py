"""The running state of a work item. Only the scheduler writes it, and it never leaves this package."""

import dataclasses

from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.cache.allocation import Allocation
from tomlm.runtime.schedule.work import WorkItem


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    item: WorkItem
    tokens: list[int]
    """The tokens that the host knows."""
    length: int
    """The number of tokens, counting those in flight."""
    allocation: Allocation
    cached: int = 0
    """How many tokens are in the cache once the planned steps have run."""
    prefix_hit: int | None = None
    """How many tokens the prefix cache supplied. It is None until the sequence first runs."""
    result_row: int = 0
    """Where the last token in flight is in its step's results."""
    tentative: int = 0
    """How many of the last tokens may yet be taken back."""
    adapter_slot: int = NO_SLOT
    reads_planned: int = 0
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
