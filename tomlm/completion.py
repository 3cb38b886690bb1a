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
        values = dataclasses.asdict(self)
        names = [field.name for field in dataclasses.fields(Completion)]
        return {name: values[name] for name in names if values[name] is not None or name == "text"}


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that the model made to one of its tools."""

    id: str
    name: str
    arguments: dict[str, Any] | None
    """None if the model did not write a valid JSON object, as when it was cut short."""
    arguments_text: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatReply(Completion):
    """The completion of a chat. `text` is all that the model wrote, and the fields here are its parts."""

    content: str
    reasoning: str | None
    tool_calls: list[Call]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
                for call in self.tool_calls
            ]
        return message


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
    stop_string: str | None = None
    """The stop string that ended the sample, if one did."""
