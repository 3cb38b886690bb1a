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
        "The size of the KV pool, such as 4GiB.",
        manual="It is for each device, and may also be `500MB` or bytes. By default, it follows the free memory.",
        metavar="SIZE",
    )
    kv_offload: Size = option(
        "Keep this much of the KV pages that the pool evicts, in host memory.",
        manual="It is for all devices together. See [KV offload](kv-offload.md).",
        metavar="SIZE",
    )
    kv_offload_dir: Path | None = option(
        "Keep offloaded KV pages in this folder, where later runs find them.",
        manual="It needs `--kv-offload`, which is then the folder's size.",
        metavar="DIR",
    )
    draft: Name = option(
        "Speculate with ngram, mtp, a drafter's checkpoint or a smaller MODEL.",
        manual="See [Speculative decoding](speculation.md).",
    )
    draft_quantize: Quantization | None = option("Quantise the drafter.")
    config: Annotated[Config | None, PlainValidator(_config)] = option(
        "The config.json for an Orbax folder.", manual="By default, the one beside the weights.", metavar="FILE"
    )
    tokenizer: Name = option(
        "A folder or hub id to take the tokenizer from.",
        manual="It need hold no model. The checkpoint's own `generation_config.json` still comes first.",
    )
    chat_template: Path | None = option(
        "A Jinja file to use in place of the model's chat template.",
        manual="`tomlm compile` stores it in the artifact.",
        metavar="FILE",
    )
    calibrate: Annotated[Path | bool, PlainValidator(_calibration)] = option(
        "Round int4 weights for the text in FILE, or with none for text that the model writes.",
        False,
        manual="It needs `--quantize int4`. See [Calibration](quantization.md#calibration).",
        metavar="[FILE]",
    )
    relower: bool = option(
        "Open an artifact without reading its programs.", False, manual="See [Trust](artifacts.md#trust)."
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
