"""RMS norms and layer norms in plain XLA."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def run_means(runs: Float[Array, "*leading span"]) -> Float[Array, "*leading 1"]:
    return runs.mean(-1, keepdims=True)


def norm(
    runs: Float[Array, "tokens runs span"],
    eps: float,
    centred: bool,
    gain: Float[Array, " size"] | None,
    bias: Float[Array, " size"] | None,
    mean: Callable[[Array], Array] = run_means,
) -> Float[Array, "tokens runs span"]:
    """`mean` is for a run that lies on several devices."""
    if centred:
        runs -= mean(runs)
    y = runs * jax.lax.rsqrt(mean(jnp.square(runs)) + eps)
    if gain is not None:
        y = y.reshape(-1, gain.size) * gain[None]
    if bias is not None:
        y = y.reshape(-1, bias.size) + bias[None]
    return y.reshape(runs.shape)
