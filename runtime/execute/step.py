"""The program of one step: the forward pass, the head and the sampler. It is lowered from abstract arguments."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt16, UInt32

from tomlm.core.contract.compiled import Arrays, Cache, CompiledSpec
from tomlm.core.contract.drafter import TAPS
from tomlm.core.contract.manifest import Bucket
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.kernels.sampling import SETTINGS, LogitEdits, Sampler
from tomlm.runtime.execute import drafter_cache
from tomlm.runtime.execute.logit_edits import abstract_edits
from tomlm.runtime.execute.packing import IMAGE_ROWS, INPUT_SOURCES, BufferLayout
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.request import MAX_TOP_LOGPROBS
from tomlm.runtime.schedule.policy import MAX_BURST

MAX_COUNT = np.iinfo(np.uint16).max
"""Penalty counts stop at this."""


@dataclasses.dataclass(frozen=True)
class Closure:
    """What a program closes over. It takes weights and adapters as a flat list, which is quickest to dispatch."""

    compiled: CompiledSpec
    tree: Any
    sampler: Sampler

    def call(self, leaves: list[Array], name: str, cache: Cache, arrays: Arrays) -> tuple[Arrays, Cache]:
        """Run one of the model's programs on those of the arrays that are its inputs."""
        program, (weights, adapters) = self.compiled.manifest.programs[name], jax.tree.unflatten(self.tree, leaves)
        inputs = {port: arrays[port] for port in program.inputs}
        return self.compiled.functions[name](weights, adapters if program.stateful else {}, cache, inputs)

    def logits(self, leaves: list[Array], hidden: Array, live: Array) -> Array:
        outputs, _ = self.call(leaves, "head", (), {"hidden": hidden, "live": live})
        return outputs["logits"]


class _Burst(NamedTuple):
    """What the loop of a burst carries from one token to the next."""

    steps: Int[Array, ""]
    is_done: Bool[Array, " rows"]
    tokens: Int[Array, " rows"]
    results: Int[Array, "burst rows results"]
    cache: Cache
    counts: UInt16[Array, "rows vocab"]
    taps: Float[Array, "longest rows width"] | None
    """The taps of each step so far, if the model has a drafter."""


def abstract_last_tokens(placement: Placement) -> jax.ShapeDtypeStruct:
    """The token that each row of the last step sampled. Every bucket takes this array and overwrites it."""
    return placement.abstract((placement.manifest.max_sequences,), np.int32)


def resolve_in_flight(tokens: Int[Array, "*shape"], last_tokens: Int[Array, " most"]) -> Int[Array, "*shape"]:
    """Replace each `~row` with the token that this row of the last step sampled."""
    return jnp.where(tokens < 0, last_tokens[jnp.maximum(~tokens, 0)], tokens)


def lower_step(
    compiled: CompiledSpec,
    bucket: Bucket,
    pages: tuple[int, ...],
    placement: Placement,
    vocab: int | None = None,
    with_images: bool = False,
) -> jax.stages.Lowered:
    """Lower the forward pass, the head and the sampler for one bucket. Compile the result with `placement.compile`."""
    vocab = vocab or compiled.manifest.vocab_size
    closure, leaves = close_over(compiled, placement, vocab)
    program = IMAGE_PREFILL if with_images else bucket.phase
    layout = BufferLayout.of(compiled.manifest, bucket, program)
    cache, buffer = placement.abstract_cache(pages), placement.abstract((layout.size,), np.int32)
    edits = abstract_edits(placement, bucket.sequences, vocab)
    donated = ("cache", "last_tokens", "counts") if layout.bursts else ("cache", "last_tokens")
    # JAX keeps a function's programs as long as the function lives, so each gets its own, which ends with the model.
    step = jax.jit(functools.partial(_step, closure, program, layout), donate_argnames=donated)
    arguments = [leaves, cache, abstract_last_tokens(placement), buffer, *edits]
    if with_images:
        rows = compiled.manifest.programs[program].abstract_inputs(bucket.counts)[IMAGE_ROWS]
        arguments.append(placement.abstract(rows.shape, rows.dtype))
    return placement.lower(step, *arguments)


def close_over(compiled: CompiledSpec, placement: Placement, vocab: int) -> tuple[Closure, list[Any]]:
    leaves, tree = jax.tree.flatten((placement.abstract_weights(), placement.abstract_adapters()))
    return Closure(compiled, tree, placement.kernels.sampler(vocab, MAX_TOP_LOGPROBS)), leaves


