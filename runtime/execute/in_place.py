"""Small programs that change the device's arrays in place between steps."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from tomlm.runtime.execute.placement import Placement


def lower_page_copy(placement: Placement, pages: tuple[int, ...], group: int) -> jax.stages.Lowered:
    """The program takes a cache group's arrays, a source page and a target page."""
    page = placement.abstract((), np.int32)
    return placement.lower(_copy_page, placement.page_axis, placement.abstract_cache(pages)[group], page, page)


def lower_slot_fill(placement: Placement, slots: Any) -> jax.stages.Lowered:
    """The program takes a tree of arrays whose first axis counts slots, a tree of one slot's values, and the slot."""
    values = jax.tree.map(lambda leaf: placement.abstract(leaf.shape[1:], leaf.dtype), slots)
    return placement.lower(_fill_slot, slots, values, placement.abstract((), np.int32))


def copy_page(
    axis: int, sources: tuple[Array, ...], source: Int[Array, ""], targets: tuple[Array, ...], target: Int[Array, ""]
) -> tuple[Array, ...]:
    """Return the target arrays, each with one page from its source array."""
    return tuple(
        jax.lax.dynamic_update_index_in_dim(into, jax.lax.dynamic_index_in_dim(array, source, axis), target, axis)
        for array, into in zip(sources, targets, strict=True)
    )


@functools.partial(jax.jit, static_argnums=0, donate_argnames="arrays")
def _copy_page(
    axis: int, arrays: tuple[Array, ...], source: Int[Array, ""], target: Int[Array, ""]
) -> tuple[Array, ...]:
    return copy_page(axis, arrays, source, arrays, target)


@functools.partial(jax.jit, donate_argnames="slots")
def _fill_slot(slots: Any, values: Any, slot: Int[Array, ""]) -> Any:
    return jax.tree.map(lambda array, new: jax.lax.dynamic_update_index_in_dim(array, new, slot, 0), slots, values)
