"""What the blocks of one layer share while they are bound: their terms, instances and carried values, and limits."""

import re
from collections.abc import Hashable, Iterable, Mapping

from tomlm.compiler.layers.equations.arrays import size_of
from tomlm.compiler.layers.equations.closing import close
from tomlm.compiler.layers.equations.definitions import Definitions, EquationError, Instance
from tomlm.compiler.layers.equations.functions.inputs import Carried
from tomlm.compiler.layers.equations.operation import Operation
from tomlm.compiler.layers.equations.terms import Call, Term, joint, show
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.graph import Axes, Axis, Graph
from tomlm.core.errors import did_you_mean
from tomlm.core.expressions import ExpressionError

MAX_OPERATIONS = 4096
"""In one layer, after calls are inlined and `repeat` is unrolled."""
MAX_INSTANCES = 512
MAX_ELEMENTS = 2**28
"""Of one tensor, for one token."""
MAX_AXES = 12
STEPS_FOR_AN_OPERATION = 10
"""What an operation takes of the budget that all of a spec's expressions share. It bounds the sum over layers."""

_LOOP_ADVICE = {
    "scan": "in a scan. Move it to an ordinary equation, before or after the scan",
    "keys": "on a value that differs by key. Apply it before kept(...)",
}


class Builder:
    """Makes the terms of one layer's blocks, and closes each block into a graph."""

    def __init__(self, definitions: Definitions, carries: Mapping[str, Axes], instances: dict[str, Instance]) -> None:
        self.definitions = definitions
        self.carries = dict(carries)
        """The axes of each carried value, as the blocks that are closed so far leave them."""
        self.instances = instances
        self.branches: dict[str, BranchPlan] = {}
        """The built-in branches that blocks call, by the names of their instances."""
        self._axis_order = {name: place for place, name in enumerate(definitions.axes)}
        self._terms: dict[Hashable, Term] = {}
        self._labels: dict[str, list[Term]] = {}
        self._handed_on: dict[str, Term] = {}

    def axis(self, name: str) -> Axis:
        axes = self.definitions.axes
        if name not in axes:
            hint = did_you_mean(name, axes) or f" Declare its size in [axes], which has {', '.join(axes)}."
            raise ExpressionError(f"'{name}' is not an axis.{hint}")
        try:
            size = self.definitions.value(axes[name].value)
        except ExpressionError as error:
            raise EquationError(axes[name].origin, str(error)) from None
        if type(size) is not int or not 0 < size < 2**31:
            raise EquationError(axes[name].origin, f"an axis's size is a whole number above 0, not {size!r}.")
        return Axis(name, size)

    def name(self, instance: Instance) -> str:
        """Name an instance after what it calls, and a called block after its call too: `ffn`, `ffn_2`, `hyper_mid`."""
        if len(self.instances) >= MAX_INSTANCES:
            raise ExpressionError(f"a layer may call blocks {MAX_INSTANCES} times at most. Call fewer.")
        stem = instance.table if instance.caller is None else re.sub(r"\W", "_", f"{instance.table}_{instance.call}")
        name, count, tables = stem, 1, {*self.definitions.blocks, *self.definitions.branches} - {instance.table}
        while name in self.instances or name in tables:
            count += 1
            name = f"{stem}_{count}"
        self.instances[name] = instance
        return name

    def emit(
        self,
        operation: Operation,
        operands: tuple[Term, ...],
        axes: Iterable[Axis],
        per_token: bool,
        in_scan: bool,
        rank: tuple[int, ...],
    ) -> Term:
        """Make a term, or return the equal one that was made before."""
        self.definitions.evaluator.spend(len(operands))  # `stack` and `join` take any number.
        given = tuple(axes)
        if len(joint(given)) < len(given):
            raise ExpressionError(f"the result would have one axis twice: {show(given)}. Declare a second name for it.")
        if operation.keeps_cache and not self.definitions.in_layer:
            raise ExpressionError("only the blocks of a layer can look at other tokens. Move this to one.")
        ordered = tuple(sorted(given, key=lambda axis: self._axis_order.get(axis.name, len(self._axis_order))))
        per_token = per_token or any(each.per_token for each in operands)
        loop = _loop_of(operation, operands) or ("scan" if in_scan and per_token and operation.is_local else None)
        key = (operation, operands, ordered, loop)
        if key not in self._terms:
            self.definitions.evaluator.spend(STEPS_FOR_AN_OPERATION)
            if len(self._terms) >= MAX_OPERATIONS:
                raise ExpressionError(f"a layer's equations take more than {MAX_OPERATIONS:,} operations. Use fewer.")
            if len(ordered) > MAX_AXES or size_of(ordered) > MAX_ELEMENTS:
                raise ExpressionError(
                    f"a tensor may have {MAX_AXES} axes and {MAX_ELEMENTS:,} elements for each token, and this one has "
                    f"the axes {show(ordered)}. Check that its operands name their axes alike."
                )
            self._terms[key] = Term(operation, operands, ordered, per_token, loop, rank)
        return self._terms[key]

    def label(self, label: str, value: object) -> None:
        if isinstance(value, Term):
            self._labels.setdefault(label, []).append(value)

    def carried(self, call: Call, name: str) -> Term:
        if name not in self.carries:
            hint = did_you_mean(name, self.carries) or f" Set next.{name} in model.enter or in an earlier layer."
            raise ExpressionError(f"no earlier block hands on '{name}'.{hint}")
        return call.emit(Carried(name=name), axes=self.carries[name], per_token=True)

    def hand_on(self, name: str, term: Term) -> None:
        if self._handed_on.setdefault(name, term) is not term:
            raise ExpressionError(f"next.{name} is set twice in one block and its calls. Set it in the outer block.")

    def close(self, name: str, out: Term) -> Graph:
        """The graph of the block that has just been read. Terms are not shared with the next one."""
        outputs = {"out": out} | {f"next.{carry}": term for carry, term in self._handed_on.items()}
        for key, term in outputs.items():
            if term.loop:
                raise ExpressionError(f"{key} differs by key. Pass it to select(...), or to attend(...) as a bias.")
        self.carries |= {carry: term.axes for carry, term in self._handed_on.items()}
        graph = close(name, outputs, self._labels, self.definitions.split)
        # Under these keys no later call finds a term, but all still count towards MAX_OPERATIONS.
        self._terms = {(name, index): term for index, term in enumerate(self._terms.values())}
        self._labels, self._handed_on = {}, {}
        return graph


def _loop_of(operation: Operation, operands: tuple[Term, ...]) -> str | None:
    loops = {each.loop for each in operands if each.loop} - {operation.closes}
    if len(loops) > 1 or (loops and (operation.opens or not operation.is_local)):
        raise ExpressionError(f"{type(operation).__name__.lower()} cannot run {_LOOP_ADVICE[min(loops)]}.")
    return operation.opens or next(iter(loops), None)
