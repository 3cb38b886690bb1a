"""Read a JSON Schema as fields, and each field as questions that have exactly one answer."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import pydantic

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.options.decide import Choice
from tomlm.text.json_schema import is_annotation, resolve_reference

Schema = type[pydantic.BaseModel] | Mapping[str, Any]

SELECTED = 0
"""The index of the answer True, by which a multi-select field holds a choice."""

MAX_CHOICES = 255
MAX_FIELDS = 256
MAX_NESTING = 8
MAX_SUBSCHEMAS = 4 * MAX_CHOICES

_CHOICES_OF_TYPE: dict[Any, tuple[Choice, ...]] = {"boolean": (True, False), "null": (None,)}
_KINDS = "A field must be a boolean, an enum, or an array of an enum's values; generate others with json_schema."


@dataclasses.dataclass(frozen=True)
class Question:
    """Something that the model is asked, with the answers that it may give."""

    field: str
    answers: tuple[Choice, ...]
    member: str | None = None
    """A multi-select field asks of each of its choices whether it is selected."""


Answers = Mapping[Question, int]
"""The index of the answer that each question was given."""


@dataclasses.dataclass(frozen=True)
class Field:
    """One property of the schema."""

    name: str
    description: str
    choices: tuple[Choice, ...]
    notes: tuple[str, ...]
    """Each choice's own description, or nothing."""
    count: range | None = None
    """How many choices a multi-select field may hold. It is None for any other field."""

    @property
    def questions(self) -> list[Question]:
        if self.count is None:
            return [Question(self.name, self.choices)]
        return [Question(self.name, (True, False), label(choice)) for choice in self.choices]

    def index(self, value: object) -> int:
        for index, choice in enumerate(self.choices):
            if choice == value and isinstance(choice, bool) == isinstance(value, bool):
                return index
        repair = did_you_mean(str(value), map(label, self.choices)) or f" Use one of {list(self.choices)!r:.200}."
        raise TomlmError(f"{value!r:.80} is not a choice of the field '{self.name}'.{repair}")

    def indices(self, value: object) -> list[int]:
        """The index of a value's choice, or of each choice that a multi-select field's value holds, in order."""
        if self.count is None:
            return [self.index(value)]
        if not isinstance(value, list | tuple | set):
            raise TomlmError(f"The field '{self.name}' is multi-select, so give it a list and not {value!r:.80}.")
        return sorted(set(map(self.index, value)))

    def value(self, answers: Answers) -> Choice | list[Choice]:
        if self.count is None:
            return self.choices[answers[self.questions[0]]]
        asked = zip(self.choices, self.questions, strict=True)
        return [choice for choice, question in asked if answers[question] == SELECTED]


def label(choice: Choice) -> str:
    """A choice as the key of a JSON object."""
    return choice if isinstance(choice, str) else json.dumps(choice)


def field_named(fields: Mapping[str, Field], name: str) -> Field:
    if name not in fields:
        repair = did_you_mean(name, fields) or f" It has {', '.join(fields)}."
        raise TomlmError(f"The schema has no field '{name}'.{repair}")
    return fields[name]


def json_schema_of(schema: object) -> Mapping[str, Any]:
    if isinstance(schema, Mapping):
        return schema
    if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel):
        return schema.model_json_schema()
    raise TomlmError(f"A schema must be a Pydantic class or a JSON Schema as a dict, not {schema!r:.80}.")


def read_fields(schema: Mapping[str, Any]) -> dict[str, Field]:
    top = _SchemaReader(schema, "The schema")
    node = top.resolve(schema)
    properties = node.get("properties")
    if not isinstance(properties, Mapping) or not 0 < len(properties) <= MAX_FIELDS:
        raise TomlmError(f"The schema must be an object with 1 to {MAX_FIELDS} `properties`. {_KINDS}")
    top.allow_only(node, "type", "properties", "required", "additionalProperties", "$defs", "definitions")
    fields = {name: _SchemaReader(schema, f"The field '{name}'").field(name, node) for name, node in properties.items()}
    if isinstance(required := node.get("required"), list):
        for name in required:
            field_named(fields, str(name))
    return fields


