"""Sampling and scoring in plain XLA. Every option is data, and nothing is sorted."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt16, UInt32

from tomlm.core.kernels.sampling import FAILED, REAL_SETTINGS, SETTINGS, LogitEdits, Sampler

ONE_BITS = 0x3F800000
"""The bits of 1.0 in float32. Positive floats are ordered as their bits are."""


class XlaSampler(Sampler):
    def sample(
        self,
        logits: Float[Array, "rows padded"],
        settings: Int[Array, "rows settings"],
        edits: LogitEdits,
        live: Int[Array, ""],
    ) -> Int[Array, "rows results"]:
        named = {
            name: settings[:, index : index + 1].view(jnp.float32 if name in REAL_SETTINGS else jnp.int32)
            for index, name in enumerate(SETTINGS)
        }
        normaliser, logits = _normaliser(logits), logits[:, : self.vocab]
        scores = _edit(logits, named, *edits)
        greedy = _argmax(scores)
        best, is_random = _pick(scores, greedy), named["temperature"] > 0
        drawn = jax.lax.cond(is_random.any(), lambda: _draw(scores - best, named), lambda: greedy)
        tokens = jnp.where(is_random, drawn, greedy)
        logprobs = _pick(logits, tokens) - normaliser
        tokens = jnp.where(jnp.isfinite(normaliser) & jnp.isfinite(best), tokens, FAILED)
        top = _top(logits, normaliser, self.top, (named["top_logprobs"] > 0).any())
        return jnp.concatenate([tokens, logprobs.view(jnp.int32), top], axis=1)

    def score(
        self,
        logits: Float[Array, "rows padded"],
        candidates: Int[Array, "rows candidates"],
        wants_top: Bool[Array, ""],
        live: Int[Array, ""],
    ) -> Int[Array, "rows results"]:
        normaliser = _normaliser(logits)
        chosen = jnp.take_along_axis(logits, candidates, axis=1, mode="promise_in_bounds") - normaliser
        top = _top(logits[:, : self.vocab], normaliser, self.top, wants_top)
        return jnp.concatenate([chosen.view(jnp.int32), top], axis=1)


def _edit(
    logits: Float[Array, "rows vocab"],
    settings: dict[str, Array],
    allowed: UInt32[Array, "rows words"],
    counts: UInt16[Array, "rows vocab"],
    biases: Int[Array, "rows 2 biases"],
) -> Float[Array, "rows vocab"]:
    """Apply the biases, the repetition penalty, the presence and frequency penalties, and then the bans."""
    rows, vocab = logits.shape
    scores = logits.at[jnp.arange(rows)[:, None], biases[:, 0]].add(biases[:, 1].view(jnp.float32), mode="drop")
    penalty, generated = settings["repetition_penalty"], counts.astype(jnp.float32) - 1
    scores = jnp.where(generated >= 0, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= jnp.where(generated > 0, settings["presence_penalty"] + settings["frequency_penalty"] * generated, 0)
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, :]) & 1
    return jnp.where(bits.reshape(rows, -1)[:, :vocab] == 1, scores, -jnp.inf)


def _draw(gaps: Float[Array, "rows vocab"], settings: dict[str, Array]) -> Int[Array, "rows 1"]:
    """Sample under temperature, top-k, top-p and min-p, given each score less the best.

    This is the Gumbel-max trick without its logarithms: the token whose weight over an exponential draw is greatest is
    a fair sample. If it is outside the top-p set then so is every lighter token, and the maximum is taken without them.
    """
    temperature, top_p = settings["temperature"], settings["top_p"]
    weights = jnp.exp(gaps / jnp.where(temperature > 0, temperature, 1))
    floor = _kth_largest(weights, settings["top_k"])
    # Rounding must not let in a token that is exactly at the edge.
    nucleus = top_p * (1 - 1e-6) * jnp.where(weights >= floor, weights, 0).sum(1, keepdims=True)
    noisy = weights / _exponential(settings, gaps.shape[1])
    noisy = jnp.where(weights >= jnp.maximum(floor, settings["min_p"]), noisy, -1)

    def pick_winner(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, rejected, _ = state
        winner = _argmax(jnp.where(weights > rejected, noisy, -1))
        weight = _pick(weights, winner)
        heavier = jnp.where(weights > weight, weights, 0).sum(1, keepdims=True)
        outside = (heavier >= nucleus) & (heavier > 0) & (top_p < 1)
        return winner, jnp.where(outside, weight, rejected), outside.any()

    start = (jnp.zeros_like(settings["top_k"]), jnp.zeros_like(top_p), jnp.array(True))
    winner: Array = jax.lax.while_loop(lambda state: state[2], pick_winner, start)[0]
    return winner


def _kth_largest(weights: Float[Array, "rows vocab"], k: Int[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    """Bisect for a floor that only the `k` largest weights and their ties reach. A `k` of 0 gives a floor of 0."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        count = jnp.where(weights >= middle.view(jnp.float32), 1.0, 0.0).sum(1, keepdims=True).astype(jnp.int32)
        return jnp.where(count >= k, middle, low), jnp.where(count <= k, middle, high)

    start = (jnp.zeros_like(k), jnp.where(k > 0, ONE_BITS + 1, 0))
    low: Array = jax.lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), halve, start)[0]
    return low.view(jnp.float32)


