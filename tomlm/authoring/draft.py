"""Draft a spec for a checkpoint: extend the nearest shipped spec, and list what that leaves to explain."""

import contextlib
import dataclasses
import difflib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tomlm.authoring.outline import Outline
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Origin, SpecError
from tomlm.compiler.spec.reader import read_spec, shipped_specs
from tomlm.compiler.spec.scope import Scope
from tomlm.compiler.spec.vocabulary import is_expression
from tomlm.core.errors import TomlmError

FINALISTS = 16
"""Matching tensors in full is slow, so only this many specs, chosen by names alone, are matched."""
TENSOR_COST = 2
"""A tensor left to explain is as much work as this many config keys."""
LIKE_NAME = 0.6
DECODER_KEY = "text_config"


@dataclasses.dataclass(frozen=True)
class Fit:
    """What a shipped spec leaves to explain."""

    bound: Bound
    prefixes: tuple[str, ...]
    """Those that the checkpoint needs and the spec lacks."""
    unused: list[str]
    unmatched: list[str]

    @property
    def work(self) -> int:
        return TENSOR_COST * (len(self.unused) + len(self.unmatched)) + len(self.bound.unread_keys)


def draft_spec(outline: Outline) -> str:
    if outline.headers is None:
        raise TomlmError("A draft needs the tensors' names and shapes. Name a hub id, a checkpoint folder or a golden.")
    fits = sorted(_fits(outline, list(outline.headers)), key=lambda fit: (fit.work, *_unlikeness(fit.bound.scope)))
    if not fits:
        raise TomlmError("No shipped spec can read this config. `tomlm spec check NAME CHECKPOINT` says why for each.")
    return "\n".join(_lines(fits[0], [fit.bound.scope.spec.name for fit in fits[1:4]], outline.config)) + "\n"


def _fits(outline: Outline, names: list[str]) -> Iterator[Fit]:
    kinds = {re.sub(r"\.\d+\.", ".", name) for name in names}
    wraps = DECODER_KEY if isinstance(outline.config.get(DECODER_KEY), dict) else None
    specs = [
        dataclasses.replace(spec, wraps=wraps) for spec in map(read_spec, shipped_specs().values()) if not spec.wraps
    ]

    def rough_work(spec: Spec) -> tuple[float, ...]:
        stored = [re.sub(r"\{\w+\}\.", "", each.name.value) for role in spec.weights.names.values() for each in role]
        unnamed = sum(not any(name in kind for name in stored) for kind in kinds)
        scope = Scope(spec, outline.config)
        return TENSOR_COST * unnamed + len(scope.unread_keys()), *_unlikeness(scope)

    found = 0
    for spec in sorted(specs, key=rough_work):
        with contextlib.suppress(SpecError):  # It cannot read this config.
            yield _fit(spec, outline, _new_prefixes(spec, kinds))
            found += 1
        if found == FINALISTS:
            return


def _fit(spec: Spec, outline: Outline, prefixes: tuple[str, ...]) -> Fit:
    weights = dataclasses.replace(spec.weights, prefixes=prefixes + spec.weights.prefixes)
    bound = bind(dataclasses.replace(spec, weights=weights), outline.config)
    matching = outline.match(bound)
    unmatched: dict[object, str] = {}
    for each in (*matching.missing, *matching.misshapen):
        role = f"{each.where.key}: " if isinstance(each.where, Origin) else ""
        unmatched.setdefault(role or each.message, role + each.message.partition(". ")[0])
    return Fit(bound, prefixes, outline.describe(matching.unused), list(unmatched.values()))


def _new_prefixes(spec: Spec, names: Iterable[str]) -> tuple[str, ...]:
    """Whatever stands before the embedding's name and the head's."""
    endings = [
        f"{each.name.value}.weight" for role in ("embedding", "head") for each in spec.weights.names.get(role, ())
    ]
    found = {name.removesuffix(ending) for name in names for ending in endings if name.endswith(f".{ending}")}
    return tuple(sorted(found - set(spec.weights.prefixes)))


def _unlikeness(scope: Scope) -> tuple[float, ...]:
    """Specs may share all tensors and differ in arithmetic. Prefer a like name, the fewest defaults, the plainest."""
    model_type = str(scope.config.get("model_type"))
    likeness = difflib.SequenceMatcher(None, model_type, scope.spec.name).ratio()
    plainness = len(scope.spec.settings), len(scope.spec.config), scope.spec.extends is not None
    return -likeness if likeness >= LIKE_NAME else 0, len(_defaulted(scope)), *plainness


def _defaulted(scope: Scope) -> list[str]:
    """The literal defaults that this config falls back on. Another family's may be wrong for it."""
    given = {*scope.config, *(scope.config.get("rope_parameters") or ())}
    return [
        f"{name} = {json.dumps(key.default.value)}"
        for name, key in scope.spec.config.items()
        if key.default and not is_expression(key.default.value) and not {name, *key.aliases} & given
    ]


def _lines(fit: Fit, runners_up: list[str], config: dict[str, Any]) -> Iterator[str]:
    scope = fit.bound.scope
    yield "# A draft. Tensors and keys can match while the arithmetic differs, so finish with `tomlm spec verify`."
    yield f'extends = "{scope.spec.name}"' + (f"  # Next nearest: {', '.join(runners_up)}." if runners_up else "")
    if isinstance(config.get("model_type"), str):
        yield f"model_types = [{_quoted(config['model_type'])}]"
    if scope.spec.wraps:
        yield f'wraps = "{scope.spec.wraps}"'
    keys = [f"{key} = {json.dumps(scope.config[key])}" if key in scope.config else key for key in fit.bound.unread_keys]
    yield from _comments("Config keys left to explain. Read each in [config], or list it under `inert`.", keys)
    yield from _comments(f"The config lacks these keys, so {scope.spec.name}'s defaults apply.", _defaulted(scope))
    if fit.prefixes:
        yield f"\n[weights]\nprefixes = [{', '.join(map(_quoted, fit.prefixes))}]"
    yield from _comments("Tensors left to explain. Map each in [weights], or list it in weights.ignore.", fit.unused)
    yield from _comments(f"What {scope.spec.name} expects and does not find.", fit.unmatched)


def _comments(heading: str, items: list[str]) -> Iterator[str]:
    if items:
        yield f"\n# {heading}"
    for item in items:  # A line break in a stranger's name must not end the comment.
        yield "#   " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in item[:300])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
