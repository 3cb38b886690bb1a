"""What the scheduler decides for one step. A step holds copies of all it needs, so the scheduler may move on."""

import dataclasses
from typing import NamedTuple

from tomlm.core.contract.manifest import Bucket
from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.cache.allocation import BlockRows
from tomlm.runtime.schedule.penalty_counts import CountUpdates
from tomlm.runtime.schedule.work import Read, WorkItem


class Chunk(NamedTuple):
    """One sequence's part of a step: its tokens from `start` up to `stop`."""

    item: WorkItem
    start: int
    stop: int
    tokens: tuple[int, ...]
    """A negative token, `~row`, is in flight: it stands for what that row of the step before samples."""
    total_length: int
    """How many tokens the sequence has so far, cached or not. A draft does not count."""
    rows: int
    """A token is sampled after each of the last `rows` tokens. There is more than one only with a draft."""
    block_rows: BlockRows
    adapter_slot: int
    prefix_hit: int
    """How many tokens the prefix cache supplied when the sequence first ran."""
    reads: tuple[Read, ...] = ()
    history: tuple[int, ...] = ()
    """All the tokens before the draft, if the sampler bans repeated n-grams."""

    @property
    def draft(self) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - self.rows + 1 :]


@dataclasses.dataclass(frozen=True)
class ScheduledStep:
    bucket: Bucket
    chunks: list[Chunk]
    page_copies: list[tuple[int, int, int]]
    """Cache group, source page and destination page. They are copied in order before the step runs."""
    adapter_loads: dict[int, Adapter]
    """Adapters to put in these slots before the step runs."""
    count_updates: CountUpdates | None
    """How to bring the device's penalty counts up to date, if some row has a penalty."""
    is_masked: bool
    """Whether some row has a grammar or bans repeated n-grams."""
    has_drafts: bool
    burst: int = 1
    """Above 1, the device goes on decoding the one chunk until it has this many tokens, or a stop id."""

    @property
    def needs_host(self) -> bool:
        """Whether the next step can be planned only once this one's tokens are on the host."""
        return self.is_masked or self.has_drafts
