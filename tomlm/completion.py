"""What a request yields: deltas while it runs, and a completion for each sample."""

import dataclasses
from typing import Any

from tomlm.runtime.request import FinishReason, Token


@dataclasses.dataclass(frozen=True)
class Timings:
    """How long a sample took. Seconds count from submission, so they include queueing and any compiling."""

    first_token_seconds: float
    """The time to the first token."""
    total_seconds: float
    """The time to the last token."""
    decode_tokens_per_second: float | None
    """The rate after the second step, which may have to compile. None if there were too few steps."""
    cached_tokens: int
    """How many of the prompt's tokens came from the prefix cache."""
    accepted_tokens: int
    """How many drafted tokens were accepted, in speculative decoding."""


@dataclasses.dataclass(frozen=True)
class Completion:
    """One finished sample of a request."""

    prompt_ids: list[int]
    """The prompt's tokens, after any chat template."""
    token_ids: list[int]
    """The generated tokens. They include the one that stopped the sample, which `text` leaves out."""
    text: str | None
    """The generated text, or None if the model has no tokenizer."""
    finish_reason: FinishReason
    """`stop` at a stop token or a stop string, `length` at the limit, or `cancelled` if the model was closed."""
    timings: Timings
    """How long the sample took."""
    token_logprobs: list[float] | None = None
    """With the option `logprobs`, the log-prob of each generated token, before penalties and temperature."""
    prompt_logprobs: list[float] | None = None
    """With the option `logprobs`, the log-prob of each prompt token after the first."""
    top_logprobs: list[dict[int, float]] | None = None
    """With the option `top_logprobs`, the likeliest tokens at each generated position, as `{id: log-prob}`."""

    def to_dict(self) -> dict[str, Any]:
        """Give the object that `tomlm run --json` prints. It has log-probs only if they were asked for."""
        values = dataclasses.asdict(self)
        names = [field.name for field in dataclasses.fields(Completion)]
        return {name: values[name] for name in names if values[name] is not None or name == "text"}


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that the model made to one of its tools."""

    id: str
    """The id to give as `tool_call_id` in the message that holds the result."""
    name: str
    """The function's name."""
    arguments: dict[str, Any] | None
    """The parsed arguments, or None if the model did not write a valid JSON object, as when it was cut short."""
    arguments_text: str
    """The arguments as JSON text, which may be incomplete."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatReply(Completion):
    """The `Completion` that `chat` returns. Its `text` is all that the model wrote, and these fields are its parts."""

    content: str
    """The answer, without reasoning or tool calls."""
    reasoning: str | None
    """The reasoning, or None if there was none."""
    tool_calls: list[Call]
    """The calls that the model made, in order."""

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
