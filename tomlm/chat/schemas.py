"""Reading and simplifying the JSON Schema of a tool's parameters."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tomlm.text.json_schema import resolve_reference

Schema = Mapping[str, Any]

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SHAPE = {"type", "enum", "const", "$ref", "required", "items", "anyOf", "properties", "$defs", "definitions"}
_CHECKED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yield a schema and each other that describes the same value, through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    waiting, seen = [schema], set()
    while waiting:
        branch = waiting.pop(0)
        if isinstance(branch, Mapping) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            waiting.append(resolve_reference(branch.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += listed(branch.get(keyword))


def properties(parameters: Schema) -> dict[str, Any]:
    """The schema of each argument, wherever among the parameters' branches it is given."""
    tables = [branch.get("properties") for branch in branches(parameters, parameters)]
    return {name: schema for table in reversed(tables) if isinstance(table, Mapping) for name, schema in table.items()}


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def rewrite(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to a schema and to each schema inside it."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    changed = change(dict(schema))
    for keyword, value in changed.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = rewrite(value, change)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            changed[keyword] = {name: rewrite(member, change) for name, member in value.items()}
    return changed


def without_labels(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop a `format` such as "path", which tells a reader what a value is for and rules none out."""
    return {keyword: value for keyword, value in schema.items() if keyword != "format" or value in _CHECKED_FORMATS}


def shape_only(schema: dict[str, Any]) -> dict[str, Any]:
    """Keep the types, keys and choices, and drop every finer rule."""
    shape = {keyword: value for keyword, value in schema.items() if keyword in _SHAPE}
    if "oneOf" in schema:
        shape.setdefault("anyOf", schema["oneOf"])
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        shape["additionalProperties"] = False
    return shape
