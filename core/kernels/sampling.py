"""What the sampling kernels are told, and what they answer. Real numbers travel in int32 arrays as their bits."""

from typing import Any, NamedTuple

REAL_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
SETTINGS = (*REAL_SETTINGS, "top_k", "top_logprobs", "seed_low", "seed_high", "position")
"""The columns of a row's settings."""
FAILED = -1
"""The token of a row that has a NaN, or in which nothing is allowed."""


class LogitEdits(NamedTuple):
    """What changes each row's logits: arrays, or their abstract shapes."""

    allowed: Any
    """uint32 `[rows, words]`: a bit for each token."""
    counts: Any
    """uint16 `[rows, vocab]`: 0 for a token that has not occurred, and else 1 + the times that it was generated."""
    biases: Any
    """int32 `[rows, 2, most]`: tokens, padded with one that is past the vocabulary, and their biases."""
