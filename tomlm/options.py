"""The options of a request. The CLI, the Python API, batch files and the server all check theirs here."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.runtime.request import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

Count = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class CheckedOptions(BaseModel):
    """Options that a user gives by name. Make them with `parse`, which explains a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    KIND: ClassVar[str]

    @classmethod
    def parse(cls, /, **options: Any) -> Self:
        """An option given as None counts as left out."""
        for name in options.keys() - cls.model_fields.keys():
            raise TomlmError(f"There is no {cls.KIND} option '{name}'.{did_you_mean(name, cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(str(part)[:64] for part in fault["loc"])
            raise TomlmError(f"Bad value for {place}: {fault['input']!r:.80}. {fault['msg']}.") from None


class RequestOptions(CheckedOptions):
    """A sampling option left as None takes the checkpoint's default."""

    KIND = "request"

    max_new_tokens: Count | None = None
    """By default a chat may fill the context, and a raw prompt gets 256 tokens."""
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Count | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    no_repeat_ngram_size: Count | None = None
    logit_bias: Annotated[dict[Count, float], Field(max_length=MAX_LOGIT_BIASES)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    stop: Annotated[tuple[StopString, ...], Field(max_length=MAX_STOP_STRINGS)] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    """Report the log-probs of the output, and score the prompt. A `Delta`'s tokens carry theirs regardless."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    keep_special_tokens: bool = False
    crop_prompt: bool = False
    """Drop the start of a prompt that is too long, instead of refusing it."""
    adapter: Path | None = None

    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    system: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_class(cls, schema: Any) -> Any:
        return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        if len(self.constraint) > 1:
            raise TomlmError(f"{' and '.join(self.constraint)} each fix the form of the output. Give only one.")
        if self.constraint and self.ignore_eos:
            raise TomlmError(
                f"Output under {next(iter(self.constraint))} ends with a stop token. Leave out ignore_eos."
            )
        return self

    @property
    def constraint(self) -> dict[str, Any]:
        """The option that fixes the form of the output, if any, by name."""
        return {
            name: value for name in ("json_schema", "regex", "choices") if (value := getattr(self, name)) is not None
        }
