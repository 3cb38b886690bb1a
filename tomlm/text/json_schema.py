"""Splits a JSON Schema into what llguidance can enforce, and what must be checked once the output is whole."""

import decimal
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tomlm.core.errors import TomlmError, did_you_mean

MAX_GRAMMAR_BYTES = 2**20
MAX_SCHEMA_DEPTH = 100
# Room for indented JSON, but not for a model that would write blanks for ever.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}", "coerce_one_of": True}

_CHECKED_SCHEMAS = {
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "unevaluatedItems",
    "unevaluatedProperties",
}
CHECKED = (
    *sorted(_CHECKED_SCHEMAS),
    "uniqueItems",
    "minContains",
    "maxContains",
    "dependentRequired",
    "dependentSchemas",
)
"""The keywords that no grammar can enforce."""
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
"""Each bound on a number, and the direction in which the valid numbers lie."""
_RULES = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format", "multipleOf", *_BOUNDS),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$anchor", "$comment", "discriminator", "contentEncoding", "contentMediaType", "contentSchema"),
}
_KEYWORDS = _HOLD_SCHEMAS | _HOLD_NAMED_SCHEMAS | _RULES | set(CHECKED) | _ANNOTATIONS

_LABELS = ("path", "file-path", "directory-path", "binary", "password", "int32", "int64", "float", "double")
"""Formats that say what a value is for, and rule none out."""
_BASE64 = "^({0}{{4}})*({0}{{2}}==|{0}{{3}}=)?$"
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_FORMATS: dict[str, dict[str, Any]] = {
    **{f"uuid{version}": {"pattern": _UUID.format(version)} for version in range(1, 9)},
    **{name: {"format": "uri"} for name in ("uri-reference", "iri", "iri-reference", "multi-host-uri")},
    **{name: {"format": "email"} for name in ("idn-email", "name-email")},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "base64": {"pattern": _BASE64.format("[A-Za-z0-9+/]")},
    "base64url": {"pattern": _BASE64.format("[A-Za-z0-9_-]")},
}
"""Formats that llguidance lacks, each with a rule whose strings all have that format."""
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")

# llguidance holds a number as a double, and counts in 64-bit integers.
_LARGEST_EXACT = 2**53
_LARGEST_BOUND = math.nextafter(2.0**63, 0)

Schema = dict[str, Any]


def lark_definition(schema: Mapping[str, Any], is_checked: bool = True) -> str:
    """Return the definition of a Lark rule that matches the schema: all that follows the rule's name.

    If llguidance can't enforce it all, the rule captures its value under the schema's text, to be checked by that.
    """
    root = _plain_copy(schema)
    parts = list(_parts(root, ()))
    growth = 0
    for part in reversed(parts):
        _narrow(part, root)
        growth += _list_keys(part, root)
        require_small("JSON Schema", growth)
    whole = json.dumps(root)
    loosened = [_loosen(part) for part in parts]
    capture = f"[capture={json.dumps(whole)}]" if is_checked and any(loosened) else ""
    return f"{capture}: %json {json.dumps(root | {'x-guidance': _OPTIONS})}"


def is_annotation(keyword: str) -> bool:
    """Whether a keyword leaves the valid values as they are. `x-guidance` could switch llguidance's checks off."""
    return keyword in _ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance")


def resolve_reference(reference: object, root: Mapping[str, Any]) -> Any:
    """Return the part of `root` that a `$ref` such as "#/$defs/City" points to, or None if there is none."""
    start, *keys = str(reference).split("/")
    part: Any = root if start == "#" else None
    for key in keys:
        part = part.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(part, Mapping) else None
    return part


