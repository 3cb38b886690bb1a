"""What the runtime knows about a pooling model: one that gives a vector or scores for a text, and generates none."""

from typing import Any, Literal

from pydantic import Field

from tomlm.core.contract.programs import Port, Program
from tomlm.core.contract.record import Record

ScoreActivation = Literal["identity", "sigmoid", "softmax", "tanh"]


class ChatInput(Record):
    """How a model reads its texts through its chat template. A pair's roles are `query` and `document`."""

    has_parts: bool = False
    """Whether a message's content is a list of typed parts, and not a string."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """What else the template is given."""


class TextSettings(Record):
    """How a text becomes the model's tokens."""

    max_tokens: int | None = None
    """The length that the checkpoint's authors chose, which may be less than the network could take."""
    crops_start: bool = False
    lower_case: bool = False
    prompts: dict[str, str] = Field(default_factory=dict)
    """Texts, by name, that may be put before an input."""
    default_prompt: str | None = None
    """The name of the one that is used when none is asked for."""
    marks_pairs: bool = True
    """Whether the tokens of a pair get the types that the tokenizer gives them. If not, all are of type 0."""
    chat: ChatInput | None = None


class PoolerInfo(Record):
    """What the `pool` program's result means, and how its input is made."""

    width: int
    labels: tuple[str, ...] = ()
    """The name of each score. An embedder has none."""
    is_normalized: bool = False
    """Whether the vectors have unit length."""
    label_activation: ScoreActivation = "softmax"
    """What turns the scores into the results of `classify`."""
    rerank_activation: ScoreActivation = "sigmoid"
    text: TextSettings = TextSettings()

    @property
    def tasks(self) -> tuple[str, ...]:
        if not self.labels:
            return ("embed",)
        return ("rerank", "classify") if len(self.labels) == 1 else ("classify",)


def pool_program(width: int, has_token_types: bool, skips_prompt: bool) -> Program:
    """The one program of a pooling model. It takes whole texts, packed end to end, and keeps nothing between calls.

    | Input            | Meaning                                                                       |
    |------------------|-------------------------------------------------------------------------------|
    | `offsets`        | Text `s` owns `tokens[offsets[s]:offsets[s + 1]]`. Live texts come first.     |
    | `token_types`    | Which text of a pair each token is in                                         |
    | `prompt_lengths` | How many of each text's first tokens are left out of the pooling              |
    """
    inputs = {"tokens": Port(per="token"), "offsets": Port(per="boundary")}
    if has_token_types:
        inputs["token_types"] = Port(per="token")
    if skips_prompt:
        inputs["prompt_lengths"] = Port(per="sequence")
    pooled = Port(per="sequence", shape=(width,), dtype="float32")
    return Program(inputs=inputs, outputs={"pooled": pooled}, stateful=False)
