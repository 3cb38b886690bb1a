"""Bind a spec's `[block.NAME]` tables, with its `[axes]`, for one layer or for a place outside the layers."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tomlm.compiler.layers.branch import BranchKind
from tomlm.compiler.layers.equations.binder import bind_block
from tomlm.compiler.layers.equations.block import BlockBranch
from tomlm.compiler.layers.equations.builder import Builder
from tomlm.compiler.layers.equations.definitions import Definitions, EquationError, Instance, Written
from tomlm.compiler.plan.base import Binding
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.graph import Axes, Axis, Graph
from tomlm.compiler.spec.blame import blaming
from tomlm.compiler.spec.block_checks import BRANCH_KEYS
from tomlm.compiler.spec.document import Key
from tomlm.compiler.spec.model import Settings, Spec
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.scope import Scope
from tomlm.compiler.spec.tables import branch_kinds


class BlockBinder:
    """Binds the blocks of one layer, one after another. Each method raises `SpecError`."""

    def __init__(
        self,
        scope: Scope,
        settings: Settings,
        layer: int | None,
        given_axes: Mapping[str, int],
        carries: Mapping[str, Axes] | None = None,
        reserved: Iterable[str] = (),
        has_tokens: bool = True,
    ) -> None:
        """`carries` has the axes of what earlier blocks hand on, and `reserved` the branches that are not blocks."""
        self._scope, self._settings, self._layer = scope, settings, layer
        self._norm = self._table("norm")
        blocks: dict[str, dict[str, Written]] = {}
        for key, entry in settings.items():
            if key[0] == "block" and len(key) > 2 and key[2] not in BRANCH_KEYS:
                blocks.setdefault(key[1], {})[".".join(key[2:])] = Written(entry.value, entry.origin)
        declared = (name for name in _axis_names(scope.spec) if ("axes", name) in settings)
        axes = {name: Written(settings["axes", name].value, settings["axes", name].origin) for name in declared}
        split = settings.get(("axes", "split"))
        definitions = Definitions(
            blocks=blocks,
            axes=axes | {name: Written(size, scope.spec.path) for name, size in given_axes.items()},
            split=tuple(scope.value(split, layer)) if split else (),
            constants=scope.names,
            lookup=functools.partial(scope.lookup, layer=layer),
            evaluator=scope.evaluator,
            norm=self._norm,
            branch_keys=self._branch_keys,
            position=functools.partial(self._table, "position"),
            branches={
                name: functools.partial(self._called, name, kind) for name, kind in branch_kinds(scope.spec).items()
            },
            in_layer=layer is not None,
            has_tokens=has_tokens,
        )
        instances = scope.instances.setdefault(layer, {})
        instances |= {name: Instance(name, name) for name in reserved}
        self.builder = Builder(definitions, carries or {}, instances)

    def graph(
        self, block: str, inputs: Mapping[str, Sequence[str | Axis]], call: str | None = None, is_branch: bool = False
    ) -> Graph:
        """Bind a block on inputs with these axes. `call` is what `{call}` stands for in its weights' names."""
        try:
            given = {
                name: tuple(axis if isinstance(axis, Axis) else self.builder.axis(axis) for axis in axes)
                for name, axes in inputs.items()
            }
            return bind_block(self.builder, Instance(block, call or block), given, applies_norms=not is_branch)
        except EquationError as error:
            raise SpecError([Problem(error.origin, str(error))]) from None

    def branch(self, block: str, stream: Axes, is_body: bool) -> BlockBranch:
        """Bind a block that `layer.blocks` or `layer.body` names."""
        graph = self.graph(block, {"x": stream}, is_branch=not is_body)
        self.require_axes(block, graph, stream, "the residual stream has")
        keys = {"pre_norm": False} if is_body else self._branch_keys(block)
        branch = self._validate(BlockBranch.model_validate, keys | {"graph": graph}, ("block", block))
        assert isinstance(branch, BlockBranch)
        return branch

    def require_axes(self, block: str, graph: Graph, axes: Axes, whose: str) -> None:
        if graph.out_axes != axes:
            equations = self.builder.definitions.blocks[block]
            found, wanted = (", ".join(map(str, each)) for each in (graph.out_axes, axes))
            message = f"this has the axes [{found}], but {whose} [{wanted}]. Map, reduce or broadcast it to those."
            raise SpecError([Problem((equations.get("out") or equations["scan.out"]).origin, message)])

    def _table(self, *at: str) -> dict[str, Any]:
        return self._scope.table(self._settings, self._layer, at) or {}

    def _branch_keys(self, block: str) -> dict[str, Any]:
        stated = {
            key: entry
            for key, entry in self._settings.items()
            if key[:2] == ("block", block) and key[2:3] and key[2] in BRANCH_KEYS
        }
        return self._scope.table(stated, self._layer, ("block", block)) or {}

    def _called(self, name: str, kind: BranchKind, keys: dict[str, Any], has_operands: bool) -> BranchPlan:
        stated = self._table(name) | keys | (dict(kind.keys_with_operands) if has_operands else {})
        return self._validate(kind.validator, stated | {"kind": kind.name}, (name,))

    def _validate(self, validator: Any, table: dict[str, Any], at: Key) -> BranchPlan:
        binding = Binding(self._norm, functools.partial(self._scope.evaluate, layer=self._layer))
        with blaming(self._scope.spec, self._settings, at):
            branch: BranchPlan = validator(table, context=binding)
        return branch


def _axis_names(spec: Spec) -> Iterator[str]:
    """The axes, in the order in which they were first declared. Overriding one does not move it."""
    for settings in (*(link.settings for link in spec.chain), *(rule.settings for rule in spec.rules)):
        yield from (key[1] for key in settings if key[0] == "axes" and len(key) == 2 and key[1] != "split")
