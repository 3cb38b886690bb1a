"""The values that equations work on at run time: arrays whose axes have names."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from tomlm.compiler.plan.graph import Axis

TOKEN = "@token"
"""The name of the axis of a step's packed tokens. No equation can spell it, and weights and constants lack it."""


@dataclasses.dataclass(frozen=True)
class NamedArray:
    """An array of float32 or int32, with its axes in any order. Sizes are those on this device."""

    array: Array
    axes: tuple[str, ...]
    cut: Axis | None = None
    """The axis of which this device holds only its share."""

    @classmethod
    def of(cls, array: Array, sizes: Mapping[str, int], cut: Axis | None = None) -> "NamedArray":
        """Cut an array's elements into these axes. One size may be -1."""
        return cls(array.reshape(tuple(sizes.values())), tuple(sizes), cut)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.array.shape, strict=True))

    def sizes_without(self, names: Iterable[str]) -> dict[str, int]:
        """The other axes and their sizes, with the token's first."""
        others = self.sizes.keys() - set(names)
        return {name: self.sizes[name] for name in joint_axes([self]) if name in others}

    def arranged(self, names: Sequence[str]) -> Array:
        """The array with its axes in this order, and a size of 1 for each name that it lacks."""
        order = [self.axes.index(name) for name in names if name in self.axes]
        return self.array.transpose(order).reshape([self.sizes.get(name, 1) for name in names])

    def flattened(self, *groups: Iterable[str]) -> Array:
        """The array with one dimension for each group of its axes."""
        lists = [list(group) for group in groups]
        shape = [math.prod(self.sizes[name] for name in names) for names in lists]
        return self.arranged([name for names in lists for name in names]).reshape(shape)

    def expanded(self, sizes: Mapping[str, int]) -> "NamedArray":
        """This value, repeated along those of these axes that it lacks."""
        whole = {name: size for name, size in sizes.items() if name not in self.axes} | self.sizes
        return NamedArray(jnp.broadcast_to(self.arranged(list(whole)), tuple(whole.values())), tuple(whole), self.cut)

    def as_float(self) -> "NamedArray":
        return dataclasses.replace(self, array=self.array.astype(jnp.float32))


def joint_axes(values: Sequence[NamedArray]) -> tuple[str, ...]:
    """Every axis of these values: the token's first, and the rest as the value with the most axes has them."""
    widest_first = sorted(values, key=lambda value: -len(value.axes))
    names = dict.fromkeys(name for value in widest_first for name in value.axes)
    return tuple(sorted(names, key=lambda name: name != TOKEN))


def names_of(axes: Iterable[Axis]) -> tuple[str, ...]:
    return tuple(axis.name for axis in axes)


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
