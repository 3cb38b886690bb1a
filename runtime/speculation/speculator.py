"""Decides when to draft, and how far. It reads no clock, so a run can be repeated exactly."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.scheduler import Decoding, Drafts
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation.costs import StepCost
from tomlm.runtime.speculation.drafters import MAX_DRAFT, Context, Drafter

CERTAIN = 0.97
"""No guess is given a better chance than this."""
PRIOR_GUESSES = 3
"""What is assumed about a new sequence weighs as much as this many guesses."""
SURENESS_RATE = 0.15
MEMORY = 0.96
"""How much of a record is left after each step. With no guesses it fades, until drafting is tried again."""


@dataclasses.dataclass
class TrackRecord:
    """How one sequence's recent guesses fared, counting those up to the first that was wrong."""

    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0
    """How many guesses the drafter's confidences said would be accepted."""
    sureness: float = 0.7
    """The target's own recent probability for its tokens. Text that surprises it will surprise a drafter too."""
    confidences: list[float] = dataclasses.field(default_factory=list)
    """The drafter's confidence in each token of the draft that is being verified."""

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
        self._cost, self._max_rows = StepCost.of(manifest), Policy(manifest).max_rows
        self._records: defaultdict[WorkItem, TrackRecord] = defaultdict(TrackRecord)
        self._contexts: dict[WorkItem, Context] = {}

    def is_worthwhile(self, decoding: list[Decoding], running: int) -> bool:
        """Whether a draft is likely to pay, by the tokens known so far. If not, the loop need not wait for more."""
        to_guess, to_verify = self._break_even(running)
        if running >= self._max_rows or to_guess >= CERTAIN:
            return False
        if self.drafter.cost is not None:
            return any(self._records[each.item].rate > to_guess for each in decoding)
        guesses = self.drafter.guess([self._context(each) for each in decoding])
        return any(self._records[each.item].chance(guess.confidence) > to_verify for each, guess in guesses.items())

    def propose(self, decoding: list[Decoding], running: int) -> Drafts:
        """Make a draft, which may be empty, for each sequence that is about to decode."""
        to_guess, to_verify = self._break_even(running)
        is_free, rows_left = self.drafter.cost is None, self._max_rows - running
        rooms = {self._context(each): min(each.room, MAX_DRAFT) for each in decoding}
        for context in rooms:
            self._records[context.item].confidences = []
        # For each draft that is still growing, this holds the chance that all of it is accepted.
        chances = dict.fromkeys(rooms, 1.0)
        while chances and rows_left > 0:
            hopeful = [
                context
                for context, chance in chances.items()
                if len(context.draft) < rooms[context]
                and (is_free or chance * self._records[context.item].rate > to_guess)
            ]
            guesses = self.drafter.guess(hopeful[:rows_left]) if hopeful else {}
            earlier, chances = chances, {}
            for context, guess in guesses.items():
                record = self._records[context.item]
                chance = earlier[context] * record.chance(guess.confidence)
                # A first guess that took time is always verified, or a modest drafter could never prove itself.
                if chance > to_verify or not (is_free or context.draft):
                    context.draft.append(guess.token)
                    record.confidences.append(guess.confidence)
                    chances[context] = chance
                    rows_left -= 1
        return {context.item: context.draft for context in rooms}

    def observe(self, item: WorkItem, drafted: int, tokens: Sequence[Token]) -> None:
        """Learn from what a step gave a sequence: the accepted part of its draft, and one more token."""
        record, accepted, tried = self._records[item], len(tokens) - 1, min(len(tokens), drafted)
        self.drafted += drafted
        self.accepted += accepted
        record.note(tried, accepted, sum(record.confidences[:tried]))
        for token in tokens:
            record.sureness += SURENESS_RATE * (math.exp(token.logprob) - record.sureness)

    def forget(self, item: WorkItem) -> None:
        self._records.pop(item, None)
        if item in self._contexts:
            self.drafter.forget(self._contexts.pop(item))

    def _context(self, decoding: Decoding) -> Context:
        """The sequence's context, with its present tokens and an empty draft."""
        if decoding.item not in self._contexts:
            self._contexts[decoding.item] = Context(decoding.item)
        context = self._contexts[decoding.item]
        context.tokens, context.draft = decoding.tokens, []
        return context

    def _break_even(self, running: int) -> tuple[float, float]:
        """The chances at which a token is worth guessing and verifying, and worth verifying once it is guessed."""
        verifying = running * self._cost.per_row
        guessing = 0.0 if self.drafter.cost is None else self.drafter.cost.for_rows(running)
        return (guessing + verifying) / self._cost.for_rows(running), verifying / self._cost.for_rows(running)
