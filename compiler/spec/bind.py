"""Bind a spec to a config: evaluate every expression, for every layer, into a plan."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from tomlm.compiler.layers.branches import branch_validators
from tomlm.compiler.plan.base import Binding, Node
from tomlm.compiler.plan.layer import LayerPlan, Wiring
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.compiler.spec.blame import blame, describe
from tomlm.compiler.spec.document import Key
from tomlm.compiler.spec.model import Settings, Spec, is_inside, override
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.scope import Scope
from tomlm.compiler.spec.tables import branch_kinds

N = TypeVar("N", bound=Node)


@dataclasses.dataclass(frozen=True)
class Bound:
    """A spec bound to a config: the plan, and the scope in which its weights' names are evaluated."""

    plan: Plan
    scope: Scope
    unread_keys: list[str]


def bind(spec: Spec, config: dict[str, Any]) -> Bound:
    """Work out the plan for a config, or raise `SpecError` with every problem found."""
    scope = Scope(spec, config)
    if refused := list(_refusals(scope)):
        raise SpecError(refused)
    binder = _Binder(scope)
    model = binder.node(ModelSettings, spec.settings, None, ("model",))
    layer_count = model.layers if model else 1  # If [model] is faulty, one layer still shows the other faults.
    layers = [binder.layer(index) for index in range(layer_count)]
    if binder.problems:
        raise SpecError(binder.problems)
    try:
        plan = Plan.model_validate({"model": model, "layers": layers})
    except ValidationError as error:
        raise SpecError(Problem(str(spec.path), describe(each)) for each in error.errors()) from None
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
    """Builds the nodes of a plan. Where it cannot, it returns None and adds to `problems`."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.kinds = branch_kinds(scope.spec)
        self.problems: list[Problem] = []

    def layer(self, index: int) -> LayerPlan | None:
        settings = self.scope.spec.settings
        for rule in self.scope.spec.rules:
            if self.scope.value(rule.when, index):
                settings = override(settings, rule.settings)
        if (wiring := self.node(Wiring, settings, index, ("layer",))) is None:
            return None
        # Tables that this layer has no use for may read keys that mean nothing for it.
        used = {"norm", "layer", *wiring.branches}
        for name in wiring.branches:
            used.update(self.kinds[name].also_reads)
        return self.node(LayerPlan, {key: entry for key, entry in settings.items() if key[0] in used}, index, ())

    def node(self, node_type: type[N], settings: Settings, layer: int | None, at: Key) -> N | None:
        """Evaluate the table at `at`, and validate it as a node."""
        problems_before = len(self.problems)
        norm = self.table(settings, layer, ("norm",))
        values = self.table(settings, layer, at)
        if len(self.problems) > problems_before or norm is None or values is None:
            return None
        if node_type is LayerPlan:
            values = self._gather_branches(values)
        evaluate = functools.partial(self.scope.evaluate, layer=layer)
        binding = Binding(norm, evaluate, tuple(self.kinds), branch_validators())
        try:
            return node_type.model_validate(values, context=binding)
        except ValidationError as error:
            self.problems += [blame(each, self.scope.spec, settings, at) for each in error.errors()]
            return None

    def table(self, settings: Settings, layer: int | None, at: Key) -> dict[str, Any] | None:
        """Evaluate the table at `at`, or return None if its `when` is false."""
        inside = {key: entry for key, entry in settings.items() if is_inside(key, at)}
        when = inside.pop((*at, "when"), None)
        if when is not None and not self.scope.value(when, layer):
            return None
        table: dict[str, Any] = {}
        for name in dict.fromkeys(key[len(at)] for key in inside):
            key = (*at, name)
            try:
                if key not in inside:
                    table[name] = self.table(inside, layer, key)
                elif (value := self.scope.value(inside[key], layer)) is not None:  # A null is an omitted key.
                    table[name] = value
            except SpecError as error:
                self.problems += error.problems
        return table

    def _gather_branches(self, tables: dict[str, Any]) -> dict[str, Any]:
        """Arrange a layer's tables as its plan has them: branches go under `branches`, and [norm] is only a default."""
        branches = {
            name: table | {"kind": self.kinds[name].name} for name, table in tables.items() if name in self.kinds
        }
        others = {name: table for name, table in tables.items() if name not in branches and name != "norm"}
        return others | {"branches": branches}
