"""The body of a request to `/v1/responses`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tomlm.options.request import Count
from tomlm.serve.protocol.bodies import (
    MAX_TOOLS,
    BodyPart,
    Function,
    FunctionName,
    Many,
    NamedSchema,
    PromptCacheOptions,
)
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.translation import TranslatedBody, of_type, text_as


class InputText(BodyPart):
    """Text, whether a client wrote it or sends back ours. The fields after `text` change nothing."""

    type: Literal["input_text", "output_text"]
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None
    prompt_cache_breakpoint: Any = None

    def for_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class InputRefusal(BodyPart):
    type: Literal["refusal"]
    refusal: str

    def for_chat(self) -> Json:
        return {"type": "text", "text": self.refusal}


class InputImage(BodyPart):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"
    prompt_cache_breakpoint: Any = None

    def for_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}


InputPart = Annotated[
    InputText | InputRefusal | InputImage,
    Field(discriminator="type"),
    of_type("a part", ("input_text", "output_text", "refusal", "input_image")),
]
InputParts = Annotated[Many[InputPart], text_as(lambda text: {"type": "input_text", "text": text})]


class ItemLabels(BodyPart):
    """What any item may carry when it is sent back."""

    id: str | None = None
    status: str | None = None


class MessageItem(ItemLabels):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: InputParts
    phase: str | None = None


class ReasoningText(BodyPart):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(ItemLabels):
    type: Literal["reasoning"]
    content: Many[ReasoningText] = Field(default_factory=list)
    summary: Many[ReasoningText] = Field(default_factory=list)
    encrypted_content: str | None = None
    """This is dropped. Only the model that wrote it could read it, and tomlm's write none."""


class CallItem(ItemLabels):
    type: Literal["function_call"]
    call_id: str
    name: FunctionName
    arguments: str
    parsed_arguments: Any = None


class CallOutputItem(ItemLabels):
    type: Literal["function_call_output"]
    call_id: str
    output: InputParts
    name: str | None = None


class ItemReference(BodyPart):
    type: Literal["item_reference"]
    id: str


def _type_a_bare_id(item: Any) -> Any:
    """A reference may leave out its type, as a message may."""
    is_bare = isinstance(item, dict) and [key for key, value in item.items() if value is not None] == ["id"]
    return item | {"type": "item_reference"} if is_bare else item


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem
InputItem = Annotated[
    Item | ItemReference,
    Field(discriminator="type"),
    of_type("an item", ("message", "reasoning", "function_call", "function_call_output", "item_reference"), "message"),
    BeforeValidator(_type_a_bare_id),  # The last validator runs first.
]


class FunctionTool(Function):
    type: Literal["function"]

    def for_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_unset=True)}


class NamedFunction(BodyPart):
    type: Literal["function"]
    name: str


class AllowedTools(BodyPart):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Annotated[NamedFunction, of_type("a tool", ("function",))]]


class PlainFormat(BodyPart):
    type: Literal["text", "json_object"]

    def for_chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_}}


class TextSettings(BodyPart):
    format: PlainFormat | SchemaFormat = Field(PlainFormat(type="text"), discriminator="type")
    verbosity: Literal["medium"] = "medium"


class ReasoningSettings(BodyPart):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """The reasoning comes back whole, so there is no summary of it."""


def _no_logprobs(included: Any) -> Any:
    if included == "message.output_text.logprobs":
        raise ValueError("log-probs are not supported here. Ask /v1/chat/completions for them")
    return included


class ResponsesBody(TranslatedBody):
    input: Annotated[Many[InputItem], text_as(lambda text: {"role": "user", "content": text})] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Many[Annotated[FunctionTool, of_type("a tool", ("function",))]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedFunction | AllowedTools,
        of_type("a choice", ("function", "allowed_tools")),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    truncation: Literal["auto", "disabled"] = "disabled"
    """An input that fits is the same under either. One that doesn't is refused under both."""
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0

    # The rest change no output: they are labels, hints for a cache, or about tools that OpenAI hosts.
    include: Many[Annotated[str, BeforeValidator(_no_logprobs)]] | None = None
    max_tool_calls: int | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    client_metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    stream_options: dict[Literal["include_obfuscation", "include_usage"], bool] | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.input or self.instructions or self.previous_response_id):
            raise ValueError("input is missing. Give a string or a list of items")
        names = {tool.name for tool in self.tools}
        if isinstance(self.tool_choice, AllowedTools) and any(t.name not in names for t in self.tool_choice.tools):
            raise ValueError("tool_choice names a function that is not in tools")
        return self
