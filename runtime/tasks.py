"""Requests and probes as the engine works on them: their sequences, and what to do with each result."""

import abc
import concurrent.futures
import contextlib
import dataclasses
import logging
import time

from tomlm.core.errors import TomlmError
from tomlm.core.kernels.sampling import FAILED
from tomlm.runtime.execute.runner import Reading
from tomlm.runtime.request import FinishReason, Listener, Probe, ProbeResult, Request, Token, Update
from tomlm.runtime.schedule.sampler_state import Rules
from tomlm.runtime.schedule.scheduler import Chunk, Scheduler
from tomlm.runtime.schedule.sequence import Read, Sequence

logger = logging.getLogger(__name__)


class Task(abc.ABC):
    """Sequences that share a prefix. The first runs it, and the others fork from there."""

    top_logprobs = 0

    def __init__(self, sequences: list[Sequence], shared: int) -> None:
        self.sequences = sequences
        self.live = {sequence: index for index, sequence in enumerate(sequences)}
        sequences[0].followers, sequences[0].fork_at = sequences[1:], shared
        self.prompt_tokens = self.generated_tokens = 0

    @abc.abstractmethod
    def receive(self, scheduler: Scheduler, chunk: Chunk, tokens: list[Token], readings: list[Reading]) -> None:
        """Take the results of a live sequence's chunk."""

    @abc.abstractmethod
    def abort(self, scheduler: Scheduler, error: Exception | None) -> None:
        """End all live sequences, with an error or as cancelled."""

    def _end(self, scheduler: Scheduler, sequence: Sequence) -> None:
        scheduler.remove(sequence)
        del self.live[sequence]


class Generation(Task):
    def __init__(self, request: Request, listener: Listener, seed: int) -> None:
        prompt = request.prompt_ids
        sequences = []
        for sample in range(request.n if request.max_new_tokens else 1):
            sequence = Sequence(list(prompt), len(prompt) + request.max_new_tokens, adapter=request.adapter)
            if request.max_new_tokens:
                grammar = None if request.new_grammar is None else request.new_grammar()
                sequence.rules = Rules(
                    request.sampling, len(prompt), seed, sample, request.top_logprobs, request.stop_ids, grammar
                )
            sequences.append(sequence)
        if request.prompt_logprobs:
            sequences[0].reads = [Read(position, (token,)) for position, token in enumerate(prompt[1:])]
        super().__init__(sequences, len(prompt) - 1)
        self.top_logprobs, self.prompt_tokens = request.top_logprobs, len(prompt)
        self._request, self._listener = request, listener
        self._prompt: list[Token] = []
        self._told_prompt: set[int] = set()

    def receive(self, scheduler: Scheduler, chunk: Chunk, tokens: list[Token], readings: list[Reading]) -> None:
        sequence = chunk.sequence
        for read, reading in zip(chunk.reads, readings, strict=True):
            self._prompt.append(Token(read.candidates[0], reading.logprobs[0], reading.top[: self.top_logprobs]))
        if sequence.rules is None and chunk.stop == sequence.limit:
            self._finish(scheduler, sequence, (), "length", None)
        if sequence.rules is None or not tokens:
            return
        kept, reason, error = self._judge(sequence.rules, tokens, sequence.limit - len(sequence.tokens))
        scheduler.accept(chunk, [token.id for token in kept])
        self.generated_tokens += len(kept)
        if reason is not None:
            self._finish(scheduler, sequence, kept, reason, error)
        elif not self._tell(self.live[sequence], kept, None, None):
            self._end(scheduler, sequence)

    def abort(self, scheduler: Scheduler, error: Exception | None) -> None:
        live = list(self.live.items())
        for sequence, _ in live:
            self._end(scheduler, sequence)
        for _, index in live:
            self._tell_end(index, (), "cancelled" if error is None else "error", error)

    def _judge(
        self, rules: Rules, tokens: list[Token], room: int
    ) -> tuple[tuple[Token, ...], FinishReason | None, Exception | None]:
        """The tokens up to the first that ends the sample, and why it does."""
        for index, token in enumerate(tokens):
            if token.id == FAILED:
                cause = "The model gave NaN or infinite logits, or the request's options left no token to choose."
                failure = rules.error or TomlmError(f"{cause} Check the weights and the options.")
                return tuple(tokens[:index]), "error", failure
            if token.id in rules.stop_ids or index + 1 == room:
                return tuple(tokens[: index + 1]), "stop" if token.id in rules.stop_ids else "length", None
            if rules.grammar is not None:
                try:
                    rules.grammar.advance(token.id)
                except Exception as error:
                    return tuple(tokens[:index]), "error", error
        return tuple(tokens), None, None

    def _finish(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        tokens: tuple[Token, ...],
        reason: FinishReason,
        error: Exception | None,
    ) -> None:
        index = self.live[sequence]
        self._end(scheduler, sequence)
        self._tell_end(index, tokens, reason, error)

    def _tell_end(self, index: int, tokens: tuple[Token, ...], reason: FinishReason, error: Exception | None) -> None:
        # With nothing to generate, one sequence stands for every sample.
        for sample in [index] if self._request.max_new_tokens else range(self._request.n):
            self._tell(sample, tokens, reason, error)

    def _tell(
        self, sample: int, tokens: tuple[Token, ...], reason: FinishReason | None, error: Exception | None
    ) -> bool:
        prompt = None
        if (
            self._request.prompt_logprobs
            and sample not in self._told_prompt
            and len(self._prompt) == self.prompt_tokens - 1
        ):
            self._told_prompt.add(sample)
            prompt = tuple(self._prompt)
        update = Update(sample, tokens, prompt, self.sequences[0].reused or 0, reason, error)
        try:
            return self._listener(update) is not False
        except Exception as failure:
            logger.exception("A listener failed, so its sample was ended.")
            if reason is None:
                self._tell(sample, (), "error", failure)
            return False


