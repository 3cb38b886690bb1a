"""How an option is declared, and the options that change what is compiled.

An option is a field of an `Options` class. Its flag, its HTTP field, its row in the manual and its keyword's static
type all come from that field. Importing this module does not import JAX.
"""

import dataclasses
import functools
import os
import re
import typing
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tomlm.core.errors import TomlmError, did_you_mean

_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d+)?) *(?:(?P<prefix>[kmgt])(?P<unit>b|ib?)?|b)?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
MAX_ROLLBACK = 15
"""No draft is longer."""


@dataclasses.dataclass(frozen=True)
class Presentation:
    """How an option is offered to users."""

    help: str
    """What `--help` and an editor show."""
    manual: str = ""
    """What the manual adds to the help, in Markdown. Links start from docs/, and options go by their Python names."""
    flag: str | None = None
    """The flag, if it is not the option's name with hyphens."""
    other_names: tuple[str, ...] = ()
    """What other engines call it. Each of these serves as a keyword, a flag and an HTTP field, as its own name does."""
    metavar: str | None = None
    python_only: bool = False
    over_http: bool = False
    """Whether a request body has a field of the same name. Any client may then set it, so never offer a path."""


def option(help: str, default: Any = None, **presentation: Any) -> Any:
    """Declare a field of an `Options` class. The keywords are those of `Presentation`."""
    shown = Presentation(help, **presentation)
    return Field(default, description=help, json_schema_extra=dataclasses.asdict(shown))


