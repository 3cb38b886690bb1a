"""Checks of `[axes]` and `[block.NAME]` that need no config."""

import keyword
import re
from collections.abc import Iterator

from tomlm.compiler.layers.equations import block  # noqa: F401 - It fills the table of functions.
from tomlm.compiler.layers.equations.terms import BUILTINS
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Problem
from tomlm.compiler.spec.tables import BRANCH_NAME, branch_kinds, settings_tables
from tomlm.core import expressions
from tomlm.core.errors import did_you_mean

TABLES = ("axes", "block")
BRANCH_KEYS = BranchPlan.model_fields.keys() - {"kind"}
"""The keys of a block that are not equations."""
GIVEN_AXES = ("hidden", "vocab")
_TAKEN = {*expressions.CONSTANTS, "carry", "next", "scan"}


def _entries(spec: Spec, table: str) -> Iterator[tuple[Key, Entry]]:
    """The settings under a top-level table, by their keys within it."""
    return ((key[1:], entry) for key, entry in spec.all_settings if key[0] == table and entry.value != {})


def block_names(spec: Spec) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key[0] for key, _ in _entries(spec, "block") if len(key) > 1))


def possible_roles(spec: Spec, name: str) -> set[str]:
    """Every role that a block might have, in this spec or in those that it overrides."""
    texts = (
        f"{key[-1]} {key[-1]}_norm {entry.value}"
        for link in spec.chain
        for key, entry in _entries(link, "block")
        if key[:1] == (name,)
    )
    return {*re.findall(r"\w+", " ".join(texts)), *BRANCH_KEYS}


def check(spec: Spec) -> Iterator[Problem]:
    axes = [key[0] for key, _ in _entries(spec, "axes") if key and key != ("split",)]
    for key, entry in _entries(spec, "axes"):
        yield from (Problem(entry.origin, fault) for fault in _axis_faults(key, entry, axes))
    taken = {*BUILTINS, *expressions.FUNCTIONS, *branch_kinds(spec), *settings_tables().model_fields}
    blamed: set[str] = set()
    for key, entry in _entries(spec, "block"):
        if len(key) < 2:
            yield Problem(entry.origin, "expected a table: write [block.NAME] and put its equations below.")
        elif key[0] not in blamed and (key[0] in taken or not re.fullmatch(BRANCH_NAME, key[0])):
            blamed.add(key[0])
            reason = "is already that of a function or a table" if key[0] in taken else "has other than a-z, 0-9 and _"
            yield Problem(entry.origin, f"the block's name '{key[0]}' {reason}. Choose another.")
        else:
            yield from (Problem(entry.origin, fault) for fault in _equation_faults(key[1:], entry))


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN


def _axis_faults(key: Key, entry: Entry, axes: list[str]) -> Iterator[str]:
    if key == ("split",):
        if not isinstance(entry.value, list):
            yield 'expected a list of axes, such as split = ["heads"].'
            return
        for name in entry.value:
            if name not in (*axes, "hidden"):
                yield f"{name!r} is not an axis.{did_you_mean(str(name), axes)}"
    elif len(key) != 1 or not _is_name(key[0]):
        yield "expected a name and a size under [axes], such as heads = 8."
    elif key[0] in GIVEN_AXES:
        yield f"the axis '{key[0]}' is given by [model]. Remove it here."


def _equation_faults(key: Key, entry: Entry) -> Iterator[str]:
    value = entry.value
    is_text = isinstance(value, str) and not value.startswith("=")
    if key[0] in BRANCH_KEYS:
        if is_text and len(key) == 1:
            yield f"'{key[0]}' is a key of every branch, and cannot name an equation. Choose another name."
    elif key == ("inputs",):
        if not isinstance(value, list) or not all(map(_is_name, value)) or not 0 < len(set(value)) == len(value):
            yield 'expected a list of distinct names, such as inputs = ["x", "f"].'
    elif key[:-1] not in ((), ("scan",), ("next",)) or not _is_name(key[-1]):
        yield "an equation's key is NAME, scan.NAME or next.NAME, where NAME is no word of the language."
    elif is_text:
        try:
            expressions.parse(value, keywords=True)
        except expressions.ExpressionError as error:
            yield str(error)
