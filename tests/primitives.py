"""Which primitives a plan uses, read from its nodes, so that a new primitive needs no change here."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tomlm.compiler.plan.base import Node, Norm
from tomlm.compiler.plan.model import Plan


def primitives(plan: Plan) -> frozenset[str]:
    """Each choice made and each option set, without its numbers: `attention.window`, `position.scheme=alibi`."""
    return frozenset(
        {*_of(plan.model, "model")}
        | {primitive for layer in plan.layers for name, node in layer.tables.items() for primitive in _of(node, name)}
    )


def cover(candidates: Mapping[str, frozenset[str]]) -> list[str]:
    """A few of the candidates that between them have everything that any has."""
    chosen, missing = [], frozenset().union(*candidates.values())
    while missing:
        chosen.append(max(sorted(candidates), key=lambda name: len(candidates[name] & missing)))
        missing -= candidates[chosen[-1]]
    return chosen


def _of(node: Node, table: str) -> Iterator[str]:
    for name, field in type(node).model_fields.items():
        value: Any = getattr(node, name)
        key = f"{table}.{name}"
        if isinstance(value, Node):
            yield key
            yield from _of(value, "norm" if isinstance(value, Norm) else key)
        elif value == field.default or name == "kind":
            continue
        elif isinstance(value, str):
            is_choice = re.fullmatch(r"\w+", value)
            yield f"{key}={value if is_choice else 'formula'}"
        elif name == "blocks":
            yield from (f"{key}={'+'.join(block)}" for block in value)
        elif value is None:
            yield f"{key}=false"
        elif not field.is_required():
            yield key
