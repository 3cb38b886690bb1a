"""Plans the rounds of a drafter that is compiled into the model, and reads its hidden states."""

from collections.abc import Mapping, Sequence

from tomlm.core.contract.drafter import DRAFT_STEP
from tomlm.core.contract.manifest import Manifest
from tomlm.runtime.execute.results import Draft
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.scheduler import Decoding
from tomlm.runtime.schedule.step import PLAIN, Speculation
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation.budget import best_depth, share_out
from tomlm.runtime.speculation.costs import RoundCost
from tomlm.runtime.speculation.speculator import Speculator
from tomlm.runtime.speculation.track_record import CERTAIN, TrackRecord

LEAST_CONFIDENCE = 0.3
"""A token's probability is taken to be at least this. With the target's noise, an unlikely draw is often right."""
ALLOWANCE = 0.005
"""Rounds that don't pay may waste this share of the time."""
FIRST_CREDIT, MOST_CREDIT = 4.0, 12.0
"""How many steps' time may be wasted at the start, and after drafting has long paid."""
TRIAL_PERIOD, TRIAL_DEPTH = 1024, 3
"""After this many tokens of each sequence with no draft, a short one is tried, however unpromising it is."""


class RoundSpeculator(Speculator):
    """A round verifies the drafts that the last one made, and then makes the next ones.

    While drafting doesn't promise to pay, steps are plain ones, which only keep the drafter's cache up to date.
    """

    idle = PLAIN

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        assert manifest.drafter is not None
        self.cost = RoundCost.of(manifest)
        self._longest = min(manifest.drafter.max_tokens or self._longest, self._longest)
        self._least_confidence = 0.0 if "confidence" in manifest.programs[DRAFT_STEP].outputs else LEAST_CONFIDENCE
        self._fresh: Mapping[WorkItem, Draft] = {}
        """The last round's drafts, until they are proposed."""
        self._unjudged: dict[WorkItem, Draft] = {}
        """Drafts whose sequences have had no token since. A guess is judged even if it was not verified."""
        self._credit = FIRST_CREDIT
        """The time, in plain steps, that drafting has saved or is allowed to waste."""
        self._since_round = float(TRIAL_PERIOD)
        """How many tokens each sequence has had, on average, since the last round."""
        self._running = 1
        self._usual_rate = TrackRecord().rate
        """How well drafting went, or would have, for the last few sequences. A new one starts from this."""
        self._records.default_factory = lambda: TrackRecord(sureness=self._usual_rate)

    def is_worthwhile(self, decoding: list[Decoding], running: int) -> bool:
        self._running = max(running, 1)
        if self._fresh:
            return True
        _, depth = self._choose_drafting(decoding, running)
        return depth > 0

    def propose(self, decoding: list[Decoding], running: int) -> Speculation:
        fresh, self._fresh = self._fresh, {}
        drafting, depth = self._choose_drafting(decoding, running)
        chances = {
            each.item: list(map(self._records[each.item].chance, fresh[each.item].confidences[: each.room]))
            for each in decoding
            if each.item in fresh
        }
        overhead, step = self.cost.drafting(len(drafting), depth), self.cost.target
        lengths = share_out(chances, running, max(self._max_rows - running, 0), step, overhead)
        if not lengths and not depth:
            return self.idle
        self._credit -= (step.for_rows(running + lengths.total()) + overhead) / step.for_rows(running) - 1
        self._since_round = 0
        return Speculation({item: fresh[item].tokens[:length] for item, length in lengths.items()}, drafting, depth)

    def receive(self, drafts: Mapping[WorkItem, Draft]) -> None:
        self._fresh = {
            item: Draft(draft.tokens, [min(max(each, self._least_confidence), CERTAIN) for each in draft.confidences])
            for item, draft in drafts.items()
        }
        self._unjudged |= self._fresh

    def observe(self, item: WorkItem, drafted: int, tokens: Sequence[Token]) -> None:
        super().observe(item, drafted, tokens)
        if draft := self._unjudged.pop(item, None):
            outcomes = [guess == token.id for guess, token in zip(draft.tokens, tokens, strict=False)]
            self._records[item].note(len(outcomes), sum(outcomes), sum(draft.confidences[: len(outcomes)]))
        else:
            self._records[item].note(0, 0, 0)
        self._credit = min(self._credit + (len(tokens) - 1 + ALLOWANCE) / self._running, MOST_CREDIT)
        self._since_round += 1 / self._running

    def forget(self, item: WorkItem) -> None:
        if item in self._records:
            self._usual_rate = (self._usual_rate + self._records[item].rate) / 2
        super().forget(item)
        self._unjudged.pop(item, None)

    def _choose_drafting(self, decoding: list[Decoding], running: int) -> tuple[frozenset[WorkItem], int]:
        """Which sequences the next round should draft for, and how many tokens."""
        spare_rows, step = self._max_rows - running, self.cost.target
        if spare_rows <= 0 or self._credit <= 0 or not decoding:
            return frozenset(), 0
        is_trial = self._since_round >= TRIAL_PERIOD
        # Below this rate, a guess is not worth the row that would verify it.
        least = running * (step.for_rows(running + 1) / step.for_rows(running) - 1)
        rates = {
            each.item: CERTAIN if is_trial else self._records[each.item].rate for each in decoding if each.room > 1
        }
        hopeful = sorted((item for item in rates if rates[item] > least), key=rates.__getitem__)[-spare_rows:]
        if not hopeful:
            return frozenset(), 0
        rate = min(sum(map(rates.__getitem__, hopeful)) / len(hopeful), CERTAIN)
        longest = min(self._longest, max(each.room for each in decoding) - 1)
        depth = best_depth(rate, len(hopeful), running, spare_rows, longest, self.cost)
        if is_trial:
            depth = min(depth, TRIAL_DEPTH)
        return frozenset(hopeful if depth else ()), depth
