"""What the Mosaic kernels share. Each block is one warpgroup, which overlaps its arithmetic with its own loads."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from tomlm.core.kernels.cuda.targets import TARGETS

Ref = Any
Carry = TypeVar("Carry")

ROWS = 64
"""The height of a tensor-core instruction."""
BLOCKS_TO_FILL = 2 * TARGETS["h100"].cores
"""Two blocks to a core, so that one computes while the other waits."""
SHARED_BYTES = 110 * 1024
"""What a block may use and still leave room for the other."""

TILE = plgpu.Layout.WGMMA
COLUMN = TILE.reduce(1)


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory, swizzled so that the tensor cores and the lanes read it without bank conflicts."""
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
    """A tile, or one value for each of its rows."""
    layout = TILE if len(ref.shape) == 2 else COLUMN
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def spread(column: Array, width: int) -> Array:
    return lax.broadcast_in_dim(column, (column.size, width), [0])


def multiply_add(total: Array, left: Array | Ref, right: Ref) -> Array:
    """`total + left @ right` on the tensor cores, in the registers that held `total`."""
    result: Array = pl.run_state(lambda into: plgpu.wgmma(into, left, right))(plgpu.WGMMAAccumulatorRef.init(total))
    return result


def pipeline(
    steps: Array,
    arrivals: Ref,
    fetch: Callable[[Array, Array], None],
    visit: Callable[[Array, Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Call `visit(step, slot, carry)` once the copies that `fetch(step, slot)` started have reached `arrivals[slot]`.

    Every other slot is being filled meanwhile.
    """
    slots = arrivals.shape[0]
    pl.loop(0, jnp.minimum(steps, slots))(lambda step: fetch(step, step))

    def advance(step: Array, carry: Carry) -> Carry:
        slot = lax.rem(step, slots)
        plgpu.barrier_wait(arrivals.at[slot])
        carry = visit(step, slot, carry)

        @pl.when(step + slots < steps)
        def refill() -> None:
            plgpu.commit_smem()  # The lanes' reads come before the copy engine's writes.
            fetch(step + slots, slot)

        return carry

    result: Carry = lax.fori_loop(0, steps, advance, carry)
    return result


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def largest_divisor(size: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if size % divisor == 0)
