"""The programs that the device runs: a step, a reading of log-probs, a page's copy and an adapter's load."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.contract.compiled import Cache, CompiledSpec, Function
from tomlm.core.contract.manifest import Bucket
from tomlm.core.kernels.cpu.sampler import sampler_for
from tomlm.core.kernels.sampling import SETTINGS, LogitEdits
from tomlm.core.kernels.xla.sampler import Sampler
from tomlm.runtime.execute.packing import BufferLayout
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.request import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS
from tomlm.runtime.schedule.scheduler import MAX_BURST

READ_ROWS, READ_CANDIDATES = 64, 256


@dataclasses.dataclass(frozen=True)
class _Model:
    """What a program closes over. Weights and adapters come as a flat list, which is quickest to dispatch."""

    forward: Function
    head: Function
    inputs: tuple[str, ...]
    tree: Any
    sampler: Sampler


def abstract_edits(placement: Placement, rows: int, vocab: int) -> LogitEdits:
    return LogitEdits(
        placement.abstract((rows, -(-vocab // 32)), np.uint32),
        placement.abstract((rows, vocab), np.uint16),
        placement.abstract((rows, 2, MAX_LOGIT_BIASES), np.int32),
    )


def abstract_results(placement: Placement) -> jax.ShapeDtypeStruct:
    """The same for every bucket, since a step's results are an input of the next."""
    rows = max(MAX_BURST, *(bucket.sequences for bucket in placement.manifest.buckets))
    return placement.abstract((rows, 2 + 2 * MAX_TOP_LOGPROBS), np.int32)


def lower_step(
    compiled: CompiledSpec, bucket: Bucket, pages: tuple[int, ...], placement: Placement, vocab: int | None = None
) -> jax.stages.Lowered:
    """Forward pass, head and sampler for one bucket, from abstract arguments. Compile it with `placement.compile`."""
    leaves, tree = jax.tree.flatten((placement.abstract_weights(), placement.abstract_adapters()))
    decoding, layout = bucket.phase == "decode", BufferLayout.of(compiled.manifest, bucket)
    vocab = vocab or compiled.manifest.vocab_size
    sampler = sampler_for(placement.kernels, vocab, MAX_TOP_LOGPROBS)
    model = _Model(
        compiled.functions[bucket.phase],
        compiled.functions["head"],
        tuple(compiled.manifest.programs[bucket.phase].inputs),
        tree,
        sampler,
    )
    cache, buffer = placement.abstract_cache(pages), placement.abstract((layout.size,), np.int32)
    edits = abstract_edits(placement, bucket.sequences, vocab)
    # JAX keeps a function's programs as long as the function lives, so each gets its own, which ends with the model.
    step = jax.jit(functools.partial(_step, model, layout, decoding), donate_argnames="cache")
    return placement.lower(step, leaves, cache, buffer, abstract_results(placement), edits)


def lower_read(compiled: CompiledSpec, placement: Placement, vocab: int) -> jax.stages.Lowered:
    """Log-probs for a block of hidden rows. A whole prompt's logits could take gigabytes."""
    leaves, tree = jax.tree.flatten((placement.abstract_weights(), placement.abstract_adapters()))
    hidden = placement.abstract((READ_ROWS, compiled.manifest.hidden_size), np.float32)
    candidates = placement.abstract((READ_ROWS, READ_CANDIDATES), np.int32)
    flags = placement.abstract((), np.bool_), placement.abstract((), np.int32)
    model = _Model(
        compiled.functions["prefill"],
        compiled.functions["head"],
        (),
        tree,
        sampler_for(placement.kernels, vocab, MAX_TOP_LOGPROBS),
    )
    read = jax.jit(functools.partial(_read, model, placement.kernels.activation_dtype))
    return placement.lower(read, leaves, hidden, candidates, *flags)


def lower_copy(placement: Placement, pages: tuple[int, ...], group: int) -> jax.stages.Lowered:
    page = placement.abstract((), np.int32)
    return placement.lower(_copy_page, placement.page_axis, placement.abstract_cache(pages)[group], page, page)


