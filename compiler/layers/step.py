"""What a layer is told about the step that it runs in."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.weight import Part
from tomlm.core.contract.compiled import Adapters
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.profile import DeviceProfile, profile_of

Axis = Literal["tp", "ep"]
Rotation = tuple[Float[Array, "tokens pairs"], Float[Array, "tokens pairs"]]
"""The cos and sin of RoPE's angles."""


@dataclasses.dataclass(frozen=True)
class Devices:
    """The mesh as a layer sees it, and the kernels.

    A layer runs on every device at once, each with its share of the weights. With one device, these methods are free.
    """

    kernels: Kernels
    tp: int = 1
    ep: int = 1

    @property
    def profile(self) -> DeviceProfile:
        return profile_of(self.kernels.platform)

    def index(self, axis: Axis) -> Int[Array, ""] | int:
        """This device's place along an axis of the mesh."""
        return jax.lax.axis_index(axis) if getattr(self, axis) > 1 else 0

    def sum(self, x: Array, *axes: Axis) -> Array:
        """The sum of `x` over the devices along these axes."""
        sharded = tuple(axis for axis in axes if getattr(self, axis) > 1)
        if not sharded:
            return x
        total: Array = jax.lax.psum(x.astype(self.kernels.activation_dtype), sharded)
        return total.astype(x.dtype)

    def inputs_of(self, matrix: Matrix, x: Array, is_split: bool) -> Array:
        """The input for a device's share of a matrix. If the columns are stored permuted, it needs all devices' `x`."""
        if self.tp == 1 or not is_split or matrix.order is None:
            return x
        whole: Array = jax.lax.all_gather(x, "tp", axis=1, tiled=True)
        return whole

    def units_here(self, units: int) -> int:
        """How many of these heads or channels one device holds. With too few to go round, it holds a copy of one."""
        return max(units // self.tp, 1)

    def size_here(self, part: Part) -> int:
        """How many of the part's rows one device holds."""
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
class StepContext:
    """Everything that a layer reads besides its weights, its cache and the residual stream."""

    devices: Devices = dataclasses.field(metadata={"static": True})
    batch: Batch
    adapters: Adapters = dataclasses.field(default_factory=dict)
    """This layer's LoRA factors, by role."""
    adapter_slots: Int[Array, " tokens"] | None = None
    rotations: dict[int, Rotation] = dataclasses.field(default_factory=dict)
    """This layer's RoPE, by the width of the vectors that it turns."""
    layer: Int[Array, ""] | None = None
    """The layer's number."""
    tokens: Int[Array, " tokens"] | None = None
    """The tokens' ids."""
    settled_lengths: Int[Array, " sequences"] | None = None
    """How many of each sequence's tokens are final, where state can roll back. A later step may undo the rest."""

    def as_operand(self, x: Array) -> Array:
        """Cast to the dtype that kernels take their activations in."""
        return jnp.asarray(x, self.devices.kernels.activation_dtype)
