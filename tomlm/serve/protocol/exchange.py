"""One request while it runs: its deltas come in on the engine's thread, and leave as chunks or as one response."""

import collections
import dataclasses
import functools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from tomlm.completion import Completion, CompletionDelta
from tomlm.frontend import Frontend
from tomlm.frontend.request import PreparedRequest, RunningRequest
from tomlm.serve.protocol.bodies import ChatBody, GenerationBody
from tomlm.serve.protocol.errors import RequestError, error_body

Json = dict[str, Any]


class Choice(Protocol):
    """Writes one sample as entries of `choices`: by `chunks` for each delta, or by `whole` for all of them joined."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def chunks(self, delta: CompletionDelta) -> list[Json]: ...

    def whole(self, delta: CompletionDelta) -> Json: ...


class Exchange:
    """A completion or chat request, from its start to its response. It has a `Choice` for each sample of a prompt."""

    def __init__(
        self,
        frontend: Frontend,
        name: str,
        body: GenerationBody,
        prompts: Sequence[PreparedRequest],
        choices: Sequence[Choice],
    ) -> None:
        self.stream, self.model = body.stream, name
        self.completions: dict[int, Completion] = {}
        """The samples that have been read to their end, by index."""
        self._frontend, self._prompts, self._choices, self._n = frontend, prompts, choices, body.n
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._running: list[RunningRequest] = []
        self._inbox = collections.deque[tuple[int, CompletionDelta]]()
        self._ended: set[int] = set()
        self._head = {
            "id": f"{choices[0].ID_PREFIX}-{uuid.uuid4().hex}",
            "object": choices[0].CHUNK_OBJECT if self.stream else choices[0].OBJECT,
            "created": int(time.time()),
            "model": name,
        }
        self._said_once: Json = {}
        """What only the response, or a stream's first chunk, holds."""
        if isinstance(body, ChatBody) and body.return_token_ids:
            self._said_once["prompt_token_ids"] = list(self.prompt_ids)

    def start(self, wake: Callable[[], None], is_background: bool = False) -> None:
        """Submit the prompts. The engine's thread calls `wake` when a stream has chunks, or the response is ready."""
        try:
            with self._frontend.engine.together():
                for index, prepared in enumerate(self._prompts):
                    on_delta = functools.partial(self._receive, index * self._n, wake)
                    marked = _in_background(prepared) if is_background else prepared
                    self._running.append(self._frontend.submit(marked, on_delta))
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Cancel the samples that are still running."""
        running, self._running = self._running, []
        for request in running:
            request.cancel()

    @property
    def finished(self) -> bool:
        return len(self.completions) == len(self._choices)

    @property
    def backlog(self) -> int:
        """About how many tokens and log-probs wait to be written."""
        tokens = sum(len(delta.tokens) + len(delta.prompt or ()) for _, delta in self._inbox.copy())
        return tokens * (1 + (self._prompts[0].options.top_logprobs or 0))

    @property
    def prompt_ids(self) -> Sequence[int]:
        """The first prompt's tokens. A chat has only one."""
        return self._prompts[0].request.prompt_ids

    def chunks(self) -> list[Json]:
        """Write all that has arrived since the last call, or raise the error of a sample that failed."""
        head = self._head | {"usage": None} if self._include_usage else self._head
        chunks = [
            head | {"choices": [{"index": index} | entry]}
            for index, delta in self._read().items()
            for entry in self._choices[index].chunks(delta)
        ]
        if chunks and self._said_once:
            chunks[0] |= self._said_once
            self._said_once = {}
        if self.finished and self._include_usage:
            chunks.append(head | {"choices": [], "usage": self.usage()})
        return chunks

    def response(self) -> Json:
        choices = [
            {"index": index} | self._choices[index].whole(delta) for index, delta in sorted(self._read().items())
        ]
        return self._head | self._said_once | {"choices": choices, "usage": self.usage()}

    def failure(self, error: RequestError) -> list[Json]:
        """The chunks that end a stream that cannot go on."""
        return [error_body(error)]

    def usage(self) -> Json:
        firsts = [completion for index, completion in self.completions.items() if index % self._n == 0]
        prompt = sum(len(completion.prompt_ids) for completion in firsts)
        generated = sum(len(completion.token_ids) for completion in self.completions.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(completion.timings.cached_tokens for completion in firsts)},
        }

    def _receive(self, first_index: int, wake: Callable[[], None], delta: CompletionDelta) -> None:
        self._inbox.append((first_index + delta.sample, delta))
        if delta.completion:
            self._ended.add(first_index + delta.sample)
        if self.stream or delta.error or len(self._ended) == len(self._choices):
            wake()

    def _read(self) -> dict[int, CompletionDelta]:
        arrived = collections.defaultdict[int, list[CompletionDelta]](list)
        for _ in range(len(self._inbox)):
            index, delta = self._inbox.popleft()
            arrived[index].append(delta)
            if delta.error:
                raise delta.error
            if delta.completion and delta.completion.finish_reason == "cancelled":
                raise RequestError("The engine stopped before the request finished. Send it again.", status=503)
            if delta.completion:
                self.completions[index] = delta.completion
        return {index: _join(deltas) for index, deltas in arrived.items()}


def _in_background(prepared: PreparedRequest) -> PreparedRequest:
    return dataclasses.replace(prepared, request=dataclasses.replace(prepared.request, is_background=True))


def _join(deltas: list[CompletionDelta]) -> CompletionDelta:
    if len(deltas) == 1:
        return deltas[0]
    text, tokens = "".join(delta.text for delta in deltas), tuple(token for delta in deltas for token in delta.tokens)
    return dataclasses.replace(deltas[-1], text=text, tokens=tokens, prompt=deltas[0].prompt)