def _step(
    closure: Closure,
    program: str,
    layout: BufferLayout,
    leaves: list[Array],
    cache: Cache,
    last_tokens: Int[Array, " most"],
    buffer: Int[Array, " size"],
    allowed: UInt32[Array, "rows words"],
    counts: UInt16[Array, "rows vocab"],
    biases: Int[Array, "rows 2 biases"],
    image_rows: Float[Array, "tokens features hidden"] | None = None,
) -> tuple[Cache, Int[Array, " most"], UInt16[Array, "rows vocab"] | None, Int[Array, "burst rows results"], Arrays]:
    """Return the new cache and last tokens, the counts if a burst took them, the results, and the program's outputs."""
    manifest, fields, call = closure.compiled.manifest, layout.views(buffer), functools.partial(closure.call, leaves)
    if image_rows is not None:
        fields[IMAGE_ROWS] = image_rows
    live = fields["live_rows"][0]
    counters = [name for name, source in INPUT_SOURCES.items() if source.counts_tokens and name in fields]

    def run(tokens: Array, cache: Cache, counts: Array, ahead: Array | None = None) -> tuple[Array, Arrays, Cache]:
        """Run the step, or a decode step as it would be after `ahead` more tokens in each row."""
        inputs = fields | {"tokens": jnp.maximum(tokens, 0)}  # A row that failed runs on until the host hears of it.
        settings = fields["settings"]
        if ahead is not None:
            inputs |= {name: fields[name] + ahead for name in counters}
            settings += ahead[:, None] * np.array([[name == "position" for name in SETTINGS]], np.int32)
        outputs, cache = call(program, cache, inputs)
        logits = closure.logits(leaves, outputs["hidden"][fields["row_tokens"]], live)
        return closure.sampler.sample(logits, settings, LogitEdits(allowed, counts, biases), live), outputs, cache

    tokens = resolve_in_flight(fields["tokens"], last_tokens)
    outputs: Arrays = {}
    if layout.bursts:
        end = _burst(run, tokens, cache, counts, fields, drafter_cache.room_for_taps(manifest, len(tokens)))
        results, sampled, cache, new_counts = end.results, end.tokens, end.cache, end.counts
    else:
        result, outputs, cache = run(tokens, cache, counts)
        results, sampled, new_counts = result[None], result[:, 0], None

    padding = (0, len(last_tokens) - len(sampled))
    if manifest.drafter is not None:
        if layout.bursts and end.taps is not None:
            burst = end.taps, results[:, :, 0], end.steps
            features, cache = drafter_cache.extend_after_burst(call, manifest, cache, fields, *burst)
        else:
            features, cache = drafter_cache.extend(call, cache, fields, outputs[TAPS], sampled)
        outputs = outputs | {drafter_cache.FEATURES: jnp.pad(features, (padding, (0, 0)))}
    # Only reads need the final hidden states, and a step with reads is a prefill.
    left_out = (TAPS, "hidden") if program == "decode" else (TAPS,)
    outputs = {name: array for name, array in outputs.items() if name not in left_out}
    return cache, jnp.pad(sampled, padding), new_counts, results, outputs


def _burst(
    run: Any,
    tokens: Int[Array, " rows"],
    cache: Cache,
    counts: UInt16[Array, "rows vocab"],
    fields: Arrays,
    taps: Float[Array, "longest rows width"] | None,
) -> _Burst:
    """Decode until the burst is over, or every row is done.

    A row is done once it has sampled a stop id. It keeps that token and runs on, in its own pages, to no effect.
    """
    rows = jnp.arange(len(tokens))
    is_padding = rows >= fields["offsets"][-1]

    def is_stop(tokens: Array) -> Array:
        return (tokens[:, None] == fields["stop_ids"]).any(axis=1)

    def goes_on(state: _Burst) -> Array:
        return (state.steps < fields["burst"][0]) & ~state.is_done.all()

    def decode(state: _Burst) -> _Burst:
        result, outputs, cache = run(state.tokens, state.cache, state.counts, jnp.where(is_padding, 0, state.steps))
        tokens = jnp.where(state.is_done, state.tokens, result[:, 0])
        places = rows, jnp.maximum(tokens, 0)
        counts = state.counts.at[places].set(jnp.clip(state.counts[places], 1, MAX_COUNT - 1) + 1)
        results = state.results.at[state.steps].set(result)
        taps = None if state.taps is None else state.taps.at[state.steps].set(outputs[TAPS])
        return _Burst(state.steps + 1, state.is_done | is_stop(tokens), tokens, results, cache, counts, taps)

    is_done = is_padding | ((fields["tokens"] < 0) & is_stop(tokens))  # A stop id in the prompt stops nothing.
    results = jnp.zeros((MAX_BURST, len(tokens), 2 + 2 * MAX_TOP_LOGPROBS), jnp.int32)
    start = _Burst(jnp.int32(0), is_done, tokens, results, cache, counts, taps)
    return jax.lax.while_loop(goes_on, decode, start)
