"""Drafters guess the next token, by a look-up in the context or with a smaller model."""

import abc
import dataclasses
import math
from collections.abc import Sequence

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.sampling import FAILED
from tomlm.runtime.execute.placement import Progress
from tomlm.runtime.execute.runner import ModelRunner
from tomlm.runtime.schedule.cache.sizing import PoolSize
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.step import MAX_DRAFT
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation.costs import StepCost


@dataclasses.dataclass(frozen=True)
class Guess:
    token: int
    confidence: float
    """The drafter's own estimate that the token is accepted."""


@dataclasses.dataclass(eq=False)
class Context:
    """What a drafter is shown of one sequence, and must not change. A sequence keeps the same object throughout."""

    item: WorkItem
    tokens: Sequence[int] = ()
    draft: list[int] = dataclasses.field(default_factory=list)
    """The guesses so far at what follows the tokens."""


class Drafter(abc.ABC):
    cost: StepCost | None = None
    """The cost of one call of `guess`, or None if that is so cheap that it may be called just to see."""

    @abc.abstractmethod
    def guess(self, contexts: list[Context]) -> dict[Context, Guess]:
        """Guess the token after each context's tokens and draft. A context may be left out."""

    @abc.abstractmethod
    def forget(self, context: Context) -> None:
        """Drop all that is kept for a sequence that has ended."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile all that `guess` needs."""

    def reset(self, recompile: bool) -> None:  # noqa: B027
        """Drop all that is kept on the device, after a failure there."""


def check_drafting(target: Manifest, drafter: Manifest | None = None) -> None:
    for role, model, least in (("model", target, 1), ("draft model", drafter, MAX_DRAFT)):
        if model is not None and model.max_rollback is not None and model.max_rollback < least:
            raise TomlmError(
                f"The {role} was compiled without room to roll back its recurrent state. "
                f"Compile it with max_rollback={MAX_DRAFT}."
            )
    if drafter is not None and drafter.identity.tokenizer != target.identity.tokenizer:
        raise TomlmError(
            "The draft model's tokenizer differs from the model's. Draft with one that shares it, or with ngram."
        )


class NgramDrafter(Drafter):
    """Finds the latest earlier occurrence of the longest ending that has one, and guesses what followed it."""

    CONFIDENCE = ((8, 0.95), (5, 0.85), (3, 0.6), (2, 0.35))
    """Each length of match that is looked for, and the confidence that it gives."""

    def __init__(self) -> None:
        self._texts: dict[Context, str] = {}

    def guess(self, contexts: list[Context]) -> dict[Context, Guess]:
        guesses = {}
        for context in contexts:
            # As text, with a character for each token, the search runs at the speed of C.
            known = self._texts.get(context, "")
            known = self._texts[context] = known + _as_text(context.tokens[len(known) :])
            text = known + _as_text(context.draft)
            for size, confidence in self.CONFIDENCE:
                start = text.rfind(text[-size:], 0, -1)
                if start >= 0:
                    guesses[context] = Guess(ord(text[start + size]), confidence)
                    break
        return guesses

    def forget(self, context: Context) -> None:
        self._texts.pop(context, None)


class ModelDrafter(Drafter):
    """Runs a shadow of each sequence on a smaller model, with a scheduler and cache of its own.

    A shadow samples with its sequence's options and seed. Both models then see the same noise, and agree far more
    often than independent draws would.
    """

    def __init__(
        self, compiled: CompiledSpec, target: Manifest, pool: PoolSize, vocab: int, progress: Progress
    ) -> None:
        self._manifest, self._pool = compiled.manifest, pool
        self.cost = StepCost.of(self._manifest, target)
        self._runner = ModelRunner(compiled, pool.pages, min(vocab, self._manifest.vocab_size), progress)
        self._scheduler = Scheduler(self._manifest, pool.pages)
        self._shadows: dict[Context, WorkItem] = {}
        self._checked: dict[Context, int] = {}
        """How many of each context's tokens are known to be in the draft model's vocabulary."""

    def guess(self, contexts: list[Context]) -> dict[Context, Guess]:
        asked = {shadow: context for context in contexts if (shadow := self._follow(context)) is not None}
        for context, shadow in list(self._shadows.items()):
            if shadow not in asked and self._scheduler.is_waiting(shadow):  # It would hold up the queue.
                self.forget(context)
        guesses = {}
        while (step := self._scheduler.plan()) is not None:
            for chunk, tokens in self._runner.collect(self._runner.launch(step, {})):
                self._scheduler.accept(chunk, ())  # With no new token to run, the shadow rests until it is asked again.
                if tokens and tokens[0].id != FAILED and chunk.item in asked:
                    guesses[asked[chunk.item]] = Guess(tokens[0].id, math.exp(tokens[0].logprob))
        return guesses

    def forget(self, context: Context) -> None:
        if context in self._shadows:
            self._scheduler.remove(self._shadows.pop(context))
            del self._checked[context]

    def warm_up(self) -> None:
        self._runner.warm_up(reads=False)

    def reset(self, recompile: bool) -> None:
        self._runner.reset(recompile)
        self._scheduler, self._shadows, self._checked = Scheduler(self._manifest, self._pool.pages), {}, {}

    def _follow(self, context: Context) -> WorkItem | None:
        """Give the context's shadow the same tokens and draft. Return None if the draft model can't take them."""
        item, tokens = context.item, [*context.tokens, *context.draft]
        largest = max(tokens[self._checked.get(context, 0) :], default=0)
        if len(tokens) >= self._pool.max_context or largest >= self._manifest.vocab_size:
            self.forget(context)
            return None
        self._checked[context] = len(context.tokens)
        if context not in self._shadows:
            assert item.sampler is not None
            sampler = item.sampler.for_drafting()
            self._shadows[context] = WorkItem(item.prompt, min(item.max_length, self._pool.max_context), sampler)
            self._scheduler.add([self._shadows[context]])
        self._scheduler.rewrite(self._shadows[context], tokens, tentative=len(context.draft))
        return self._shadows[context]


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
