"""What a layer is told about the step that it runs in."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.weight import Part
from tomlm.core.contract.compiled import Adapters
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch

Axis = Literal["tp", "ep"]
Rotation = tuple[Float[Array, "tokens pairs"], Float[Array, "tokens pairs"]]


@dataclasses.dataclass(frozen=True)
class Devices:
    """Layers run on every device at once, each on its share of the weights. With one device, all of this is free."""

    kernels: Kernels
    tp: int = 1
    ep: int = 1

    def index(self, axis: Axis) -> Int[Array, ""] | int:
        return jax.lax.axis_index(axis) if getattr(self, axis) > 1 else 0

    def sum(self, x: Array, *axes: Axis) -> Array:
        spread = tuple(axis for axis in axes if getattr(self, axis) > 1)
        if not spread:
            return x
        total: Array = jax.lax.psum(x.astype(self.kernels.activation_dtype), spread)
        return total.astype(x.dtype)

    def units_here(self, units: int) -> int:
        return max(units // self.tp, 1)

    def size_here(self, part: Part) -> int:
        return part.size // part.units * self.units_here(part.units) if part.units else part.size

    def share(self, whole: Array, axis: int, units: int) -> Array:
        """This device's part of an array that all hold whole, cut as weights are."""
        if self.tp == 1 or not units:
            return whole
        unit = whole.shape[axis] // units
        first = self.index("tp") * units // self.tp
        return jax.lax.dynamic_slice_in_dim(whole, first * unit, self.units_here(units) * unit, axis)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    devices: Devices = dataclasses.field(metadata={"static": True})
    batch: Batch
    adapters: Adapters = dataclasses.field(default_factory=dict)
    """This layer's, by role."""
    adapter_slots: Int[Array, " tokens"] | None = None
    rotation: Rotation | None = None
    side_input: Float[Array, "tokens width"] | None = None

    def as_operand(self, x: Array) -> Array:
        return jnp.asarray(x, self.devices.kernels.activation_dtype)
