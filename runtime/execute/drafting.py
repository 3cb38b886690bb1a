"""The program that drafts with a hidden-state drafter. A step and this program after it make one round.

It is dispatched behind the step, before the host has seen a result. So it works out for itself how much of each
sequence's last draft was accepted, and goes on from there. It samples as the target will, with the request's settings,
biases, penalties and noise. Only masks, which the host must work out token by token, are left out.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, UInt16

from tomlm.core.contract.compiled import Cache, CompiledSpec
from tomlm.core.contract.drafter import DRAFT_BEGIN, DRAFT_EXTEND, DRAFT_STEP
from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.core.contract.programs import block_table
from tomlm.core.kernels.sampling import SETTINGS, LogitEdits
from tomlm.runtime.execute.count_table import abstract_table, add_tokens
from tomlm.runtime.execute.drafter_cache import FEATURES
from tomlm.runtime.execute.logit_edits import abstract_edits
from tomlm.runtime.execute.packing import BufferLayout
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import Closure, abstract_last_tokens, close_over
from tomlm.runtime.schedule.step import MAX_DRAFT, NO_TOKEN, ScheduledStep


class _Drafting(NamedTuple):
    tokens: Int[Array, " rows"]
    state: Float[Array, "rows state"]
    cache: Cache
    counts: UInt16[Array, "rows vocab"]
    drafts: Int[Array, "rows 2 longest"]
    """Each row's tokens, and the bits of their confidences."""


def lower_draft(
    compiled: CompiledSpec, bucket: Bucket, pages: tuple[int, ...], placement: Placement, vocab: int | None = None
) -> jax.stages.Lowered:
    """Lower the drafting for as many sequences as a decode bucket holds. Compile it with `placement.compile`."""
    manifest = compiled.manifest
    vocab = vocab or manifest.vocab_size
    closure, leaves = close_over(compiled, placement, vocab)
    layout, last_tokens = _layout(manifest, bucket.sequences), abstract_last_tokens(placement)
    port = manifest.programs[DRAFT_EXTEND].outputs[FEATURES]
    arguments = (
        leaves,
        placement.abstract_cache(pages),
        last_tokens,
        placement.abstract((*last_tokens.shape, *port.shape), port.dtype),
        placement.abstract((layout.size,), np.int32),
        abstract_edits(placement, bucket.sequences, vocab)._replace(counts=abstract_table(placement, vocab)),
    )
    return placement.lower(jax.jit(functools.partial(_draft, closure, layout), donate_argnames="cache"), *arguments)


class DraftBuffer:
    """What the host tells the drafting program."""

    def __init__(self, manifest: Manifest, rows: int) -> None:
        layout = _layout(manifest, rows)
        self._buffer = np.zeros(layout.size, np.int32)
        self._fields = layout.views(self._buffer)
        self._tables = [self._fields[block_table(group)] for group in range(len(manifest.cache_groups))]

    def pack(self, step: ScheduledStep) -> Int32[np.ndarray, " size"]:
        fields, live, first_row = self._fields, 0, 0
        fields["verified"][:] = NO_TOKEN
        for chunk in step.chunks:
            if chunk.drafts_next and (sampler := chunk.item.sampler):
                fields["first_rows"][live], fields["lengths"][live] = first_row, chunk.total_length
                fields["verified"][live, : chunk.rows - 1] = chunk.draft
                fields["settings"][live] = np.frombuffer(sampler.settings, np.int32)
                fields["count_slots"][live] = max(step.count_updates.slots[first_row], 0) if step.count_updates else 0
                for table, pages in zip(self._tables, chunk.block_rows, strict=True):
                    table[live, : len(pages)] = pages
                live += 1
            first_row += chunk.rows
        fields["lengths"][live:] = fields["settings"][live:] = 0
        fields["live"][0], fields["depth"][0] = live, step.draft_depth
        return self._buffer.copy()  # A host that follows another may pack the next before this one has been read.


def _layout(manifest: Manifest, rows: int) -> BufferLayout:
    """For each sequence: its first row of the step, the draft that the step verifies, and its length without that."""
    shapes = {
        "live": (1,),
        "depth": (1,),
        "first_rows": (rows,),
        "verified": (rows, MAX_DRAFT),
        "lengths": (rows,),
        "count_slots": (rows,),
        "settings": (rows, len(SETTINGS) - 1),
        **{block_table(index): (rows, group.table_width) for index, group in enumerate(manifest.cache_groups)},
    }
    return BufferLayout.end_to_end({name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in shapes.items()})


def _draft(
    closure: Closure,
    layout: BufferLayout,
    leaves: list[Array],
    cache: Cache,
    last_tokens: Int[Array, " most"],
    features: Float[Array, "most features"],
    buffer: Int[Array, " size"],
    edits: LogitEdits,
) -> tuple[Cache, Int[Array, "rows 2 longest"]]:
    """The `edits` hold the whole table of penalty counts, in which a sequence has its slot."""
    fields, call = layout.views(buffer), functools.partial(closure.call, leaves)
    first_rows, live = fields["first_rows"], fields["live"][0]
    sampled = last_tokens.at[first_rows[:, None] + jnp.arange(MAX_DRAFT)[None]].get(mode="clip")
    is_accepted = jnp.cumprod((sampled == fields["verified"]).astype(jnp.int32), axis=1)
    accepted, lines = is_accepted.sum(1), jnp.arange(len(first_rows))
    rows, lengths = first_rows + accepted, fields["lengths"] + accepted
    inputs = fields | {"lengths": lengths, "live": live}
    settings = fields["settings"].at[:, SETTINGS.index("top_logprobs")].set(0)
    counts = add_tokens(edits.counts[fields["count_slots"]], lines, jnp.where(is_accepted == 1, sampled, NO_TOKEN))

    def draft_one(index: Array, so_far: _Drafting) -> _Drafting:
        given = {"tokens": so_far.tokens, "state": so_far.state, "index": index}
        outputs, cache = call(DRAFT_STEP, so_far.cache, inputs | given)
        counts = add_tokens(so_far.counts, lines, so_far.tokens[:, None])
        positioned = jnp.column_stack([settings, lengths + 1 + index])
        result = closure.sampler.sample(outputs["logits"], positioned, edits._replace(counts=counts), live)
        confidence = outputs["confidence"] if "confidence" in outputs else jnp.exp(result[:, 1].view(jnp.float32))
        drafts = so_far.drafts.at[:, :, index].set(jnp.column_stack([result[:, 0], confidence.view(jnp.int32)]))
        return _Drafting(jnp.maximum(result[:, 0], 0), outputs["state"], cache, counts, drafts)

    newest = jnp.maximum(last_tokens[rows], 0)
    begun, cache = call(DRAFT_BEGIN, cache, inputs | {"tokens": newest, FEATURES: features[rows]})
    start = _Drafting(newest, begun["state"], cache, counts, jnp.zeros((len(rows), 2, MAX_DRAFT), jnp.int32))
    end = jax.lax.fori_loop(0, fields["depth"][0], draft_one, start)
    return end.cache, end.drafts
