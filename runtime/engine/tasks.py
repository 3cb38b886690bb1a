"""Requests and probes as the engine works on them. A task says what its results mean, and passes them to its caller."""

import abc
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence

import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.kernels.sampling import FAILED
from tomlm.runtime.execute.results import Reading
from tomlm.runtime.request import FinishReason, Grammar, Listener, Probe, ProbeResult, Request, Token, Update
from tomlm.runtime.schedule.sampler_state import SamplerState
from tomlm.runtime.schedule.step import Chunk
from tomlm.runtime.schedule.work import Read, WorkItem

logger = logging.getLogger(__name__)


class Task(abc.ABC):
    """Some work items whose first `shared_tokens` are the same, and someone who waits for their results."""

    def __init__(self, items: list[WorkItem], shared_tokens: int, prompt_tokens: int, top_logprobs: int = 0) -> None:
        self.live = {item: index for index, item in enumerate(items)}
        """The items that have not ended, each with its number."""
        self.shared_tokens, self.prompt_tokens, self.top_logprobs = shared_tokens, prompt_tokens, top_logprobs

    @abc.abstractmethod
    def receive(self, chunk: Chunk, tokens: tuple[Token, ...], readings: Sequence[Reading]) -> Update | None:
        """Take a chunk's results. Return the tokens that its item keeps and whether it ends, or None if neither."""

    @abc.abstractmethod
    def deliver(self, update: Update) -> bool:
        """Pass on an update once the loop has applied it. Return whether the caller wants more of that item."""

    def grammar_masks(self, chunk: Chunk) -> list[np.ndarray]:
        """The tokens that the item's grammar allows in each row of the chunk."""
        return []

    def last_updates(self, error: Exception | None) -> list[Update]:
        """Updates that end every live item, with an error or else as cancelled."""
        reason: FinishReason = "cancelled" if error is None else "error"
        return [Update(index, finish_reason=reason, error=error) for index in self.live.values()]

    def end(self, item: WorkItem) -> None:
        del self.live[item]


@dataclasses.dataclass(slots=True)
class _SampleProgress:
    tokens_left: int
    grammar: Grammar | None
    grammar_error: Exception | None = None
    """Why nothing was allowed, if the grammar failed."""


class RequestTask(Task):
    """A request has an item for each sample. With nothing to generate, one item stands for them all."""

    def __init__(self, request: Request, listener: Listener, seed: int) -> None:
        prompt, count = request.prompt_ids, request.max_new_tokens
        samplers = [SamplerState.of(request, seed, sample) for sample in range(request.n)] if count else [None]
        items = [
            WorkItem(
                prompt,
                len(prompt) + count,
                sampler,
                request.adapter,
                is_background=request.is_background,
                images=request.images,
            )
            for sampler in samplers
        ]
        if request.prompt_logprobs:
            reads = tuple(Read(position, (token,)) for position, token in enumerate(prompt[1:]))
            items[0] = dataclasses.replace(items[0], reads=reads)
        super().__init__(items, len(prompt) - 1, len(prompt), request.top_logprobs)
        self._request, self._listener = request, listener
        new_grammar = request.new_grammar if count else None
        self._samples = [_SampleProgress(count, new_grammar() if new_grammar else None) for _ in items]
        self._prefix_hit = 0
        self._scored_prompt: list[Token] = []
        self._owed_prompt = set(range(request.n)) if request.prompt_logprobs else set()
        """The samples that have yet to be told the prompt's log-probs."""

    def receive(self, chunk: Chunk, tokens: tuple[Token, ...], readings: Sequence[Reading]) -> Update | None:
        index = self.live[chunk.item]
        self._prefix_hit = chunk.prefix_hit
        if readings:
            for read, reading in zip(chunk.reads, readings, strict=True):
                top = reading.top[: self.top_logprobs]
                self._scored_prompt.append(Token(read.candidates[0], reading.logprobs[0], top))
        if not tokens:
            is_done = chunk.stop == chunk.item.max_length
            return self._last_update(index, (), "length") if is_done else None

        sample, stop_ids = self._samples[index], self._request.stop_ids
        for count, token in enumerate(tokens):
            if token.id == FAILED:
                cause = "The model gave NaN or infinite logits, or the request's options left no token to choose."
                failure = sample.grammar_error or TomlmError(f"{cause} Check the weights and the options.")
                return self._last_update(index, tokens[:count], "error", failure)
            if sample.grammar is not None:  # It sees a stop id too, and may then find fault with the whole output.
                try:
                    sample.grammar.advance(token.id)
                except Exception as error:
                    return self._last_update(index, tokens[:count], "error", error)
            if token.id in stop_ids:
                return self._last_update(index, tokens[: count + 1], "stop")
            sample.tokens_left -= 1
            if not sample.tokens_left:
                return self._last_update(index, tokens[: count + 1], "length")
        return Update(index, tokens, cached_tokens=chunk.prefix_hit)

    def deliver(self, update: Update) -> bool:
        if self._request.max_new_tokens:
            return self._tell(update)
        for sample in range(self._request.n):
            self._tell(dataclasses.replace(update, sample=sample))
        return False

    def grammar_masks(self, chunk: Chunk) -> list[np.ndarray]:
        sample = self._samples[self.live[chunk.item]]
        if sample.grammar is None:
            return []
        try:
            return _masks_along(sample.grammar, chunk.draft, self._request.stop_ids)
        except Exception as error:  # With nothing allowed, the sampler fails this request and no other.
            sample.grammar_error = error
            return []

    def last_updates(self, error: Exception | None) -> list[Update]:
        return [dataclasses.replace(each, cached_tokens=self._prefix_hit) for each in super().last_updates(error)]

    def _last_update(
        self, sample: int, tokens: tuple[Token, ...], reason: FinishReason, error: Exception | None = None
    ) -> Update:
        return Update(sample, tokens, cached_tokens=self._prefix_hit, finish_reason=reason, error=error)

    def _tell(self, update: Update) -> bool:
        if update.sample in self._owed_prompt and len(self._scored_prompt) == self.prompt_tokens - 1:
            self._owed_prompt.remove(update.sample)
            update = dataclasses.replace(update, prompt=tuple(self._scored_prompt))
        try:
            return self._listener(update) is not False
        except Exception as failure:
            logger.exception("A listener failed, so its sample was ended.")
            if update.finish_reason is None:
                self._tell(self._last_update(update.sample, (), "error", failure))
            return False


