"""How a layer asks for a weight. Loading, sharding, quantising and adapters all follow from this one declaration."""

import dataclasses
from typing import Any, Literal

from flax import nnx


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows of a weight that play one role in the spec's weight map."""

    role: str
    size: int
    units: int = 0
    """How many pieces (heads, say) devices may share the rows out in. With 0, every device holds them all."""
    pieces: int = 1
    """How many tensors hold the rows, if the stored name has `{index}` in it."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """A weight of shape `[*experts, rows, *inputs]`, whose rows are its parts end to end."""

    kind: Literal["linear", "table", "exact", "operand", "array", "bias", "int64"]
    """How the weight is held:

    - `linear`: a `Matrix` that may be quantised.
    - `table`: a `Matrix` that keeps at least 8 bits.
    - `exact`: a `Matrix` that stays float32.
    - `operand`: a plain array in the activations' dtype.
    - `array` and `bias`: a plain float32 array.
    - `int64`: a vector of 64-bit integers, each as its low and high 32 bits, which are the two `inputs`.
    """
    parts: tuple[Part, ...]
    inputs: int = 0
    input_units: int = 0
    """How many units (heads, say) devices may share the columns in, or 0. The devices' products are then summed."""
    experts: int = 0
    active_experts: int = 0
    """How many of the experts each token reads."""
    is_adapted_operand: bool = False
    """Whether it is an `operand` to whose products the forward pass adds a LoRA update."""

    @property
    def rows(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_with(self.rows)

    @property
    def row_axis(self) -> int:
        return 1 if self.experts else 0

    def shape_with(self, rows: int) -> tuple[int, ...]:
        """The shape with another number of rows. An axis of size 0 is one that the weight lacks."""
        return tuple(size for size in (self.experts, rows, self.inputs) if size)


class Weight(nnx.Param[Any]):
    """A parameter that holds a `Slot` until the step is traced, and then this device's share of the weight."""


def vector(role: str, size: int, units: int = 0) -> Weight:
    return Weight(Slot("array", (Part(role, size, units),)))
