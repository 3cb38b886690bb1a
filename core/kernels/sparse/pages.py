"""An array of the cache that holds one row for each token, or for each group of tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from tomlm.core.kernels.operands import Batch, Pool


@dataclasses.dataclass(frozen=True)
class RowFormat:
    shape: tuple[int, ...]
    dtype: str
    """An int8 row has one scale for each run along its last axis."""
    every: int = 1
    """Only the last token of each group of this many has a row.

    The row is in that token's own page, so it depends on no token past the page's end, and prefixes can share it.
    """

    def page_shapes(self, page_size: int, platform: str) -> tuple[jax.ShapeDtypeStruct, ...]:
        rows = -(-page_size // self.every)
        # XLA:CPU rewrites the whole pool to scatter into bfloat16, so the bits are kept as integers.
        stored = "uint16" if (self.dtype, platform) == ("bfloat16", "cpu") else self.dtype
        entries = jax.ShapeDtypeStruct((rows, *self.shape), stored)
        scales = jax.ShapeDtypeStruct((rows, *self.shape[:-1], 1), jnp.float32)
        return (entries, scales) if stored == "int8" else (entries,)


@dataclasses.dataclass(frozen=True)
class PagedRows:
    """The rows of all sequences. A slot's row is in page `table[sequence, slot // page_size % width]`."""

    format: RowFormat
    page_size: int
    pool: Pool
    table: Int[Array, "sequences width"]

    @property
    def capacity(self) -> int:
        """The most tokens that one sequence's pages can hold."""
        return self.table.shape[1] * self.page_size

    def write(self, values: Array, batch: Batch) -> "PagedRows":
        """Store a row for each live token of `batch`. For groups, that is the batch that `closing_tokens` gives."""
        page, row = self._locate(batch.owners, batch.slots)
        page = jnp.where(batch.is_live, page, self.pool[0].shape[0])
        if self.format.dtype == "int8":
            values = values.astype(jnp.float32)
            scales = jnp.maximum(jnp.abs(values).max(-1, keepdims=True), 1e-30) / 127
            stored = [jnp.round(values / scales).astype(jnp.int8), scales]
        else:
            stored = [values.astype(self.format.dtype).view(self.pool[0].dtype)]
        pool = (array.at[page, row].set(new, mode="drop") for array, new in zip(self.pool, stored, strict=True))
        return dataclasses.replace(self, pool=tuple(pool))

    def read(
        self, sequences: Int[Array, "..."], slots: Int[Array, "..."], dtype: DTypeLike, *within: Int[Array, "..."]
    ) -> Array:
        """The row of each slot's group, or the part of it that `within` indexes. The indices broadcast together.

        A row that has not been written may hold anything, NaN included.
        """
        index = (*self._locate(sequences, group_end(jnp.maximum(slots, 0), self.format.every)), *within)
        entries, *scales = (_gather(array, index) for array in self.pool)
        values: Array = entries.astype(jnp.float32) * scales[0] if scales else entries.view(self.format.dtype)
        return values.astype(dtype)

    def _locate(self, sequences: Array, slots: Array) -> tuple[Array, Array]:
        # No slot is negative, so `lax` serves. The operators would each add five operations for the sign.
        block, place = jax.lax.div(slots, self.page_size), jax.lax.rem(slots, self.page_size)
        page = _gather(self.table, (sequences, jax.lax.rem(block, self.table.shape[1])))
        return page, jax.lax.div(place, self.format.every)


def _gather(array: Array, index: tuple[Array, ...]) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def group_end(slots: Int[Array, "*shape"], every: int) -> Int[Array, "*shape"]:
    """The last slot of each slot's group. A negative slot stays negative."""
    return slots if every == 1 else slots // every * every + every - 1


def closing_tokens(batch: Batch, every: int) -> tuple[Int[Array, " rows"], Batch]:
    """The rows of a step whose tokens end a group of `every`, and a batch of those alone."""
    tokens = batch.slots.size
    closes = batch.is_live & (batch.slots % every == every - 1)
    (rows,) = jnp.nonzero(closes, size=min(tokens, tokens // every + batch.lengths.size))
    return rows, dataclasses.replace(
        batch,
        offsets=jnp.pad(jnp.cumsum(closes, dtype=jnp.int32), (1, 0))[batch.offsets],
        owners=batch.owners[rows],
        slots=batch.slots[rows],
        last_visible=batch.last_visible[rows],
        positions=batch.positions[rows],
        decoding=False,
    )
