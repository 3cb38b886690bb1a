"""Checks that need no config: that each key exists, and that each expression parses and reads known names."""

import functools
import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from tomlm.compiler.layers.drafter import DRAFTER_ROLES
from tomlm.compiler.spec import block_checks
from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Problem
from tomlm.compiler.spec.tables import branch_kinds, check_kinds, settings_tables, weight_roles
from tomlm.core.errors import did_you_mean
from tomlm.core.expressions import FUNCTIONS, ExpressionError, called_names, free_names, parse

HEADINGS = (
    *("format", "extends", "use", "model_types", "wraps", "inert", "config", "let", "refuse", "layers", "weights"),
    *("tower", "processor", "image", "drafter"),
)
"""The top-level keys of a spec that are not tables of settings."""
BUILT_IN_NAMES = ("layer", "rope")
TOWER_NAMES = ("processor", "decoder")
"""What only a tower's expressions may read: the image processor's settings, and the decoder's `[model]`."""
KeyTree = dict[str, "KeyTree"]
"""The keys of a table, each with the keys that it may hold in turn."""


def is_expression(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("=")


def as_list(value: Any) -> list[Any]:
    """Return a list's items, or a single value as the only item."""
    return value if isinstance(value, list) else [value]


def is_condition(value: Any) -> bool:
    return is_expression(value) or isinstance(value, bool)


def check(spec: Spec) -> Iterator[Problem]:
    """Yield every problem that shows without a config."""
    yield from check_kinds(spec)
    yield from block_checks.check(spec)
    yield from _check_settings(spec)
    yield from _check_roles(spec)
    yield from _check_names(spec)


def entries(spec: Spec) -> Iterator[Entry]:
    """Yield every value that may be an expression."""
    yield from (key.default for key in spec.config.values() if key.default)
    yield from spec.lets.values()
    yield from (refusal.when for refusal in spec.refusals)
    yield from spec.settings.values()
    yield from spec.image.values()
    yield from spec.drafter.values()
    for rule in spec.rules:
        yield from (rule.when, *rule.settings.values())
    if spec.weights.layers:
        yield spec.weights.layers
    for alternatives in spec.weights.names.values():
        yield from (entry for stored in alternatives for entry in (stored.name, stored.groups))


def words(spec: Spec) -> set[str]:
    """Return every word of the spec's values. Whatever an expression or a formula reads is among them."""
    return set(re.findall(r"\w+", " ".join(str(entry.value) for entry in entries(spec))))


def _check_settings(spec: Spec) -> Iterator[Problem]:
    tables = _keys(settings_tables())
    branches = {name: tables[kind.name] for name, kind in branch_kinds(spec).items()}
    for key, entry in spec.all_settings:
        if key[0] not in block_checks.TABLES:
            yield from _check_key(key, entry, tables | branches | {name: {} for name in block_checks.TABLES})


def _check_roles(spec: Spec) -> Iterator[Problem]:
    roles = weight_roles(branch_kinds(spec))
    if spec.drafter:
        roles[""] = roles[""] | DRAFTER_ROLES
    roles |= {
        name: dict.fromkeys(block_checks.possible_roles(spec, name), "") for name in block_checks.block_names(spec)
    }
    # An activation's learned scalars are roles too. Their list may be an expression, so only its text is known here.
    learned = " ".join(str(entry.value) for key, entry in spec.all_settings if key[-1] == "learned")
    for role, alternatives in spec.weights.names.items():
        table, _, name = role.rpartition(".")
        origin = alternatives[0].name.origin
        if table not in roles:
            yield Problem(origin, f"weights has no table '{table}'.{did_you_mean(table, roles)}")
        elif name not in roles[table] and not (table and name == "prefix") and not (learned and name in learned):
            hint = did_you_mean(name, roles[table]) or f" Expected one of: {', '.join(roles[table])}."
            yield Problem(origin, f"no weight has the role '{name}'.{hint}")


def _check_names(spec: Spec) -> Iterator[Problem]:
    for name, entry in spec.lets.items():
        if name in spec.config or name in BUILT_IN_NAMES:
            yield Problem(entry.origin, "this name is already a config key or built in. Choose another.")
    known = [*spec.config, *spec.lets, *BUILT_IN_NAMES, "outer", "from_mlx", *(TOWER_NAMES if spec.image else ())]
    known += ["target"] if spec.drafter else []
    for entry in entries(spec):
        for value in filter(is_expression, as_list(entry.value)):
            yield from (Problem(entry.origin, fault) for fault in _faults(value[1:], known))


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


def _check_key(key: Key, entry: Entry, known: KeyTree) -> Iterator[Problem]:
    for depth, name in enumerate(key):
        is_in_inner_table = depth > 1 and bool(known)
        if name == "when" and is_in_inner_table:
            is_last = depth == len(key) - 1
            if not (is_last and is_condition(entry.value)):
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
def _keys(node: type[BaseModel]) -> KeyTree:
    return {name: _keys_within(field.annotation) for name, field in node.model_fields.items()}


def _keys_within(annotation: Any) -> KeyTree:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _keys(annotation)
    return {name: tree for option in typing.get_args(annotation) for name, tree in _keys_within(option).items()}
