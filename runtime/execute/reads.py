"""Answers reads: the log-probs of given tokens, worked out from a prefill's hidden states a block of rows at a time."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.results import Reading, unpack_top
from tomlm.runtime.execute.step import Closure, close_over
from tomlm.runtime.schedule.step import Chunk
from tomlm.runtime.schedule.work import WorkItem

READ_ROWS, READ_CANDIDATES = 64, 256
"""The size of one reading. Artifacts hold a head that was exported for `READ_ROWS` rows, so that must not change."""

_Row = tuple[int, tuple[int, ...]]
"""A row of the hidden states, and the candidates that are scored after it."""


def answer_reads(
    program: Callable[..., Array], chunks: Sequence[Chunk], hidden: Float[np.ndarray, "tokens hidden"], top: int
) -> dict[WorkItem, list[Reading]]:
    """`program` is what `lower_read` gives, compiled and with its weights bound. `hidden` is the chunks' own."""
    rows: list[_Row] = []
    offset = 0
    for chunk in chunks:
        for read in chunk.reads:
            rows += [(offset + read.position - chunk.start, part) for part in _in_parts(read.candidates)]
        offset += len(chunk.tokens)
    results = iter(_score(program, hidden, rows, wants_top=top > 0))

    def answer(candidates: tuple[int, ...]) -> Reading:
        parts = [next(results) for _ in _in_parts(candidates)]
        bits = np.concatenate([part[:READ_CANDIDATES] for part in parts])[: len(candidates)]
        return Reading(bits.view(np.float32).tolist(), unpack_top(parts[0], top))

    return {chunk.item: [answer(read.candidates) for read in chunk.reads] for chunk in chunks if chunk.reads}


def lower_read(compiled: CompiledSpec, placement: Placement, vocab: int) -> jax.stages.Lowered:
    """Lower the head and the log-probs for a block of hidden rows. A whole prompt's logits could take gigabytes."""
    closure, leaves = close_over(compiled, placement, vocab)
    hidden = placement.abstract((READ_ROWS, compiled.manifest.hidden_size), np.float32)
    candidates = placement.abstract((READ_ROWS, READ_CANDIDATES), np.int32)
    wants_top, live = placement.abstract((), np.bool_), placement.abstract((), np.int32)
    return placement.lower(jax.jit(functools.partial(_read, closure)), leaves, hidden, candidates, wants_top, live)


def _in_parts(candidates: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Split candidates into as many rows as they need. A read with none still takes a row, for its top tokens."""
    return [candidates[at : at + READ_CANDIDATES] for at in range(0, max(len(candidates), 1), READ_CANDIDATES)]


def _score(
    program: Callable[..., Array], hidden: Float[np.ndarray, "tokens hidden"], rows: list[_Row], wants_top: bool
) -> list[np.ndarray]:
    results: list[np.ndarray] = []
    for start in range(0, len(rows), READ_ROWS):
        block = rows[start : start + READ_ROWS]
        chosen = np.zeros((READ_ROWS, hidden.shape[1]), np.float32)
        candidates = np.zeros((READ_ROWS, READ_CANDIDATES), np.int32)
        for index, (row, ids) in enumerate(block):
            chosen[index], candidates[index, : len(ids)] = hidden[row], ids
        scored = program(chosen, candidates, np.bool_(wants_top), np.int32(len(block)))
        results += list(np.asarray(scored)[: len(block)])
    return results


def _read(
    closure: Closure,
    leaves: list[Array],
    hidden: Float[Array, "rows hidden"],
    candidates: Int[Array, "rows candidates"],
    wants_top: Bool[Array, ""],
    live: Int[Array, ""],
) -> Int[Array, "rows results"]:
    dtype = closure.compiled.manifest.programs["head"].inputs["hidden"].dtype
    return closure.sampler.score(closure.logits(leaves, hidden.astype(dtype), live), candidates, wants_top, live)
