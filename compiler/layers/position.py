"""The numbers behind each position scheme."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.step import Rotation, StepContext
from tomlm.compiler.plan import position as plan


def frequencies(rope: plan.Rope, head_dim: int, *, long: bool = False) -> Float[np.ndarray, " pairs"]:
    """The radians that each pair turns per position. They are worked out in float32, as in training."""
    width = rope.rotated(head_dim)
    pairs = np.arange(width // 2, dtype=np.float32)
    plain: np.ndarray = 1 / np.float32(rope.base) ** (2 * pairs / width)
    match scaling := rope.scaling:
        case plan.LinearScaling():
            slowed = np.ones_like(pairs)
        case plan.ProportionalScaling():
            return np.where(pairs < rope.fraction * head_dim // 2, plain / scaling.factor, 0)
        case plan.LongScaling():
            factors = scaling.long_factor if long else scaling.short_factor
            return np.asarray(plain / np.asarray(factors, np.float32))
        case plan.BandScaling():
            turns = scaling.original_max_position_embeddings * plain / (2 * math.pi)
            slowed = 1 - _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)
        case plan.YarnScaling():
            low, high = (
                width * math.log(scaling.original_max_position_embeddings / (2 * math.pi * turns), rope.base) / 2
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                low, high = math.floor(low), math.ceil(high)
            slowed = _ramp(pairs, max(low, 0), min(high, width - 1))
        case _:
            return plain
    return np.asarray(plain / scaling.factor * slowed + plain * (1 - slowed))


def _ramp(x: Float[np.ndarray, " pairs"], low: float, high: float) -> Float[np.ndarray, " pairs"]:
    return np.asarray(np.clip((x - low) / ((high - low) or 1e-3), 0, 1))


def magnitude(scaling: plan.Scaling) -> float:
    """The factor on cos and sin."""
    if not isinstance(scaling, plan.YarnScaling | plan.LongScaling):
        return 1.0
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    stretch = math.log(max(scaling.factor, 1))
    if isinstance(scaling, plan.LongScaling):
        return math.sqrt(1 + stretch / math.log(scaling.original_max_position_embeddings))
    if scaling.mscale and scaling.mscale_all_dim:
        return (1 + 0.1 * scaling.mscale * stretch) / (1 + 0.1 * scaling.mscale_all_dim * stretch)
    return 1 + 0.1 * stretch


def rotation(
    rope: plan.Rope, head_dim: int, positions: Int[Array, "tokens *axes"], total_lengths: Int[Array, " tokens"]
) -> Rotation:
    """The cos and sin for each token, from one position or three. `total_lengths` tells how long its sequence is."""
    rates = jnp.asarray(frequencies(rope, head_dim))[None]
    if isinstance(rope.scaling, plan.LongScaling):
        is_long = total_lengths[:, None] > rope.scaling.original_max_position_embeddings
        rates = jnp.where(is_long, frequencies(rope, head_dim, long=True)[None], rates)
    if rope.order is not None:
        rates = rates[:, np.array(rope.order)]
    pairs = rates.shape[1]
    by_pair = positions[:, None] if positions.ndim == 1 else positions[:, np.array([*rope.axes, *[0] * pairs][:pairs])]
    angles, size = by_pair.astype(jnp.float32) * rates, magnitude(rope.scaling)
    return size * jnp.cos(angles), (-size if rope.reverse else size) * jnp.sin(angles)


def shared_rotation(
    rope: plan.Rope,
    head_dim: int,
    positions: Int[Array, "tokens *axes"],
    total_lengths: Int[Array, " tokens"],
    step: StepContext,
) -> Rotation:
    """A `rotation` that is worked out once, however many layers read it."""
    table = functools.partial(rotation, rope, head_dim, positions, total_lengths)
    if not step.devices.profile.is_host:
        return table()
    # XLA:CPU would fuse cos and sin into every layer, and work them out for each head. Only a `cond` stops it.
    turn: Rotation = jax.lax.cond(
        step.batch.live > 0, table, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(table))
    )
    return turn


def rotate(
    x: Float[Array, "tokens heads width"], scheme: plan.Position, turn: Rotation | None
) -> Float[Array, "tokens heads width"]:
    """Apply RoPE, and lay the pairs out in halves. Queries and keys are reordered alike, which keeps their products."""
    if turn is None or not isinstance(scheme, plan.Rope):
        return x
    cos, sin = (table[:, None, :] for table in turn)
    pairs = cos.shape[-1]
    if scheme.pairing == "halves":
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    else:
        first, second = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, x[..., 2 * pairs :]], axis=-1)


def slopes(alibi: plan.Alibi, heads: int) -> Float[Array, " heads"]:
    """ALiBi's slopes: a geometric series for the largest power of two of heads, and the rest between its terms."""
    whole = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return jnp.asarray(alibi.scale * 2 ** (-alibi.max_bias * steps / whole), jnp.float32)


def waves(scheme: plan.Sinusoidal, positions: Int[Array, " tokens"], width: int) -> Float[Array, "tokens width"]:
    """The sinusoidal embedding of each position."""
    rates = jnp.asarray(10_000 ** (-np.arange(width // 2) / (scheme.steps or width // 2)), jnp.float32)
    angles = (positions + scheme.offset)[:, None].astype(jnp.float32) * rates[None]
    return jnp.pad(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1), ((0, 0), (0, width % 2)))
