"""Bring experts that live in pinned host memory to the device, inside a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tomlm.core.formats.matrix import Matrix


def is_on_host(weight: Any) -> bool:
    return any(jax.typeof(leaf).memory_space == jax.memory.Space.Host for leaf in jax.tree.leaves(weight))


def fetch(weights: Any) -> Any:
    """Copy these weights whole. XLA overlaps the copy with any work that does not need them."""
    return jax.device_put(weights, jax.memory.Space.Device)


def fetch_chosen(
    matrix: Matrix, sizes: Int[Array, " experts"], rows: int
) -> tuple[Matrix, Int[Array, " fetched_experts"]]:
    """Copy only the experts that have rows. Return them as a shorter stack, in the same order, with their sizes."""
    room = min(rows, sizes.size)
    chosen = jnp.argsort(sizes == 0)[:room]

    def fetch_one(place: Array, stack: Matrix) -> Matrix:
        expert = fetch(jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, chosen[place], 1), matrix))
        filled: Matrix = jax.tree.map(
            lambda leaf, one: jax.lax.dynamic_update_slice_in_dim(leaf, one, place, 0), stack, expert
        )
        return filled

    empty = jax.tree.map(lambda leaf: jax.lax.empty((room, *leaf.shape[1:]), leaf.dtype), matrix)
    fetched: Matrix = jax.lax.fori_loop(0, jnp.count_nonzero(sizes), fetch_one, empty)
    bands = [dataclasses.replace(band, shape=(room, *band.shape[1:])) for band in fetched.bands]
    return Matrix.of_bands(bands), sizes[chosen]
