"""The options of a request. The CLI, the Python API, batch files and the server all check theirs here."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StrictBool, model_validator

from tomlm.core.errors import TomlmError
from tomlm.core.options import Options, option
from tomlm.runtime.request import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 256
_STRUCTURED_OUTPUTS = {"json": "json_schema", "json_object": "json_schema", "regex": "regex", "choice": "choices"}
"""The keys of vLLM's `structured_outputs`, and the option that each stands for."""
_RESERVED_TEMPLATE_ARGUMENTS = ("messages", "tools", "add_generation_prompt", "self")


def _one_or_many(stop: Any) -> Any:
    return (stop,) if isinstance(stop, str) else stop


def _one_image_or_many(images: Any) -> Any:
    return images if isinstance(images, list | tuple) else (images,)


def parse_schema(schema: Any) -> Any:
    """The JSON Schema that a Pydantic class or a JSON text stands for. Anything else is returned as it is."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_json_schema()
    if not isinstance(schema, str):
        return schema
    try:
        return json.loads(schema)
    except (ValueError, RecursionError) as error:
        raise TomlmError(f"json_schema is text that is not valid JSON: {error}. Correct it.") from None


def read_structured_outputs(options: dict[str, Any]) -> dict[str, Any]:
    """The same options, with `structured_outputs` replaced by the option that it stands for."""
    options = dict(options)
    forms = options.pop("structured_outputs", {})
    if not isinstance(forms, Mapping):
        raise TomlmError(f'structured_outputs is an object such as {{"choice": ["yes", "no"]}}, not {forms!r:.80}.')
    for key, value in forms.items():
        if value is None or value is False:
            continue
        if key not in _STRUCTURED_OUTPUTS:
            raise TomlmError(f"structured_outputs takes one of {', '.join(_STRUCTURED_OUTPUTS)}, not {key!r:.80}.")
        name = _STRUCTURED_OUTPUTS[key]
        if name in options:
            raise TomlmError(f"structured_outputs.{key} and {name} each fix the form of the output. Give only one.")
        options[name] = {"type": "object"} if key == "json_object" else value
    return options


def _none_reserved(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in _RESERVED_TEMPLATE_ARGUMENTS:
        if name in arguments:
            raise TomlmError(f"'{name}' is not a template argument that a request may set. Leave it out.")
    return arguments


Count = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[
    tuple[StopString, ...],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(_one_or_many, json_schema_input_type=str | tuple[str, ...]),
]
JsonSchema = Annotated[
    dict[str, Any], BeforeValidator(parse_schema, json_schema_input_type=dict[str, Any] | type[BaseModel] | str)
]
Images = Annotated[tuple[Any, ...], BeforeValidator(_one_image_or_many, json_schema_input_type=Any | tuple[Any, ...])]
TemplateArguments = Annotated[dict[str, Any], AfterValidator(_none_reserved)]


class RequestOptions(Options):
    """A sampling option left as None takes the checkpoint's default."""

    KIND = "request"

    max_new_tokens: Count | None = option(
        "The most tokens to generate.",
        manual="The default is the checkpoint's. If it has none, a chat may fill the context, and a raw prompt gets "
        "256.",
        other_names=("max_tokens", "n_predict"),
    )
    min_tokens: Count = option(
        "Do not stop before this many tokens.",
        0,
        manual="Until then, stop tokens are not sampled and stop strings do not count. Structured output still ends "
        "when it is complete.",
        other_names=("min_new_tokens",),
        over_http=True,
    )
    n: Samples = option(
        "The number of samples for each prompt.", 1, manual=f"The most is {MAX_SAMPLES}.", over_http=True
    )

    temperature: Annotated[float, Field(ge=0)] | None = option(
        "The sampling temperature. 0 is greedy, and the default is the checkpoint's.", over_http=True
    )
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = option(
        "Sample from this many of the likeliest tokens. 0 keeps them all.",
        manual="So does -1, which does not turn sampling on.",
        over_http=True,
    )
    top_p: Share | None = option("Sample from the likeliest tokens whose probabilities add up to this.", over_http=True)
    min_p: Share | None = option(
        "Drop tokens whose probability is below this share of the likeliest one's.", over_http=True
    )
    repetition_penalty: Annotated[float, Field(gt=0)] | None = option(
        "Penalise tokens that are already in the prompt or the output. 1 is no penalty.",
        other_names=("repeat_penalty",),
        over_http=True,
    )
    presence_penalty: float | None = option(
        "Subtract this from the logit of each token that has been generated.", over_http=True
    )
    frequency_penalty: float | None = option(
        "Subtract this from a token's logit for each time that it has been generated.", over_http=True
    )
    no_repeat_ngram_size: Count | None = option(
        "Never repeat a run of this many tokens from the prompt or the output.", over_http=True
    )
    logit_bias: Annotated[dict[Count, float], Field(max_length=MAX_LOGIT_BIASES)] | None = option(
        "Add a bias to the logit of a token id.", metavar="ID=BIAS", over_http=True
    )
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = option("Make sampling repeatable.", over_http=True)

    stop: StopStrings = option(
        "Stop when the model writes this text, and leave it out of the output.",
        (),
        manual=f"There may be up to {MAX_STOP_STRINGS}.",
        over_http=True,
    )
    stop_token_ids: Annotated[tuple[Count, ...], Field(max_length=MAX_STOP_TOKEN_IDS)] = option(
        "Also stop at this token id.",
        (),
        manual="Like any stop token, it is in the output's ids and not in its text. `ignore_eos` does not affect it.",
        metavar="ID",
        over_http=True,
    )
    ignore_eos: bool = option(
        "Keep generating past end-of-sequence tokens.",
        False,
        manual="These are the ones that the config, the generation config and the tokenizer name.",
        over_http=True,
    )
    logprobs: bool = option(
        "Report the log-probs of the prompt and the output.", False, manual="On the command line, it implies `--json`."
    )
    top_logprobs: TopLogprobs = option(
        "Report this many of the likeliest tokens at each position of the output.",
        0,
        manual=f"The most is {MAX_TOP_LOGPROBS}.",
        python_only=True,
    )
    keep_special_tokens: bool = option("Leave special tokens in the text, except the one that stops it.", False)
    skip_special_tokens: StrictBool | None = option(
        "vLLM's name for the opposite of keep_special_tokens.", python_only=True
    )
    crop_prompt: bool = option(
        "Drop the start of a prompt that is too long, with a warning, instead of refusing it.", False, over_http=True
    )
    adapter: Path | None = option(
        "The folder of a PEFT LoRA adapter to apply.", manual="See [LoRA](guides/lora.md).", metavar="DIR"
    )

    json_schema: JsonSchema | None = option(
        "Make the output JSON that fits this schema.",
        manual="The flag takes a file, or the JSON itself. See [Structured output](guides/structured-output.md).",
        other_names=("guided_json",),
    )
    regex: str | None = option(
        "Make the output match this regular expression.", other_names=("guided_regex",), over_http=True
    )
    choices: Annotated[tuple[str, ...], Field(min_length=1)] | None = option(
        "Make the output one of these strings.", flag="--choice", other_names=("guided_choice",), over_http=True
    )
    structured_outputs: dict[str, Any] | None = option(
        "vLLM's form of json_schema, regex and choices.",
        manual="It holds one of `json`, `regex`, `choice` and `json_object`.",
        python_only=True,
    )

    image: Images = option(
        "An image to ask about.",
        (),
        manual="It goes before the text of the last user message. See [Images](guides/images.md).",
        metavar="FILE",
    )
    system: str | None = option("The system message.")
    continue_final_message: bool = option(
        "Continue the chat's last message, instead of starting a new one.",
        False,
        manual="The output holds only what is added to it.",
        over_http=True,
    )
    add_generation_prompt: bool | None = option(
        "Whether the template opens the assistant's message.",
        manual="By default it does, unless the last message is continued.",
        python_only=True,
        over_http=True,
    )
    chat_template_kwargs: TemplateArguments = option(
        "Arguments for the chat template, such as enable_thinking.",
        {},
        manual="The flag reads a value as JSON if it can. A key that the template never mentions gets one warning, "
        "for up to 100 keys.",
        flag="--template-arg",
        metavar="KEY=VALUE",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_vllms_forms(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Turn two options into those that they stand for, so that nothing else has to know of them."""
        options = read_structured_outputs(options)
        if isinstance(skip := options.get("skip_special_tokens"), bool):
            if options.setdefault("keep_special_tokens", not skip) == skip:
                raise TomlmError("skip_special_tokens and keep_special_tokens contradict each other. Give one.")
            del options["skip_special_tokens"]
        return options

    @model_validator(mode="after")
    def _least_within_most(self) -> Self:
        if self.max_new_tokens is not None and self.min_tokens > self.max_new_tokens:
            raise TomlmError(
                f"min_tokens is {self.min_tokens}, and max_tokens is only {self.max_new_tokens}. Lower or raise one."
            )
        return self

    @model_validator(mode="after")
    def _one_way_to_end_the_prompt(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise TomlmError("add_generation_prompt starts a message, and continue_final_message doesn't. Give one.")
        return self

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        names = list(self.constraint)
        if len(names) > 1:
            raise TomlmError(f"{' and '.join(names)} each fix the form of the output. Give only one.")
        if names and self.ignore_eos:
            raise TomlmError(f"Output under {names[0]} ends with a stop token. Leave out ignore_eos.")
        return self

    @property
    def constraint(self) -> dict[str, Any]:
        """The option that fixes the form of the output, if any, by name."""
        forms = {"json_schema": self.json_schema, "regex": self.regex, "choices": self.choices}
        return {name: value for name, value in forms.items() if value is not None}
