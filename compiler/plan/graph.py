"""A block's equations once they are bound: operations in the order in which they run, each with its axes."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, SerializeAsAny, computed_field, model_validator

from tomlm.compiler.plan.base import Node, Size


class Axis(NamedTuple):
    name: str
    size: Size

    def __str__(self) -> str:
        return f"{self.name}={self.size}"


Axes = tuple[Axis, ...]


class OperationPlan(Node):
    """The settings of one operation. The operations themselves are in `layers/equations/functions/`."""

    classes: ClassVar[dict[str, type["OperationPlan"]]] = {}

    def __init_subclass__(cls) -> None:
        OperationPlan.classes[cls.__name__] = cls

    @computed_field  # type: ignore[prop-decorator]
    @property
    def op(self) -> str:
        """Artifacts store this name, so renaming an operation's class needs a migration."""
        return type(self).__name__


def _validate_by_class(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    settings = dict(stored)
    name = str(settings.pop("op", None))
    if name not in OperationPlan.classes:
        raise ValueError(f"there is no operation called '{name}'")
    return OperationPlan.classes[name].model_validate(settings)


class Instruction(Node):
    """An operation, applied to the results of earlier instructions."""

    operation: Annotated[SerializeAsAny[OperationPlan], BeforeValidator(_validate_by_class)]
    operands: tuple[int, ...] = ()
    axes: Axes = ()
    """The result's axes, without the token's."""
    deferred: bool = False
    """It runs inside the loop of a later instruction, such as a scan over tokens, and not where it stands."""


class Graph(Node):
    """A block, with every call inlined and every config value folded in."""

    name: str
    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[str, int], ...]
    """The instruction behind `out`, and behind each `next.NAME`."""
    equations: tuple[tuple[str, int], ...] = ()
    """The instruction behind each equation, such as `mamba.dt`."""
    split: tuple[str, ...] = ()
    """The axes that `--tp` may cut, in order of preference."""

    @property
    def out_axes(self) -> Axes:
        return self.instructions[dict(self.outputs)["out"]].axes

    @property
    def out_width(self) -> int:
        return math.prod(axis.size for axis in self.out_axes)

    @model_validator(mode="after")
    def _refers_backwards(self) -> Self:
        reads = [(operand, index) for index, each in enumerate(self.instructions) for operand in each.operands]
        reads += [(index, len(self.instructions)) for _, index in (*self.outputs, *self.equations)]
        if "out" not in dict(self.outputs) or not all(0 <= operand < reader for operand, reader in reads):
            raise ValueError("a block needs an output, and each instruction may read only earlier ones.")
        return self
