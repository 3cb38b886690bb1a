"""What a request yields: deltas while it runs, and a completion for each sample."""

import dataclasses
from typing import Any

from tomlm.runtime.request import FinishReason, Token


@dataclasses.dataclass(frozen=True)
class Timings:
    """How long a sample took. Seconds count from submission, so they include queueing and any compiling."""

    first_token_seconds: float
    total_seconds: float
    decode_tokens_per_second: float | None
    """The rate from the second step on, since that one may have to compile. None if there were too few steps."""
    cached_tokens: int
    """How much of the prompt came from the prefix cache."""
    accepted_tokens: int
    """Drafted tokens that each saved a step."""


@dataclasses.dataclass(frozen=True)
class Completion:
    """One finished sample of a request."""

    prompt_ids: list[int]
    token_ids: list[int]
    """The generated tokens. They include the one that stopped the sample, which `text` leaves out."""
    text: str | None
    """The generated text, or None if the model has no tokenizer."""
    finish_reason: FinishReason
    timings: Timings
    token_logprobs: list[float] | None = None
    prompt_logprobs: list[float] | None = None
    """A log-prob for each prompt token after the first."""
    top_logprobs: list[dict[int, float]] | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. Log-probs are there only if they were asked for."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None or name == "text"}


@dataclasses.dataclass(slots=True)  # One is made for each token, and a frozen one is slow to make.
class CompletionDelta:
    """What one step added to a sample. Its deltas' texts, joined, are the completion's; text may lag behind tokens."""

    sample: int
    text: str = ""
    tokens: tuple[Token, ...] = ()
    prompt: tuple[Token, ...] | None = None
    """On a sample's first delta, with `logprobs`: each prompt token after the first."""
    completion: Completion | None = None
    """The finished sample, on its last delta and only there."""
    error: Exception | None = None
    """The cause, if the completion's `finish_reason` is "error"."""
