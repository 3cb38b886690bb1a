"""Checks that need no config: that each key exists, and that each expression parses and reads known names."""

import functools
import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from tomlm.compiler.expr.expressions import FUNCTIONS, ExpressionError, called_names, free_names, parse
from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Problem
from tomlm.compiler.spec.tables import branch_kinds, check_kinds, settings_tables, weight_roles
from tomlm.core.errors import did_you_mean

HEADINGS = ("format", "extends", "use", "model_types", "wraps", "inert", "config", "let", "refuse", "layers", "weights")
"""The top-level keys of a spec that are not tables of settings."""
BUILT_IN_NAMES = ("layer", "rope")
Tree = dict[str, "Tree"]


def is_expression(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("=")


def as_list(value: Any) -> list[Any]:
    """Return a list's items, or a single value as the only item."""
    return value if isinstance(value, list) else [value]


def is_condition(value: Any) -> bool:
    return is_expression(value) or isinstance(value, bool)


def check(spec: Spec) -> Iterator[Problem]:
    settings = [item for table in (spec.settings, *(rule.settings for rule in spec.rules)) for item in table.items()]
    yield from check_kinds(spec)
    kinds, tables = branch_kinds(spec), _keys(settings_tables())
    tables, roles = tables | {name: tables[kind.name] for name, kind in kinds.items()}, weight_roles(kinds)
    for key, entry in settings:
        yield from _check_key(key, entry, tables)
    learned = [entry.value for key, entry in settings if key[-1] == "learned"]
    for role, alternatives in spec.weights.names.items():
        table, _, name = role.rpartition(".")
        origin = alternatives[0].name.origin
        if table not in roles:
            yield Problem(origin, f"weights has no table '{table}'.{did_you_mean(table, roles)}")
        elif name not in roles[table] and not any(name in str(names) for names in learned):
            hint = did_you_mean(name, roles[table]) or f" Expected one of: {', '.join(roles[table])}."
            yield Problem(origin, f"no weight has the role '{name}'.{hint}")
    for name in spec.lets.keys() & {*spec.config, *BUILT_IN_NAMES}:
        yield Problem(spec.lets[name].origin, "this name is already a config key or built in. Choose another.")
    known = [*spec.config, *spec.lets, *BUILT_IN_NAMES]
    for entry in entries(spec):
        for value in as_list(entry.value):
            if is_expression(value):
                yield from (Problem(entry.origin, fault) for fault in _faults(value[1:], known))


def entries(spec: Spec) -> Iterator[Entry]:
    """Every value that may be an expression."""
    yield from (key.default for key in spec.config.values() if key.default)
    yield from spec.lets.values()
    yield from (refusal.when for refusal in spec.refusals)
    yield from spec.settings.values()
    for rule in spec.rules:
        yield from (rule.when, *rule.settings.values())
    if spec.weights.layers:
        yield spec.weights.layers
    for alternatives in spec.weights.names.values():
        yield from (entry for stored in alternatives for entry in (stored.name, stored.groups))


def words(spec: Spec) -> set[str]:
    """Every word of the spec's values. Whatever an expression or a formula reads is among them."""
    return set(re.findall(r"\w+", " ".join(str(entry.value) for entry in entries(spec))))


def _faults(expression: str, known: list[str]) -> Iterator[str]:
    try:
        tree = parse(expression)
    except ExpressionError as error:
        yield str(error)
        return
    for name in sorted(free_names(tree) - set(known)):
        yield f"'{name}' is not defined.{did_you_mean(name, known) or ' Declare it in [config] or [let].'}"
    for name in sorted(called_names(tree) - FUNCTIONS.keys()):
        yield f"there is no function '{name}'.{did_you_mean(name, FUNCTIONS)}"


def _check_key(key: Key, entry: Entry, known: Tree) -> Iterator[Problem]:
    for depth, name in enumerate(key):
        if name == "when" and known and depth > 1:
            if key[depth + 1 :] or not is_condition(entry.value):
                yield Problem(entry.origin, 'expected a condition that starts with "=", such as when = "=true".')
            return
        if name not in known:
            hint = did_you_mean(name, known) or (f" Expected one of: {', '.join(known)}." if known else "")
            yield Problem(entry.origin, f"'{name}' is not a key of {'.'.join(key[:depth]) or 'a spec'}.{hint}")
            return
        known = known[name]
    if len(key) == 1 and entry.value != {}:
        yield Problem(entry.origin, f"expected a table: write [{key[0]}] and put its keys below.")


@functools.cache
def _keys(node: type[BaseModel]) -> Tree:
    return {name: _keys_within(field.annotation) for name, field in node.model_fields.items()}


def _keys_within(annotation: Any) -> Tree:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _keys(annotation)
    return {name: tree for option in typing.get_args(annotation) for name, tree in _keys_within(option).items()}
