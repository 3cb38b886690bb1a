"""Ragged runs of rows, regrouped so that no tile holds rows of two runs and a kernel needs no masked store."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tiles of equal size over consecutive runs of rows, such as each expert's rows or each sequence's tokens."""

    runs: Int[Array, " tiles"]
    """The run that each tile belongs to."""
    filled: Int[Array, " tiles"]
    """How many of each tile's rows are real. Tiles left over have none."""
    rows: Int[Array, "tiles size"]
    """Where each slot's row comes from. Spare slots repeat a real row."""
    slots: Int[Array, " rows"]
    """Where each row went, counted across tiles. Rows in no run point to the first slot."""

    @classmethod
    def cut(cls, sizes: Int[Array, " runs"], rows: int, size: int) -> "Tiles":
        """Makes as many tiles of `size` rows as `rows` could need, however they fall into runs."""
        count = (rows + min(sizes.size, rows) * (size - 1)) // size
        needed = (sizes + size - 1) // size
        row_ends, tile_ends = jnp.cumsum(jnp.stack([sizes, needed]), axis=1)
        padding_before = (tile_ends - needed) * size - (row_ends - sizes)

        tile, row = jnp.arange(count), jnp.arange(rows)
        runs = jnp.sum(tile[:, None] >= tile_ends[None, :-1], axis=1)
        starts = tile * size - padding_before[runs]
        sources = jnp.clip(starts[:, None] + jnp.arange(size)[None, :], 0, jnp.maximum(row_ends[runs, None] - 1, 0))
        owners = jnp.sum(row[:, None] >= row_ends[None, :-1], axis=1)
        slots = jnp.where(row < row_ends[-1], row + padding_before[owners], 0)
        return cls(runs, jnp.clip(row_ends[runs] - starts, 0, size), sources, slots)
