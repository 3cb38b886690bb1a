"""What a built-in function works with while a block is bound, and the table of those functions.

A built-in is a function of a `Call` and of its own arguments, whose annotations say how each is read:

    @builtin("softmax")
    def _softmax(call: Call, x: Term, axis: Axis) -> Term:
        x.require(axis)
        return call.emit(Softmax(axis=axis.name), x, axes=x.axes)

`Term` takes a tensor or a number, `Axis` an axis, and `Axes` one or a list of them. `Argument` takes anything, unread.
Any other type takes a constant, which pydantic checks.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tomlm.compiler.layers.equations.arrays import names_of
from tomlm.compiler.layers.equations.definitions import Definitions
from tomlm.compiler.layers.equations.operation import Operation
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError

F = TypeVar("F", bound=Callable[..., Any])
BUILTINS: dict[str, Callable[..., Any]] = {}


def builtin(name: str) -> Callable[[F], F]:
    """Let equations call the decorated function by this name."""

    def register(function: F) -> F:
        BUILTINS[name] = function
        return function

    return register


def show(axes: Iterable[Axis]) -> str:
    return f"[{', '.join(map(str, axes))}]"


@dataclasses.dataclass(eq=False)
class Term:
    """A tensor, as the operation that makes it."""

    operation: Operation
    operands: tuple["Term", ...]
    axes: Axes
    """In the order of `[axes]`, and without the token's."""
    per_token: bool
    loop: str | None
    """The kind of loop that it is worked out in, if any."""
    rank: tuple[int, ...]
    """Where it is written. Fused maps keep that order."""

    def __bool__(self) -> bool:
        raise ExpressionError("a tensor is neither true nor false. To choose by value, use where(test, a, b).")

    @property
    def names(self) -> tuple[str, ...]:
        return names_of(self.axes)

    def require(self, *axes: Axis) -> Axes:
        """Return this term's own axes of these names, and refuse a name that it lacks."""
        own = dict(zip(self.names, self.axes, strict=True))
        for axis in axes:
            if axis.name not in own:
                repair = "Name one of those, or add" if own else "Add"
                raise ExpressionError(
                    f"the tensor has no axis '{axis.name}': its axes are {show(self.axes)}. "
                    f"{repair} it with broadcast(x, {axis.name})."
                )
        return tuple(own[axis.name] for axis in axes)

    def without(self, *axes: Axis) -> Axes:
        return tuple(axis for axis in self.axes if axis.name not in names_of(axes))


def joint(*groups: Iterable[Axis]) -> Axes:
    """The axes of a result in which operands with these axes are broadcast by name."""
    axes: dict[str, Axis] = {}
    for group in groups:
        for axis in group:
            if axes.setdefault(axis.name, axis) != axis:
                raise ExpressionError(
                    f"the axis '{axis.name}' has the size {axes[axis.name].size} in one tensor and {axis.size} in "
                    "another. Rename one with regroup(x, old, new)."
                )
    return tuple(axes.values())


class Argument(abc.ABC):
    """An argument as it is written. It is worked out only if it is read, and only once."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The bare name that it is."""

    @abc.abstractmethod
    def value(self) -> Any:
        """A `Term`, or a constant."""

    @abc.abstractmethod
    def is_null(self) -> bool:
        """Whether it is `null`, which stands for an argument that is left out."""

    @abc.abstractmethod
    def is_layer(self) -> bool:
        """Whether it is the bare name `layer`."""

    @abc.abstractmethod
    def term(self) -> Term: ...

    @abc.abstractmethod
    def axes(self) -> Axes: ...

    @abc.abstractmethod
    def given(self, name: str, value: Any) -> "Argument":
        """The same text, in which `name` has this value."""

    def axis(self) -> Axis:
        axes = self.axes()
        if len(axes) != 1:
            raise ExpressionError(f"expected one axis, not {show(axes)}. Merge them first with regroup(x, [a, b], c).")
        return axes[0]


class Call(abc.ABC):
    """The equation in which a built-in is called."""

    definitions: Definitions
    label: str
    """The equation's name in its layer, such as `mamba.dt`."""

    @abc.abstractmethod
    def emit(self, operation: Operation, *operands: Term, axes: Iterable[Axis], per_token: bool = False) -> Term:
        """Apply an operation. The result differs by token if an operand does, or with `per_token`."""

    @abc.abstractmethod
    def as_term(self, value: Any) -> Term:
        """Return a term as it is, or the term for a number."""

    @abc.abstractmethod
    def role(self, stated: str | None, suffix: str = "") -> str:
        """The key of a weight in the weight map: the one stated, or else the equation's name and this suffix."""

    @abc.abstractmethod
    def previous(self, name: str, start: Term) -> Term:
        """The value that a `scan` equation had at the last token."""
