"""The bodies of requests to `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tomlm.options.request import MAX_STOP_STRINGS, Count, StopString
from tomlm.serve.protocol.bodies import MAX_TOOLS, BodyPart, FunctionName, Many, Schema
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.translation import TranslatedBody, of_type, text_as


class Cacheable(BodyPart):
    cache_control: dict[str, Any] | None = None
    """Every prefix is cached, marked or not."""


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Annotated[list[Any], Field(max_length=0)] | None = None
    parsed_output: Any = None
    """The anthropic client adds this to replies, which users send back whole."""

    def for_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class InlineImage(BodyPart):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class LinkedImage(BodyPart):
    type: Literal["url"]
    url: str


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[InlineImage | LinkedImage, Field(discriminator="type"), of_type("a source", ("base64", "url"))]

    def for_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.source.url}}


_TEXT_AS_A_BLOCK = text_as(lambda text: {"type": "text", "text": text})
TextBlocks = Annotated[Many[Annotated[TextBlock, of_type("a block", ("text",))]], _TEXT_AS_A_BLOCK]
ResultBlock = Annotated[TextBlock | ImageBlock, Field(discriminator="type"), of_type("a block", ("text", "image"))]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[ResultBlock], _TEXT_AS_A_BLOCK] = Field(default_factory=list)
    is_error: bool = False


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: FunctionName
    input: dict[str, Any]
    caller: dict[Literal["type"], Literal["direct"]] | None = None


class ThinkingBlock(Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class RedactedThinkingBlock(Cacheable):
    """Encrypted reasoning, which is dropped. Only the model that wrote it could read it, and tomlm's write none."""

    type: Literal["redacted_thinking"]
    data: str


ContentBlock = TextBlock | ImageBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock
_BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}
_ANY_BLOCK = of_type("a block", dict.fromkeys(kind for kinds in _BLOCKS_OF_ROLE.values() for kind in kinds))


class InputMessage(BodyPart):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[Annotated[ContentBlock, Field(discriminator="type"), _ANY_BLOCK]], _TEXT_AS_A_BLOCK]

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        for block in self.content:
            if block.type not in _BLOCKS_OF_ROLE[self.role]:
                raise ValueError(f"a message of the role '{self.role}' cannot hold a block of type '{block.type}'")
        return self


class ClientTool(Cacheable):
    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None
    eager_input_streaming: bool = False
    defer_loading: Literal[False] = False

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        if self.input_schema.get("type", "object") != "object":
            raise ValueError("input_schema must be the JSON Schema of an object")
        return self

    def for_chat(self) -> Json:
        given = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        function = {key: value for key, value in (given | {"strict": self.strict}).items() if value is not None}
        return {"type": "function", "function": function}


class ToolUseChoice(BodyPart):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _name_with_its_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("give name if and only if the type is 'tool'")
        return self

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingSettings(BodyPart):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized"] = "summarized"


class OutputFormat(BodyPart):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputSettings(BodyPart):
    effort: str | None = None
    format: OutputFormat | None = None


class KeepThinking(BodyPart):
    """The one edit of the context that leaves it as it is."""

    type: str
    keep: Literal["all"]


class ContextEdits(BodyPart):
    edits: Many[Annotated[KeepThinking, of_type("an edit", ("clear_thinking_20251015",))]] = Field(default_factory=list)


class CountTokensBody(TranslatedBody):
    messages: Many[InputMessage] = Field(min_length=1)
    system: TextBlocks = Field(default_factory=list)
    tools: Many[Annotated[ClientTool, of_type("a tool", ("custom",), "custom")]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: ThinkingSettings | None = None
    output_config: OutputSettings = OutputSettings()

    # The rest change no output.
    cache_control: dict[str, Any] | None = None
    context_management: ContextEdits | None = None
    inference_geo: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    speed: str | None = None

    @model_validator(mode="after")
    def _has_a_tool_to_call(self) -> Self:
        if self.tool_choice.type == "any" and not self.tools:
            raise ValueError("tool_choice 'any' needs tools")
        return self


class MessagesBody(CountTokensBody):
    max_tokens: Count
    stop_sequences: Many[StopString] = Field(default_factory=list, max_length=MAX_STOP_STRINGS)
    thread: dict[str, Any] | None = None
    """A thread is refused, but with a code that makes the client send the request again without one."""
