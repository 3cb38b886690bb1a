"""The options of `tomlm.load`, which commands call compile options. Those that the compiler reads are in `core`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import PlainValidator, model_validator

from tomlm.core.errors import TomlmError
from tomlm.core.options import CompileOptions, Name, Quantization, Size, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Config = str | Path | Mapping[str, Any]


def _config(config: object) -> Config | None:
    if isinstance(config, os.PathLike):
        return Path(config)
    if not isinstance(config, str | Mapping | None):
        raise TomlmError(f"config is a dict, a file, a folder or a hub id, not {config!r:.80}.")
    return config


def _calibration(calibrate: object) -> Path | bool:
    if isinstance(calibrate, str | os.PathLike) and os.fspath(calibrate):
        return Path(calibrate)
    if not isinstance(calibrate, bool):
        raise TomlmError(f"calibrate is a file of text, or True for the model's own text, not {calibrate!r:.80}.")
    return calibrate


class LoadOptions(CompileOptions):
    """The compiler's options, and those that say what else to load and how to run it."""

    UNKNOWN_HINT = " Request options go to generate and chat."

    kv_memory: Size = option(
        "The size of the KV cache on each device, such as 4GiB.",
        manual="A size may also be written as `500MB`, or in bytes. The default depends on the free memory.",
        metavar="SIZE",
    )
    kv_offload: Size = option(
        "How much host memory to use for pages that the KV cache evicts.",
        manual="The size is for all devices together. See [KV offload](guides/kv-offload.md).",
        metavar="SIZE",
    )
    kv_offload_dir: Path | None = option(
        "Keep offloaded KV pages in this folder, where later runs find them.",
        manual="It needs `kv_offload`, which then limits the folder's size.",
        metavar="DIR",
    )
    draft: Name = option(
        "Decode speculatively, with ngram, mtp, a drafter's checkpoint or a smaller model.",
        manual="See [Speculative decoding](guides/speculation.md).",
    )
    draft_quantize: Quantization | None = option("Quantise the drafter, to int8, int4 or fp8.")
    config: Annotated[Config | None, PlainValidator(_config)] = option(
        "The config.json for weights that have none, such as an Orbax folder.",
        manual="The default is the one beside the weights.",
        metavar="FILE",
    )
    tokenizer: Name = option(
        "A folder or hub id to take the tokenizer from.",
        manual="It need not hold a model. The checkpoint's own `generation_config.json` still takes priority.",
    )
    chat_template: Path | None = option(
        "A Jinja file to use in place of the model's chat template.",
        manual="`tomlm compile` stores it in the artifact.",
        metavar="FILE",
    )
    calibrate: Annotated[Path | bool, PlainValidator(_calibration)] = option(
        "Calibrate int4 weights on the text in a file or, with no file, on text that the model writes.",
        False,
        manual="It needs `quantize` to be int4. See [Calibration](guides/quantization.md#calibration).",
        metavar="[FILE]",
    )
    relower: bool = option(
        "Open an artifact without reading the programs in it.",
        False,
        manual="Use it for an artifact that you [do not trust](guides/artifacts.md#trust).",
    )

    @model_validator(mode="after")
    def _calibrates_only_int4(self) -> Self:
        if self.calibrate and self.quantize != "int4":
            given = f"is {self.quantize}" if self.quantize else "is not given"
            raise TomlmError(f"calibrate serves only int4, and quantize {given}. Use --quantize int4, or leave it out.")
        return self

    def for_compiler(self) -> CompileOptions:
        return CompileOptions(
            **{name: value for name, value in self.given().items() if name in CompileOptions.model_fields}
        )

    @staticmethod
    def _means_left_out(value: object) -> bool:
        return value is None or value is False
