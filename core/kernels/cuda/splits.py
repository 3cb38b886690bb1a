"""Attention is split over keys, so that one long sequence fills the card, and the splits' results are merged."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.kernels.xla.attention import MASKED


@dataclasses.dataclass(frozen=True)
class Splits:
    """A split is a run of the keys that one tile of queries sees, cut at page edges.

    A tile's splits are neighbours. Splits left over come last, and are empty.
    """

    tiles: Int[Array, " splits"]
    turns: Int[Array, " splits"]
    """Each split's place among those of its tile."""
    starts: Int[Array, " splits"]
    stops: Int[Array, " splits"]
    counts: Int[Array, " tiles"]
    of_tile: Int[Array, "most tiles"]
    """The splits of each tile, where `is_real`."""
    is_real: Bool[Array, "most tiles"]

    @classmethod
    def share(
        cls, starts: Int[Array, " tiles"], stops: Int[Array, " tiles"], page: int, wanted: int, most: int
    ) -> "Splits":
        """Cuts the tiles' keys into about `wanted` splits of equal length, of which no tile has more than `most`.

        Each tile that sees a key gets one split, and fewer than `wanted` are added to those.
        """
        pages = jnp.where(starts < stops, (stops + page - 1) // page - starts // page, 0)
        counts = jnp.minimum(-(-pages // (pages.sum() // wanted + 1)), most)
        ends = jnp.cumsum(counts)

        split = jnp.arange(min(starts.size + wanted, starts.size * most))
        tile = jnp.sum(split[:, None] >= ends[None, :-1], axis=1)
        turn, count = split - (ends - counts)[tile], jnp.maximum(counts[tile], 1)

        def edge(turn: Array) -> Array:
            return (starts[tile] // page + pages[tile] * turn // count) * page

        every_turn = jnp.arange(most)[:, None]
        is_real = every_turn < counts[None, :]
        return cls(
            tiles=tile,
            turns=turn,
            starts=jnp.maximum(edge(turn), starts[tile]),
            stops=jnp.where(split < ends[-1], jnp.minimum(edge(turn + 1), stops[tile]), 0),
            counts=counts,
            of_tile=jnp.where(is_real, (ends - counts)[None, :] + every_turn, 0),
            is_real=is_real,
        )


def merge(
    mixed: Float[Array, "most tokens heads value_dim"],
    log_sums: Float[Array, "most tokens heads"],
    is_real: Bool[Array, "most tokens"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    """Returns the mean of the splits' results, weighted by their softmax sums.

    A softmax would take four launches. This is one reduction over (log-sum, mean) pairs, held as complex numbers
    because XLA fuses nothing after a reduction that has two results.
    """

    def join(left: Array, right: Array) -> Array:
        major, minor = jnp.where(left.real > right.real, left, right), jnp.where(left.real > right.real, right, left)
        ratio = jnp.exp(minor.real - major.real)
        return lax.complex(major.real + jnp.log(1 + ratio), (major.imag + minor.imag * ratio) / (1 + ratio))

    nothing = jnp.complex64(MASKED)
    pairs = lax.complex(jnp.broadcast_to(log_sums[..., None], mixed.shape), mixed.astype(jnp.float32))
    pairs = jnp.where(is_real[:, :, None, None], pairs, nothing)
    if sinks is not None:  # A sink is one more split, whose mean is zero.
        pairs = jnp.concatenate([pairs, jnp.broadcast_to(sinks[:, None].astype(pairs.dtype), pairs[:1].shape)])
    whole: Array = lax.reduce(pairs, nothing, join, (0,))
    return whole.imag
