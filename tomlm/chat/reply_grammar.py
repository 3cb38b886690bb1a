"""A Lark grammar for a whole reply in a chat format: it lets the model reason freely, and then holds it to a schema."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Literal

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.parser import Schema
from tomlm.chat.patterns import Pattern
from tomlm.chat.unquoted import Unquoted
from tomlm.core.errors import TomlmError
from tomlm.text.grammar import Grammars

_ANY = "/(?s:.*)/"
_STRING_RULES = re.compile(r'"(pattern|format|minLength|maxLength|const)":')
_OBJECT_RULES = ("$ref", "anyOf", "oneOf", "allOf", "enum", "const", "minProperties", "maxProperties")


class UnenforceableError(TomlmError):
    """No grammar in this chat format can hold a reply to what the request's `field` demands."""

    def __init__(self, message: str, *, field: Literal["tools", "response_format"]) -> None:
        super().__init__(message)
        self.field = field


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a request allows its reply to be."""

    tools: Mapping[str, Schema]
    must_call: bool
    parallel_calls: bool
    schema: Schema | None
    may_reason: bool
    in_reasoning: bool


def reply_grammar(form: ChatFormat, demand: Demand, grammars: Grammars, stop_ids: Collection[int]) -> str:
    return _Writer(form, grammars, stop_ids).grammar(demand)


def _however_spaced(text: str) -> str:
    """A Lark regular expression for this text with any white space between its characters."""
    characters = "".join(text.split())
    return r"\s*".join(map(re.escape, characters)).replace("/", r"\/")


class _Writer:
    """Each method returns the Lark expression for one part of a reply, and adds the rules that it refers to."""

    def __init__(self, form: ChatFormat, grammars: Grammars, stop_ids: Collection[int]) -> None:
        self._form, self._grammars, self._stop_ids = form, grammars, stop_ids
        self._rules: list[str] = []
        written = json.dumps(form.model_dump(), ensure_ascii=False)
        self._special = {text: token for text, token in grammars.special_tokens.items() if text in written}
        self._between = self._literal(form.between) if form.between.strip() else r"/\s{1,2}/?"

    def grammar(self, demand: Demand) -> str:
        endings = [] if demand.must_call else [self._answer(demand)]
        if demand.tools:
            endings.append(self._calls(demand))
        start = f"start: {self._reasoning(demand)} ({' | '.join(endings)})"
        return "\n".join([start, *self._rules])

    def _reasoning(self, demand: Demand) -> str:
        if not (demand.may_reason or demand.in_reasoning):
            return ""
        pattern = Pattern.parse(self._form.reasoning[0])
        rest = f"{self._text_until(pattern.closer.text)} {self._between}"
        return rest if demand.in_reasoning else f"({self._literal(pattern.opener.text)} {rest})?"

    def _answer(self, demand: Demand) -> str:
        openers = [Pattern.parse(call).opener.text.partition("{name}")[0] for call in self._form.call]
        if demand.schema is None:
            # Free text must not hold what the parser would take for a call.
            any_opener = "|".join(map(_however_spaced, openers))
            self._rules.append(f"TEXT: {_ANY} & ~/(?s:.*)({any_opener})(?s:.*)/")
            body = "TEXT"
        elif demand.tools and openers[0].startswith("{"):
            raise UnenforceableError(
                "This model writes tool calls as plain JSON, so it cannot take tools and response_format together. "
                "Give one, or set tool_choice to 'none'.",
                field="response_format",
            )
        else:
            body = self._json(demand.schema)
        return self._wrap(Pattern.parse(self._form.content[0]), body) if self._form.content else body

    def _calls(self, demand: Demand) -> str:
        form, pattern = self._form, Pattern.parse(self._form.call[0])
        each_tool = [self._wrap(pattern, self._arguments(schema), name) for name, schema in demand.tools.items()]
        call = self._rule(" | ".join(each_tool))
        calls = f"{call} ({self._between} {call})*" if demand.parallel_calls and form.parallel_calls else call
        preamble = "TEXT?" if not demand.must_call and demand.schema is None and not form.content else ""
        before, after = map(self._literal, form.around_calls)
        return f"{preamble} {before} {calls} {after}"

    def _arguments(self, schema: Schema) -> str:
        whole = self._grammars.lark_json({"type": "object"} | dict(schema))
        if not self._form.argument:
            return self._rule(whole)
        if rules := [rule for rule in _OBJECT_RULES if rule in schema]:
            raise UnenforceableError(
                f"This model writes arguments one by one, so '{rules[0]}' cannot be enforced on them as a whole. "
                "List them under properties.",
                field="tools",
            )
        pattern, required = Pattern.parse(self._form.argument), schema.get("required", ())
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        return " ".join(
            f"({self._argument(pattern, name, value, shared)}){'' if name in required else '?'}"
            for name, value in schema.get("properties", {}).items()
        )

    def _argument(self, pattern: Pattern, name: str, schema: Schema, shared: Schema) -> str:
        admitted = Unquoted.of(schema)
        if not (admitted.any_string or admitted.strings):
            return self._wrap(pattern, self._json({**shared, **schema} if isinstance(schema, Mapping) else {}), name)
        if rule := _STRING_RULES.search(json.dumps(schema)):
            raise UnenforceableError(
                f"This model writes strings unquoted, so '{rule[1]}' cannot be enforced on '{name}'. Remove it.",
                field="tools",
            )
        if not admitted.any_string:
            texts = (*admitted.strings, "null") if admitted.null else admitted.strings
            return " | ".join(self._wrap(pattern, json.dumps(text, ensure_ascii=False), name) for text in texts)
        return f"{self._literal(pattern.opener.text.replace('{name}', name))} {self._text_until(pattern.closer.text)}"

    def _json(self, schema: Schema) -> str:
        return self._rule(self._grammars.lark_json(schema))

    def _wrap(self, pattern: Pattern, body: str, name: str = "") -> str:
        opener = pattern.opener.text.replace("{name}", name).replace("{any}", "")
        return f"{self._literal(opener)} {body} {self._literal(pattern.closer.text)}"

    def _text_until(self, closer: str) -> str:
        """Any text and then `closer`. Text cannot run past a special token, but must be told to stop at plain text."""
        if any(text in closer for text in self._special):
            return f"{_ANY} {self._literal(closer.lstrip())}"
        return self._rule(f"{_ANY} {self._literal(closer)}", "[lazy]")

    def _literal(self, text: str) -> str:
        """Exactly this text, with its special tokens by id. A stop id is left out, since one ends every reply."""
        any_special = "|".join(map(re.escape, self._special))
        pieces = re.split(f"({any_special})", text) if self._special else [text]
        terms = []
        for piece in filter(None, pieces):
            if piece not in self._special:
                terms.append(json.dumps(piece, ensure_ascii=False))
            elif self._special[piece] not in self._stop_ids:
                terms.append(f"<[{self._special[piece]}]>")
        return " ".join(terms)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
