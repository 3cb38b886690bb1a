"""The grammar of one tool's arguments: as a JSON object, in tags, or in a format's own notation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tomlm.chat.chat_format import ChatFormat, Notation
from tomlm.chat.lark import LarkWriter, quoted
from tomlm.chat.literals import write_pairs
from tomlm.chat.patterns import Pattern, fill
from tomlm.chat.schemas import Schema, branches, listed
from tomlm.chat.unquoted import Unquoted
from tomlm.core.errors import TomlmError
from tomlm.text.json_schema import CHECKED, resolve_reference

_STRING_RULES = ("pattern", "format", "minLength", "maxLength", "not", "if")
_OBJECT_RULES = ("$ref", "anyOf", "oneOf", "allOf", "enum", "const", "minProperties", "maxProperties", *CHECKED)
_NESTED_RULES = ("allOf", "oneOf", "prefixItems", "patternProperties", "minProperties", "maxProperties", *CHECKED)
_TYPES = ("string", "number", "boolean", "null", "array", "object")


class UnenforceableError(TomlmError):
    """No grammar in this chat format can hold a reply to what the request's `field` demands."""

    def __init__(self, message: str, *, field: Literal["tools", "response_format", "ignore_eos"]) -> None:
        super().__init__(message)
        self.field = field


