"""A request on its way through the engine: tokens come in, and deltas and completions go out."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from tomlm.completion import Completion, CompletionDelta, Timings
from tomlm.options import RequestOptions
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import FinishReason, Request, Token, Update
from tomlm.text.detokenizer import Detokenizer
from tomlm.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class PreparedRequest:
    """A request that is tokenised and checked, with every default filled in."""

    request: Request
    options: RequestOptions
    new_detokenizer: Callable[[], Detokenizer] | None = None
    """A function that makes each sample's detokenizer. If it is None, the options alone describe that."""


class RunningRequest:
    """A request that the engine has. Every sample ends with a delta that holds its completion, even if cancelled."""

    def __init__(
        self,
        prepared: PreparedRequest,
        tokenizer: Tokenizer | None,
        engine: Engine,
        on_delta: Callable[[CompletionDelta], object] | None,
    ) -> None:
        self.future: Future[list[Completion]] = Future()
        """The completions, which are set after the last delta. Cancelling this cancels the request."""
        self._on_delta = on_delta
        self._samples = [_Sample(prepared, tokenizer) for _ in range(prepared.request.n)]
        self._error: Exception | None = None
        self._cancel: Callable[[], object] | None = engine.submit(prepared.request, self._listen).cancel
        # No cycle may outlast the request, or a busy server's tokens would pile up between garbage collections.
        self.future.add_done_callback(functools.partial(self._release, weakref.ref(self)))

    def cancel(self) -> None:
        """End the request early. It is harmless if the request has ended."""
        if cancel := self._cancel:
            cancel()

    @staticmethod
    def _release(reference: "weakref.ref[RunningRequest]", future: Future[list[Completion]]) -> None:
        if running := reference():
            if future.cancelled():
                running.cancel()
            running._cancel = None

    def _listen(self, update: Update) -> bool:
        """Take an update from the engine, and return whether its sample should go on.

        This runs on the engine's thread for every token, so the usual update must cost little.
        """
        sample = self._samples[update.sample]
        finish_reason = update.finish_reason or ("cancelled" if self._error else None)
        tokens, text = sample.advance(update, finish_reason)
        if update.error and not self._error:
            self._error = update.error
        if self._on_delta:
            try:
                self._on_delta(
                    CompletionDelta(
                        update.sample, text, tokens, update.prompt, sample.completion, update.error, sample.stop_string
                    )
                )
            except Exception as error:  # The caller's fault belongs in its future, not on the engine's thread.
                self._on_delta, self._error = None, error
        if sample.completion is None:
            return True
        if all(each.completion for each in self._samples):
            self._resolve()
        return False

    def _resolve(self) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        if self._error:
            self.future.set_exception(self._error)
        else:
            self.future.set_result([sample.completion for sample in self._samples if sample.completion])


class _Sample:
    """Gathers one sample's tokens, and turns them into text."""

    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer | None) -> None:
        self.completion: Completion | None = None
        self.stop_string: str | None = None
        self._request, self._options = prepared.request, prepared.options
        self._detokenizer: Detokenizer | None = None
        if prepared.new_detokenizer:
            self._detokenizer = prepared.new_detokenizer()
        elif tokenizer:
            self._detokenizer = Detokenizer(tokenizer, self._options.stop, self._options.keep_special_tokens)
        self._tokens: list[Token] = []
        self._texts: list[str] = []
        self._prompt: tuple[Token, ...] = ()
        self._cached_tokens = self._accepted_tokens = 0
        self._submitted = time.perf_counter()
        self._first_steps: list[tuple[float, int]] = []
        """When each of the first two updates came, and how many tokens there were by then."""

    def advance(self, update: Update, finish_reason: FinishReason | None) -> tuple[tuple[Token, ...], str]:
        """Take in one step's update. Returns its tokens up to any stop string, and their text."""
        tokens, text = update.tokens, ""
        if self._detokenizer:
            tokens, text = self._detokenize(self._detokenizer, tokens)
            if finish_reason:
                text += self._detokenizer.flush()
            if self._detokenizer.stopped:
                finish_reason, self.stop_string = "stop", self._detokenizer.stop_string
            self._texts.append(text)
        self._tokens += tokens
        if len(tokens) > 1:  # A step gives one token by itself, so the others were drafted.
            self._accepted_tokens += len(tokens) - 1
        if update.prompt:
            self._prompt = update.prompt
        if update.cached_tokens > self._cached_tokens:
            self._cached_tokens = update.cached_tokens
        if len(self._first_steps) < 2:
            self._first_steps.append((time.perf_counter(), len(self._tokens)))
        if finish_reason:
            self.completion = self._complete(finish_reason)
        return tokens, text

    def _detokenize(self, detokenizer: Detokenizer, tokens: tuple[Token, ...]) -> tuple[tuple[Token, ...], str]:
        text = ""
        for count, token in enumerate(tokens, 1):
            if token.id not in self._request.stop_ids:
                text += detokenizer.add(token.id, may_stop=len(self._tokens) + count > self._options.min_tokens)
                if detokenizer.stopped:
                    return tokens[:count], text
        return tokens, text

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
        now = time.perf_counter()
        first_step, _ = self._first_steps[0]
        second_step, tokens_by_then = self._first_steps[-1]
        later_tokens = len(self._tokens) - tokens_by_then
        return Timings(
            first_token_seconds=first_step - self._submitted,
            total_seconds=now - self._submitted,
            decode_tokens_per_second=later_tokens / (now - second_step) if later_tokens else None,
            cached_tokens=self._cached_tokens,
            accepted_tokens=self._accepted_tokens,
        )
