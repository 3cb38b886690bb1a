"""Arguments that a model writes with no quotes, so that only their schema tells a string from any other value."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates write these, so models do too.


@dataclasses.dataclass(frozen=True)
class Unquoted:
    """Which strings a parameter's schema admits, and whether it admits null."""

    any_string: bool
    strings: tuple[str, ...]
    null: bool

    @classmethod
    def of(cls, schema: Any) -> Self:
        types, values = [], []
        for branch in _branches(schema):
            if "enum" in branch:
                values += _listed(branch["enum"])
            else:
                types += _listed(branch.get("type"))
        strings = tuple(value for value in values if isinstance(value, str))
        return cls("string" in types, strings, "null" in types or None in values)

    def as_json(self, text: str) -> str:
        """The JSON for what the model wrote: another value if the schema needs or prefers one, and else a string."""
        written = _PYTHON_WORDS.get(text, text)
        is_null = self.null and written == "null"
        if text not in self.strings and (is_null or not self.any_string):
            with contextlib.suppress(ValueError, RecursionError):
                return json.dumps(json.loads(written), allow_nan=False)
        return json.dumps(text, ensure_ascii=False)


def _branches(schema: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(schema, Mapping):
        yield schema
        for branch in _listed(schema.get("anyOf")) + _listed(schema.get("oneOf")):
            yield from _branches(branch)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
