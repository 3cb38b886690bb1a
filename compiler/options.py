"""Choices that change what is compiled."""

import dataclasses
import typing
from pathlib import Path
from typing import Literal

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.kernels.cuda.targets import TARGETS


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    """None leaves a choice to the checkpoint, the spec or the platform."""

    spec: str | Path | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    quantize: Literal["int8", "int4", "fp8"] | None = None
    kv_layout: Literal["paged", "contiguous", "ring"] | None = None
    kv_dtype: Literal["float32", "bfloat16", "int8"] | None = None
    max_context: int | None = None
    tp: int = 1
    ep: int = 1
    max_adapters: int = 0
    adapter_rank: int = 32
    random_weights: bool = False
    target: str | None = None
    max_step_tokens: int | None = None
    max_sequences: int | None = None

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(CompileOptions)
        choices = {
            name: typing.get_args(typing.get_args(hints[name])[0])
            for name in ("dtype", "quantize", "kv_layout", "kv_dtype")
        } | {"target": tuple(TARGETS)}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                hint = did_you_mean(str(value), allowed)
                raise TomlmError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.{hint}")
        for name in ("max_context", "tp", "ep", "max_adapters", "adapter_rank", "max_step_tokens", "max_sequences"):
            value, least = getattr(self, name), 0 if name == "max_adapters" else 1
            if value is not None and (type(value) is not int or not least <= value < 2**31):
                raise TomlmError(f"{name} must be a whole number from {least} up, not {value!r}.")
