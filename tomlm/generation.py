"""A request on its way through the engine: tokens come in, and deltas and completions go out."""

import dataclasses
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from tomlm.completion import Completion, Delta, Timings
from tomlm.options import RequestOptions
from tomlm.runtime.request import FinishReason, Listener, Request, Token, Update
from tomlm.text.detokenizer import Detokenizer
from tomlm.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A request that is tokenised and checked, with every default filled in."""

    request: Request
    options: RequestOptions


class Handle(Protocol):
    def cancel(self) -> object: ...


class Generation:
    """A running request. Every sample ends with a delta that holds its completion, even if cancelled."""

    def __init__(
        self,
        prepared: Prepared,
        tokenizer: Tokenizer | None,
        submit: Callable[[Request, Listener], Handle],
        on_delta: Callable[[Delta], object] | None,
    ) -> None:
        self.future: Future[list[Completion]] = Future()
        """Resolves after the last delta. Cancelling it cancels the request."""
        self._on_delta = on_delta
        self._samples = [_Sample(index, prepared, tokenizer) for index in range(prepared.request.n)]
        self._error: Exception | None = None
        self._handle: Handle | None = submit(prepared.request, self._listen)
        # No cycle may outlast the request, or a busy server's tokens would pile up between garbage collections.
        let_go = weakref.WeakMethod(self._let_go)
        self.future.add_done_callback(lambda _: (method := let_go()) and method())

    def cancel(self) -> None:
        """Harmless if the request has ended."""
        if handle := self._handle:
            handle.cancel()

    def _let_go(self) -> None:
        if self.future.cancelled():
            self.cancel()
        self._handle = None

    def _listen(self, update: Update) -> bool:
        if self._error and not update.finish_reason:
            update = dataclasses.replace(update, finish_reason="cancelled")
        delta = self._samples[update.sample].advance(update)
        self._error = self._error or delta.error
        try:
            if self._on_delta:
                self._on_delta(delta)
        except Exception as error:  # The caller's fault belongs in the caller's future, not on the engine's thread.
            self._on_delta, self._error = None, error
        if delta.completion and all(sample.completion for sample in self._samples):
            self._resolve()
        return delta.completion is None

    def _resolve(self) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        if self._error:
            self.future.set_exception(self._error)
        else:
            self.future.set_result([sample.completion for sample in self._samples if sample.completion])


class _Sample:
    def __init__(self, index: int, prepared: Prepared, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.completion: Completion | None = None
        self._request, self._options = prepared.request, prepared.options
        self._detokenizer = tokenizer and Detokenizer(tokenizer, self._options.stop, self._options.keep_special_tokens)
        self._tokens: list[Token] = []
        self._texts: list[str] = []
        self._prompt: tuple[Token, ...] = ()
        self._cached_tokens = self._accepted_tokens = 0
        self._submitted = time.perf_counter()
        self._first_steps: list[tuple[float, int]] = []
        """When each of the first two updates came, and how many tokens there were by then."""

    def advance(self, update: Update) -> Delta:
        self._prompt = update.prompt or self._prompt
        self._cached_tokens = max(self._cached_tokens, update.cached_tokens)
        tokens, text, finish_reason = self._read(update.tokens, update.finish_reason)
        self._accepted_tokens += len(tokens[1:])  # An update is one step, which alone gives one token.
        self._tokens += tokens
        self._texts.append(text)
        if len(self._first_steps) < 2:
            self._first_steps.append((time.perf_counter(), len(self._tokens)))
        if finish_reason:
            self.completion = self._complete(finish_reason)
        return Delta(self.index, text, tuple(tokens), update.prompt, self.completion, update.error)

    def _read(
        self, tokens: Sequence[Token], finish_reason: FinishReason | None
    ) -> tuple[Sequence[Token], str, FinishReason | None]:
        """The tokens up to a stop string, their text, and why the sample ends here, if it does."""
        if not self._detokenizer:
            return tokens, "", finish_reason
        text = ""
        for count, token in enumerate(tokens, 1):
            if token.id not in self._request.stop_ids:
                text += self._detokenizer.add(token.id)
            if self._detokenizer.stopped:
                return tokens[:count], text, "stop"
        return tokens, text + self._detokenizer.flush() if finish_reason else text, finish_reason

    def _complete(self, finish_reason: FinishReason) -> Completion:
        tokens, scored = self._tokens, self._options.logprobs
        return Completion(
            prompt_ids=list(self._request.prompt_ids),
            token_ids=[token.id for token in tokens],
            text="".join(self._texts) if self._detokenizer else None,
            finish_reason=finish_reason,
            timings=self._timings(),
            token_logprobs=[token.logprob for token in tokens] if scored else None,
            prompt_logprobs=[token.logprob for token in self._prompt] if scored else None,
            top_logprobs=[dict(token.top) for token in tokens] if self._options.top_logprobs else None,
        )

    def _timings(self) -> Timings:
        now, (first, _), (second, count) = time.perf_counter(), self._first_steps[0], self._first_steps[-1]
        rate = (len(self._tokens) - count) / (now - second) if len(self._tokens) > count else None
        return Timings(first - self._submitted, now - self._submitted, rate, self._cached_tokens, self._accepted_tokens)
