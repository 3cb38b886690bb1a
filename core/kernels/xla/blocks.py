"""A loop over ragged runs of rows, whose work follows the rows that are there and not the bucket."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tomlm.core.kernels.xla.loops import loop

Carry = TypeVar("Carry")


def for_each_block(
    offsets: Int[Array, " bounds"],
    most_rows: int,
    size: int,
    visit: Callable[[Int[Array, ""], Int[Array, " size"], Bool[Array, " size"], Carry], Carry],
    carry: Carry,
    shortest: int = 1,
) -> Carry:
    """Cut each run `offsets[r]:offsets[r + 1]` into blocks, and call `visit(run, rows, inside, carry)` on each.

    Where a block overhangs its run, `rows` repeats the run's last row and `inside` is false. Runs of fewer than
    `shortest` rows are left out. The runs hold at most `most_rows` between them.
    """
    lengths = jnp.diff(offsets)
    counts = jnp.where(lengths >= shortest, (lengths + size - 1) // size, 0)
    ends = jnp.cumsum(counts)

    def step(block: Int[Array, ""], carry: Carry) -> Carry:
        run = jnp.sum(ends <= block)
        rows = offsets[run] + (block - ends[run] + counts[run]) * size + jnp.arange(size)
        stop = offsets[run + 1]
        return visit(run, jnp.minimum(rows, stop - 1), rows < stop, carry)

    return loop(0, ends[-1], (most_rows + lengths.size * (size - 1)) // size, step, carry)


def set_rows(target: Array, rows: Int[Array, " size"], inside: Bool[Array, " size"], values: Array) -> Array:
    """Write `values` to the rows that are `inside`, and drop the others."""
    return target.at[jnp.where(inside, rows, target.shape[0])].set(values.astype(target.dtype), mode="drop")
