"""A loop whose length follows the data, and that can be differentiated when that is asked for."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

Carry = TypeVar("Carry")

differentiable: Any = jax.make_user_context(False)
"""What is traced inside `with differentiable(True)` works under `jax.grad`, which needs loops of a fixed length."""


def loop(
    start: Int[Array, ""] | int,
    stop: Int[Array, ""] | int,
    most: int,
    body: Callable[[Int[Array, ""], Carry], Carry],
    carry: Carry,
) -> Carry:
    """`jax.lax.fori_loop`, for at most `most` turns."""

    @jax.checkpoint  # Otherwise every turn would keep its temporaries for the backward pass.
    def turn(carry: Carry, index: Int[Array, ""]) -> tuple[Carry, None]:
        return jax.lax.cond(index < stop, body, lambda _, unchanged: unchanged, index, carry), None

    result: Carry
    if differentiable.value:
        result, _ = jax.lax.scan(turn, carry, start + jnp.arange(most))
    else:
        result = jax.lax.fori_loop(start, stop, body, carry)
    return result
