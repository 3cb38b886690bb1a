"""Grows drafts a token at a time, with a drafter that the host calls: n-grams, or a draft model."""

from collections.abc import Sequence

from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.scheduler import Decoding
from tomlm.runtime.schedule.step import ONE_TOKEN, Speculation
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation.costs import StepCost
from tomlm.runtime.speculation.drafters import Context, Drafter
from tomlm.runtime.speculation.speculator import Speculator
from tomlm.runtime.speculation.track_record import CERTAIN


class HostSpeculator(Speculator):
    """A draft grows while its next token is likely enough to save more time than it takes.

    The more sequences run, the less of a step is the reading of weights that drafts save, and so the likelier a token
    must be.
    """

    idle = ONE_TOKEN

    def __init__(self, drafter: Drafter, manifest: Manifest) -> None:
        super().__init__(manifest)
        self.drafter, self._cost = drafter, StepCost.of(manifest)
        self._contexts: dict[WorkItem, Context] = {}
        self._confidences: dict[WorkItem, list[float]] = {}
        """The drafter's confidence in each token of the drafts that are being verified."""

    def is_worthwhile(self, decoding: list[Decoding], running: int) -> bool:
        to_guess, to_verify = self._break_even(running)
        if running >= self._max_rows or to_guess >= CERTAIN:
            return False
        if self.drafter.cost is not None:
            return any(self._records[each.item].rate > to_guess for each in decoding)
        guesses = self.drafter.guess([self._context(each) for each in decoding])
        return any(
            self._records[context.item].chance(guess.confidence) > to_verify for context, guess in guesses.items()
        )

    def propose(self, decoding: list[Decoding], running: int) -> Speculation:
        to_guess, to_verify = self._break_even(running)
        is_free, rows_left = self.drafter.cost is None, self._max_rows - running
        rooms = {self._context(each): min(each.room, self._longest) for each in decoding}
        self._confidences = {context.item: [] for context in rooms}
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
                chance = earlier[context] * self._records[context.item].chance(guess.confidence)
                # A first guess that took time is always verified, or a modest drafter could never prove itself.
                if chance > to_verify or not (is_free or context.draft):
                    context.draft.append(guess.token)
                    self._confidences[context.item].append(guess.confidence)
                    chances[context] = chance
                    rows_left -= 1
        return Speculation({context.item: context.draft for context in rooms})

    def observe(self, item: WorkItem, drafted: int, tokens: Sequence[Token]) -> None:
        super().observe(item, drafted, tokens)
        tried = min(len(tokens), drafted)
        self._records[item].note(tried, len(tokens) - 1, sum(self._confidences.pop(item, [])[:tried]))

    def forget(self, item: WorkItem) -> None:
        super().forget(item)
        if item in self._contexts:
            self.drafter.forget(self._contexts.pop(item))

    def warm_up(self) -> None:
        self.drafter.warm_up()

    def reset(self, recompile: bool) -> None:
        self.drafter.reset(recompile)

    def _context(self, decoding: Decoding) -> Context:
        """The sequence's context, with its present tokens and an empty draft."""
        if decoding.item not in self._contexts:
            self._contexts[decoding.item] = Context(decoding.item)
        context = self._contexts[decoding.item]
        context.tokens, context.draft = decoding.tokens, []
        return context

    def _break_even(self, running: int) -> tuple[float, float]:
        """The chances at which a token is worth guessing and verifying, and worth verifying once it is guessed."""
        verifying = self._cost.for_rows(2 * running) - self._cost.for_rows(running)
        guessing = 0.0 if self.drafter.cost is None else self.drafter.cost.for_rows(running)
        return (guessing + verifying) / self._cost.for_rows(running), verifying / self._cost.for_rows(running)
