"""Bind a spec to a config: evaluate every expression, for every layer, into a plan."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from tomlm.compiler.layers.branches import branch_validators
from tomlm.compiler.layers.equations.arrays import names_of
from tomlm.compiler.plan.base import Binding, Node
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.graph import Axes, Axis, Graph
from tomlm.compiler.plan.layer import LayerPlan, Wiring
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.output import OutputSettings
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.compiler.spec.blame import blame, describe
from tomlm.compiler.spec.block_checks import block_names
from tomlm.compiler.spec.blocks import BlockBinder
from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.model import Settings, Spec, WeightMap, override
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.scope import Scope
from tomlm.compiler.spec.tables import branch_kinds
from tomlm.core.errors import did_you_mean

N = TypeVar("N", bound=Node)


@dataclasses.dataclass(frozen=True)
class Bound:
    """A spec bound to a config: the plan, and the scope in which its weights' names are evaluated."""

    plan: Plan
    scope: Scope
    unread_keys: list[str]
    output: OutputSettings | None = None
    """The spec's `[output]` table. The checkpoint has a say too, so `with_pooler` is what puts it in the plan."""

    def with_weight_map(self, weights: WeightMap, lets: Mapping[str, Entry] | None = None) -> "Bound":
        """The same plan, for tensors that are named in another way. Of `lets`, it takes those that the spec lacks."""
        scope = copy.copy(self.scope)
        scope.spec = dataclasses.replace(scope.spec, weights=weights, lets={**(lets or {}), **scope.spec.lets})
        return dataclasses.replace(self, scope=scope)


def bind(spec: Spec, config: dict[str, Any], given: Mapping[str, Any] | None = None) -> Bound:
    """Work out the plan for a config, or raise `SpecError` with every problem found. `given` is as for `Scope`."""
    return bind_in(Scope(spec, config, given))


