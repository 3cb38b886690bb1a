"""Split a reply into reasoning, content and tool calls as it arrives. How the text is cut never changes the result."""

import dataclasses
import json
import re
from collections.abc import Collection, Generator, Mapping
from typing import Any, Literal, TypeVar

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.patterns import Marker, Pattern
from tomlm.chat.unquoted import Unquoted

Kind = Literal["reasoning", "content", "call", "arguments"]
Schema = Mapping[str, Any]
T = TypeVar("T")
Reading = Generator[None, None, T]
"""A step of the parser, which yields whenever it needs more text."""


@dataclasses.dataclass(frozen=True)
class ReplyPiece:
    """A `call` piece holds the function's name, and the `arguments` pieces after it join into its JSON."""

    kind: Kind
    text: str


class ReplyParser:
    """Parses one sample's reply. White space next to a marker is dropped, and a reply with none is left as it is.

    `tools` maps each offered function to the schema of its parameters. With none, calls are not looked for.
    """

    def __init__(self, form: ChatFormat, tools: Mapping[str, Schema], in_reasoning: bool = False) -> None:
        self._form, self._tools = form, tools
        self._pending = ""
        """Text that has arrived and is not yet part of a piece."""
        self._pieces: list[ReplyPiece] = []
        self._ended = False
        self._after_marker = in_reasoning
        self._reader = self._read(in_reasoning)

    def feed(self, text: str, *, last: bool = False) -> list[ReplyPiece]:
        """Take more of the reply, and return the pieces that are now certain."""
        self._pending += text
        self._ended = last
        next(self._reader)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read(self, in_reasoning: bool) -> Reading[None]:
        form = self._form
        reasoning = [Pattern.parse(pattern) for pattern in form.reasoning]
        sections: dict[Marker, tuple[Kind, Marker]] = {}
        if in_reasoning:
            yield from self._text_until([reasoning[0].closer], "reasoning")
        if form.content:
            sections |= {pattern.opener: ("reasoning", pattern.closer) for pattern in reasoning}
        elif not in_reasoning:
            # Where the answer is unmarked, a reasoning tag in the middle of it is only being talked about.
            for pattern in reasoning:
                if (yield from self._begins_with(pattern.opener)):
                    yield from self._text_until([pattern.closer], "reasoning")
                    break
        sections |= {pattern.opener: ("content", pattern.closer) for pattern in map(Pattern.parse, form.content)}
        if self._tools:
            sections |= {pattern.opener: ("call", pattern.closer) for pattern in map(Pattern.parse, form.call)}
        skipped = [Marker(text) for text in (*form.skip, *form.around_calls, form.between) if text.strip()]

        while True:
            marker, found = yield from self._text_until([*sections, *skipped], "content")
            match sections.get(marker):
                case "call", closer:
                    yield from self._call(found["name"], closer)
                case kind, closer:
                    yield from self._text_until([closer], kind)

    def _call(self, name: str, closer: Marker) -> Reading[None]:
        self._pieces.append(ReplyPiece("call", name))
        if self._form.argument:
            yield from self._tagged_arguments(Pattern.parse(self._form.argument), self._tools.get(name, {}), closer)
        elif (yield from self._begins_with(Marker("{"))):
            yield from self._rest_of_object()
            yield from self._raw_until([closer])
        else:
            yield from self._text_until([closer], "arguments")
        self._after_marker = True

    def _rest_of_object(self) -> Reading[None]:
        """Read to the end of a JSON object by counting braces, since the closing marker may also appear inside it."""
        text, depth, in_string, escaped = "{", 1, False, False
        while True:
            for index, character in enumerate(self._pending):
                if escaped:
                    escaped = False
                elif character == '"':
                    in_string = not in_string
                elif in_string:
                    escaped = character == "\\"
                elif character == "{":
                    depth += 1
                elif character == "}":
                    depth -= 1
                if depth == 0:
                    self._emit("arguments", text + self._take(index + 1))
                    return
            self._emit("arguments", text + self._take(len(self._pending)))
            text = ""
            yield

    def _tagged_arguments(self, argument: Pattern, schema: Schema, closer: Marker) -> Reading[None]:
        """Read arguments that each have their own tags, and write them as one JSON object."""
        self._emit("arguments", "{")
        separator = ""
        while True:
            _, marker, match = yield from self._raw_until([argument.opener, closer])
            if marker == closer:
                self._emit("arguments", "}")
                return
            text, _, _ = yield from self._raw_until([argument.closer])
            value = Unquoted.of(schema.get("properties", {}).get(match["name"])).as_json(argument.unpad(text))
            self._emit("arguments", f"{separator}{json.dumps(match['name'])}: {value}")
            separator = ", "

    def _begins_with(self, marker: Marker) -> Reading[bool]:
        """Read past this marker if it comes next, and say whether it did."""
        while True:
            text = self._pending.lstrip()
            if match := marker.whole.match(text):
                self._pending, self._after_marker = text[match.end() :], True
                return True
            if self._ended or (text and not marker.begun.match(text)):
                return False
            yield

    def _text_until(self, markers: Collection[Marker], kind: Kind) -> Reading[tuple[Marker, re.Match[str]]]:
        """Read up to a marker. Text is passed on once it can be neither a marker nor the white space before one."""
        while True:
            if self._after_marker:
                self._pending = self._pending.lstrip()
                self._after_marker = not self._pending
            safe, found = self._find(markers)
            text = self._pending[:safe]
            is_the_end = self._ended and not found
            self._emit(kind, self._take(len(text if is_the_end else text.rstrip())))
            if found:
                _, match = found
                self._pending = match.string[match.end() :]
                self._after_marker = True
                return found
            yield

    def _raw_until(self, markers: Collection[Marker]) -> Reading[tuple[str, Marker, re.Match[str]]]:
        """Read up to a marker, and return the text as it is instead of passing it on."""
        text = ""
        while True:
            safe, found = self._find(markers)
            text += self._take(safe)
            if found:
                marker, match = found
                self._take(len(match.group()))
                return text, marker, match
            yield

    def _find(self, markers: Collection[Marker]) -> tuple[int, tuple[Marker, re.Match[str]] | None]:
        """How much of the pending text is surely no marker, and the marker that follows it, if that is whole."""
        text = self._pending
        whole = [(marker, match) for marker in markers if (match := marker.whole.search(text))]
        begun = [match.start() for marker in markers if not self._ended and (match := marker.begun.search(text))]
        safe = min(begun, default=len(text))
        if whole:
            marker, match = min(whole, key=lambda found: found[1].span())
            if match.start() <= safe:
                return match.start(), (marker, match)
        return safe, None

    def _take(self, count: int) -> str:
        text, self._pending = self._pending[:count], self._pending[count:]
        return text

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(ReplyPiece(kind, text))
