"""What the engine's loop asks of speculation. No answer depends on the clock, so a run can be repeated exactly."""

import abc
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.execute.results import Draft
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.scheduler import Decoding
from tomlm.runtime.schedule.step import MAX_DRAFT, Speculation
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation.track_record import TrackRecord

logger = logging.getLogger(__name__)


class Speculator(abc.ABC):
    """Decides when to draft, and how far."""

    idle: Speculation
    """What a step may do while drafting is not worthwhile."""

    def __init__(self, manifest: Manifest) -> None:
        self.drafted = self.accepted = 0
        self._max_rows = Policy(manifest).max_rows
        self._longest = min(manifest.max_rollback or MAX_DRAFT, MAX_DRAFT)
        self._records: defaultdict[WorkItem, TrackRecord] = defaultdict(TrackRecord)
        if self._max_rows == 1:
            logger.warning(
                "Nothing will be drafted: a step samples only one token, and must sample each drafted one too. "
                "Raise --max-sequences and --max-step-tokens to %d.",
                self._longest + 1,
            )

    @abc.abstractmethod
    def is_worthwhile(self, decoding: list[Decoding], running: int) -> bool:
        """Whether drafting is likely to pay, by the tokens known so far. If not, the loop need not wait for more."""

    @abc.abstractmethod
    def propose(self, decoding: list[Decoding], running: int) -> Speculation:
        """Say what the next step should verify and draft. No token is in flight."""

    def observe(self, item: WorkItem, drafted: int, tokens: Sequence[Token]) -> None:
        """Learn from what a step gave a sequence: the accepted part of its draft, and one more token."""
        self.drafted += drafted
        self.accepted += len(tokens) - 1
        self._records[item].note_tokens(tokens)

    def receive(self, drafts: Mapping[WorkItem, Draft]) -> None:  # noqa: B027
        """Take the drafts that a round made, once its tokens have been observed."""

    def forget(self, item: WorkItem) -> None:
        self._records.pop(item, None)

    def warm_up(self) -> None:  # noqa: B027
        """Compile the programs that are not the target's."""

    def reset(self, recompile: bool) -> None:  # noqa: B027
        """Drop what is kept on the device apart from the target's cache."""
