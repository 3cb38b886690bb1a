"""The request bodies. A field that is neither here nor in `dialects` is refused. A null one counts as left out."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar, get_type_hints

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from tomlm.chat.patterns import NAME
from tomlm.core.errors import describe_fault
from tomlm.core.options import Options
from tomlm.options import DecideOptions, RequestOptions
from tomlm.options.request import MAX_SAMPLES, Count, Samples, TopLogprobs
from tomlm.serve.protocol.dialects import in_our_dialect
from tomlm.serve.protocol.errors import RequestError

MAX_TOOLS = 128
MAX_EXAMPLES = 1024
MAX_SCHEMA_BYTES = 2**16
T = TypeVar("T")


def _bounded(rule: T) -> T:
    text = rule if isinstance(rule, str) else json.dumps(rule, ensure_ascii=False, separators=(",", ":"))
    if len(text.encode()) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_SCHEMA_BYTES:,} bytes")
    return rule


Many = Annotated[list[T], Field(fail_fast=True)]
"""A list that is given up at its first bad item, since faults for two million would take gigabytes."""
Schema = Annotated[dict[str, Any], AfterValidator(_bounded)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
FunctionName = Annotated[str, Field(pattern=f"^{NAME}$")]


class BodyPart(BaseModel):
    """Any JSON object in a request."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


class Body(BodyPart):
    model: str | None = None

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise RequestError("The body must be a JSON object.")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            field, message = describe_fault(error)
            raise RequestError(message, param=field.partition(".")[0] or None) from None

    def fields_for(self, options: type[Options]) -> dict[str, Any]:
        """The values of the fields that `with_fields_of` gave this body, ready for `options.parse`."""
        return {name: getattr(self, name) for name in options.offered_over_http()}


AnyBody = TypeVar("AnyBody", bound=Body)


def with_fields_of(options: type[Options]) -> Callable[[type[AnyBody]], type[AnyBody]]:
    """Give a body a field for each option that is offered over HTTP, unless it declares its own.

    The body checks only the field's JSON type. Its bounds are checked with everyone else's, by `options.parse`.
    """

    def extend(body: type[AnyBody]) -> type[AnyBody]:
        hints = get_type_hints(options)
        missing = [name for name in options.offered_over_http() if name not in body.model_fields]
        fields: dict[str, Any] = {name: (hints[name] | None, None) for name in missing}
        return create_model(body.__name__, __base__=body, __module__=__name__, **fields)

    return extend


class StreamOptions(BodyPart):
    include_usage: bool = False
    include_obfuscation: bool = False
    """This asks for random padding in each chunk. It changes no output, so it is accepted and ignored."""
    continuous_usage_stats: Literal[False] = False


class PromptCacheOptions(BodyPart):
    """Hints for a cache. Only `prewarm` would change the output, by leaving it out."""

    mode: str | None = None
    ttl: str | None = None
    prewarm: Literal[False] = False


class NamedSchema(BodyPart):
    name: str = ""
    description: str = ""
    schema_: Schema = Field(alias="schema")
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(BodyPart):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if and only if the type is 'json_schema'")
        return self

    @property
    def output_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


@with_fields_of(RequestOptions)
class GenerationBody(Body):
    # OpenAI's API, or the need to distrust a client, gives these request options tighter types than their own.
    n: Samples = 1
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[Count] | None = None
    regex: Annotated[str, AfterValidator(_bounded)] | None = None
    choices: Many[str] | None = None

    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    n_predict: Literal[-1] | None = None
    """llama.cpp's -1 lifts the default limit. By now, any other value has been turned into `max_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _from_any_dialect(cls, fields: Any) -> Any:
        return in_our_dialect(fields, cls.model_fields) if isinstance(fields, dict) else fields

    @model_validator(mode="after")
    def _options_of_a_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self


class CompletionBody(GenerationBody):
    prompt: str | Many[str] | Many[Count] | Many[Many[Count]]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    add_special_tokens: Literal[True] = True

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_one_prompt = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one_prompt else list(prompt)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.echo and self.fields_for(RequestOptions)["crop_prompt"]:
            raise ValueError("echo needs the whole prompt. Remove crop_prompt")
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        if len(self.prompts) * self.n > MAX_SAMPLES:
            raise ValueError(f"the prompts times n exceed the limit of {MAX_SAMPLES}. Split the request")
        return self


class CalledFunction(BodyPart):
    name: FunctionName
    arguments: str
    parsed_arguments: Any = None
    """The OpenAI client adds this, `index`, `parsed` and `annotations` to replies, which users send back whole."""


class ToolCall(BodyPart):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


def _content_part(part: Any) -> dict[str, str]:
    """One of OpenAI's content parts, in the form that the frontend takes."""
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "url": url}  # Not under "image", which may hold a path.
        case {"type": str(kind)} if "video" in kind or "audio" in kind:
            raise ValueError(f"a part of type {kind!r:.80} is not supported, since only text and images are")
    raise ValueError(
        'a content part is {"type": "text", "text": "..."} or {"type": "image_url", "image_url": {"url": "..."}}, '
        "since only text and images are supported"
    )


class Message(BodyPart):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[dict[str, str]] | None = None
    """Parts are joined into text, unless one of them is an image."""
    name: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    parsed: Any = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None
    refusal: Literal[""] = ""
    cache_control: Any = None
    provider_specific_fields: Any = None
    """LiteLLM adds this and `cache_control`. No template reads them."""

    @model_validator(mode="before")
    @classmethod
    def _one_copy_of_reasoning(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("reasoning") == fields.get("reasoning_content"):
            return {name: value for name, value in fields.items() if name != "reasoning"}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _join_parts(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(parts := fields.get("content"), list):
            return fields
        parts = [_content_part(part) for part in parts]
        if any(part["type"] == "image" for part in parts):
            return fields | {"content": parts}
        return fields | {"content": "\n".join(part["text"] for part in parts)}

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant message can have tool_calls or reasoning_content")
        return self


class Function(BodyPart):
    type: Literal["function"] = "function"
    """Some clients repeat their tool's type here."""
    name: FunctionName
    description: str = ""
    parameters: Schema = Field(default_factory=lambda: {"properties": {}, "additionalProperties": False})
    strict: bool = False

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        match {"type": "object", "properties": {}, "required": []} | self.parameters:
            case {"type": "object", "properties": dict(), "required": list()}:
                return self
        raise ValueError("parameters must be the JSON Schema of an object")


class Tool(BodyPart):
    type: Literal["function"]
    function: Function
    cache_control: Any = None


class FunctionChoice(BodyPart):
    name: str


class ToolChoice(BodyPart):
    type: Literal["function"]
    function: FunctionChoice


class ChatBody(GenerationBody):
    messages: Many[Message] = Field(min_length=1)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Many[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_special_tokens: Literal[False] = False
    modalities: Many[Literal["text"]] | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice 'required' needs tools")
        if isinstance(self.tool_choice, ToolChoice) and self.tool_choice.function.name not in names:
            raise ValueError("tool_choice names a function that is not in tools")
        return self


@with_fields_of(DecideOptions)
class DecideBody(Body):
    schema_: Schema = Field(alias="schema")
    context: str
    examples: Annotated[list[Any], Field(max_length=MAX_EXAMPLES)] | None = None
    constraints: list[Any] | None = None
    depends_on: dict[str, Any] | None = None