def bind_in(scope: Scope, carries: Mapping[str, Axes] | None = None, first_layer: int = 0) -> Bound:
    """Bind a scope's spec, as `bind` does.

    `carries` has the axes of the values that the first block is handed, and `layer` counts from `first_layer`.
    """
    spec = scope.spec
    if refused := list(_refusals(scope)):
        raise SpecError(refused)
    binder = _Binder(scope, carries or {})
    model = binder.model_settings()
    enter = binder.outer_block("enter")
    layer_count = model.layers if model else 1  # If [model] is faulty, one layer still shows the other faults.
    layers = [binder.layer(first_layer + index) for index in range(layer_count)]
    ends = {"enter": enter, "leave": binder.outer_block("leave"), "logits": binder.outer_block("logits")}
    has_output = any(key[0] == "output" for key in spec.settings)
    output = binder.node(OutputSettings, spec.settings, None, ("output",)) if has_output else None
    if binder.problems:
        raise SpecError(binder.problems)
    try:
        plan = Plan.model_validate({"model": model, "layers": layers, **ends})
    except ValidationError as error:
        raise SpecError(Problem(str(spec.path), describe(each)) for each in error.errors()) from None
    return Bound(plan, scope, scope.unread_keys(), output)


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

    def __init__(self, scope: Scope, carries: Mapping[str, Axes]) -> None:
        self.scope = scope
        self.kinds = branch_kinds(scope.spec)
        self.blocks = block_names(scope.spec)
        self.problems: list[Problem] = []
        self.model: ModelSettings | None = None
        self.stream: Axes | None = None
        """The axes of the residual stream, or None once a fault has made them unknown."""
        self.carries = dict(carries)

    def model_settings(self) -> ModelSettings | None:
        self.model = self.node(ModelSettings, self.scope.spec.settings, None, ("model",))
        self.stream = (Axis("hidden", self.model.hidden),) if self.model else None
        return self.model

    def layer(self, index: int) -> LayerPlan | None:
        settings = self.scope.spec.settings
        for rule in self.scope.spec.rules:
            if self.scope.value(rule.when, index):
                settings = override(settings, rule.settings)
        if (wiring := self.node(Wiring, settings, index, ("layer",))) is None:
            return None
        blocks = self._blocks(wiring, settings, index)
        # Tables that this layer has no use for may read keys that mean nothing for it.
        used = {"norm", "layer"}
        for name in wiring.branches:
            used.update([name, *self.kinds[name].also_reads] if name in self.kinds else ())
        used.update(table for branch in (blocks or {}).values() for table in branch.layer_tables)
        if blocks is None:
            return None
        return self.node(
            LayerPlan, {key: entry for key, entry in settings.items() if key[0] in used}, index, (), blocks
        )

    def outer_block(self, key: Literal["enter", "leave", "logits"]) -> Graph | None:
        """Bind the block that `model.KEY` names, if it names one."""
        name, spec = getattr(self.model, key, None), self.scope.spec
        if self.model is None or self.stream is None:
            return None
        hidden, vocab = (Axis("hidden", self.model.hidden),), (Axis("vocab", self.model.vocab),)
        if name is None:
            if key == "leave" and self.stream != hidden:
                self._refuse(("model", "enter"), "the stream has more axes than hidden, so model.leave must join them.")
            return None
        if name not in self.blocks:
            self._refuse(("model", key), f"there is no [block.{name}].{did_you_mean(name, self.blocks)}")
            return None
        try:
            binder = self._block_binder(spec.settings, None, has_tokens=key != "logits")
            graph = binder.graph(name, {"x": vocab if key == "logits" else self.stream})
            if key != "enter":
                binder.require_axes(name, graph, hidden if key == "leave" else vocab, f"model.{key} must give")
        except SpecError as error:
            self.problems += error.problems
            self.stream = None
            return None
        self.stream, self.carries = graph.out_axes, binder.builder.carries if key == "enter" else {}
        return graph

    def _blocks(self, wiring: Wiring, settings: Settings, layer: int) -> dict[str, BranchPlan] | None:
        """Bind the layer's blocks. Return them, and the branches that they call."""
        names = [name for name in wiring.branches if name not in self.kinds]
        if wiring.body and not names:
            self._refuse(("layer", "body"), f"'{wiring.body}' is a branch, and not a block. Put it in layer.blocks.")
        elif self.stream and not wiring.body and names_of(self.stream) != ("hidden",):
            self._refuse(("model", "enter"), "the stream has other axes than hidden, so each layer needs a layer.body.")
        if not names or self.stream is None:
            return None if names else {}
        try:
            binder = self._block_binder(settings, layer, reserved=set(wiring.branches) - set(names))
            blocks = {name: binder.branch(name, self.stream, is_body=bool(wiring.body)) for name in names}
        except SpecError as error:
            self.problems += error.problems
            self.stream = None  # What later layers would be given is not known.
            return None
        self.carries = binder.builder.carries
        return {**blocks, **{name: binder.builder.branches[name] for each in blocks.values() for name in each.calls}}

    def _block_binder(self, settings: Settings, layer: int | None, **options: Any) -> BlockBinder:
        assert self.model is not None
        axes = {"hidden": self.model.hidden, "vocab": self.model.vocab}
        return BlockBinder(self.scope, settings, layer, axes, self.carries, **options)

    def _refuse(self, key: Key, message: str) -> None:
        entry = self.scope.spec.settings.get(key)
        self.problems.append(Problem(entry.origin if entry else str(self.scope.spec.path), message))

    def node(
        self,
        node_type: type[N],
        settings: Settings,
        layer: int | None,
        at: Key,
        blocks: Mapping[str, BranchPlan] | None = None,
    ) -> N | None:
        """Evaluate the table at `at`, and validate it as a node."""
        problems_before = len(self.problems)
        norm = self.table(settings, layer, ("norm",))
        values = self.table(settings, layer, at)
        if len(self.problems) > problems_before or norm is None or values is None:
            return None
        if node_type is LayerPlan:
            values = self._gather_branches(values)
            values["branches"] |= blocks or {}
        elif node_type is ModelSettings and "leave" in values:
            values.setdefault("final_norm", False)
        evaluate = functools.partial(self.scope.evaluate, layer=layer)
        binding = Binding(norm, evaluate, (*self.kinds, *self.blocks), branch_validators())
        try:
            return node_type.model_validate(values, context=binding)
        except ValidationError as error:
            # A list whose items are all faulty is also reported as too short, which says nothing more.
            faults = [each for each in error.errors() if each["type"] != "too_short" or not each["input"]]
            self.problems += [blame(each, self.scope.spec, settings, at) for each in faults or error.errors()]
            return None

    def table(self, settings: Settings, layer: int | None, at: Key) -> dict[str, Any] | None:
        """Evaluate the table at `at`, or return None if its `when` is false."""
        try:
            return self.scope.table(settings, layer, at)
        except SpecError as error:
            self.problems += error.problems
            return None

    def _gather_branches(self, tables: dict[str, Any]) -> dict[str, Any]:
        """Arrange a layer's tables as its plan has them: branches go under `branches`, and [norm] is only a default."""
        branches = {
            name: table | {"kind": self.kinds[name].name} for name, table in tables.items() if name in self.kinds
        }
        others = {name: table for name, table in tables.items() if name not in branches and name != "norm"}
        return others | {"branches": branches}
