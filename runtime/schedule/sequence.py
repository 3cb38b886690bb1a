"""The unit of scheduling: one row of tokens, whether it is a sample, a branch of a probe or a draft."""

import dataclasses

from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.cache.ledger import Lease
from tomlm.runtime.schedule.sampler_state import Rules


@dataclasses.dataclass(frozen=True)
class Read:
    """Asks for the candidates' log-probs as the token that follows `position`."""

    position: int
    candidates: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """Those that the host knows."""
    limit: int
    """It is never longer than this."""
    rules: Rules | None = None
    """How it samples. With none, it only runs its tokens."""
    adapter: Adapter | None = None
    reads: list[Read] = dataclasses.field(default_factory=list)
    """Those not yet in a step, in rising order."""
    followers: "list[Sequence]" = dataclasses.field(default_factory=list)
    """They start as forks of this one once it has cached `fork_at` tokens."""
    fork_at: int = 0
    draft: list[int] = dataclasses.field(default_factory=list)
    """Guesses at the next tokens, to verify in the next step."""
    tentative: int = 0
    """How many of the last tokens may yet be taken back."""
    paused: bool = False

    # The rest is the scheduler's.
    lease: Lease | None = None
    slot: int = NO_SLOT
    cached: int = 0
    """Tokens in the cache once the planned steps have run."""
    reused: int | None = None
    """Tokens that the prefix cache supplied when it first ran."""
    unseen: int = 0
    """Tokens that planned steps sample, and that have not reached the host."""
    row: int = 0
    """Where the last of those is in its step's results."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unseen

    @property
    def wanted(self) -> int:
        """How many tokens it could run now."""
        if self.paused or (self.rules is not None and self.length >= self.limit):
            return 0
        return self.length - self.cached
