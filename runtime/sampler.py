"""The sampler, which runs on the device at the end of each step. Every option is data, and nothing is sorted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt16, UInt32

from tomlm.runtime.request import MAX_TOP_LOGPROBS

REAL_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
WHOLE_SETTINGS = ("top_k", "top_logprobs", "seed_low", "seed_high", "position")
SETTINGS = REAL_SETTINGS + WHOLE_SETTINGS
"""The columns of a row's settings. Real numbers travel as their bits."""
RESULT_WIDTH = 2 + 2 * MAX_TOP_LOGPROBS
"""A row's result is the token, its log-prob, the top tokens and their log-probs."""
FAILED = -1
"""The token of a row that has a NaN, or in which nothing is allowed."""
ONE_BITS = 0x3F800000


class Edits(NamedTuple):
    """What changes each row's logits: arrays, or their abstract shapes."""

    allowed: Any
    """uint32 `[rows, words]`: a bit for each token."""
    counts: Any
    """uint16 `[rows, vocab]`: 0 for a token that has not occurred, and else 1 + the times that it was generated."""
    biases: Any
    """int32 `[rows, 2, MAX_LOGIT_BIASES]`: tokens, padded with one that is out of range, and their biases' bits."""


def sample(
    logits: Float[Array, "rows padded"],
    settings: Int[Array, "rows settings"],
    edits: Edits,
    live: Int[Array, ""],
    row_by_row: bool,
) -> Int[Array, "rows results"]:
    """Choose a token for each live row, from the first `edits.counts.shape[1]` of the vocabulary."""
    return _map_rows(_sample, (logits, settings, *edits), live, row_by_row)


def score(
    logits: Float[Array, "rows padded"],
    candidates: Int[Array, "rows candidates"],
    wants_top: Bool[Array, ""],
    live: Int[Array, ""],
    vocab: int,
    row_by_row: bool,
) -> Int[Array, "rows results"]:
    """The bits of each live row's candidates' log-probs, then its top tokens and theirs."""

    def block(logits: Array, candidates: Array) -> Array:
        normaliser = _normaliser(logits)
        chosen = jnp.take_along_axis(logits, candidates, axis=1, mode="promise_in_bounds") - normaliser
        return jnp.concatenate([chosen.view(jnp.int32), _top(logits[:, :vocab], normaliser, wants_top)], axis=1)

    return _map_rows(block, (logits, candidates), live, row_by_row)


def _map_rows(function: Callable[..., Array], arrays: tuple[Array, ...], live: Int[Array, ""], loop: bool) -> Array:
    """A GPU takes all rows at once. A CPU takes one at a time, in cache, and skips padding and unused options."""
    if not loop or len(arrays[0]) == 1:
        return function(*arrays)
    function = jax.jit(function)

    def visit(row: Int[Array, ""], out: Array) -> Array:
        result = function(
            *(jax.lax.dynamic_slice_in_dim(array, row, 1, allow_negative_indices=False) for array in arrays)
        )
        return jax.lax.dynamic_update_slice_in_dim(out, result, row, 0, allow_negative_indices=False)

    one = jax.eval_shape(function, *(jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype) for array in arrays))
    out: Array = jax.lax.fori_loop(0, live, visit, jnp.zeros((len(arrays[0]), one.shape[1]), one.dtype))
    return out


def _sample(
    logits: Float[Array, "rows padded"],
    columns: Int[Array, "rows settings"],
    allowed: UInt32[Array, "rows words"],
    counts: UInt16[Array, "rows vocab"],
    biases: Int[Array, "rows 2 biases"],
) -> Int[Array, "rows results"]:
    settings = {
        name: columns[:, index : index + 1].view(jnp.float32 if name in REAL_SETTINGS else jnp.int32)
        for index, name in enumerate(SETTINGS)
    }
    normaliser, logits = _normaliser(logits), logits[:, : counts.shape[1]]
    scores = _edit(logits, settings, allowed, counts, biases)
    greedy = _argmax(scores)
    best, is_random = _pick(scores, greedy), settings["temperature"] > 0
    drawn = jax.lax.cond(is_random.any(), lambda: _draw(scores - best, settings), lambda: greedy)
    tokens = jnp.where(is_random, drawn, greedy)
    logprobs = _pick(logits, tokens) - normaliser
    tokens = jnp.where(jnp.isfinite(normaliser) & jnp.isfinite(best), tokens, FAILED)
    top = _top(logits, normaliser, (settings["top_logprobs"] > 0).any())
    return jnp.concatenate([tokens, logprobs.view(jnp.int32), top], axis=1)


