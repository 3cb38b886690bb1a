"""The tables that a spec may hold, and the roles in its weight map. Both follow from the kinds of branch."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import create_model

from tomlm.compiler.layers.branch import BRANCH_ROLES, BranchKind
from tomlm.compiler.layers.branches import BRANCH_KINDS
from tomlm.compiler.layers.embedding import MODEL_ROLES
from tomlm.compiler.layers.layer import LAYER_ROLES
from tomlm.compiler.layers.pooler import OUTPUT_ROLES
from tomlm.compiler.plan.base import Node, Norm
from tomlm.compiler.plan.layer import Kv, Wiring
from tomlm.compiler.plan.output import OutputSettings
from tomlm.compiler.plan.position import NoPosition, Position
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.compiler.spec.document import Entry
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Problem
from tomlm.core.errors import did_you_mean

BRANCH_NAME = r"[a-z][a-z0-9_]*"


def settings_tables() -> type[Node]:
    """A node with a field for each table of settings that any spec may hold."""
    return _settings_tables(tuple(BRANCH_KINDS.values()))


@functools.cache
def _settings_tables(kinds: tuple[BranchKind, ...]) -> type[Node]:
    fields: dict[str, Any] = {
        "layer": (Wiring, Wiring()),
        "position": (Position, NoPosition()),
        "kv": (Kv, Kv()),
        **{kind.name: (kind.plan_type | None, None) for kind in kinds},
        "model": (ModelSettings, ...),
        "norm": (Norm, Norm()),
        "output": (OutputSettings | None, None),
    }
    return create_model("Tables", __base__=Node, **fields)


def weight_roles(branches: Mapping[str, BranchKind] = BRANCH_KINDS) -> dict[str, dict[str, str]]:
    """The meaning of each role, by the table under `[weights]` that it stands in. `""` is `[weights]` itself."""
    tables = {"": MODEL_ROLES, "layer": LAYER_ROLES, "output": OUTPUT_ROLES}
    for name, kind in branches.items():
        for path, meaning in {**BRANCH_ROLES, **kind.roles}.items():
            table, _, role = f"{name}.{path}".rpartition(".")
            tables.setdefault(table, {})[role] = meaning
    return tables


def branch_kinds(spec: Spec) -> dict[str, BranchKind]:
    """The kind of each branch that the spec may use: one named after each kind, and each table that sets `kind`."""
    kinds = dict(BRANCH_KINDS)
    for name, entry in _stated_kinds(spec):
        if str(entry.value) in BRANCH_KINDS and name not in settings_tables().model_fields:
            kinds.setdefault(name, BRANCH_KINDS[entry.value])
    return kinds


def check_kinds(spec: Spec) -> Iterator[Problem]:
    kinds = branch_kinds(spec)
    for name, entry in _stated_kinds(spec):
        if str(entry.value) not in BRANCH_KINDS:
            hint = did_you_mean(str(entry.value), BRANCH_KINDS)
            yield Problem(entry.origin, f"expected one of {', '.join(BRANCH_KINDS)}, not {entry.value!r}.{hint}")
        elif name in kinds and kinds[name].name != entry.value:
            yield Problem(entry.origin, f"'{name}' is of the kind '{kinds[name].name}'. Give this branch another name.")
        elif not re.fullmatch(BRANCH_NAME, name):
            yield Problem(entry.origin, "a branch's name is made of small letters, digits and underscores.")


def _stated_kinds(spec: Spec) -> Iterator[tuple[str, Entry]]:
    return ((key[0], entry) for key, entry in spec.all_settings if key[1:] == ("kind",))
