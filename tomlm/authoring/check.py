"""Every problem of a spec at once: in its text, in binding it to a config, and in matching it to stored tensors."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tomlm.authoring.outline import Outline
from tomlm.compiler.spec import rope_config, vocabulary
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.model import Settings, Spec
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.reader import read_with_problems, shipped_specs
from tomlm.compiler.weights.match import UNUSED_ADVICE
from tomlm.core.errors import did_you_mean


@dataclasses.dataclass
class Findings:
    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    unchecked: str | None = None
    """What could not be looked at, and why."""


def check_spec(name: str, outline: Outline | None) -> Findings:
    """With no outline, the spec is bound to its own defaults."""
    config = outline.config if outline else {}
    spec, problems = _read(name, config)
    if outline is None and any(key.default is None and key.allowed is None for key in spec.config.values()):
        unchecked = "Values were not checked, since some config keys have no default. Name a checkpoint."
        return Findings(condense(problems), list(_idle_names(spec)), unchecked)
    bound, problems = _bind(spec, config, problems)
    findings = Findings(condense(problems), list(_idle_names(spec)))
    if bound is None:
        findings.unchecked = "Tensors are checked once these are mended." if outline else None
        return findings

    for key in bound.unread_keys:
        repair = did_you_mean(key, spec.config) or " Read it in [config], or list it under `inert`."
        findings.warnings.append(f"the spec does not read the config's '{key}'.{repair}")
    try:
        findings.problems += _tensor_problems(bound, outline or Outline(config, None))
    except SpecError as error:
        findings.problems += condense(each for each in error.problems if not _follows(each, problems))
    if outline and outline.headers is None:
        findings.unchecked = "Tensors were not checked, since there are none beside the config."
    return findings


def condense(problems: Iterable[Problem]) -> list[str]:
    """One line for a fault of one entry that shows in many layers."""
    alike = defaultdict(list)
    for problem in dict.fromkeys(problems):
        gist = re.sub(r"\d+", "", problem.message.partition(". ")[0])
        alike[problem.where, gist].append(problem)
    return [f"{first}{f' ({len(rest)} more like it)' if rest else ''}" for first, *rest in alike.values()]


def _idle_names(spec: Spec) -> Iterator[str]:
    """Names that this file declares and nothing reads. A misspelt one leaves its parent's value in force."""
    read = vocabulary.words(spec) | {*rope_config.KEYS, *rope_config.CONSULTED}
    origins = {name: key.origin for name, key in spec.config.items() if key.allowed is None}
    origins |= {name: entry.origin for name, entry in spec.lets.items()}
    for name, origin in origins.items():
        if name not in read and origin.file == str(spec.path):
            repair = did_you_mean(name, read & origins.keys()) or " Use it in an expression, or remove it."
            yield f"{origin}: nothing reads this.{repair}"


def _read(name: str, config: dict[str, Any]) -> tuple[Spec, list[Problem]]:
    try:
        return find_spec(config, name), []
    except SpecError:
        return read_with_problems(shipped_specs().get(name, Path(name)))


def _bind(spec: Spec, config: dict[str, Any], problems: list[Problem]) -> tuple[Bound | None, list[Problem]]:
    """Go on past each faulty setting for as long as that turns up more."""
    while True:
        try:
            return bind(_without(spec, {problem.where for problem in problems}), config), problems
        except SpecError as error:
            if not (fresh := [each for each in error.problems if not _follows(each, problems)]):
                return None, problems
            problems = [*problems, *fresh]


def _without(spec: Spec, faulty: set[Origin | str]) -> Spec:
    """The spec as if its faulty settings had not been written."""
    inherited: Settings = {}
    if spec.extends and faulty:
        parent = shipped_specs().get(spec.extends, spec.path.parent / spec.extends)
        inherited = read_with_problems(parent)[0].settings

    def sound(settings: Settings) -> Settings:
        return {key: entry for key, entry in settings.items() if entry.origin not in faulty}

    restored = {key: entry for key, entry in sound(inherited).items() if key in spec.settings}
    rules = tuple(dataclasses.replace(rule, settings=sound(rule.settings)) for rule in spec.rules)
    return dataclasses.replace(spec, settings=restored | sound(spec.settings), rules=rules)


def _follows(problem: Problem, earlier: list[Problem]) -> bool:
    """Whether it only repeats an earlier problem, or misses the setting that one concerns."""
    if any(problem.where == each.where for each in earlier):
        return True
    return bool(earlier) and ("is required" in problem.message or "is needed" in problem.message)


def _tensor_problems(bound: Bound, outline: Outline) -> list[str]:
    matching = outline.match(bound)
    if outline.headers is None:  # All that can be told is which roles the spec gives no name.
        return condense(each for each in matching.missing if not isinstance(each.where, Origin))
    unused = [f"{tensor}: {UNUSED_ADVICE}" for tensor in outline.describe(matching.unused)]
    return [*condense([*matching.missing, *matching.misshapen]), *unused]
