"""Rank the shipped specs, with and without more parts, by how much of a checkpoint each leaves to explain."""

import dataclasses
import difflib
import itertools
import json
import re
from collections.abc import Iterable, Iterator

from tomlm.authoring.outline import Outline
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.reader import read_spec, shipped_parts, shipped_specs, with_part
from tomlm.compiler.spec.scope import Scope
from tomlm.compiler.spec.vocabulary import is_expression

FINALISTS = 16
"""Matching tensors in full is slow, so only this many specs, chosen by names alone, are matched."""
TRIED_WITH_PARTS = 4
TENSOR_COST = 2
"""A tensor left to explain is as much work as this many config keys."""
SIMILAR_NAME = 0.6
DECODER_KEY = "text_config"


@dataclasses.dataclass(frozen=True)
class Fit:
    """What a shipped spec, with some more parts, leaves to explain."""

    parent: Spec
    parts: tuple[str, ...]
    bound: Bound
    prefixes: tuple[str, ...]
    """The prefixes of tensors' names that the checkpoint needs and the spec lacks."""
    refused_keys: list[str]
    unused: list[str]
    """The stored tensors that the spec has no use for."""
    unmatched: list[str]
    """The weights that the spec needs, and that are missing or have another shape."""
    tensors_left: int

    @property
    def work(self) -> int:
        return TENSOR_COST * self.tensors_left + len(self.bound.unread_keys) + len(self.refused_keys)


def rank_fits(outline: Outline) -> list[Fit]:
    """Return the fits of the most promising specs, best first."""
    fitter = _Fitter(outline)
    wraps = DECODER_KEY if isinstance(outline.config.get(DECODER_KEY), dict) else None
    decoders = [spec for spec in map(read_spec, shipped_specs().values()) if not spec.wraps]
    specs = sorted((dataclasses.replace(spec, wraps=wraps) for spec in decoders), key=fitter.estimate)
    readable = filter(None, map(fitter.fit, specs))
    fits = sorted(itertools.islice(readable, FINALISTS), key=_rank)
    return sorted([*map(fitter.add_parts, fits[:TRIED_WITH_PARTS]), *fits[TRIED_WITH_PARTS:]], key=_rank)


def defaults_in_force(scope: Scope) -> list[str]:
    """List the literal defaults that this config falls back on. Another family's may be wrong for it."""
    given = {*scope.config, *(scope.config.get("rope_parameters") or ())}
    return [
        f"{name} = {json.dumps(key.default.value)}"
        for name, key in scope.spec.config.items()
        if key.default and not is_expression(key.default.value) and given.isdisjoint([name, *key.aliases])
    ]


class _Fitter:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._tensor_kinds = {re.sub(r"\.\d+\.", ".", name) for name in outline.headers or ()}

    def estimate(self, spec: Spec) -> tuple[float, ...]:
        """Guess a spec's rank from names alone."""
        scope = Scope(spec, self._outline.config)
        unread = [key for key in scope.unread_keys() if not key.startswith("rope_")]  # Only binding reads those.
        return TENSOR_COST * self._count_unnamed(spec) + len(unread), *_tie_breakers(spec.name, scope)

    def fit(self, parent: Spec, parts: tuple[str, ...] = ()) -> Fit | None:
        """Match the checkpoint in full. Return None if the spec cannot read its config."""
        spec = _with_parts(parent, parts)
        prefixes = _missing_prefixes(spec, self._tensor_kinds)
        scope = Scope(spec, self._outline.config)
        # A hybrid's nearest relative may well refuse its new type of layer. That is one more thing to explain.
        refused = [name for name in spec.config if scope.refused_values(name)]
        lenient = dataclasses.replace(
            spec,
            config=spec.config | {name: dataclasses.replace(spec.config[name], allowed=None) for name in refused},
            weights=dataclasses.replace(spec.weights, prefixes=prefixes + spec.weights.prefixes),
        )
        try:
            bound = bind(lenient, self._outline.config)
            matching = self._outline.match(bound)
        except SpecError:
            return None
        unmatched = _one_for_each_role([*matching.missing, *matching.misshapen])
        tensors_left = len(self._outline.describe(matching.unused)) + len(unmatched)
        return Fit(parent, parts, bound, prefixes, refused, matching.unused, unmatched, tensors_left)

    def add_parts(self, fit: Fit) -> Fit:
        """Add shipped parts, one at a time, for as long as one explains more tensors."""
        while better := list(self._better_by_one_part(fit)):
            fit = min(better, key=_rank)
        return fit

    def _better_by_one_part(self, fit: Fit) -> Iterator[Fit]:
        spec = fit.bound.scope.spec
        unnamed = self._count_unnamed(spec)
        if not unnamed:
            return
        for name in shipped_parts():
            if self._count_unnamed(with_part(spec, name)) < unnamed:
                other = self.fit(fit.parent, (*fit.parts, name))
                if other and other.tensors_left < fit.tensors_left and other.work < fit.work:
                    yield other

    def _count_unnamed(self, spec: Spec) -> int:
        """Count the kinds of stored tensor that the spec's weight map has no name for."""
        stored = [each for alternatives in spec.weights.names.values() for each in alternatives]
        names = [re.sub(r"\{\w+\}\.", "", each.name.value) for each in stored]
        return sum(not any(f".{name}" in f".{kind}" for name in names) for kind in self._tensor_kinds)


def _with_parts(spec: Spec, parts: Iterable[str]) -> Spec:
    for name in parts:
        spec = with_part(spec, name)
    return spec


def _missing_prefixes(spec: Spec, names: Iterable[str]) -> tuple[str, ...]:
    """Find whatever stands before the embedding's name and the head's, and is not yet a prefix of the spec."""
    stored = [each for role in ("embedding", "head") for each in spec.weights.names.get(role, ())]
    endings = [f"{each.name.value}.weight" for each in stored]
    found = {name.removesuffix(ending) for name in names for ending in endings if name.endswith(f".{ending}")}
    return tuple(sorted(found - set(spec.weights.prefixes)))


def _one_for_each_role(problems: Iterable[Problem]) -> list[str]:
    lines: dict[str, str] = {}
    for problem in problems:
        first_sentence = problem.message.partition(". ")[0]
        if isinstance(problem.where, Origin):
            lines.setdefault(problem.where.key, f"{problem.where.key}: {first_sentence}")
        else:
            lines.setdefault(problem.message, first_sentence)
    return list(lines.values())


def _rank(fit: Fit) -> tuple[float, ...]:
    return fit.work, len(fit.parts), *_tie_breakers(fit.parent.name, fit.bound.scope)


def _tie_breakers(name: str, scope: Scope) -> tuple[float, ...]:
    """Specs may share all tensors and differ in arithmetic. Prefer a similar name, few defaults, and the plainest."""
    similarity = difflib.SequenceMatcher(None, str(scope.config.get("model_type")), name).ratio()
    name_distance = 1 - similarity if similarity >= SIMILAR_NAME else 1
    spec = scope.spec
    return name_distance, len(defaults_in_force(scope)), len(spec.settings), len(spec.config), len(spec.chain)