@dataclasses.dataclass
class _SchemaReader:
    """Reads one part of a schema, which its messages call `subject`."""

    root: Mapping[str, Any]
    subject: str
    visits: int = 0

    def field(self, name: str, schema: object) -> Field:
        node, count = self.resolve(schema), None
        is_multi_select = node.get("type") == "array"
        options = self.options(node.get("items") if is_multi_select else node, depth=0)
        choices, notes = tuple(choice for choice, _ in options), tuple(note for _, note in options)
        if not 0 < len(choices) <= MAX_CHOICES:
            raise TomlmError(f"{self.subject} has {len(choices)} choices. Give it 1 to {MAX_CHOICES}.")
        if not len(choices) == len(set(choices)) == len(set(map(label, choices))):
            raise TomlmError(f"{self.subject} has choices that are equal or are spelt alike. Keep one of each.")
        if is_multi_select:
            self.allow_only(node, "type", "items", "uniqueItems", "minItems", "maxItems")
            least, most = node.get("minItems", 0), node.get("maxItems", len(choices))
            if type(least) is not int or type(most) is not int or not 0 <= least <= min(most, len(choices)):
                raise TomlmError(f"{self.subject} cannot hold {least} to {most} choices. Correct minItems or maxItems.")
            count = range(least, min(most, len(choices)) + 1)
        return Field(name, str(node.get("description") or ""), choices, notes, count)

    def options(self, schema: object, depth: int) -> list[tuple[Choice, str]]:
        """List each choice of a schema, with its description."""
        if depth > MAX_NESTING:
            raise TomlmError(f"{self.subject} is nested more than {MAX_NESTING} deep. List its choices in one enum.")
        node = self.resolve(schema)
        for keyword in ("anyOf", "oneOf"):
            if isinstance(node.get(keyword), list):
                self.allow_only(node, "type", keyword)
                return [option for member in node[keyword] for option in self.options(member, depth + 1)]
        if "const" in node:
            self.allow_only(node, "type", "const")
            return [(self.scalar(node["const"]), str(node.get("description") or "") if depth else "")]
        if isinstance(node.get("enum"), list):
            self.allow_only(node, "type", "enum")
            return [(self.scalar(choice), "") for choice in node["enum"]]
        types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        if any(kind not in ("boolean", "null") for kind in types):
            raise TomlmError(f"{self.subject} has no list of choices. {_KINDS}")
        self.allow_only(node, "type")
        return [(choice, "") for kind in types for choice in _CHOICES_OF_TYPE[kind]]

    def resolve(self, schema: object) -> dict[str, Any]:
        """A schema with its `$ref`, or an `allOf` of one, written out."""
        self.visits += 1
        if self.visits > MAX_SUBSCHEMAS or not isinstance(schema, Mapping):
            raise TomlmError(f"{self.subject} is too large, or refers to itself or to no schema. {_KINDS}")
        node = dict(schema)
        for _ in range(MAX_NESTING):
            match node:
                case {"$ref": str(reference), **rest}:
                    node = self.target(reference) | rest
                case {"allOf": [dict(only)], **rest}:
                    node = only | rest
                case _:
                    return node
        raise TomlmError(f"{self.subject} follows more than {MAX_NESTING} references in a row. Write it out.")

    def target(self, reference: str) -> dict[str, Any]:
        node = resolve_reference(reference, self.root)
        if not isinstance(node, Mapping):
            raise TomlmError(f"{self.subject} refers to '{reference}', which is not in the schema. Add it to $defs.")
        return dict(node)

    def scalar(self, value: object) -> Choice:
        if not isinstance(value, Choice) or (isinstance(value, float) and not math.isfinite(value)):
            raise TomlmError(f"{self.subject} has the choice {value!r:.80}. Use strings, numbers, booleans or null.")
        return value

    def allow_only(self, node: Mapping[str, Any], *keywords: str) -> None:
        for keyword in node:
            if keyword not in keywords and not is_annotation(keyword):
                repair = did_you_mean(keyword, (*keywords, "description")) or " Remove it."
                raise TomlmError(f"{self.subject} uses '{keyword}', which a decision cannot honour.{repair}")