def _masks_along(grammar: Grammar, draft: tuple[int, ...], stop_ids: frozenset[int]) -> list[np.ndarray]:
    """What the grammar allows now and after each token of the draft, up to one that it forbids or that stops."""
    masks = [grammar.allowed().copy()]
    for token in draft:
        word, bit = divmod(token, 32)
        is_allowed = word < len(masks[-1]) and (int(masks[-1][word]) >> bit) & 1
        if token in stop_ids or not is_allowed:
            break
        grammar.advance(token)
        masks.append(grammar.allowed().copy())
    if len(masks) > 1:
        grammar.rewind(len(masks) - 1)
    return masks


class ProbeTask(Task):
    """A probe has an item for each continuation, or one for the context alone if there is no continuation."""

    def __init__(self, probe: Probe) -> None:
        context, items = probe.context_ids, []
        new_item = functools.partial(WorkItem, adapter=probe.adapter, is_background=probe.is_background)
        self._read_orders: list[list[int]] = []
        """For each continuation, the numbers of its reads in order of position, which is the order of the answers."""
        for branch in probe.branches:
            ordered = sorted((index, number, candidates) for number, (index, candidates) in enumerate(branch.reads))
            reads = tuple(Read(len(context) + index, tuple(candidates)) for index, _, candidates in ordered)
            tokens = (*context, *branch.ids)
            items.append(new_item(tokens, len(tokens), reads=reads))
            self._read_orders.append([number for _, number, _ in ordered])
        prompt_tokens = len(context) + sum(len(branch.ids) for branch in probe.branches)
        super().__init__(items or [new_item(context, len(context))], len(context), prompt_tokens)
        self.future: concurrent.futures.Future[ProbeResult] = concurrent.futures.Future()
        self._readings: list[list[Reading]] = [[] for _ in probe.branches]
        self._started = self._prefilled = time.perf_counter()

    def receive(self, chunk: Chunk, tokens: tuple[Token, ...], readings: Sequence[Reading]) -> Update | None:
        index = self.live[chunk.item]
        if readings:
            self._readings[index] += readings
        if index == 0 and chunk.start < self.shared_tokens:
            self._prefilled = time.perf_counter()
        if chunk.stop < chunk.item.max_length:
            return None
        return Update(index, cached_tokens=min(chunk.prefix_hit, self.shared_tokens), finish_reason="length")

    def deliver(self, update: Update) -> bool:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It was cancelled, or has failed already.
            if update.error is not None:
                self.future.set_exception(update.error)
            elif update.finish_reason == "cancelled":
                self.future.cancel()
            elif not self.live:
                self.future.set_result(self._result(update.cached_tokens))
        return False

    def _result(self, cached_tokens: int) -> ProbeResult:
        logprobs = []
        for order, readings in zip(self._read_orders, self._readings, strict=True):
            by_number = dict(zip(order, readings, strict=True))
            logprobs.append(tuple(tuple(by_number[number].logprobs) for number in range(len(order))))
        prefill_seconds, score_seconds = self._prefilled - self._started, time.perf_counter() - self._prefilled
        return ProbeResult(tuple(logprobs), cached_tokens, prefill_seconds, score_seconds)
