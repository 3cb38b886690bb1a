"""Decides how far to draft. It reads no clock, so a run can be repeated exactly."""

import dataclasses
import math

from tomlm.runtime.contract.manifest import Manifest
from tomlm.runtime.scheduler import Scheduler
from tomlm.runtime.sequence import Sequence
from tomlm.runtime.speculation.drafters import MAX_DRAFT, Drafter

BYTES_PER_MULTIPLY = {"cpu": 0.2, "cuda": 0.012}
"""How many bytes of weights a device reads in the time that it multiplies one by one more row."""
CERTAIN = 0.97
MEMORY = 0.95
"""How much of a record is left after each step. With no drafts it fades to the prior, and drafting is tried again."""


@dataclasses.dataclass
class Record:
    """How one sequence's recent guesses fared, counting those up to the first that was wrong."""

    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0
    confidences: list[float] = dataclasses.field(default_factory=list)
    """Of the draft that is being verified."""

    @property
    def rate(self) -> float:
        """The chance of a guess that has yet to be made."""
        return (self.accepted + 1.5) / (self.tried + 2)

    def chance(self, confidence: float) -> float:
        """The chance of a guess, given how well the drafter has kept its promises."""
        right, wrong = self.accepted + 1, self.tried - self.accepted + 1
        odds = right / wrong * (self.tried - self.promised + 1) / (self.promised + 1)
        return min(odds * confidence / (odds * confidence + 1 - confidence), CERTAIN)

    def fade(self) -> None:
        self.tried, self.accepted, self.promised = self.tried * MEMORY, self.accepted * MEMORY, self.promised * MEMORY


class Speculator:
    """A draft grows while its next token is likely enough to save more time than it takes.

    A step costs 1 for reading the weights and `row_cost` for each row. The more sequences run, the less of it is the
    reading that drafts save, and so the likelier a token must be.
    """

    def __init__(self, drafter: Drafter, manifest: Manifest) -> None:
        self.drafter = drafter
        self.drafted = self.accepted = 0
        parameters = sum(math.prod(info.shape) for info in manifest.weights.values())
        self._row_cost = BYTES_PER_MULTIPLY.get(manifest.kernels.platform, 0.01) * parameters / manifest.weight_bytes
        self._records: dict[Sequence, Record] = {}

    def is_worthwhile(self, scheduler: Scheduler) -> bool:
        """Whether any draft could pay at this load. If not, the loop need not wait for its tokens."""
        load = len(scheduler.running)
        return 0 < load < scheduler.max_rows and self._break_even(load, self.drafter.cost) < CERTAIN

    def draft(self, scheduler: Scheduler) -> None:
        """Give a draft, which may be empty, to each sequence that is about to decode."""
        load = len(scheduler.running)
        to_guess, to_verify = self._break_even(load, self.drafter.cost), self._break_even(load, 0.0)
        rows = scheduler.max_rows - load
        chances = {}
        for sequence in scheduler.running:
            if sequence.rules is not None and sequence.wanted == 1 and not sequence.followers:
                record = self._records.setdefault(sequence, Record())
                record.fade()
                sequence.draft, record.confidences, chances[sequence] = [], [], 1.0
        while hopeful := [
            sequence
            for sequence, chance in chances.items()
            if len(sequence.draft) < min(scheduler.room(sequence), MAX_DRAFT)
            and chance * self._records[sequence].rate > to_guess
        ][:rows]:
            guesses = self.drafter.guess(hopeful)
            earlier, chances = chances, {}
            for sequence, guess in guesses.items():
                record = self._records[sequence]
                chance = earlier[sequence] * record.chance(guess.confidence)
                if chance > to_verify:
                    sequence.draft.append(guess.token)
                    record.confidences.append(guess.confidence)
                    chances[sequence], rows = chance, rows - 1
                elif self.drafter.cost:  # A guess that took time and was no use counts as wrong.
                    record.tried, record.promised = record.tried + earlier[sequence], record.promised + chance

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        record, tried = self._records[sequence], min(accepted + 1, drafted)
        record.tried, record.accepted = record.tried + tried, record.accepted + accepted
        record.promised += sum(record.confidences[:tried])

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.drafter.forget(sequence)

    def _break_even(self, load: int, drafting: float) -> float:
        return (drafting + load * self._row_cost) / (1 + load * self._row_cost)
