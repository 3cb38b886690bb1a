"""Split a reply into reasoning, content and tool calls as it arrives. How the text is cut never changes the result."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal

from tomlm.chat import literals
from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.patterns import Marker, Pattern
from tomlm.chat.scanner import Found, Reading, Scanner
from tomlm.chat.schemas import Schema, properties
from tomlm.chat.unquoted import Unquoted

Kind = Literal["reasoning", "content", "call", "arguments"]
_BRACE = Marker("{")


@dataclasses.dataclass(frozen=True)
class ReplyPiece:
    """A `call` piece holds the function's name, and the `arguments` pieces after it join into its JSON."""

    kind: Kind
    text: str


def gather(pieces: Iterable[ReplyPiece]) -> tuple[str, str, list[tuple[str, str]]]:
    """Join a whole reply's pieces into its reasoning, its content, and the name and arguments of each call."""
    texts = {"reasoning": "", "content": ""}
    calls: list[tuple[str, str]] = []
    for piece in pieces:
        if piece.kind == "call":
            calls.append((piece.text, ""))
        elif piece.kind == "arguments":
            name, arguments = calls[-1]
            calls[-1] = name, arguments + piece.text
        else:
            texts[piece.kind] += piece.text
    return texts["reasoning"], texts["content"], calls


class ReplyParser:
    """Parses one sample's reply. White space next to a marker is dropped, and a reply with none is left as it is.

    `tools` maps each offered function to the schema of its parameters. With none, calls are not looked for.
    A `constrained` reply follows a grammar, so the parser makes no allowance for a model's mistakes in it.
    """

    def __init__(
        self, form: ChatFormat, tools: Mapping[str, Schema], in_reasoning: bool = False, *, constrained: bool = False
    ) -> None:
        self._form, self._tools, self._constrained = form, tools, constrained
        self._calls = _by_opener(form.call_patterns if tools else ())
        self._lists = _by_opener(map(Pattern.parse, form.call_list if tools else ()))
        self._call_openers = list(self._lists or self._calls)
        self._frame = [marker for text in (*form.around_calls, form.between) if (marker := Marker(text))]
        self._text = Scanner()
        self._pieces: list[ReplyPiece] = []
        self._after_marker = False
        self._blanks = ""
        """The white space that was dropped before the last marker, in case that proves to be plain text."""
        self._answer: list[range] = []
        """The stretches of the reply that are its answer, with the white space at their ends."""
        self._has_result = False
        self._drafted: list[ReplyPiece] = []
        """The last calls that the reasoning wrote and then went on from."""
        self._held: list[ReplyPiece] | None = None
        self._reader = self._read(in_reasoning)

    def feed(self, text: str, *, last: bool = False) -> list[ReplyPiece]:
        """Take more of the reply, and return the pieces that are now certain."""
        self._text.pending += text
        self._text.ended = last
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def in_answer(self, position: int) -> bool | None:
        """Whether the character at this position of the reply is in its answer. None if more text must decide."""
        if any(position in stretch for stretch in self._answer):
            return True
        return False if position < self._text.position else None

    def _read(self, in_reasoning: bool) -> Reading[None]:
        form = self._form
        reasoning = _by_opener(map(Pattern.parse, form.reasoning))
        content = _by_opener(map(Pattern.parse, form.content))
        if in_reasoning:
            yield from self._reasoning(Pattern.parse(form.reasoning[0]).closer)
        elif reasoning and not content and (found := (yield from self._text.next_of(reasoning))):
            yield from self._reasoning(reasoning[found.marker].closer)
        # Where the answer is unmarked, a reasoning tag in the middle of it is only being talked about.
        openers = [*(reasoning if content else ()), *content, *self._call_openers]
        skipped = [*self._frame, *filter(None, map(Marker, form.skip))]

        while found := (yield from self._text_until([*openers, *skipped], "content")):
            if found.marker in reasoning:
                yield from self._reasoning(reasoning[found.marker].closer)
            elif found.marker in content:
                yield from self._text_until([content[found.marker].closer], "content")
            elif found.marker in self._call_openers:
                yield from self._calls_from(found)
        if not self._has_result:
            self._pieces += self._drafted

    def _reasoning(self, closer: Marker) -> Reading[None]:
        """Read reasoning. Calls at its very end are real: the model only forgot to close it first."""
        self._after_marker = True
        openers = [*self._call_openers, *filter(None, [Marker(self._form.around_calls[0])])]
        if self._constrained or not self._tools:
            openers = []
        found = yield from self._text_until([closer, *openers], "reasoning")
        while found and found.marker != closer:
            start = self._text.position - len(found.match[0]) - len(self._blanks)
            with self._holding() as pieces:
                while found and found.marker != closer:
                    if found.marker in self._call_openers:
                        yield from self._calls_from(found)
                    found = yield from self._text.next_of([closer, *self._call_openers, *self._frame])
            calls = [piece for piece in pieces if piece.kind in ("call", "arguments")]
            are_last = bool(found) or not self._text.pending.strip()
            if calls and are_last:
                self._release(calls)
            else:
                self._drafted = calls or self._drafted
                written = self._text.since(start)
                self._emit("reasoning", written.removesuffix(found.match[0]).rstrip() if found else written)
            self._after_marker = are_last
            if not found:
                found = yield from self._text_until([closer, *openers], "reasoning")

    def _calls_from(self, found: Found) -> Reading[None]:
        """Read the call, or the list of calls, that this marker opens."""
        if found.marker not in self._lists:
            yield from self._call(found)
            return
        closer, opening = self._lists[found.marker].closer, self._blanks + found.match[0]
        markers = [*self._calls, closer, *filter(None, [Marker(self._form.call_separator)])]
        is_list = False
        while item := (yield from self._text.next_of(markers)):
            is_list = True
            if item.marker == closer:
                break
            if item.marker in self._calls:
                yield from self._call(item)
        if not is_list:
            self._emit("content", opening)
        elif not item and closer.begun.match(self._text.pending.lstrip()):  # Its last token ended the reply.
            self._text.take(len(self._text.pending))
        self._after_marker = is_list

    def _call(self, found: Found) -> Reading[None]:
        pattern = self._calls[found.marker]
        if name := found.match.groupdict().get("name"):
            self._emit("call", name)
            if self._form.argument:
                yield from self._tagged_arguments(Pattern.parse(self._form.argument), self._tools.get(name, {}))
            elif self._form.notation:
                yield from self._listed_arguments(pattern.closer, self._form.notation.quote)
            else:
                yield from self._json_arguments(pattern.closer)
        else:
            yield from self._call_with_name_last(found, pattern.closer)
        self._after_marker = True

    def _call_with_name_last(self, opening: Found, closer: Marker) -> Reading[None]:
        start = self._text.position - len(opening.match[0])
        with self._holding() as arguments:
            if (yield from self._text.next_of([_BRACE])):
                yield from self._rest_of_object()
        if named := (yield from self._text.next_of([closer])):
            self._release([ReplyPiece("call", named.match["name"]), *arguments])
        else:
            self._emit("content", self._text.since(start))

    def _json_arguments(self, closer: Marker) -> Reading[None]:
        if (yield from self._text.next_of([_BRACE])):
            yield from self._rest_of_object()
            if closer:
                yield from self._text.until([closer])
            return
        ends = [closer] if closer else self._call_openers
        text, found = yield from self._text.until(ends)
        # Some models write the object as a JSON string, in which the closing marker may appear.
        while found and text.lstrip().startswith('"') and not literals.is_closed(text):
            closing = found.match[0]
            more, found = yield from self._text.until(ends)
            text += closing + more
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(inner := json.loads(text), str):
                text = inner.encode(errors="replace").decode()
        self._emit("arguments", text.strip() or ("{}" if found else ""))
        if found and not closer:
            yield from self._call(found)

    def _rest_of_object(self) -> Reading[None]:
        """Read to the end of a JSON object by counting braces, since the closing marker may also appear inside it."""
        text, depth, in_string, escaped = "{", 1, False, False
        while True:
            for index, character in enumerate(self._text.pending):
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
                    self._emit("arguments", text + self._text.take(index + 1))
                    return
            self._emit("arguments", text + self._text.take(len(self._text.pending)))
            if self._text.ended:
                return
            text = ""
            yield

    def _listed_arguments(self, closer: Marker, quote: str | None) -> Reading[None]:
        """Read arguments in the format's notation, and write them as one JSON object."""
        text, found = yield from self._text.until([closer])
        while found and not literals.is_closed(text, quote):
            closing = found.match[0]
            more, found = yield from self._text.until([closer])
            text += closing + more
        self._emit("arguments", literals.to_json("{" + text + ("}" if found else ""), quote))

    def _tagged_arguments(self, argument: Pattern, parameters: Schema) -> Reading[None]:
        """Read arguments that each have their own tags, and write them as one JSON object."""
        call = Pattern.parse(self._form.call[0])
        closers = [pattern.closer for pattern in self._calls.values()]
        known = properties(parameters)
        self._emit("arguments", "{")
        separator = ""
        while True:
            _, found = yield from self._text.until([argument.opener, *closers])
            if not found or found.marker in closers:
                break
            text, closed = yield from self._text.until([argument.closer])
            if not closed:
                if not (end := (call.unwrapped or call).closer.whole.search(text)):
                    return  # The reply was cut short, so the JSON stays open.
                text = text[: end.start()]
            for opening, body in self._split_unclosed(argument, found.match, text, known):
                value = self._typed(opening, argument.unpad(body), known.get(opening["name"]), parameters)
                self._emit("arguments", f"{separator}{json.dumps(opening['name'])}: {value}")
                separator = ", "
        self._emit("arguments", "}")
        if found and call.unwrapped and found.marker == call.unwrapped.closer:
            yield from self._text.next_of([Marker(call.closer.text.removeprefix(found.marker.text))])

    def _split_unclosed(
        self, argument: Pattern, opening: re.Match[str], text: str, known: Collection[str]
    ) -> Iterator[tuple[re.Match[str], str]]:
        """Yield each argument in a body. It holds several if the model began a line with one and closed none."""
        start = 0
        for inner in () if self._constrained else argument.opener.whole.finditer(text):
            if inner["name"] in known and inner["name"] != opening["name"] and text[: inner.start()].endswith("\n"):
                yield opening, text[start : inner.start() - 1]
                opening, start = inner, inner.end()
        yield opening, text[start:]

    @staticmethod
    def _typed(opening: re.Match[str], text: str, schema: Schema | None, parameters: Schema) -> str:
        match opening.groupdict().get("is_string"):
            case "true":
                schema = {"type": "string"}
            case "false":
                schema = {"type": ["array", "object"]}
        if schema is None:
            schema = parameters.get("additionalProperties")
        return Unquoted.of(schema, parameters).as_json(text)

    def _text_until(self, markers: Collection[Marker], kind: Kind) -> Reading[Found | None]:
        """Read past a marker. Text is passed on once it can be neither a marker nor the white space before one."""
        scanner = self._text
        while True:
            if self._after_marker:
                scanner.take_blanks()
                self._after_marker = not scanner.pending
            safe, found = scanner.find(markers)
            if kind == "content" and safe:
                self._note_answer(scanner.position, scanner.position + safe)
            text = scanner.pending[:safe]
            no_marker_follows = not found and (scanner.ended or not markers)
            self._emit(kind, scanner.take(len(text if no_marker_follows else text.rstrip())))
            if found:
                self._blanks = scanner.take(len(text) - len(text.rstrip()))
                scanner.take(len(found.match[0]))
                self._after_marker = True
            if found or scanner.ended:
                return found
            yield

    def _note_answer(self, start: int, stop: int) -> None:
        if self._answer and start <= self._answer[-1].stop:
            start = self._answer.pop().start
        self._answer.append(range(start, stop))

    @contextlib.contextmanager
    def _holding(self) -> Iterator[list[ReplyPiece]]:
        """Collect the pieces that are read meanwhile, instead of passing them on."""
        outer, self._held = self._held, []
        yield self._held
        self._held = outer

    def _release(self, pieces: Iterable[ReplyPiece]) -> None:
        for piece in pieces:
            self._emit(piece.kind, piece.text)

    def _emit(self, kind: Kind, text: str) -> None:
        if text and self._held is not None:
            self._held.append(ReplyPiece(kind, text))
        elif text:
            self._pieces.append(ReplyPiece(kind, text))
            self._has_result |= kind != "reasoning"


def _by_opener(patterns: Iterable[Pattern]) -> dict[Marker, Pattern]:
    return {pattern.opener: pattern for pattern in patterns}
