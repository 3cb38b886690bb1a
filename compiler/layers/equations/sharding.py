"""How `--tp` cuts the values of a block.

A value is whole, or cut along the first axis of `split` that it has. So its axes alone say where it lies, and weights
can be declared to match. An axis shorter than the number of devices is shared as KV heads are: neighbours hold copies.
"""

import dataclasses
from collections.abc import Iterable

import jax

from tomlm.compiler.layers.equations.arrays import NamedArray
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.plan.graph import Axes, Axis


@dataclasses.dataclass(frozen=True)
class Sharding:
    devices: Devices
    split: tuple[str, ...]

    def cut_of(self, axes: Iterable[Axis]) -> Axis | None:
        """The axis along which a value with these axes is cut."""
        candidates = [axis for axis in axes if axis.name in self.split]
        return min(candidates, key=lambda axis: self.split.index(axis.name), default=None)

    def row_cut(self, rows: Axes, result: Axes | None = None) -> Axis | None:
        """The axis along which a weight's rows are cut. Only their outermost can be, if the result is cut there."""
        cut = self.cut_of(rows if result is None else result)
        return cut if rows and rows[0] == cut else None

    def sizes_here(self, axes: Iterable[Axis], cut: Axis | None) -> dict[str, int]:
        """The size of each axis on one device."""
        return {axis.name: self.devices.units_here(axis.size) if axis == cut else axis.size for axis in axes}

    def divides(self, axis: Axis) -> bool:
        """Whether each index of this axis is on one device only."""
        return axis.size % self.devices.tp == 0

    def recut(self, value: NamedArray, cut: Axis | None) -> NamedArray:
        """The value cut along this axis, or whole if it lacks it."""
        cut = cut if cut and cut.name in value.axes else None
        if cut == value.cut:
            return value
        array, tp = value.array, self.devices.tp
        if value.cut and tp > 1:
            dimension, copies = value.axes.index(value.cut.name), max(tp // value.cut.size, 1)
            gathered = jax.lax.all_gather(array, "tp", axis=dimension, tiled=True)
            array = jax.lax.slice_in_dim(gathered, 0, None, copies, dimension)
        if cut:
            array = self.devices.share(array, value.axes.index(cut.name), cut.size)
        return NamedArray(array, value.axes, cut)


def units_of(cut: Axis | None) -> int:
    """What a `Part` that is cut along this axis has as its `units`."""
    return cut.size if cut else 0
