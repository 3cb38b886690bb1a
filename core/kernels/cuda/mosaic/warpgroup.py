"""The parts that the Mosaic kernels are built from. A block is one warpgroup, which computes while its loads run."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from tomlm.core.kernels.machine import Card

Ref = Any
Carry = TypeVar("Carry")

ROWS = 64
"""The height of a tensor-core instruction."""
BLOCKS_PER_CORE = 2
"""One block computes while the other waits."""
SHARED_BYTES = 110 * 1024
"""The shared memory that a block may use and still leave room for the other."""

TILE = plgpu.Layout.WGMMA
"""How a matrix lies in the registers for the tensor cores."""
COLUMN = TILE.reduce(1)
"""How one value for each row of such a matrix lies in the registers."""


def blocks_to_fill(card: Card) -> int:
    return BLOCKS_PER_CORE * card.cores


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Declares shared memory, swizzled so that the tensor cores and the threads read it without bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * itemsize * 8)
    transforms = (plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=transforms)


def full(shape: tuple[int, ...], value: float) -> Array:
    filled: Array = plgpu.layout_cast(jnp.full(shape, value, jnp.float32), TILE if len(shape) == 2 else COLUMN)
    return filled


def iota(shape: tuple[int, int], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)


def load(ref: Ref) -> Array:
    """Loads a tile into registers, or one value for each of its rows."""
    layout = TILE if len(ref.shape) == 2 else COLUMN
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def spread(column: Array, width: int) -> Array:
    """Repeats a column to make a tile."""
    return lax.broadcast_in_dim(column, (column.size, width), [0])


def multiply_add(total: Array, left: Array | Ref, right: Ref) -> Array:
    """Computes `total + left @ right` on the tensor cores, in the registers that held `total`."""
    result: Array = pl.run_state(lambda into: plgpu.wgmma(into, left, right))(plgpu.WGMMAAccumulatorRef.init(total))
    return result


def pipeline(
    steps: Array,
    arrivals: Ref,
    fetch: Callable[[Array, Array], None],
    visit: Callable[[Array, Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs a loop whose loads are started some steps ahead, each into one stage of a ring in shared memory.

    `fetch(step, stage)` starts copies that signal `arrivals[stage]`. Once they have landed, `visit(step, stage, carry)`
    returns the next carry. All the other stages are being filled meanwhile.
    """
    stages = arrivals.shape[0]

    @pl.loop(0, jnp.minimum(steps, stages))
    def fill(step: Array) -> None:
        fetch(step, step)

    def advance(step: Array, carry: Carry) -> Carry:
        stage = lax.rem(step, stages)
        plgpu.barrier_wait(arrivals.at[stage])
        carry = visit(step, stage, carry)

        @pl.when(step + stages < steps)
        def refill() -> None:
            plgpu.commit_smem()  # This puts the threads' reads before the copy engine's writes.
            fetch(step + stages, stage)

        return carry

    result: Carry = lax.fori_loop(0, steps, advance, carry)
    return result


def largest_divisor(size: int, at_most: int) -> int:
    """Returns 1 if `at_most` is less than that."""
    return max(divisor for divisor in range(1, max(at_most, 1) + 1) if size % divisor == 0)