def _edit(
    logits: Float[Array, "rows vocab"],
    settings: dict[str, Array],
    allowed: UInt32[Array, "rows words"],
    counts: UInt16[Array, "rows vocab"],
    biases: Int[Array, "rows 2 biases"],
) -> Float[Array, "rows vocab"]:
    """Bias, the repetition penalty, the presence and frequency penalties, then bans."""
    rows, vocab = logits.shape
    scores = logits.at[jnp.arange(rows)[:, None], biases[:, 0]].add(biases[:, 1].view(jnp.float32), mode="drop")
    penalty, generated = settings["repetition_penalty"], counts.astype(jnp.float32) - 1
    scores = jnp.where(generated >= 0, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= jnp.where(generated > 0, settings["presence_penalty"] + settings["frequency_penalty"] * generated, 0)
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, :]) & 1
    return jnp.where(bits.reshape(rows, -1)[:, :vocab] == 1, scores, -jnp.inf)


def _draw(gaps: Float[Array, "rows vocab"], settings: dict[str, Array]) -> Int[Array, "rows 1"]:
    """Temperature, top-k, top-p and min-p, given each score less the best.

    The winner of a race, in which each token's time is an exponential draw over its weight, is a fair sample. If it
    is outside the top-p set then so is every lighter token, and the race is read again without them.
    """
    temperature, top_p = settings["temperature"], settings["top_p"]
    weights = jnp.exp(gaps / jnp.where(temperature > 0, temperature, 1))
    floor = _kth_largest(weights, settings["top_k"])
    # Rounding must not let in a token that is exactly at the edge.
    nucleus = top_p * (1 - 1e-6) * jnp.where(weights >= floor, weights, 0).sum(1, keepdims=True)
    speeds = weights / _exponential(settings, gaps.shape[1])
    speeds = jnp.where(weights >= jnp.maximum(floor, settings["min_p"]), speeds, -1)

    def race(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, rejected, _ = state
        winner = _argmax(jnp.where(weights > rejected, speeds, -1))
        weight = _pick(weights, winner)
        heavier = jnp.where(weights > weight, weights, 0).sum(1, keepdims=True)
        outside = (heavier >= nucleus) & (heavier > 0) & (top_p < 1)
        return winner, jnp.where(outside, weight, rejected), outside.any()

    start = (jnp.zeros_like(settings["top_k"]), jnp.zeros_like(top_p), jnp.array(True))
    winner: Array = jax.lax.while_loop(lambda state: state[2], race, start)[0]
    return winner


def _kth_largest(weights: Float[Array, "rows vocab"], k: Int[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    """A floor that just the `k` largest weights reach (and their ties), by bisection on its bits. 0 if `k` is."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        count = jnp.where(weights >= middle.view(jnp.float32), 1.0, 0.0).sum(1, keepdims=True).astype(jnp.int32)
        return jnp.where(count >= k, middle, low), jnp.where(count <= k, middle, high)

    start = (jnp.zeros_like(k), jnp.where(k > 0, ONE_BITS + 1, 0))
    low: Array = jax.lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), halve, start)[0]
    return low.view(jnp.float32)


def _exponential(settings: dict[str, Array], vocab: int) -> Float[Array, "rows vocab"]:
    """Noise that depends on the seed, the position and the token, and so not on the batch."""
    low, high, position = (settings[name].view(jnp.uint32) for name in ("seed_low", "seed_high", "position"))
    inner = _mix(low + _mix(position))
    bits = _mix(_mix(jnp.arange(vocab, dtype=jnp.uint32)[None, :] ^ inner) + _mix(high + inner))
    return -jnp.log1p(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * -(2.0**-31))


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser. JAX's own generator is several times dearer to compile and to run on a CPU."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _top(
    logits: Float[Array, "rows vocab"], normaliser: Float[Array, "rows 1"], wanted: Bool[Array, ""]
) -> Int[Array, "rows top"]:
    def find() -> Array:
        missing = max(MAX_TOP_LOGPROBS - logits.shape[1], 0)
        values, tokens = jax.lax.top_k(
            jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf), MAX_TOP_LOGPROBS
        )
        return jnp.concatenate([tokens, (values - normaliser).view(jnp.int32)], axis=1)

    top: Array = jax.lax.cond(wanted, find, lambda: jnp.zeros((len(logits), 2 * MAX_TOP_LOGPROBS), jnp.int32))
    return top


def _normaliser(logits: Float[Array, "rows padded"]) -> Float[Array, "rows 1"]:
    top = logits.max(1, keepdims=True)
    return top + jnp.log(jnp.exp(logits - top).sum(1, keepdims=True))


def _argmax(values: Float[Array, "rows vocab"]) -> Int[Array, "rows 1"]:
    return jax.lax.argmax(values, 1, jnp.int32)[:, None]


def _pick(values: Float[Array, "rows vocab"], index: Int[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    return jnp.take_along_axis(values, index, axis=1, mode="promise_in_bounds")
