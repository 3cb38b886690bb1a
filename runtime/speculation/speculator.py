"""Decides when to draft, and how far. It reads no clock, so a run can be repeated exactly."""

import dataclasses
import math
from collections import defaultdict

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.speculation.costs import StepCost
from tomlm.runtime.speculation.drafters import MAX_DRAFT, Drafter

CERTAIN = 0.97
PRIOR_GUESSES = 3
MEMORY = 0.96
"""How much of a record is left after each step. With no guesses it fades, until drafting is tried again."""


@dataclasses.dataclass
class TrackRecord:
    """How one sequence's recent guesses fared, counting those up to the first that was wrong."""

    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0
    sureness: float = 0.7
    """The target's own recent probability for its tokens. Text that surprises it will surprise a drafter too."""
    confidences: list[float] = dataclasses.field(default_factory=list)
    """Of the draft that is being verified."""

    @property
    def rate(self) -> float:
        """The chance of a guess that has yet to be made."""
        return (self.accepted + PRIOR_GUESSES * self.sureness) / (self.tried + PRIOR_GUESSES)

    def chance(self, confidence: float) -> float:
        """The chance of a guess, given how well the drafter has kept its promises."""

        def odds(right: float) -> float:
            return (right + PRIOR_GUESSES / 2) / (self.tried - right + PRIOR_GUESSES / 2)

        scaled = confidence * odds(self.accepted) / odds(self.promised)
        return min(scaled / (scaled + 1 - confidence), CERTAIN)

    def note(self, tried: float, accepted: float, promised: float) -> None:
        self.tried, self.accepted = MEMORY * self.tried + tried, MEMORY * self.accepted + accepted
        self.promised = MEMORY * self.promised + promised


class Speculator:
    """A draft grows while its next token is likely enough to save more time than it takes.

    The more sequences run, the less of a step is the reading of weights that drafts save, and so the likelier a token
    must be.
    """

    def __init__(self, drafter: Drafter, manifest: Manifest) -> None:
        self.drafter = drafter
        self.drafted = self.accepted = 0
        self._cost = StepCost.of(manifest)
        self._records: defaultdict[Sequence, TrackRecord] = defaultdict(TrackRecord)

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        """Whether a draft is likely to pay, by the tokens known so far. If not, the loop need not wait for more."""
        load = len(scheduler.running)
        to_guess, to_verify = self._break_even(load)
        if load >= scheduler.max_rows or to_guess >= CERTAIN:
            return False
        decoding = _decoding(scheduler)
        if self.drafter.cost is not None:
            return any(self._records[sequence].rate > to_guess for sequence in decoding)
        guesses = self.drafter.guess(decoding).items()
        return any(self._records[sequence].chance(guess.confidence) > to_verify for sequence, guess in guesses)

    def draft(self, scheduler: Scheduler) -> None:
        """Give a draft, which may be empty, to each sequence that is about to decode."""
        to_guess, to_verify = self._break_even(len(scheduler.running))
        rows = scheduler.max_rows - len(scheduler.running)
        chances = dict.fromkeys(_decoding(scheduler), 1.0)
        for sequence in chances:
            sequence.draft, self._records[sequence].confidences = [], []
        while hopeful := [
            sequence
            for sequence, chance in chances.items()
            if len(sequence.draft) < min(scheduler.room(sequence), MAX_DRAFT)
            and (self.drafter.cost is None or chance * self._records[sequence].rate > to_guess)
        ][:rows]:
            earlier, chances = chances, {}
            for sequence, guess in self.drafter.guess(hopeful).items():
                record = self._records[sequence]
                chance = earlier[sequence] * record.chance(guess.confidence)
                # A first guess that took time is always verified, or a modest drafter could never prove itself.
                if chance > to_verify or (self.drafter.cost is not None and not sequence.draft):
                    sequence.draft.append(guess.token)
                    record.confidences.append(guess.confidence)
                    chances[sequence], rows = chance, rows - 1

    def observe(self, sequence: Sequence, drafted: int, tokens: list[Token]) -> None:
        """Learn from what a step gave a sequence: the accepted part of its draft, and one more token."""
        record, accepted, tried = self._records[sequence], len(tokens) - 1, min(len(tokens), drafted)
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        record.note(tried, accepted, sum(record.confidences[:tried]))
        for token in tokens:
            record.sureness += 0.15 * (math.exp(token.logprob) - record.sureness)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.drafter.forget(sequence)

    def _break_even(self, load: int) -> tuple[float, float]:
        """The chances at which a token is worth guessing and verifying, and worth verifying once it is guessed."""
        verifying = load * self._cost.per_row
        guessing = 0.0 if self.drafter.cost is None else self.drafter.cost.for_rows(load)
        return (guessing + verifying) / self._cost.for_rows(load), verifying / self._cost.for_rows(load)


def _decoding(scheduler: Scheduler) -> list[Sequence]:
    return [each for each in scheduler.running if each.rules is not None and each.wanted == 1 and not each.followers]
