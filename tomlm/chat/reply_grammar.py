"""A Lark grammar for a whole reply in a chat format: it lets the model reason freely, and then holds it to a schema."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Mapping

from tomlm.chat.argument_grammar import ArgumentRules, UnenforceableError
from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.lark import LarkWriter, text_without
from tomlm.chat.patterns import SLOT, Pattern
from tomlm.chat.schemas import Schema, properties, rewrite, shape_only, without_labels
from tomlm.core.errors import TomlmError
from tomlm.runtime.request import Grammar
from tomlm.text.grammar import Grammars

logger = logging.getLogger(__name__)

MAX_SECONDS = 20
"""The time limit for finding out, tool by tool, how much of each schema can be enforced."""


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a request allows its reply to be."""

    tools: Mapping[str, Schema]
    strict: Collection[str]
    """The tools whose schemas must be enforced in full, or else refused."""
    must_call: bool
    parallel_calls: bool
    schema: Schema | None
    may_reason: bool
    in_reasoning: bool


def reply_grammar(
    form: ChatFormat, demand: Demand, grammars: Grammars, stop_ids: Collection[int]
) -> Callable[[], Grammar]:
    """Compile the grammar. A tool that is not strict is held to as much of its schema as can be enforced."""
    deadline = time.monotonic() + MAX_SECONDS

    def compiled(demand: Demand) -> Callable[[], Grammar]:
        try:
            return grammars.compile(lark=_ReplyRules(form, LarkWriter(form, grammars, stop_ids)).grammar(demand))
        except RecursionError:
            raise UnenforceableError("A tool's references are nested too deeply. Flatten it.", field="tools") from None

    def enforceable(name: str, schema: Schema) -> Schema:
        for attempt in (schema, rewrite(schema, shape_only)):
            if time.monotonic() > deadline:
                message = f"The tools' schemas took over {MAX_SECONDS} s to compile. Send fewer or simpler ones."
                raise UnenforceableError(message, field="tools")
            with contextlib.suppress(TomlmError):
                compiled(dataclasses.replace(demand, tools={name: attempt}, schema=None, must_call=True))
                return attempt
            logger.debug("The schema of the tool '%s' cannot be enforced in full.", name)
        return {"properties": {key: {} for key in properties(schema)}}

    try:
        tools = {name: rewrite(schema, without_labels) for name, schema in demand.tools.items()}
    except RecursionError:
        raise UnenforceableError("A tool's schema is nested too deeply. Flatten it.", field="tools") from None
    with contextlib.suppress(TomlmError):
        return compiled(dataclasses.replace(demand, tools=tools))
    tools = {name: schema if name in demand.strict else enforceable(name, schema) for name, schema in tools.items()}
    return compiled(dataclasses.replace(demand, tools=tools))


def _lead(text: str) -> str:
    """The literal text before the first slot."""
    return SLOT.split(text)[0]


class _ReplyRules:
    """Writes a reply's grammar. Each method returns the Lark expression for one part, and adds the rules it needs."""

    def __init__(self, form: ChatFormat, lark: LarkWriter) -> None:
        self._form, self._lark = form, lark
        self._between = self._gap(form.between)

    def grammar(self, demand: Demand) -> str:
        endings = [] if demand.must_call else [self._answer(demand)]
        if demand.tools:
            endings.append(self._calls(demand))
        return self._lark.grammar(f"{self._reasoning(demand)} ({' | '.join(endings)})")

    def _gap(self, text: str) -> str:
        return self._lark.literal(text) if text.strip() else r"/\s{1,2}/?"

    def _reasoning(self, demand: Demand) -> str:
        if not (demand.may_reason or demand.in_reasoning):
            return ""
        pattern = Pattern.parse(self._form.reasoning[0])
        rest = f"{self._lark.text_until(pattern.closer.text)} {self._between}"
        return rest if demand.in_reasoning else f"({self._lark.literal(pattern.opener.text)} {rest})?"

    def _answer(self, demand: Demand) -> str:
        form = self._form
        patterns = list(map(Pattern.parse, form.call_list)) or form.call_patterns
        openers = [_lead(pattern.opener.text) for pattern in patterns]
        if demand.schema is None:
            # Free text must not hold what the parser would take for a call.
            body = self._lark.terminal(text_without(openers), "TEXT")
        elif demand.tools and openers[0].startswith("{"):
            raise UnenforceableError(
                "This model writes tool calls as plain JSON, so it cannot take tools and response_format together. "
                "Give one, or set tool_choice to 'none'.",
                field="response_format",
            )
        else:
            body = self._lark.json(demand.schema)
        return self._lark.wrap(Pattern.parse(form.content[0]), body) if form.content else body

    def _calls(self, demand: Demand) -> str:
        form, lark, pattern = self._form, self._lark, Pattern.parse(self._form.call[0])
        lead = _lead(pattern.opener.text)
        after_lead = pattern.opener.text.removeprefix(lead)
        each_tool = [
            f"{lark.literal(after_lead.replace('{name}', name))} "
            + ArgumentRules(form, lark, schema, name in demand.strict).arguments()
            for name, schema in demand.tools.items()
        ]
        call = f"{lark.rule(' | '.join(each_tool))} {lark.literal(pattern.closer.text)}"
        before, after = form.call_frame
        if demand.must_call or demand.schema is not None or form.content:
            first = lark.literal(before + lead)
        else:
            leads = [lead, _lead(pattern.unwrapped.opener.text)] if form.argument and pattern.unwrapped else [lead]
            first = " | ".join(lark.text_then(before + each, "TEXT") for each in leads)
        more = f"({self._gap(form.call_separator)} {lark.literal(lead)} {call})*"
        return f"({first}) {call} {more if demand.parallel_calls and form.parallel_calls else ''} {lark.literal(after)}"
