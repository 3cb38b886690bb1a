"""Find out what a chat template can show, by rendering small conversations and looking for their words."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.literals import object_or_none
from tomlm.chat.parser import ReplyParser, gather
from tomlm.chat.patterns import fill
from tomlm.chat.writing import PastCall, write_calls
from tomlm.core.errors import TomlmError
from tomlm.text.template import ChatTemplate, Message, TemplateLimitError

_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
    },
    "required": ["city", "days"],
}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "Forecast", "parameters": _PARAMETERS}}
_ARGUMENTS = ({"city": "Qarth", "days": 2}, {"city": "Zembla", "days": 3})
_CALLS = [PastCall(f"probecal{n}", n, "probe_tool", each, json.dumps(each)) for n, each in enumerate(_ARGUMENTS)]
_QUESTION = {"role": "user", "content": "ProbeQuestion"}
_ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
_WORD = "ProbeWord"


@dataclasses.dataclass(frozen=True)
class CallForm:
    """One way to hand an earlier call to a template."""

    as_string: bool
    null_content: bool
    id: str | None

    def call_id(self, call: PastCall) -> str:
        return call.id if self.id is None else fill(self.id, **call.slots)

    def fields(self, calls: Sequence[PastCall], content: Any) -> dict[str, Any]:
        """The `content` and `tool_calls` of an assistant message."""
        written = [
            {
                "id": self.call_id(call),
                "type": "function",
                "function": {"name": call.name, "arguments": call.text if self.as_string else call.arguments},
            }
            for call in calls
        ]
        return {"content": content or (None if self.null_content else ""), "tool_calls": written}


class TemplateProbe:
    """Asks questions of a template, either with tools on offer or without. Each render is made once, when needed.

    A template that cannot show even one user message, as some can't without arguments of their own, is taken at its
    word: it shows whatever it mentions.
    """

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if with_tools else None
        self.source = template.tool_source if with_tools else template.source
        self._rendered: dict[str, str] = {}
        self._call_forms: dict[ChatFormat, CallForm | None] = {}
        self._past_limits = False

    @functools.cached_property
    def needs_parts(self) -> bool:
        """Whether the template takes content only as a list of parts."""
        asked = _QUESTION["content"]
        return asked not in self._render_as_is([_QUESTION]) and asked in self._render_as_is(as_parts([_QUESTION]))

    @property
    def prompt(self) -> str:
        return self._render([_QUESTION])

    @property
    def lists_tools(self) -> bool:
        if self._is_readable:
            return "probe_tool" in self.prompt
        # A template that works without tools has failed because of them.
        return "tools" in self.source and _QUESTION["content"] not in self._render_as_is([_QUESTION], tools=False)

    def shows_first(self, role: str, *, user_is_last: bool = True) -> bool:
        """Some templates put the first message beside the last, and only if that is the user's."""
        rest = [_QUESTION] if user_is_last else [_QUESTION, _ANSWER]
        return self._shows([{"role": role, "content": _WORD}, *rest], _WORD)

    def shows_alone(self, role: str) -> bool:
        return self._shows([{"role": role, "content": _WORD}], _WORD)

    def shows_twice(self, role: str) -> bool:
        """Whether a message of the user's, or of the assistant's, is shown when another in its role follows."""
        first = {"role": role, "content": _WORD}
        return self._shows([first, _QUESTION] if role == "user" else [_QUESTION, first, _ANSWER, _QUESTION], _WORD)

    def shows_later(self, role: str) -> bool:
        """Whether a later message in this role is shown, and not in the place of an earlier system message."""
        opening = [{"role": "system", "content": "ProbeRule"}] if self.shows_first("system") else []
        messages = [*opening, _QUESTION, _ANSWER, {"role": role, "content": _WORD}, _QUESTION]
        return self._shows(messages, _WORD) and (not opening or self._shows(messages, "ProbeRule"))

    def drops(self, role: str) -> bool:
        """Whether a message in this role is left out with no complaint."""
        text = self._render([_QUESTION, _ANSWER, {"role": role, "content": _WORD}])
        return _ANSWER["content"] in text and _WORD not in text

    def shows_results(self, way: CallForm | None) -> bool:
        """Whether tools' results are shown, after calls that are handed over in this way, or after plain text."""
        # A template that knows nothing of tools may print any role, but its model has never seen this one.
        if way is None and not re.search(r"tools|['\"]tool['\"]", self.source):
            return False
        return self._shows(self._up_to_result(way), _WORD)

    def shows_user_after_result(self, way: CallForm | None) -> bool:
        return self._shows([*self._up_to_result(way), {"role": "user", "content": "ProbeAside"}], "ProbeAside")

    def shows_two_calls(self, way: CallForm) -> bool:
        return self._shows([_QUESTION, self._turn(way, 2)], "Zembla")

    def shows_calls_beside_content(self, way: CallForm) -> bool:
        return self._shows([_QUESTION, self._turn(way, 1, _WORD)], "Qarth")

    def call_form(self, form: ChatFormat) -> CallForm | None:
        """The way in which the template takes calls, if it shows them at all. One that `form` reads back is best."""
        if form not in self._call_forms:
            strings = form.history.arguments == "string"
            nulls = form.history.null_content
            ways = [
                CallForm(as_string, null_content, form.history.call_id)
                for as_string in (strings, not strings)
                for null_content in (nulls, not nulls)
            ]
            if self._is_readable:
                shown = [way for way in ways if "Qarth" in self._reply(way)]
            else:
                shown = ways if "tool_calls" in self.source else []
            read_back = (way for way in shown if self._reads_back(form, way))
            self._call_forms[form] = next(read_back, shown[0] if shown else None)
        return self._call_forms[form]

    def renders_calls(self, form: ChatFormat) -> bool:
        return self._is_readable and self.call_form(form) is not None

    def is_read_by(self, form: ChatFormat) -> bool:
        """Whether a call that the template renders comes back whole through this format, with no markup left over."""
        way = self.call_form(form)
        return way is not None and self._reads_back(form, way)

    def is_written_by(self, form: ChatFormat) -> bool:
        """Whether the format writes a call exactly as the template does, to the last blank."""
        way = self.call_form(form)
        return way is not None and write_calls(form, _CALLS[:1]) in self._reply(way)

    def _reads_back(self, form: ChatFormat, way: CallForm) -> bool:
        pieces = ReplyParser(form, {"probe_tool": _PARAMETERS}, constrained=True).feed(self._reply(way), last=True)
        _, _, calls = gather(pieces)
        if [(name, object_or_none(arguments)) for name, arguments in calls] != [("probe_tool", _ARGUMENTS[0])]:
            return False
        # All that may come before the call is what comes between any question and its answer.
        _, before_call, _ = gather(pieces[: [piece.kind for piece in pieces].index("call")])
        plain_turn = _after_question(self._render([_QUESTION, _ANSWER], prompted=False)) + _after_question(self.prompt)
        return _words(before_call) <= _words(plain_turn)

    def _reply(self, way: CallForm) -> str:
        return _after_question(self._render([_QUESTION, self._turn(way, 1)], prompted=False))

    def _up_to_result(self, way: CallForm | None) -> list[Message]:
        result = {"role": "tool", "tool_call_id": way.call_id(_CALLS[0]) if way else _CALLS[0].id, "content": _WORD}
        return [_QUESTION, self._turn(way, 1) if way else _ANSWER, result]

    def _turn(self, way: CallForm, calls: int, content: str = "") -> Message:
        return {"role": "assistant"} | way.fields(_CALLS[:calls], content)

    @property
    def _is_readable(self) -> bool:
        return _QUESTION["content"] in self.prompt

    def _shows(self, messages: Sequence[Message], word: str) -> bool:
        return not self._is_readable or word in self._render(messages, prompted=False)

    def _render(self, messages: Sequence[Message], prompted: bool = True) -> str:
        return self._render_as_is(as_parts(messages) if self.needs_parts else messages, prompted)

    def _render_as_is(self, messages: Sequence[Message], prompted: bool = True, tools: bool = True) -> str:
        """The text, or none if the template fails."""
        key = json.dumps([messages, prompted, tools])
        if key not in self._rendered and not self._past_limits:
            try:
                self._rendered[key] = self._template.render(messages, self._tools if tools else None, prompted)
            except TemplateLimitError:
                self._past_limits = True  # Each further try would take seconds.
            except TomlmError:
                self._rendered[key] = ""
        return self._rendered.get(key, "")


def as_parts(messages: Sequence[Message]) -> list[Message]:
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _after_question(text: str) -> str:
    return text.rpartition(_QUESTION["content"])[2]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+|\S", text))