def _exponential(settings: dict[str, Array], vocab: int) -> Float[Array, "rows vocab"]:
    """Draw noise that depends on the seed, the position and the token, and so not on the batch."""
    low, high, position = (settings[name].view(jnp.uint32) for name in ("seed_low", "seed_high", "position"))
    inner = _mix(low + _mix(position))
    bits = _mix(_mix(jnp.arange(vocab, dtype=jnp.uint32)[None, :] ^ inner) + _mix(high + inner))
    uniform = ((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    return jnp.negative(jnp.log1p(-uniform))


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """This is MurmurHash3's finaliser, which takes a few instructions, here and in the C++ twin."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.bitwise_xor(bits, bits >> 16)


def _top(
    logits: Float[Array, "rows vocab"], normaliser: Float[Array, "rows 1"], count: int, wanted: Bool[Array, ""]
) -> Int[Array, "rows top"]:
    """Find the likeliest tokens and their log-probs in one pass each. `lax.top_k` would sort every row on a GPU."""
    ids = jnp.arange(logits.shape[1])[None, :]

    def find_next(rank: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, last_token, last_logit = state
        left = jnp.where((logits < last_logit) | ((logits == last_logit) & (ids > last_token)), logits, -jnp.inf)
        token, logit = _argmax(left), left.max(1, keepdims=True)
        found = jnp.stack([token, (logit - normaliser).view(jnp.int32)], axis=1)
        return jax.lax.dynamic_update_slice_in_dim(top, found, rank, axis=2), token, logit

    rows = len(logits)
    start = jnp.zeros((rows, 2, count), jnp.int32), jnp.zeros((rows, 1), jnp.int32), jnp.full_like(normaliser, jnp.inf)
    top: Array = jax.lax.fori_loop(0, jnp.where(wanted, count, 0), find_next, start)[0]
    return top.reshape(rows, 2 * count)


def _normaliser(logits: Float[Array, "rows padded"]) -> Float[Array, "rows 1"]:
    top = logits.max(1, keepdims=True)
    return top + jnp.log(jnp.exp(logits - top).sum(1, keepdims=True))


def _argmax(values: Float[Array, "rows vocab"]) -> Int[Array, "rows 1"]:
    return jax.lax.argmax(values, 1, jnp.int32)[:, None]


def _pick(values: Float[Array, "rows vocab"], index: Int[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    return jnp.take_along_axis(values, index, axis=1, mode="promise_in_bounds")