def require_small(kind: str, size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise TomlmError(f"This {kind} is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes. Simplify it.")


def _plain_copy(schema: Mapping[str, Any]) -> Schema:
    try:
        text = json.dumps(dict(schema), allow_nan=False)
        require_small("JSON Schema", len(text))
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise TomlmError(f"This JSON Schema is not plain JSON, or is nested too deeply: {error}") from None


def _parts(schema: object, path: tuple[object, ...]) -> Iterator[Schema]:
    """Yield a schema and each one inside it. This refuses a misspelt keyword, which llguidance would skip."""
    if len(path) > MAX_SCHEMA_DEPTH:
        raise TomlmError(f"This JSON Schema is nested more than {MAX_SCHEMA_DEPTH} deep. Flatten it.")
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _parts(item, (*path, index))
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS or keyword in _CHECKED_SCHEMAS:
            yield from _parts(value, (*path, keyword))
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            for name, member in value.items():
                yield from _parts(member, (*path, keyword, name))
        elif keyword not in _KEYWORDS and not is_annotation(keyword):
            repair = did_you_mean(keyword[:80], _KEYWORDS) or " Remove it."
            place = "/".join(map(str, ("#", *path)))
            raise TomlmError(f"The JSON Schema keyword '{keyword:.80}' at {place} cannot be enforced.{repair}")


def _narrow(part: Schema, root: Schema) -> None:
    """Restate in llguidance's terms what can be. No value that was invalid becomes valid."""
    _restate_format(part)
    _require_tags(part, root)
    _refuse_inexact([part.get("const"), part.get("enum")])
    for keyword in _BOUNDS:
        _round_bound(part, keyword)


def _loosen(part: Schema) -> bool:
    """Drop what a grammar can't enforce. Returns whether the output must then be checked."""
    dropped = part.keys() & CHECKED
    if _LOOK_AROUND.search(str(part.get("pattern"))) and _is_regex(part["pattern"]):
        dropped.add("pattern")
    for keyword in dropped:
        del part[keyword]
    return bool(dropped) or "oneOf" in part  # The grammar takes oneOf for anyOf.


def _is_regex(pattern: Any) -> bool:
    try:
        re.compile(pattern)
    except (re.error, TypeError, RecursionError, OverflowError, Warning):
        return False
    return True


def _restate_format(part: Schema) -> None:
    name = str(part.get("format"))
    if name in _LABELS:
        del part["format"]
    elif name in _FORMATS and isinstance(part.setdefault("allOf", []), list):
        del part["format"]
        part["allOf"].append(_FORMATS[name])


def _require_tags(union: Schema, root: Schema) -> None:
    """A tag that has a default is not `required`, but no reader can tell the branches apart without it."""
    match union:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)}:
            for branch in (_target(branch, root) for branch in branches):
                if isinstance(branch.get("properties"), dict) and tag in branch["properties"]:
                    required = branch.setdefault("required", [])
                    if isinstance(required, list) and tag not in required:
                        required.append(tag)


def _list_keys(part: Schema, root: Schema) -> int:
    """Turn a mapping whose keys are an enum into an object with those properties. Returns how much text that adds."""
    if "propertyNames" not in part or part.keys() & {"properties", "patternProperties", "required", "minProperties"}:
        return 0
    names, values = _target(part["propertyNames"], root), part.get("additionalProperties", True)
    keys = [names["const"]] if "const" in names else names.get("enum")
    rules = {keyword for keyword in names | _as_schema(part["propertyNames"]) if not is_annotation(keyword)}
    if not isinstance(keys, list) or not rules <= {"$ref", "type", "enum", "const"} or "maxProperties" in part:
        return 0
    part["properties"] = {key if isinstance(key, str) else json.dumps(key): values for key in keys}
    part["additionalProperties"] = False
    del part["propertyNames"]
    return len(json.dumps(keys)) + len(keys) * len(json.dumps(values))


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _target(schema: Any, root: Schema) -> Schema:
    """The schema that this one refers to, or itself if it has no `$ref`."""
    reference = _as_schema(schema).get("$ref")
    if isinstance(reference, str) and reference.startswith("#/"):
        schema = resolve_reference(reference, root)
    return _as_schema(schema)


def _refuse_inexact(values: list[Any]) -> None:
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _LARGEST_EXACT and _as_written(value) != value:
            raise TomlmError(f"The constant {value!s:.80} is past 2^53, and would be rounded. Make it a string.")


def _as_written(value: int) -> decimal.Decimal:
    """The number that llguidance would write for an integer."""
    double = float(decimal.Decimal(value))
    return decimal.Decimal(double if abs(double) <= _LARGEST_BOUND else repr(double))


def _round_bound(part: Schema, keyword: str) -> None:
    """Move a bound past 2^53 inwards, to a double that is valid whether it is written in full or in short."""
    bound, inwards = part.get(keyword), _BOUNDS[keyword]
    if not isinstance(bound, int | float) or abs(bound) < _LARGEST_EXACT:
        return
    if inwards * bound >= _LARGEST_BOUND:
        raise TomlmError(f"With its {keyword} of {bound!s:.80}, this number cannot fit 64 bits. Make it a string.")
    is_exclusive = keyword.startswith("exclusive")
    double = float(max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND)))
    exact = decimal.Decimal(bound)
    while True:
        margin = min(inwards * (decimal.Decimal(form) - exact) for form in (double, repr(double)))
        if margin > 0 or (margin == 0 and not is_exclusive):
            break
        double = math.nextafter(double, inwards * math.inf)
    part[keyword] = int(double)
    if inwards * bound > 0:  # With no end to the range, llguidance would go on to a power of ten that overflows.
        opposite = "maximum" if inwards > 0 else "minimum"
        part.setdefault(opposite, inwards * (2**63 - 2**11))
