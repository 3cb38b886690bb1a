"""Bind a spec to a config: evaluate every expression, for every layer, into a plan."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tomlm.compiler.layers.branches import branch_validators
from tomlm.compiler.plan.base import Binding, Node
from tomlm.compiler.plan.layer import LayerPlan, Wiring
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.compiler.spec.document import Key
from tomlm.compiler.spec.model import Settings, Spec, override
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.scope import Scope
from tomlm.compiler.spec.tables import branch_kinds
from tomlm.compiler.spec.vocabulary import is_expression
from tomlm.core.errors import did_you_mean

N = TypeVar("N", bound=Node)
_QUOTED = "'([^']*)'"


@dataclasses.dataclass(frozen=True)
class Bound:
    plan: Plan
    scope: Scope
    unread_keys: list[str]


def bind(spec: Spec, config: dict[str, Any]) -> Bound:
    scope = Scope(spec, config)
    if refused := list(_refusals(scope)):
        raise SpecError(refused)
    binder = _Binder(scope)
    model = binder.node(ModelSettings, spec.settings, None, ("model",))
    layers = [binder.layer(index) for index in range(model.layers if model else 1)]
    if binder.problems:
        raise SpecError(binder.problems)
    try:
        plan = Plan.model_validate({"model": model, "layers": layers})
    except ValidationError as error:
        raise SpecError(Problem(str(spec.path), _reason(each)) for each in error.errors()) from None
    return Bound(plan, scope, scope.unread_keys())


def _refusals(scope: Scope) -> Iterator[Problem]:
    for name, key in scope.spec.config.items():
        for value in scope.refused_values(name):
            allowed = ", ".join(map(repr, key.allowed or ())) or "null"
            yield Problem(key.origin, f"the config gives {value!r}, but this spec can only honour {allowed}.")
    for refusal in scope.spec.refusals:
        if scope.value(refusal.when, None):
            yield Problem(refusal.when.origin, f"this config cannot be run, as {refusal.because}")


class _Binder:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.kinds = scope, branch_kinds(scope.spec)
        self.problems: list[Problem] = []

    def layer(self, index: int) -> LayerPlan | None:
        settings = self.scope.spec.settings
        for rule in self.scope.spec.rules:
            if self.scope.value(rule.when, index):
                settings = override(settings, rule.settings)
        if (wiring := self.node(Wiring, settings, index, ("layer",))) is None:
            return None
        # Tables that this layer has no use for may read keys that mean nothing for it.
        used = {
            "norm",
            "layer",
            *wiring.branches,
            *(table for name in wiring.branches for table in self.kinds[name].also_reads),
        }
        return self.node(LayerPlan, {key: entry for key, entry in settings.items() if key[0] in used}, index, ())

    def node(self, kind: type[N], settings: Settings, layer: int | None, at: Key) -> N | None:
        known = len(self.problems)
        norm, values = self.table(settings, layer, ("norm",)), self.table(settings, layer, at)
        if len(self.problems) > known or norm is None or values is None:
            return None
        if not at:
            values.pop("norm", None)
            named = [name for name in values if name in self.kinds]
            values["branches"] = {name: values.pop(name) | {"kind": self.kinds[name].name} for name in named}
        try:
            evaluate = functools.partial(self.scope.evaluate, layer=layer)
            binding = Binding(norm, evaluate, tuple(self.kinds), branch_validators())
            return kind.model_validate(values, context=binding)
        except ValidationError as error:
            self.problems += [self.explain(each, settings, at) for each in error.errors()]
            return None

    def table(self, settings: Settings, layer: int | None, at: Key) -> dict[str, Any] | None:
        """Evaluate the table at `at`, or return None if its `when` is false. A null is as good as an omitted key."""
        inside = {key: entry for key, entry in settings.items() if key[: len(at)] == at and key != at}
        if (*at, "when") in inside and not self.scope.value(inside.pop((*at, "when")), layer):
            return None
        table: dict[str, Any] = {}
        for name in dict.fromkeys(key[len(at)] for key in inside):
            key = (*at, name)
            try:
                if key in inside:
                    value = self.scope.value(inside[key], layer)
                elif (value := self.table(inside, layer, key)) is None:
                    table[name] = None
            except SpecError as error:
                self.problems += error.problems
                continue
            if value is not None:
                table[name] = value
        return table

    def explain(self, error: ErrorDetails, settings: Settings, at: Key) -> Problem:
        """Place a validation error at the key that caused it."""
        key = at
        for part in map(str, error["loc"]):  # Also holds the tags of unions, and indices.
            if any(known[: len(key) + 1] == (*key, part) for known in settings):
                key = (*key, part)
        if (
            error["type"] == "union_tag_invalid"
            and (tag := (*key, error["ctx"]["discriminator"].strip("'"))) in settings
        ):
            key = tag
        reason, last = _reason(error), str(error["loc"][-1]) if error["loc"] else ""
        if "norm" in last or not key or key[-1] != last:
            if error["type"] == "missing":
                reason = f"'{last}' is required, but is missing or null."
            elif ("norm", last) in settings:
                key = ("norm", last)
            elif last and key in settings and last != key[-1]:
                reason = f"{last}: {reason}"
        if key in settings:
            entry = settings[key]
            if is_expression(entry.value):
                reason += f" It comes from `{entry.value[1:]}`."
            elif entry.value in [*self.scope.spec.config, *self.scope.spec.lets]:
                reason += f' To read that name, write "={entry.value}".'
            return Problem(entry.origin, reason)
        inside = [entry.origin for known, entry in settings.items() if key and known[: len(key)] == key]
        if not inside:
            return Problem(f"{self.scope.spec.path}: {'.'.join(key)}".removesuffix(": "), reason)
        return Problem(dataclasses.replace(inside[-1], key=".".join(key)), reason)


def _reason(error: ErrorDetails) -> str:
    context, given = error.get("ctx", {}), repr(error["input"])[:80]
    match error["type"]:
        case "value_error":
            return str(context["error"])
        case "missing":
            return "it is required, but is null."
        case "extra_forbidden":
            return "this key does not apply to the type or scheme chosen. Remove it."
        case "union_tag_not_found":
            return f"the key {context['discriminator']} is required."
        case "union_tag_invalid" | "literal_error":
            options, given = context.get("expected_tags") or context["expected"], context.get("tag", error["input"])
            return f"expected {options}, not {given!r}.{did_you_mean(str(given), re.findall(_QUOTED, options))}"
    return f"{error['msg'].replace('Input should be', 'expected')}, not {given}."
