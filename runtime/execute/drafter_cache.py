"""The part of a step that fills a hidden-state drafter's cache. The taps never leave the step's program."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.contract.compiled import Arrays, Cache
from tomlm.core.contract.drafter import DRAFT_EXTEND, TAPS
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.programs import block_table
from tomlm.runtime.schedule.policy import longest_burst

Call = Callable[[str, Cache, Arrays], tuple[Arrays, Cache]]
"""Runs the model's program of this name, with its weights."""
FEATURES = "features"


def room_for_taps(manifest: Manifest, rows: int) -> Float[Array, "longest rows width"] | None:
    """An array for the taps of each step of a burst, if the model has a drafter."""
    if manifest.drafter is None:
        return None
    bucket = next(each for each in manifest.buckets if each.phase == "decode" and each.sequences == rows)
    port = manifest.programs[DRAFT_EXTEND].inputs[TAPS]
    return jnp.zeros((longest_burst(manifest, bucket), rows, *port.shape), port.dtype)


def extend(
    call: Call, cache: Cache, fields: Arrays, taps: Float[Array, "tokens width"], sampled: Int[Array, " rows"]
) -> tuple[Float[Array, "rows features"], Cache]:
    """Cache a step's tokens. Return the features of each row that sampled, from which a draft can start."""
    outputs, cache = call(DRAFT_EXTEND, cache, fields | {TAPS: taps, "next_tokens": _next_tokens(fields, sampled)})
    return outputs[FEATURES][fields["row_tokens"]], cache


def extend_after_burst(
    call: Call,
    manifest: Manifest,
    cache: Cache,
    fields: Arrays,
    taps: Float[Array, "longest rows width"],
    sampled: Int[Array, "burst rows"],
    steps: Int[Array, ""],
) -> tuple[Float[Array, "rows features"], Cache]:
    """Cache all of a burst's tokens as one prefill, which reads the drafter's weights once and not for each token."""
    longest, rows, _ = taps.shape
    bucket = next(each for each in manifest.buckets if each.phase == "prefill" and each.tokens >= longest * rows)
    live = jnp.where(steps > 0, fields["offsets"][-1], 0)
    is_live, steps = jnp.arange(rows) < live, jnp.maximum(steps, 1)

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, bucket.sequences - rows), *[(0, 0)] * (array.ndim - 1)])

    row, step = jnp.divmod(jnp.arange(bucket.tokens), steps)
    places = step, jnp.minimum(row, rows - 1)
    inputs = {
        TAPS: taps[places],
        "next_tokens": jax.vmap(functools.partial(_next_tokens, fields))(sampled)[places],
        "offsets": jnp.minimum(jnp.arange(bucket.sequences + 1), live) * steps,
        **{name: padded(jnp.where(is_live, fields[name] + steps - 1, 0)) for name in ("lengths", "total_lengths")},
        **{name: padded(fields[name]) for name in map(block_table, range(len(manifest.cache_groups)))},
    }
    outputs, cache = call(DRAFT_EXTEND, cache, inputs)
    return outputs[FEATURES][(fields["row_tokens"] + 1) * steps - 1], cache


def _next_tokens(fields: Arrays, sampled: Int[Array, " rows"]) -> Int[Array, " tokens"]:
    """The token after each of a step's. The host gave those of prompts, and the others were just sampled."""
    following = fields["next_tokens"]
    is_live = jnp.arange(len(sampled)) < fields["live_rows"][0]
    places = jnp.where(is_live, fields["row_tokens"], len(following))
    return following.at[places].set(jnp.maximum(sampled, 0), mode="drop")
