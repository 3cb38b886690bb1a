"""The JSON Schema of a spec, for editors. Its settings and its weight roles come from the compiler's own tables."""

import re
from typing import Any

from tomlm.compiler.layers.branches import BRANCH_KINDS
from tomlm.compiler.layers.drafter import DRAFTER_ROLES
from tomlm.compiler.spec.reader import FORMAT, TARGET, shipped_drafters, shipped_parts, shipped_specs
from tomlm.compiler.spec.tables import settings_tables, weight_roles

Schema = dict[str, Any]

_EXPRESSION = {"$ref": "#/$defs/Expression"}
_STORED = {"$ref": "#/$defs/Stored"}
_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_WHEN = {"anyOf": [_EXPRESSION, {"type": "boolean"}], "description": "This table applies only where it holds."}


def spec_schema() -> Schema:
    plan = settings_tables().model_json_schema()
    tables = {name: _as_written(table) for name, table in plan["properties"].items()}
    tables |= _equation_tables()
    rule = {"when": _WHEN, "name": _TEXT | {"description": "A rule of the same name replaces this one."}}
    rule |= {name: table for name, table in tables.items() if name not in ("model", "output")}
    # A table with any other name is a branch, and says which kind. A rule need not say so again.
    any_branch = {"anyOf": [tables[kind] for kind in BRANCH_KINDS]}
    named_branches = {"additionalProperties": any_branch}
    config_key = _table({"default": {}, "aliases": _TEXTS, "allowed": {"type": "array"}})
    headings: dict[str, tuple[Schema, str]] = {
        "format": ({"const": FORMAT}, "The version of the spec language. It is inherited."),
        "extends": (
            {"anyOf": [{"enum": [*shipped_specs(), *shipped_drafters(), TARGET]}, _TEXT | {"pattern": r"\.toml$"}]},
            "A shipped spec's name, or a relative path.",
        ),
        "use": (
            {"type": "array", "items": {"anyOf": [{"enum": list(shipped_parts())}, _TEXT | {"pattern": r"\.toml$"}]}},
            "Shipped parts' names or relative paths, merged in order between the parent and this file.",
        ),
        "model_types": (_TEXTS, "The values of config.json's model_type that this spec serves."),
        "wraps": (_TEXT, "The key of config.json that holds the decoder's config."),
        "tower": (
            {"anyOf": [_TEXT, {"type": "object", "additionalProperties": _TEXT}]},
            "The image tower's name or relative path, or one for each model_type.",
        ),
        "processor": ({"type": "object"}, "In a tower, the keys read from the processor's files, with their defaults."),
        "image": ({"type": "object"}, "In a tower, how a picture becomes patches, and patches become rows."),
        "drafter": ({"type": "object"}, "In a drafter, what it reads of its target, and how it drafts."),
        "inert": (_TEXTS, "Patterns of config keys that do not change the output."),
        "config": (
            {"type": "object", "additionalProperties": {"anyOf": [config_key, {"not": {"type": "object"}}]}},
            "The keys read from config.json, with their defaults.",
        ),
        "let": ({"type": "object"}, "Names for intermediate values."),
        "refuse": (_array(_table({"when": _WHEN, "because": _TEXT}), "when", "because"), "Configs that cannot run."),
        "layers": (_array(_table(rule) | named_branches, "when"), "Settings for some layers, applied in order."),
        "weights": (_weights(""), "Where the checkpoint stores each weight."),
    }
    stored = _table({"name": _TEXT, "groups": _or_expression({"type": "integer"}), "transposed": {"type": "boolean"}})
    one_name = {"anyOf": [_TEXT, stored | {"required": ["name"]}]}
    inner = set(re.findall(r"#/\$defs/(\w+)", str(plan["$defs"])))
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tomlm spec",
        **_table({name: form | {"description": text} for name, (form, text) in headings.items()} | tables),
        "additionalProperties": any_branch | {"type": "object", "required": ["kind"]},
        "$defs": {
            "Expression": _TEXT | {"pattern": "^="},
            "Stored": {"anyOf": [one_name, {"type": "array", "items": one_name}]},
            **{name: _settings(node, name in inner) for name, node in plan["$defs"].items()},
        },
    }


def _equation_tables() -> Schema:
    sizes = {
        "type": "object",
        "properties": {"split": _TEXTS},
        "additionalProperties": _or_expression({"type": "integer"}),
    }
    block = {"type": "object", "properties": {"inputs": _TEXTS, "scan": {"type": "object"}, "next": {"type": "object"}}}
    return {
        "axes": sizes | {"description": "The sizes of the axes that equations name, and those that --tp may split."},
        "block": {"type": "object", "additionalProperties": block, "description": "Blocks, written as equations."},
    }


def _settings(node: Schema, is_inner: bool) -> Schema:
    """The schema of one table. No key is required, since a parent may give it. Only an inner table takes `when`."""
    keys = {name: _or_expression(_as_written(key)) for name, key in node["properties"].items()}
    return _table(keys | ({"when": _WHEN} if is_inner else {})) | {"description": node.get("description", "")}


def _as_written(value: Schema) -> Schema:
    """TOML has no null, a table need not repeat its `type`, and a norm may be `true` or `false`."""
    if options := value.get("anyOf") or value.get("oneOf"):
        return _notes(value) | {"anyOf": [_as_written(option) for option in options if option != {"type": "null"}]}
    if value.get("$ref", "").endswith("Norm"):
        return _notes(value) | {"anyOf": [{"$ref": value["$ref"]}, {"type": "boolean"}]}
    written = {key: item for key, item in value.items() if key not in ("title", "default")} | _notes(value)
    return written | ({"items": _or_expression(value["items"])} if "items" in value else {})


def _notes(value: Schema) -> Schema:
    return {key: value[key] for key in ("description", "default") if isinstance(value.get(key), str | int | float)}


def _or_expression(value: Schema) -> Schema:
    notes = _notes(value)
    return notes | {"anyOf": [{key: item for key, item in value.items() if key not in notes}, _EXPRESSION]}


def _weights(table: str) -> Schema:
    """The schema of a table under `[weights]`, or with `""` of `[weights]` itself."""
    roles = weight_roles()
    keys: Schema = {role: _STORED | {"description": meaning} for role, meaning in roles[table].items()}
    keys |= {name.rpartition(".")[2]: _weights(name) for name in roles if name and name.rpartition(".")[0] == table}
    if not table:
        keys |= {role: _STORED | {"description": meaning} for role, meaning in DRAFTER_ROLES.items()}
        keys["prefixes"] = _TEXTS | {"description": "Each is tried before every name."}
        keys["layers"] = _TEXT | {"description": "What comes before the names of a layer's weights."}
        keys["ignore"] = _TEXTS | {"description": "Patterns of stored tensors that are not used."}
    else:
        keys["prefix"] = _TEXT | {"description": "What comes before this table's names, other than its norms'."}
    schema = _table(keys) | {"patternProperties": {r"\+": _STORED}}  # `a+b` is one tensor with two roles.
    if not table:  # The weights of a branch with a name of its own.
        return schema | {"additionalProperties": {"type": "object"}}
    if "up" in keys:  # An activation's learned scalars have names of the author's choosing.
        return schema | {"additionalProperties": _STORED}
    return schema


def _table(keys: Schema) -> Schema:
    return {"type": "object", "properties": keys, "additionalProperties": False}


def _array(item: Schema, *required: str) -> Schema:
    return {"type": "array", "items": item | {"required": list(required)}}