class ArgumentRules:
    """Writes the Lark grammar of the arguments that `parameters` describes. Each method returns an expression."""

    def __init__(self, form: ChatFormat, lark: LarkWriter, parameters: Schema, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._form, self._lark, self._root = form, lark, parameters
        self._definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        self._named: dict[str, str] = {}
        """The rule for each `$ref`, and under "" the rule for any value."""

    def arguments(self) -> str:
        form, parameters = self._form, self._root
        whole = self._lark.json({"type": "object"} | dict(parameters), self._is_strict)  # This also checks the schema.
        if not form.argument and not form.notation:
            return whole
        _refuse(_OBJECT_RULES, parameters, "arguments one by one", "them as a whole. List them under properties")
        if form.notation:
            return self._pairs(parameters, form.notation)
        assert form.argument
        pattern, required = Pattern.parse(form.argument), listed(parameters.get("required"))
        return " ".join(
            f"({self._tagged(pattern, name, schema)}){'' if name in required else '?'}"
            for name, schema in _members(parameters).items()
        )

    def _tagged(self, pattern: Pattern, name: str, schema: Any) -> str:
        lark, admitted = self._lark, Unquoted.of(schema, self._root)
        as_string = lark.literal(fill(pattern.opener.text, name=name, is_string="true"))
        as_json = lark.literal(fill(pattern.opener.text, name=name, is_string="false"))
        closer = lark.literal(pattern.closer.text)
        if not (admitted.any_string or admitted.strings):
            return f"{as_json} {self._json(schema)} {closer}"
        for branch in branches(schema, self._root):
            _refuse(_STRING_RULES, branch, "strings unquoted", f"'{name}'. Remove it")
        if admitted.any_string:
            choices = [f"{as_string} {lark.text_until(pattern.closer.text)}"]
        else:
            choices = [f"{as_string} {quoted(text) if text else ''} {closer}" for text in admitted.strings]
        if as_json != as_string or not admitted.any_string:  # Otherwise any text covers the other values too.
            others = [*admitted.others, {"type": "null"}] if admitted.null else admitted.others
            choices += [f"{as_json} {self._json(other)} {closer}" for other in others]
        return " | ".join(choices)

    def _pairs(self, schema: Schema, notation: Notation) -> str:
        """An object's keys and values, in order, with a comma between those that are there."""
        members, required = _members(schema), listed(schema.get("required"))
        comma = quoted(notation.comma)
        # From the last key back: the pairs from here on, where one has been written already and where none has.
        after_some = after_none = ""
        may_be_empty = True
        for name in reversed(sorted(members) if notation.sort_keys else list(members)):
            pair = self._lark.rule(f"{quoted(name + notation.assign)} {self._value(members[name], notation)}")
            skipped = f" | {after_none}" if after_none and name not in required else ""
            after_none = self._lark.rule(f"{pair} {after_some}{skipped}")
            after_some = self._lark.rule(f"({comma} {pair}){'' if name in required else '?'} {after_some}")
            may_be_empty &= name not in required
        return f"{after_none}?" if after_none and may_be_empty else after_none

    def _value(self, schema: Any, notation: Notation) -> str:
        if notation.quote:
            return self._marked_value(schema if isinstance(schema, Mapping) else {}, notation, notation.quote)
        # Python reads JSON's values but for three words, which the model will rather spell as Python does.
        admitted = Unquoted.of(schema, self._root)
        words = ['"None"'] if admitted.null else []
        if any(other.get("type") == "boolean" for other in admitted.others):
            words += ['"True"', '"False"']
        return f"({' | '.join([self._json(schema), *words])})"

    def _marked_value(self, schema: Schema, notation: Notation, quote: str) -> str:
        """A value whose strings lie between two of `quote`, and whose keys are bare."""
        _refuse(_NESTED_RULES, schema, "values in a notation of its own", "them. Remove it")
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else listed(schema["enum"])
            written = [write_pairs({"": value}, notation).removeprefix(notation.assign) for value in values]
            choices = list(map(self._lark.literal, written))
        elif "anyOf" in schema:
            choices = [self._value(branch, notation) for branch in listed(schema["anyOf"])]
        elif "$ref" in schema:
            reference = str(schema["$ref"])
            choices = [self._recursive(reference, resolve_reference(reference, self._root), notation)]
        elif "type" in schema:
            choices = [self._of_type(kind, schema, notation, quote) for kind in listed(schema["type"])]
        elif "properties" in schema:
            choices = [self._of_type("object", schema, notation, quote)]
        else:
            choices = [self._recursive("", {"type": list(_TYPES)}, notation)]
        return f"({' | '.join(choices)})"

    def _recursive(self, key: str, schema: Any, notation: Notation) -> str:
        if key not in self._named:
            self._named[key] = self._lark.rule("")
            self._lark.redefine(self._named[key], self._value(schema, notation))
        return self._named[key]

    def _of_type(self, kind: Any, schema: Schema, notation: Notation, quote: str) -> str:
        if kind == "string":
            _refuse(_STRING_RULES, schema, "strings unescaped", "them. Remove it")
            return f"{self._lark.literal(quote)} {self._lark.text_until(quote)}"
        if kind == "array":
            item = self._lark.rule(self._value(schema.get("items"), notation))
            return f'"[" {_repeated(item, notation, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        if kind != "object":
            return self._json({**schema, "type": kind})
        if _members(schema) or schema.get("additionalProperties") is False:
            return f'"{{" {self._pairs(schema, notation)} "}}"'
        value = self._value(schema.get("additionalProperties"), notation)
        pair = self._lark.rule(f"/[A-Za-z0-9_.-]{{1,64}}/ {quoted(notation.assign)} {value}")
        return f'"{{" {_repeated(pair, notation, 0, None)} "}}"'

    def _json(self, schema: Any) -> str:
        return self._lark.json({**self._definitions, **schema} if isinstance(schema, Mapping) else {}, self._is_strict)


def _members(schema: Schema) -> dict[str, Any]:
    """An object's properties, with any that are required and not described."""
    described = schema.get("properties")
    members = dict(described) if isinstance(described, Mapping) else {}
    return members | {name: {} for name in map(str, listed(schema.get("required"))) if name not in members}


def _repeated(item: str, notation: Notation, least: Any, most: Any) -> str:
    if not isinstance(least, int) or not isinstance(most, int | None):
        raise UnenforceableError(
            f"minItems and maxItems must be integers, not {json.dumps([least, most])}.", field="tools"
        )
    if most == 0:
        return ""
    more = f"({quoted(notation.comma)} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    items = item if most == 1 else f"{item} {more}"
    return items if least else f"({items})?"


def _refuse(rules: Sequence[str], schema: Schema, manner: str, target: str) -> None:
    if found := [rule for rule in rules if rule in schema]:
        raise UnenforceableError(
            f"This model writes {manner}, so '{found[0]}' cannot be enforced on {target}, or set strict to false.",
            field="tools",
        )
