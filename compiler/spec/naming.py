"""From a weight's role to the names under which a checkpoint may store it."""

import dataclasses
import re
from collections.abc import Iterator

from tomlm.compiler.layers.branch import BRANCH_ROLES
from tomlm.compiler.layers.branches import BRANCH_KINDS
from tomlm.compiler.spec.model import StoredName
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.scope import Scope
from tomlm.core.expressions import ExpressionError

ROOT = "/"
"""A name that starts with this is not under its layer's prefix, nor under its block's."""


def stored_names(scope: Scope, role: str, layer: int | None) -> Iterator[StoredName]:
    """The weight map's alternatives for a role. A block's role that it does not list is stored under its own name."""
    instance_name, _, own = role.partition(".")
    instance = scope.instances.get(layer, {}).get(instance_name)
    if instance is None:
        yield from scope.spec.weights.names.get(role, ())
        return
    listed = scope.spec.weights.names.get(f"{instance.table}.{own}", ())
    if not listed and instance.table not in BRANCH_KINDS:
        origin = Origin(str(scope.spec.path), 1, f"weights.{instance.table}.{own}")
        yield StoredName.alone(role, own, origin)
    for stored in listed:
        roles = tuple(f"{instance_name}.{each.partition('.')[2]}" for each in stored.roles)
        yield dataclasses.replace(stored, roles=roles)


def full_name(scope: Scope, role: str, name: str, layer: int | None) -> str:
    """Put before a stored name the prefixes of its block, of that block's callers, and of its layer."""
    instances = scope.instances.get(layer, {})
    instance_name, _, own = role.partition(".")
    instance, is_outside_block = instances.get(instance_name), own in BRANCH_ROLES
    while instance and not name.startswith(ROOT):
        prefix = scope.spec.weights.names.get(f"{instance.table}.prefix")
        if prefix and not is_outside_block:
            name = scope.name_prefix(prefix[0].name, layer) + name
        name = name.replace("{call}", instance.call)
        instance, is_outside_block = instances.get(instance.caller or ""), False
    if instance:
        name = name.replace("{call}", instance.call)
    if layer is not None and not name.startswith(ROOT):
        name = scope.layer_prefix(layer) + name
    return re.sub(r"\{(\w+)\}", lambda found: _fill(scope, found, layer), name.removeprefix(ROOT))


def _fill(scope: Scope, placeholder: re.Match[str], layer: int | None) -> str:
    """Replace `{layer}` or a name from `[let]`. The matcher fills in those that count experts, heads or pieces."""
    name = placeholder[1]
    if name == "layer" and layer is not None:
        return str(layer)
    if name not in scope.spec.lets or name in ("expert", "head", "index"):
        return placeholder[0]
    try:
        return str(scope.lookup(name, layer))
    except ExpressionError as error:
        raise SpecError([Problem(scope.spec.lets[name].origin, str(error))]) from None
