"""Everything that a block's equations may name. A spec provides it for each layer."""

import ast
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tomlm.compiler.plan.branch import BranchPlan
from tomlm.core.expressions import Evaluator, ExpressionError, Lookup, parse


@dataclasses.dataclass(frozen=True)
class Written:
    """A value as it stands in a file, and its place there."""

    value: Any
    origin: Any


class EquationError(ExpressionError):
    """A fault in an equation or an axis, with the place where that is written."""

    def __init__(self, origin: Any, message: str) -> None:
        super().__init__(message)
        self.origin = origin


@dataclasses.dataclass(frozen=True)
class Instance:
    """One call of a block or of a built-in branch, which has weights of its own."""

    table: str
    """The name of what is called, and so of its table in the weight map."""
    call: str
    """What `{call}` stands for in that table."""
    caller: str | None = None
    """The instance whose `prefix` comes before this one's."""


@dataclasses.dataclass(frozen=True)
class Definitions:
    blocks: Mapping[str, Mapping[str, Written]]
    """Each block's equations, by their keys: `out`, `scan.state`, `next.picks`, and also `inputs`."""
    axes: Mapping[str, Written]
    """The size of each axis, in the order in which axes are flattened."""
    split: tuple[str, ...]
    constants: Collection[str]
    """The names that `lookup` knows."""
    lookup: Lookup
    evaluator: Evaluator = dataclasses.field(default_factory=Evaluator)
    """Evaluates constants, and holds the budget of steps that binding draws on."""
    norm: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The defaults of every norm."""
    branch_keys: Callable[[str], dict[str, Any]] = lambda block: {}
    """Gives a block's `pre_norm`, `post_norm` and `scale`, where it states them."""
    position: Callable[[], dict[str, Any]] = dict
    """Gives the layer's `[position]` table."""
    branches: Mapping[str, Callable[[dict[str, Any], bool], BranchPlan]] = dataclasses.field(default_factory=dict)
    """Each gives a built-in branch's plan, from the keys that a call overrides and whether it passes operands."""
    callbacks: Mapping[str, Mapping[str, list[str]]] = dataclasses.field(default_factory=dict)
    """For each Python function that a shorthand may call, the axes of each of its results."""
    in_layer: bool = False
    has_tokens: bool = True
    """Whether `token` and `position` are known."""

    def evaluate(self, node: ast.expr) -> Any:
        return self.evaluator(node, self.lookup)

    def value(self, written: Any) -> Any:
        """Return a literal as it is, the result of an expression that starts with `=`, or a list of those."""
        if isinstance(written, list):
            return [self.value(item) for item in written]
        is_expression = isinstance(written, str) and written.startswith("=")
        return self.evaluate(parse(written[1:])) if is_expression else written
