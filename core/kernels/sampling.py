"""What a sampler is told, and what it answers. Real numbers travel in int32 arrays as their bits."""

import abc
import dataclasses
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

REAL_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
SETTINGS = (*REAL_SETTINGS, "top_k", "top_logprobs", "seed_low", "seed_high", "position")
"""The columns of a row's settings."""
FAILED = -1
"""The token of a row that has a NaN, or in which nothing is allowed."""


class LogitEdits(NamedTuple):
    """What changes each row's logits. The fields are arrays, or their abstract shapes."""

    allowed: Any
    """uint32 `[rows, words]`: a bit for each token."""
    counts: Any
    """uint16 `[rows, vocab]`: 0 for a token that has not occurred, and else 1 + the times that it was generated."""
    biases: Any
    """int32 `[rows, 2, most]`: tokens, padded with one that is past the vocabulary, and their biases."""


@dataclasses.dataclass(frozen=True)
class Sampler(abc.ABC):
    """Chooses among the first `vocab` tokens. Log-probs are over all tokens, and are taken before any edit.

    Each row of results ends with the `top` likeliest tokens and then their log-probs, if it asked for them. Results
    for rows from `live` on mean nothing.
    """

    vocab: int
    top: int

    @abc.abstractmethod
    def sample(
        self,
        logits: Float[Array, "rows padded"],
        settings: Int[Array, "rows settings"],
        edits: LogitEdits,
        live: Int[Array, ""],
    ) -> Int[Array, "rows results"]:
        """Choose a token for each row. A row's results start with that token and its log-prob."""

    @abc.abstractmethod
    def score(
        self,
        logits: Float[Array, "rows padded"],
        candidates: Int[Array, "rows candidates"],
        wants_top: Bool[Array, ""],
        live: Int[Array, ""],
    ) -> Int[Array, "rows results"]:
        """Score given tokens. A row's results start with its candidates' log-probs."""
