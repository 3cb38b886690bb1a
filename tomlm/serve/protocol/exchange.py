"""One request while it runs: its deltas come in on the engine's thread, and leave as chunks or as one response."""

import collections
import dataclasses
import functools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from tomlm.chat.errors import RequestError
from tomlm.completion import Completion, Delta
from tomlm.serve.protocol.bodies import GenerationBody

if TYPE_CHECKING:
    from tomlm.generation import Generation, Prepared
    from tomlm.model import Model

Json = dict[str, Any]


class Choice(Protocol):
    """Writes one sample as entries of `choices`: by `chunks` for each delta, or by `whole` for all of them joined."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def chunks(self, delta: Delta) -> list[Json]: ...

    def whole(self, delta: Delta) -> Json: ...


class Exchange:
    """`choices` has `n` entries for each prompt."""

    def __init__(
        self, model: "Model", name: str, body: GenerationBody, prompts: Sequence["Prepared"], choices: Sequence[Choice]
    ) -> None:
        self.stream = body.stream
        self.completions: dict[int, Completion] = {}
        """The samples that have been read to their end, by index."""
        self._model, self._prompts, self._choices, self._n = model, prompts, choices, body.n
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._generations: list[Generation] = []
        self._inbox = collections.deque[tuple[int, Delta]]()
        self._ended: set[int] = set()
        self._head = {
            "id": f"{choices[0].ID_PREFIX}-{uuid.uuid4().hex}",
            "object": choices[0].CHUNK_OBJECT if self.stream else choices[0].OBJECT,
            "created": int(time.time()),
            "model": name,
        }

    def start(self, wake: Callable[[], None]) -> None:
        """`wake` is called on the engine's thread: for a stream when it has chunks, otherwise for the response."""
        try:
            with self._model.engine.together():
                for index, prepared in enumerate(self._prompts):
                    on_delta = functools.partial(self._receive, index * self._n, wake)
                    self._generations.append(self._model.submit(prepared, on_delta))
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Frees whatever still runs."""
        generations, self._generations = self._generations, []
        for generation in generations:
            generation.cancel()

    @property
    def finished(self) -> bool:
        return len(self.completions) == len(self._choices)

    def chunks(self) -> list[Json]:
        """All that has arrived since the last call. Raises the error of a sample that failed."""
        head = self._head | {"usage": None} if self._include_usage else self._head
        chunks = [
            head | {"choices": [{"index": index} | entry]}
            for index, delta in self._read().items()
            for entry in self._choices[index].chunks(delta)
        ]
        if self.finished and self._include_usage:
            chunks.append(head | {"choices": [], "usage": self.usage()})
        return chunks

    def response(self) -> Json:
        choices = [
            {"index": index} | self._choices[index].whole(delta) for index, delta in sorted(self._read().items())
        ]
        return self._head | {"choices": choices, "usage": self.usage()}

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

    def _receive(self, first_index: int, wake: Callable[[], None], delta: Delta) -> None:
        self._inbox.append((first_index + delta.sample, delta))
        if delta.completion:
            self._ended.add(first_index + delta.sample)
        if self.stream or delta.error or len(self._ended) == len(self._choices):
            wake()

    def _read(self) -> dict[int, Delta]:
        arrived = collections.defaultdict[int, list[Delta]](list)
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


def _join(deltas: list[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    text, tokens = "".join(delta.text for delta in deltas), tuple(token for delta in deltas for token in delta.tokens)
    return dataclasses.replace(deltas[-1], text=text, tokens=tokens, prompt=deltas[0].prompt)