class Options(BaseModel):
    """Options that a user gives by name. Make them with `parse`, which explains a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    KIND: ClassVar[str]
    """What messages call these options, as in "There is no request option"."""
    UNKNOWN_HINT: ClassVar[str] = ""
    """What to tell someone who gave an option that is like none of these."""

    @classmethod
    def parse(cls, /, **options: Any) -> Self:
        """Check a user's options. One that is given as None counts as left out."""
        options = cls.under_own_names(options)
        for name in options:
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields) or cls.UNKNOWN_HINT
                raise TomlmError(f"There is no {cls.KIND} option '{name}'.{hint}")
        try:
            return cls(**{name: value for name, value in options.items() if not cls._means_left_out(value)})
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(str(part)[:64] for part in fault["loc"])
            raise TomlmError(f"Bad value for {place}: {fault['input']!r:.80}. {fault['msg']}.") from None

    @classmethod
    def under_own_names(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The same options, with those that are given by one of their other names renamed."""
        own_names = cls._own_names()
        renamed = {name: value for name, value in options.items() if name not in own_names}
        given_as: dict[str, str] = {}
        for other, own in own_names.items():
            if (value := options.get(other)) is None:
                continue
            if renamed.get(own) not in (None, value):
                raise TomlmError(f"{given_as.get(own, own)} and {other} name one option, and they differ. Give one.")
            renamed[own], given_as[own] = value, other
        return renamed

    @classmethod
    @functools.cache
    def _own_names(cls) -> dict[str, str]:
        return {other: name for name, shown in cls.presentations().items() for other in shown.other_names}

    @classmethod
    def presentations(cls) -> dict[str, Presentation]:
        return {
            name: Presentation(**typing.cast(dict[str, Any], field.json_schema_extra))
            for name, field in cls.model_fields.items()
        }

    @classmethod
    @functools.cache
    def offered_over_http(cls) -> tuple[str, ...]:
        return tuple(name for name, shown in cls.presentations().items() if shown.over_http)

    def given(self) -> dict[str, Any]:
        """The options that were set, and not left to their defaults."""
        return {name: value for name, value in self if name in self.model_fields_set and value is not None}

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some options changed. None puts one back to its default."""
        return self.parse(**self.given() | changes)

    @staticmethod
    def _means_left_out(value: object) -> bool:
        return value is None


def _whole_number(value: object, info: ValidationInfo, least: int) -> object:
    if type(value) is not int or not least <= value < 2**31:
        raise TomlmError(f"{info.field_name} must be a whole number from {least} up, not {value!r}.")
    return value


def _name_or_path(value: object, info: ValidationInfo) -> str | Path | None:
    if isinstance(value, os.PathLike):
        return Path(value)
    if not isinstance(value, str | None):
        raise TomlmError(f"{info.field_name} must be a name or a path, not {value!r:.80}.")
    return value


def parse_size(size: object, name: str) -> int | None:
    """Bytes, from a number or from text such as 4GiB or 500MB. A bare K, M, G or T is a power of 1,024."""
    if size is None:
        return None
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        base = 1000 if match["unit"] == "b" else 1024
        if count := int(float(match["number"]) * base ** _POWERS[match["prefix"]]):
            return count
    raise TomlmError(f"{name} must be a size above zero, such as 4GiB, 500MB or a number of bytes, not {size!r}.")


def _size(value: object, info: ValidationInfo) -> int | None:
    return parse_size(value, str(info.field_name))


def _require_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value is not None and value not in allowed:
        raise TomlmError(
            f"{name} must be one of {', '.join(allowed)}, not {value!r}.{did_you_mean(str(value), allowed)}"
        )


def literal_choices(annotation: Any) -> tuple[str, ...]:
    """The values of a `Literal[...] | None`, or nothing for any other type."""
    literals = [member for member in typing.get_args(annotation) if typing.get_origin(member) is Literal]
    return tuple(choice for literal in literals for choice in typing.get_args(literal))


FromZero = Annotated[int, BeforeValidator(functools.partial(_whole_number, least=0))]
FromOne = Annotated[int, BeforeValidator(functools.partial(_whole_number, least=1))]
Name = Annotated[str | Path | None, PlainValidator(_name_or_path)]
"""A string may also name a shipped file or a hub repository. A `Path` is only ever a path."""
Size = Annotated[int | None, PlainValidator(_size, json_schema_input_type=int | str)]
"""A number of bytes, which may be given as text such as 4GiB."""
Quantization = Literal["int8", "int4", "fp8"]
Task = Literal["generate", "embed", "rerank", "classify"]


class CompileOptions(Options):
    """Choices that change what is compiled. None leaves a choice to the checkpoint, the spec or the platform."""

    KIND = "compile"

    spec: Name = option(
        "The spec to use: a file, or the name of a shipped spec.",
        manual="The default is `tomlm.toml` beside the weights, or else the shipped spec for the config's "
        "`model_type`.",
        metavar="FILE",
    )
    task: Task | None = option(
        "What to do with the model: generate, embed, rerank or classify.",
        manual="The default is [what the checkpoint was made for](guides/embeddings.md#what-a-checkpoint-does).",
    )
    dtype: Literal["float32", "bfloat16"] | None = option(
        "The model's dtype: float32 or bfloat16. The default is the checkpoint's.",
        manual="A float16 checkpoint runs as float32 on a CPU and as bfloat16 on a GPU.",
    )
    quantize: Quantization | None = option(
        "Quantise the weights as they load, to int8, int4 or fp8.", manual="See [Quantisation](guides/quantization.md)."
    )
    kv_layout: Literal["paged", "contiguous", "ring"] | None = option(
        "How the KV cache is addressed: paged, contiguous or ring.", manual="The default is the spec's."
    )
    kv_dtype: Literal["float32", "bfloat16", "int8"] | None = option(
        "The dtype of the KV cache: float32, bfloat16 or int8.", manual="The default is the model's dtype."
    )
    max_context: FromOne | None = option(
        "The most tokens in one sequence, counting prompt and output.",
        manual="The default comes from the config.",
        other_names=("max_model_len",),
    )
    max_sequences: FromOne | None = option(
        "The most sequences in one step of the engine.",
        manual="It is like vLLM's `max_num_seqs`. The default depends on the device.",
    )
    max_step_tokens: FromOne | None = option(
        "The most tokens in one step of the engine.",
        manual="It is like vLLM's `max_num_batched_tokens`. The default depends on the device.",
    )
    max_rollback: Annotated[FromZero, Field(le=MAX_ROLLBACK)] = option(
        "How many drafted tokens a model's recurrent state can take back.",
        0,
        manual="The default is as many as `draft` needs. See [Rollback](internals/rollback.md).",
    )
    tp: FromOne = option(
        "Tensor parallelism: the number of devices that share each layer.",
        1,
        manual="The default is 1. See [Devices](guides/devices.md).",
    )
    ep: FromOne = option(
        "Expert parallelism: the number of devices that share the experts.", 1, manual="The default is 1."
    )
    expert_memory: Size = option(
        "The most memory that experts may take on each device, such as 8GiB.",
        manual="The other experts are [offloaded](guides/expert-offload.md).",
        metavar="SIZE",
    )
    max_adapters: FromZero = option(
        "How many LoRA adapters can be in one batch.",
        0,
        manual="By default, [room for them](guides/lora.md) is added when it is needed.",
    )
    adapter_rank: FromOne = option(
        "The highest rank that a LoRA adapter may have.", 32, manual="By default, it grows when an adapter needs more."
    )
    adapter_experts: bool = option(
        "Reserve room for LoRA adapters that change the routed experts.",
        False,
        manual="By default, the room is added when it is needed.",
    )
    random_weights: bool = option("Use random weights instead of reading the checkpoint's.", False)
    target: str | None = option(
        "Compile for a GPU, such as h100, which this machine need not have.",
        manual="[GPUs](guides/gpu.md) lists the cards.",
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_a_listed_choice(cls, value: object, info: ValidationInfo) -> object:
        name = str(info.field_name)
        if allowed := literal_choices(cls.model_fields[name].annotation):
            _require_one_of(name, value, allowed)
        return value

    @field_validator("target", mode="before")
    @classmethod
    def _is_a_known_card(cls, target: object) -> object:
        from tomlm.core.kernels.cuda.targets import TARGETS  # It imports JAX, which `--help` must not wait for.

        _require_one_of("target", target, tuple(TARGETS))
        return target
