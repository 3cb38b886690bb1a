"""Builds the logit edits that come from the host: masks of allowed tokens, and biases."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int, UInt32

from tomlm.core.kernels.sampling import LogitEdits
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.request import MAX_LOGIT_BIASES
from tomlm.runtime.schedule.step import Chunk, ScheduledStep
from tomlm.runtime.schedule.work import WorkItem

GrammarMasks = Mapping[WorkItem, list[UInt32[np.ndarray, " _words"]]]
"""For each item with a grammar, what `Grammar.allowed` gave for its chunk's first rows. Other rows allow nothing."""


def abstract_edits(placement: Placement, rows: int, vocab: int) -> LogitEdits:
    return LogitEdits(
        allowed=placement.abstract((rows, -(-vocab // 32)), np.uint32),
        counts=placement.abstract((rows, vocab), np.uint16),
        biases=placement.abstract((rows, 2, MAX_LOGIT_BIASES), np.int32),
    )


def neutral_edits(shapes: LogitEdits) -> LogitEdits:
    """Make edits that change nothing."""
    return LogitEdits(_all_allowed(shapes), np.zeros(shapes.counts.shape, np.uint16), _no_biases(shapes))


def with_host_edits(edits: LogitEdits, step: ScheduledStep, grammar_masks: GrammarMasks) -> LogitEdits:
    """Replace the neutral masks or biases, which stay on the device, only if some row of the step needs its own."""
    has_masks = step.is_masked or step.bans_stops
    if not (has_masks or step.has_biases):
        return edits
    if has_masks:
        edits = edits._replace(allowed=_all_allowed(edits))
    if step.has_biases:
        edits = edits._replace(biases=_no_biases(edits))
    first_row = 0
    for chunk in step.chunks:
        sampler, rows = chunk.item.sampler, slice(first_row, first_row + chunk.rows)
        first_row += chunk.rows
        if sampler is None or not chunk.rows:
            continue
        if sampler.has_grammar:
            _write_grammar_masks(edits.allowed[rows], grammar_masks[chunk.item])
        if sampler.no_repeat_ngram_size:
            _ban_repeats(edits.allowed[rows], chunk, sampler.no_repeat_ngram_size)
        if chunk.total_length < sampler.min_length:
            _ban_stops(edits.allowed[rows][: sampler.min_length - chunk.total_length], sampler.stop_ids)
        if sampler.biases is not None:
            edits.biases[rows, :, : sampler.biases.shape[1]] = sampler.biases
    return edits


def with_drafting_biases(edits: LogitEdits, step: ScheduledStep) -> LogitEdits:
    """The edits for the drafting after a step, which has a row for each chunk that drafts."""
    if not step.has_biases:
        return edits
    biases = _no_biases(edits)
    for row, sampler in zip(biases, (chunk.item.sampler for chunk in step.chunks if chunk.drafts_next), strict=False):
        if sampler is not None and sampler.biases is not None:
            row[:, : sampler.biases.shape[1]] = sampler.biases
    return edits._replace(biases=biases)


def _all_allowed(like: LogitEdits) -> np.ndarray:
    return np.full(like.allowed.shape, 0xFFFFFFFF, np.uint32)


def _no_biases(like: LogitEdits) -> np.ndarray:
    return np.full(like.biases.shape, np.iinfo(np.int32).max, np.int32)


def _write_grammar_masks(allowed: UInt32[np.ndarray, "rows words"], masks: list[np.ndarray]) -> None:
    allowed[:] = 0
    for row, mask in zip(allowed, masks, strict=False):
        row[: len(mask)] = mask[: len(row)]


def _ban_stops(allowed: UInt32[np.ndarray, "rows words"], stop_ids: frozenset[int]) -> None:
    """A row that allows nothing else keeps its stop ids, since its grammar has no more to say."""
    for row in allowed:
        others = row.copy()
        _ban(others, np.array(list(stop_ids)))
        if others.any():
            row[:] = others


def _ban(allowed: UInt32[np.ndarray, " words"], tokens: Int[np.ndarray, " banned"]) -> None:
    tokens = tokens[tokens < 32 * len(allowed)]
    np.bitwise_and.at(allowed, tokens // 32, ~(1 << (tokens % 32)).astype(np.uint32))


def _ban_repeats(allowed: UInt32[np.ndarray, "rows words"], chunk: Chunk, size: int) -> None:
    tokens = np.array(chunk.history + chunk.draft)
    for drafted, row in enumerate(allowed):
        _ban(row, _completing_a_repeat(tokens[: len(chunk.history) + drafted], size))


def _completing_a_repeat(history: Int[np.ndarray, " tokens"], size: int) -> Int[np.ndarray, " banned"]:
    """The tokens that would make the last `size` tokens a run that has occurred before."""
    starts = np.arange(max(len(history) - size + 1, 0))
    for offset in range(size - 1):
        if not len(starts):
            break
        starts = starts[history[starts + offset] == history[len(history) - size + 1 + offset]]
    return history[starts + size - 1] if len(starts) else starts
