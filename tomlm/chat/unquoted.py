"""Arguments that a model writes with no quotes, so that only their schema tells a string from any other value."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

from tomlm.chat import literals
from tomlm.chat.schemas import Schema, branches, listed


@dataclasses.dataclass(frozen=True)
class Unquoted:
    """Which strings a parameter's schema admits, and whether it admits null, or lists and objects."""

    any_string: bool
    strings: tuple[str, ...]
    null: bool
    containers: bool
    others: tuple[Schema, ...]
    """Schemas for the values that are neither strings nor null."""

    @classmethod
    def of(cls, schema: Any, root: Schema) -> Self:
        types: list[Any] = []
        values: list[Any] = []
        others: list[Schema] = []
        for branch in branches(schema, root):
            if "const" in branch or "enum" in branch:
                choices = [branch["const"]] if "const" in branch else listed(branch["enum"])
                values += choices
                others += [{"const": value} for value in choices if not isinstance(value, str | None)]
            elif not ("$ref" in branch or "allOf" in branch or "anyOf" in branch or "oneOf" in branch):
                kinds = listed(branch.get("type"))
                types += kinds + ["null"] * (branch.get("nullable") is True)
                others += [{**branch, "type": kind} for kind in kinds if kind not in ("string", "null")]
        if not types and not values and isinstance(schema, Mapping):  # Its branches only add rules to its own type.
            types = listed(schema.get("type"))
        strings = tuple(value for value in values if isinstance(value, str))
        containers = "array" in types or "object" in types
        return cls("string" in types, strings, "null" in types or None in values, containers, tuple(others))

    def as_json(self, text: str) -> str:
        """Turn what the model wrote into JSON. It becomes a string unless the schema needs or prefers another type."""
        written = literals.PYTHON_WORDS.get(text.strip(), text)  # Templates write these, so models do too.
        is_null = self.null and written == "null"
        is_container = self.containers and text.lstrip().startswith(("[", "{"))
        if text not in self.strings and (is_null or is_container or not self.any_string):
            for spelling in (written, literals.to_json(text)) if is_container else (written,):
                with contextlib.suppress(ValueError, RecursionError):
                    return json.dumps(json.loads(spelling), allow_nan=False)
        return json.dumps(text, ensure_ascii=False)