@dataclasses.dataclass
class _Branch:
    order: list[int]
    """For each of the sequence's reads, its place among the branch's."""
    readings: list[Reading] = dataclasses.field(default_factory=list)

    @property
    def logprobs(self) -> tuple[tuple[float, ...], ...]:
        by_place = dict(zip(self.order, self.readings, strict=True))
        return tuple(tuple(by_place[place].logprobs) for place in range(len(self.order)))


class Scoring(Task):
    def __init__(self, probe: Probe) -> None:
        shared, sequences = len(probe.context_ids), []
        self._branches = []
        for branch in probe.branches:
            ordered = sorted((index, place, ids) for place, (index, ids) in enumerate(branch.reads))
            reads = [Read(shared + index, tuple(ids)) for index, _, ids in ordered]
            tokens = [*probe.context_ids, *branch.ids]
            sequences.append(Sequence(tokens, len(tokens), adapter=probe.adapter, reads=reads))
            self._branches.append(_Branch([place for _, place, _ in ordered]))
        super().__init__(sequences or [Sequence(list(probe.context_ids), shared, adapter=probe.adapter)], shared)
        self.prompt_tokens = shared + sum(len(branch.ids) for branch in probe.branches)
        self.future: concurrent.futures.Future[ProbeResult] = concurrent.futures.Future()
        self._shared = shared
        self._started = self._prefilled = time.perf_counter()

    def receive(self, scheduler: Scheduler, chunk: Chunk, tokens: list[Token], readings: list[Reading]) -> None:
        sequence, now = chunk.sequence, time.perf_counter()
        if readings:
            self._branches[self.live[sequence]].readings += readings
        if sequence is self.sequences[0] and chunk.start < self._shared:
            self._prefilled = now
        if chunk.stop == sequence.limit:
            self._end(scheduler, sequence)
        if not self.live:
            logprobs = tuple(branch.logprobs for branch in self._branches)
            reused = min(self.sequences[0].reused or 0, self._shared)
            seconds = self._prefilled - self._started, now - self._prefilled
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # Just cancelled.
                self.future.set_result(ProbeResult(logprobs, reused, *seconds))

    def abort(self, scheduler: Scheduler, error: Exception | None) -> None:
        for sequence in list(self.live):
            self._end(scheduler, sequence)
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if error is None:
                self.future.cancel()
            else:
                self.future.set_exception(error)
