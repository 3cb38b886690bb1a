"""Write calls and tools in a chat format's own patterns, for a template that has no place for them."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.literals import dumps, write_pairs
from tomlm.chat.patterns import Pattern


@dataclasses.dataclass(frozen=True)
class PastCall:
    """A call in an earlier message. `index` counts the calls of the whole conversation."""

    id: str
    index: int
    name: str
    arguments: Mapping[str, Any]
    text: str
    """The arguments as they were sent, which need not be valid JSON."""

    @property
    def slots(self) -> dict[str, str]:
        is_short = re.fullmatch(r"[A-Za-z0-9]{9}", self.id)
        short_id = self.id if is_short else hashlib.sha256(self.id.encode(errors="replace")).hexdigest()[:9]
        return {"name": self.name, "id": short_id, "index": str(self.index)}


def write_calls(form: ChatFormat, calls: Sequence[PastCall]) -> str:
    pattern = Pattern.parse(form.call[0])
    before, after = form.call_frame
    written = [pattern.write(_arguments(form, call), **call.slots) for call in calls]
    return before + form.call_separator.join(written) + after


def write_menu(form: ChatFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """The text for a system message that lists functions and shows how to call one."""
    listed = "\n".join(
        dumps({key: value for key, value in function.items() if key != "strict"}) for function in functions
    )
    example = PastCall("", 0, "FUNCTION", {"ARGUMENT": "VALUE"}, '{"ARGUMENT": VALUE}')
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{write_calls(form, [example])}"


def _arguments(form: ChatFormat, call: PastCall) -> str:
    if form.notation:
        return write_pairs(call.arguments, form.notation)
    if not form.argument:
        return call.text
    pattern, written = Pattern.parse(form.argument), []
    for name, value in call.arguments.items():
        is_string = isinstance(value, str)
        text = value if is_string else dumps(value)
        written.append(pattern.write(text, name=name, is_string=json.dumps(is_string)))
    return "".join(written)
