"""Turns the sampler's int32 results into tokens and log-probs."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from tomlm.core.kernels.sampling import FAILED
from tomlm.runtime.request import MAX_TOP_LOGPROBS, Token
from tomlm.runtime.schedule.step import Chunk, ScheduledStep
from tomlm.runtime.schedule.work import WorkItem

Sampled = list[tuple[Chunk, tuple[Token, ...]]]
"""Each chunk of a step, with the tokens that it gave. The chunk of a burst is listed once for each token."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """The answer to a `Read`."""

    logprobs: list[float]
    top: tuple[tuple[int, float], ...]


class Draft(NamedTuple):
    """What the model's own drafter guessed for one sequence."""

    tokens: list[int]
    confidences: list[float]
    """For each token, the chance that it is accepted if all before it are."""


def unpack_drafts(step: ScheduledStep, results: Int32[np.ndarray, "_rows 2 _longest"]) -> dict[WorkItem, Draft]:
    """A draft ends where the drafter gave a NaN."""
    items = [chunk.item for chunk in step.chunks if chunk.drafts_next]
    results = results[: len(items), :, : step.draft_depth]
    ids, confidences = results[:, 0].tolist(), np.nan_to_num(results.view(np.float32)[:, 1]).tolist()
    drafts = {}
    for item, tokens, chances in zip(items, ids, confidences, strict=True):
        length = tokens.index(FAILED) if FAILED in tokens else len(tokens)
        drafts[item] = Draft(tokens[:length], chances[:length])
    return drafts


def unpack_tokens(step: ScheduledStep, results: Int32[np.ndarray, "_burst _rows _results"]) -> Sampled:
    """A chunk with a draft gives what was sampled up to and including the first token that differs from the draft."""
    live_rows = sum(chunk.rows for chunk in step.chunks)
    return _unpack_rows(step, np.concatenate(results[: step.burst, :live_rows]))


def _unpack_rows(step: ScheduledStep, results: Int32[np.ndarray, "rows results"]) -> Sampled:
    ids, logprobs = results[:, 0].tolist(), results[:, 1].view(np.float32).tolist()
    sampled: Sampled = []
    first = 0
    for chunk in step.chunks * step.burst:
        top = chunk.item.sampler.top_logprobs if chunk.item.sampler else 0
        if chunk.rows == 1 and not top:  # The usual case is worth a shorter path.
            sampled.append((chunk, (Token(ids[first], logprobs[first]),)))
        else:
            rejected = (row for row, guess in enumerate(chunk.draft, first) if ids[row] != guess)
            rows = range(first, next(rejected, first + chunk.rows - 1) + 1)
            tokens = tuple(Token(ids[row], logprobs[row], unpack_top(results[row], top)) for row in rows)
            sampled.append((chunk, tokens))
        first += chunk.rows
    return sampled


def unpack_top(row: Int32[np.ndarray, " results"], count: int) -> tuple[tuple[int, float], ...]:
    """Read the `count` likeliest tokens and their log-probs from the end of a row of results."""
    if not count:
        return ()
    ids, logprobs = row[-2 * MAX_TOP_LOGPROBS :].reshape(2, -1)[:, :count]
    pairs = zip(ids.tolist(), logprobs.view(np.float32).tolist(), strict=True)
    return tuple((token, logprob) for token, logprob in pairs if logprob > -np.inf)