def lower_fill(placement: Placement) -> jax.stages.Lowered:
    slots = placement.abstract_adapters()
    factors = jax.tree.map(lambda leaf: placement.abstract(leaf.shape[1:], leaf.dtype), slots)
    return placement.lower(_fill_slot, slots, factors, placement.abstract((), np.int32))


def _step(
    model: _Model,
    layout: BufferLayout,
    decoding: bool,
    leaves: list[Array],
    cache: Cache,
    buffer: Int[Array, " size"],
    previous: Int[Array, "most results"],
    edits: LogitEdits,
) -> tuple[Int[Array, "most results"], Float[Array, "tokens hidden"] | None, Cache]:
    weights, adapters = jax.tree.unflatten(model.tree, leaves)
    fields = layout.views(buffer)
    given, live = fields["tokens"], fields["live"][0]
    tokens = jnp.where(given < 0, previous[jnp.maximum(~given, 0), 0], given)

    def run(tokens: Array, cache: Cache, ahead: Array | int) -> tuple[Array, Array, Cache]:
        inputs = {name: fields[name] for name in model.inputs} | {"tokens": jnp.maximum(tokens, 0)}
        inputs |= {name: fields[name] + ahead for name in ("lengths", "total_lengths")}
        outputs, cache = model.forward(weights, adapters, cache, inputs)
        hidden = outputs["hidden"]
        logits = model.head(weights, {}, (), {"hidden": hidden[fields["rows"]], "live": live})[0]["logits"]
        settings = fields["settings"] + ahead * np.array([[name == "position" for name in SETTINGS]], np.int32)
        return model.sampler.sample(logits, settings, edits, live), hidden, cache

    if not layout.bursts:
        results, hidden, cache = run(tokens, cache, 0)
        return jnp.pad(results, ((0, len(previous) - len(results)), (0, 0))), None if decoding else hidden, cache

    # Each result also fills the rows after its own, so the last row always holds the latest token.
    def goes_on(state: tuple[Array, Array, Cache]) -> Array:
        done, results, _ = state
        is_sampled = (done > 0) | (given[0] < 0)
        return jnp.logical_and(done < fields["burst"][0], ~(is_sampled & (results[-1, 0] == fields["stops"]).any()))

    def decode(state: tuple[Array, Array, Cache]) -> tuple[Array, Array, Cache]:
        done, results, cache = state
        result, _, cache = run(results[-1:, 0], cache, done)
        return done + 1, jnp.where(jnp.arange(len(results))[:, None] >= done, result, results), cache

    _, results, cache = jax.lax.while_loop(goes_on, decode, (jnp.int32(0), jnp.full_like(previous, tokens[0]), cache))
    return results, None, cache


def _read(
    model: _Model,
    dtype: Any,
    leaves: list[Array],
    hidden: Float[Array, "rows hidden"],
    candidates: Int[Array, "rows candidates"],
    wants_top: Bool[Array, ""],
    live: Int[Array, ""],
) -> Int[Array, "rows results"]:
    weights, _ = jax.tree.unflatten(model.tree, leaves)
    logits = model.head(weights, {}, (), {"hidden": hidden.astype(dtype), "live": live})[0]["logits"]
    return model.sampler.score(logits, candidates, wants_top, live)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="arrays")
def _copy_page(
    axis: int, arrays: tuple[Array, ...], source: Int[Array, ""], target: Int[Array, ""]
) -> tuple[Array, ...]:
    pages = (jax.lax.dynamic_index_in_dim(array, source, axis) for array in arrays)
    return tuple(
        jax.lax.dynamic_update_index_in_dim(a, page, target, axis) for a, page in zip(arrays, pages, strict=True)
    )


@functools.partial(jax.jit, donate_argnames="slots")
def _fill_slot(slots: Any, factors: Any, slot: Int[Array, ""]) -> Any:
    return jax.tree.map(lambda array, new: jax.lax.dynamic_update_index_in_dim(array, new, slot, 0), slots, factors)
