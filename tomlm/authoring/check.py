"""Every problem of a spec at once: in its text, in binding it to a config, and in matching it to stored tensors."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tomlm.authoring.equations import describe_axes
from tomlm.authoring.outline import Outline
from tomlm.authoring.unused import LEARNED_ADVICE, split_unused
from tomlm.compiler.spec import rope_config, vocabulary
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.model import Settings, Spec
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.reader import read_with_problems, shipped_parts, shipped_specs
from tomlm.compiler.weights.match import UNUSED_ADVICE
from tomlm.core.errors import did_you_mean


@dataclasses.dataclass
class Findings:
    """What `tomlm spec check` prints."""

    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    unchecked: str | None = None
    """What could not be looked at, and why."""
    axes: list[str] = dataclasses.field(default_factory=list)
    """The axes of each equation."""


def check_spec(name: str, outline: Outline | None) -> Findings:
    """Check a spec against a checkpoint's outline, or with none, against its own defaults."""
    config = outline.config if outline else {}
    spec, problems = _read(name, config)
    needs_a_config = any(key.default is None and key.allowed is None for key in spec.config.values())
    if outline is None and needs_a_config:
        unchecked = "Values were not checked, since some config keys have no default. Name a checkpoint."
        return Findings(condense(problems), list(_idle_names(spec)), unchecked)
    bound, problems = _bind(spec, config, problems)
    findings = Findings(condense(problems), list(_idle_names(spec)))
    if bound is None:
        findings.unchecked = "Tensors are checked once these are mended." if outline else None
        return findings

    findings.axes = list(describe_axes(bound.plan))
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
    """Describe each problem in a line, and only once if the same entry causes it in many layers."""
    alike = defaultdict(list)
    for problem in dict.fromkeys(problems):
        gist = re.sub(r"\d+", "", problem.message.partition(". ")[0])
        alike[problem.where, gist].append(problem)
    return [f"{first} ({len(rest)} more like it)" if rest else str(first) for first, *rest in alike.values()]


def _idle_names(spec: Spec) -> Iterator[str]:
    """Warn of names that the author declares and nothing reads. A misspelt one leaves the parent's value in force."""
    own_parts = [spec.path.parent / name for name in spec.parts if name not in shipped_parts()]
    own_files = {spec.path.resolve(), *(path.resolve() for path in own_parts)}
    read = vocabulary.words(spec) | {*rope_config.KEYS, *rope_config.CONSULTED}
    origins = {name: key.origin for name, key in spec.config.items() if key.allowed is None}
    origins |= {name: entry.origin for name, entry in spec.lets.items()}
    for name, origin in origins.items():
        if name not in read and Path(origin.file).resolve() in own_files:
            repair = did_you_mean(name, read & origins.keys()) or " Use it in an expression, or remove it."
            yield f"{origin}: nothing reads this.{repair}"


def _read(name: str, config: dict[str, Any]) -> tuple[Spec, list[Problem]]:
    try:
        return find_spec(config, name), []
    except SpecError:
        return read_with_problems(shipped_specs().get(name, Path(name)))


def _bind(spec: Spec, config: dict[str, Any], problems: list[Problem]) -> tuple[Bound | None, list[Problem]]:
    """Bind the spec without its faulty settings, again and again for as long as that turns up more problems.

    It stops at a fault in an equation or an axis. Leaving that out would only break every equation that reads it.
    """
    while not any(_is_in_equations(problem) for problem in problems):
        try:
            return bind(_without(spec, {problem.where for problem in problems}), config), problems
        except SpecError as error:
            if not (fresh := [each for each in error.problems if not _follows(each, problems)]):
                break
            problems = [*problems, *fresh]
    return None, problems


def _is_in_equations(problem: Problem) -> bool:
    key = problem.where.key if isinstance(problem.where, Origin) else ""
    return re.match(r"(layers\.(\d+\.)?)?(block|axes)\.", key) is not None


def _without(spec: Spec, faulty: set[Origin | str]) -> Spec:
    """Return the spec as if its faulty settings had not been written."""

    def sound(settings: Settings) -> Settings:
        return {key: entry for key, entry in settings.items() if entry.origin not in faulty}

    # A faulty setting gives way to the last sound value that an ancestor or a part has for it.
    settings = {
        key: entry for link in spec.chain for key, entry in sound(link.settings).items() if key in spec.settings
    }
    rules = tuple(dataclasses.replace(rule, settings=sound(rule.settings)) for rule in spec.rules)
    return dataclasses.replace(spec, settings=settings, rules=rules)


def _follows(problem: Problem, earlier: list[Problem]) -> bool:
    """Tell whether a problem only repeats an earlier one, or misses a setting that was left out as faulty."""
    if any(problem.where == each.where for each in earlier):
        return True
    return bool(earlier) and ("is required" in problem.message or "is needed" in problem.message)


def _tensor_problems(bound: Bound, outline: Outline) -> list[str]:
    matching = outline.match(bound)
    if outline.headers is None:  # All that can be told is which roles the spec gives no name.
        return condense(each for each in matching.missing if not isinstance(each.where, Origin))
    in_layers, others = split_unused(matching.unused, bound)
    return [
        *condense([*matching.missing, *matching.misshapen]),
        *(f"{tensor}: {LEARNED_ADVICE}" for tensor in outline.describe(in_layers)),
        *(f"{tensor}: {UNUSED_ADVICE}" for tensor in outline.describe(others)),
    ]
