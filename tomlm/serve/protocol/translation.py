"""What the Responses and Messages APIs share. Each turns its body into a chat's, and that chat's reply into its own."""

import abc
import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

from pydantic import BeforeValidator, Field

from tomlm.completion import Completion
from tomlm.serve.protocol.bodies import Body
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Exchange, Json

OpenChat = Callable[[Json], Exchange]
"""A function that checks and tokenises the body of a chat completion."""

BlockKind = Literal["reasoning", "text", "call"]


class TranslatedBody(Body):
    """The fields that go to the chat under the same name. Their bounds are checked there."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def shared_fields(self) -> Json:
        return self.model_dump(include=set(TranslatedBody.model_fields))


def of_type(what: str, supported: Collection[str], default: str | None = None) -> BeforeValidator:
    """A check that refuses an object by the name of its `type`, before any of its other fields can be blamed."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kind = value.get("type") or default
        if not isinstance(kind, str) or kind not in supported:
            raise ValueError(f"{what} of type {kind!r:.80} is not supported. Use {', '.join(map(repr, supported))}")
        return value | {"type": kind}

    return BeforeValidator(check)


def text_as(wrap: Callable[[str], Json]) -> BeforeValidator:
    """Let a plain string stand for a list of the one object that `wrap` makes of it."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


@contextlib.contextmanager
def blaming(names: Mapping[str, str]) -> Iterator[None]:
    """Make a chat's refusal name the field that the client sent. `names` maps the chat's name to the client's."""
    try:
        yield
    except RequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        message = re.sub(rf"\b{error.param}\b", name, str(error))
        raise RequestError(message, param=name, status=error.status, code=error.code) from None


@dataclasses.dataclass
class ReplyBlock:
    """An unbroken stretch of a reply: reasoning, text, or one call with its arguments as the text."""

    kind: BlockKind
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class TranslatedExchange(abc.ABC):
    """A chat's exchange, read as a run of blocks. A subclass writes the events of its API, and the whole response."""

    def __init__(self, chat: Exchange) -> None:
        self.stream = chat.stream
        self._chat = chat
        self._blocks: list[ReplyBlock] = []
        self._events: list[Json] = []
        self._begun = False

    def start(self, wake: Callable[[], None], is_background: bool = False) -> None:
        self._chat.start(wake, is_background)

    def cancel(self) -> None:
        self._chat.cancel()

    @property
    def finished(self) -> bool:
        return self._chat.finished

    @property
    def completions(self) -> dict[int, Completion]:
        return self._chat.completions

    def usage(self) -> Json:
        return self._chat.usage()

    def chunks(self) -> list[Json]:
        self._begin_once()
        for chunk in self._chat.chunks():
            for choice in chunk["choices"]:
                self._read(choice["delta"], choice)
        return self._take_events()

    def response(self) -> Json:
        (choice,) = self._chat.response()["choices"]
        self._read(choice["message"], choice)
        return self._whole()

    def failure(self, error: RequestError) -> list[Json]:
        self._begin_once()
        self._fail(error)
        return self._take_events()

    def _begin_once(self) -> None:
        if not self._begun:
            self._begun = True
            self._begin()

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _read(self, message: Json, choice: Json) -> None:
        """Take in a chat's message, or a delta of one."""
        calls = list(message.get("tool_calls") or ())
        if calls and "id" not in calls[0]:  # It goes on with the open call, so it came before any text.
            self._add("call", calls.pop(0)["function"]["arguments"])
        self._add("reasoning", message.get("reasoning_content"))
        self._add("text", message.get("content"))
        for call in calls:
            self._next_block("call", call["function"]["name"], call["id"])
            self._add("call", call["function"]["arguments"])
        if choice["finish_reason"]:
            self._end(choice["finish_reason"], choice.get("stop_reason"))

    def _add(self, kind: BlockKind, text: str | None) -> None:
        if not text:
            return
        if not self._blocks or self._blocks[-1].kind != kind:
            self._next_block(kind)
        self._blocks[-1].pieces.append(text)
        self._extend(self._blocks[-1], text)

    def _next_block(self, kind: BlockKind, name: str = "", call_id: str = "") -> None:
        if self._blocks:
            self._close(self._blocks[-1])
        self._blocks.append(ReplyBlock(kind, len(self._blocks), name, call_id))
        self._open(self._blocks[-1])

    @abc.abstractmethod
    def _begin(self) -> None:
        """Write the events that open a stream."""

    @abc.abstractmethod
    def _open(self, block: ReplyBlock) -> None: ...

    @abc.abstractmethod
    def _extend(self, block: ReplyBlock, text: str) -> None: ...

    @abc.abstractmethod
    def _close(self, block: ReplyBlock) -> None: ...

    @abc.abstractmethod
    def _end(self, finish_reason: str, stop_string: str | None) -> None:
        """Close the last block, if there is one, and write the events that end a stream."""

    @abc.abstractmethod
    def _fail(self, error: RequestError) -> None:
        """Write the events that end a stream that cannot go on."""

    @abc.abstractmethod
    def _whole(self) -> Json: ...
