"""The things that guess: a look-up in the context, or a smaller model."""

import abc
import dataclasses
import math

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.sampling import FAILED
from tomlm.runtime.execute.placement import Progress
from tomlm.runtime.execute.runner import Runner
from tomlm.runtime.schedule.cache.sizing import size_pool
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.speculation.costs import StepCost

MAX_DRAFT = 15
"""A ring has one spare page, of at least 16 tokens, for what may be taken back."""


@dataclasses.dataclass(frozen=True)
class Guess:
    token: int
    confidence: float
    """The drafter's own estimate that the token is accepted."""


class Drafter(abc.ABC):
    cost: StepCost | None = None
    """Of one call of `guess`. None if it is so cheap that it may be called just to see."""

    @abc.abstractmethod
    def guess(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        """The token after each sequence's `tokens + draft`, for those where there is any idea."""

    @abc.abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile all that `guess` needs."""


def check_drafting(target: Manifest, drafter: Manifest | None = None) -> None:
    for role, model in (("model", target), ("draft model", drafter)):
        if model is not None and any(group.layout == "state" for group in model.cache_groups):
            raise TomlmError(
                f"Speculative decoding can't roll back recurrent state, which the {role} has. "
                f"{'Leave out --draft' if model is target else 'Draft with another model, or with ngram'}."
            )
    if drafter is not None and drafter.identity.tokenizer != target.identity.tokenizer:
        raise TomlmError(
            "The draft model's tokenizer differs from the model's. Draft with one that shares it, or with ngram."
        )


class NgramDrafter(Drafter):
    """Finds the latest earlier occurrence of the longest ending that has one, and guesses what followed it."""

    CONFIDENCE = ((8, 0.95), (5, 0.85), (3, 0.6), (2, 0.35))
    """By the length of the match."""

    def __init__(self) -> None:
        self._texts: dict[Sequence, str] = {}

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        guesses = {}
        for sequence in sequences:
            # As text, with a character for each token, the search runs at the speed of C.
            known = self._texts.get(sequence, "")
            known = self._texts[sequence] = known + _as_text(sequence.tokens[len(known) :])
            text = known + _as_text(sequence.draft)
            for size, confidence in self.CONFIDENCE:
                start = text.rfind(text[-size:], 0, -1)
                if start >= 0:
                    guesses[sequence] = Guess(ord(text[start + size]), confidence)
                    break
        return guesses

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)


class ModelDrafter(Drafter):
    """Runs a shadow of each sequence on a smaller model, with a scheduler and cache of its own.

    A shadow samples with its sequence's options and seed. Both models then see the same noise, and agree far more
    often than independent draws would.
    """

    def __init__(self, compiled: CompiledSpec, target: Manifest, budget: int, vocab: int, progress: Progress) -> None:
        manifest = compiled.manifest
        self.cost = StepCost.of(manifest, target)
        self._pool = size_pool(manifest, budget)
        self._runner = Runner(compiled, self._pool.pages, min(vocab, manifest.vocab_size), progress)
        self._scheduler = Scheduler(manifest, self._pool.pages)
        self._shadows: dict[Sequence, Sequence] = {}

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        asked = {shadow: sequence for sequence in sequences if (shadow := self._follow(sequence)) is not None}
        for sequence, shadow in list(self._shadows.items()):
            shadow.paused = shadow not in asked
            if shadow.paused and shadow in self._scheduler.waiting:  # It would block the queue.
                self.forget(sequence)
        try:
            return self._run(asked)
        except Exception:
            self._runner.reset()
            self._scheduler, self._shadows = Scheduler(self._runner.compiled.manifest, self._pool.pages), {}
            raise

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._shadows:
            self._scheduler.remove(self._shadows.pop(sequence))

    def warm_up(self) -> None:
        self._runner.warm_up(reads=False)

    def _run(self, asked: dict[Sequence, Sequence]) -> dict[Sequence, Guess]:
        guesses = {}
        while (step := self._scheduler.plan()) is not None:
            sampled = self._runner.tokens(self._runner.launch(step, *self._runner.pack(step)))
            for chunk, tokens in zip(step.chunks, sampled, strict=True):
                if not tokens:
                    continue
                shadow, token = chunk.sequence, tokens[0]
                self._scheduler.accept(chunk, [token.id])
                shadow.paused, shadow.tentative = True, shadow.tentative + 1
                if token.id != FAILED:
                    guesses[asked[shadow]] = Guess(token.id, math.exp(token.logprob))
        return guesses

    def _follow(self, sequence: Sequence) -> Sequence | None:
        """The sequence's shadow, with the same tokens and draft, or None if the draft model can't take them."""
        assert sequence.rules is not None
        tokens, shadow = sequence.tokens + sequence.draft, self._shadows.get(sequence)
        same = 0 if shadow is None else len(shadow.tokens) - shadow.tentative
        if (
            len(tokens) >= self._pool.max_context
            or max(tokens[same:], default=0) >= self._runner.compiled.manifest.vocab_size
        ):
            self.forget(sequence)
            return None
        if shadow is None:
            rules = dataclasses.replace(sequence.rules, top_logprobs=0, grammar=None)
            shadow = self._shadows[sequence] = Sequence([], min(sequence.limit, self._pool.max_context), rules)
            self._scheduler.add(shadow)
        while same < min(len(tokens), len(shadow.tokens)) and tokens[same] == shadow.tokens[same]:
            same += 1
        self._scheduler.truncate(shadow, min(same, len(tokens) - 1))
        shadow.tokens, shadow.tentative = tokens, len(sequence.draft)
        return shadow


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
