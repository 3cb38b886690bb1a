"""What the scheduler decides for one step. A step holds copies of all it needs, so the scheduler may move on."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tomlm.core.contract.manifest import Bucket
from tomlm.core.options import MAX_ROLLBACK
from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.cache.allocation import BlockRows
from tomlm.runtime.schedule.cache.moves import PageMove
from tomlm.runtime.schedule.work import Read, WorkItem

NO_TOKEN = 2**31 - 1
"""The id that fills unused places. It is past any vocabulary."""
MAX_DRAFT = MAX_ROLLBACK
"""The most tokens in a draft. A ring has one spare page, of at least 16 tokens, for what may be taken back."""


class Speculation(NamedTuple):
    """What a step is asked to do beyond one token for each sequence. It leaves out what it has no room for."""

    drafts: Mapping[WorkItem, Sequence[int]]
    """Guesses at some sequences' next tokens, to verify."""
    drafting: Container[WorkItem] = ()
    """The sequences for which the model's own drafter should then make the next guesses."""
    depth: int = 0
    """How many tokens it should guess for each."""
    may_burst: bool = False
    """Whether the step may decode several tokens for each sequence in one dispatch, if nothing waits."""


PLAIN = Speculation({}, may_burst=True)
"""No drafts. The step may decode a burst."""
ONE_TOKEN = Speculation({})
"""No drafts and no burst, so each sequence gets one token."""


@dataclasses.dataclass(slots=True)  # It is never changed, but a frozen class is slower to make.
class Chunk:
    """One sequence's part of a step: its tokens from `start` up to `stop`."""

    item: WorkItem
    start: int
    stop: int
    tokens: tuple[int, ...]
    """A negative token, `~row`, is in flight: it stands for what that row of the step before samples."""
    total_length: int
    """How many tokens the sequence has so far, cached or not. A draft does not count."""
    settled: int
    """No later step will start before this position, which may lie past `stop`."""
    rows: int
    """A token is sampled after each of the last `rows` tokens. There is more than one only with a draft."""
    block_rows: BlockRows
    adapter_slot: int
    prefix_hit: int
    """How many tokens the prefix cache supplied when the sequence first ran."""
    reads: tuple[Read, ...] = ()
    history: tuple[int, ...] = ()
    """All the tokens before the draft, if the sampler bans repeated n-grams."""
    next_token: int = 0
    """The token at `stop`, if the chunk ends inside a prompt. A drafter may cache it with the chunk's last token."""
    drafts_next: bool = False
    """Whether the model's own drafter goes on from what this chunk samples."""

    @property
    def draft(self) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - self.rows + 1 :]

    @property
    def has_images(self) -> bool:
        """Whether it holds an image's placeholders, which only a prefill can fill in."""
        images = self.item.images
        return images is not None and any(images.within(self.start, self.stop))


@dataclasses.dataclass(frozen=True)
class CountLoad:
    """Sets a slot of the penalty counts to the counts of these tokens."""

    slot: int
    prompt: tuple[int, ...]
    generated: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class CountUpdates:
    """One step's changes to the penalty counts. The loads come first."""

    loads: list[CountLoad]
    slots: list[int]
    """Each row's slot, if it has a penalty."""
    in_flight: list[int]
    """For each row, a token in flight to add to its slot, written as in a chunk, or else `NO_TOKEN`."""
    settled: dict[int, tuple[int, ...]]
    """For some rows, known tokens to add to the slot."""
    tentative: dict[int, tuple[int, ...]]
    """For some rows, tokens that count in this step alone."""


@dataclasses.dataclass(frozen=True)
class ScheduledStep:
    """One call of the model: its chunks, and what the device must do before it."""

    bucket: Bucket
    chunks: list[Chunk]
    page_moves: list[PageMove]
    """Pages to copy, spill or fill, in this order, before the step runs."""
    adapter_loads: dict[int, Adapter]
    """Adapters to put in these slots before the step runs."""
    count_updates: CountUpdates | None
    """How to bring the device's penalty counts up to date, if some row has a penalty."""
    is_masked: bool
    """Whether some row has a grammar or bans repeated n-grams."""
    bans_stops: bool
    """Whether some row is too short to stop. Lengths alone say so, so the host need not wait for any token."""
    has_biases: bool
    has_drafts: bool
    burst: int = 1
    """Above 1, the device goes on decoding until each chunk has this many tokens, or all have had a stop id."""
    draft_depth: int = 0
    """How many tokens are drafted after the step, for each chunk that `drafts_next`."""
    is_awaited: bool = False
    """Whether the next step is planned only once this one's tokens are on the host."""
