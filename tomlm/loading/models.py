"""`tomlm.load`, and its sibling that writes an artifact."""

import functools
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import jax

from tomlm import DEFAULT_MODEL
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.loading.caches import keep_compiled_programs
from tomlm.loading.sources import Opened, Options, locate_tokenizer, open_source
from tomlm.model import Model
from tomlm.runtime.artifact import Build, write_artifact
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.schedule.cache import sizing
from tomlm.text.assets import TextAssets

logger = logging.getLogger(__name__)

SLOTS_ON_DEMAND = 4
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(b|ib?)?|b)?")

Name = str | os.PathLike[str]


class CompileChoices(TypedDict, total=False):
    spec: Name | None
    dtype: Literal["float32", "bfloat16"] | None
    quantize: Literal["int8", "int4", "fp8"] | None
    kv_layout: Literal["paged", "contiguous", "ring"] | None
    kv_dtype: Literal["float32", "bfloat16", "int8"] | None
    max_context: int | None
    tp: int | None
    ep: int | None
    max_adapters: int | None
    adapter_rank: int | None
    random_weights: bool | None
    target: str | None
    max_step_tokens: int | None
    max_sequences: int | None


class LoadOptions(CompileChoices, total=False):
    kv_memory: int | str | None
    draft: Name | None
    draft_quantize: Literal["int8", "int4", "fp8"] | None
    config: Name | Mapping[str, Any] | None
    tokenizer: Name | None
    relower: bool | None


def load(model: Name | Mapping[str, Any] = DEFAULT_MODEL, **options: Unpack[LoadOptions]) -> Model:
    """Load a hub id, a checkpoint folder, an artifact or a spec file; or, given `config`, an Orbax folder or a pytree.

    The options are the CLI's compile options, with underscores. Programs are compiled when they are first needed.
    """
    return open_model(model, dict(options))


def open_model(model: Any, options: Options, progress: Progress | None = None) -> Model:
    options, kv_memory = _given(options), parse_size(options.get("kv_memory"))
    if "target" in options and jax.default_backend() != "gpu":
        raise TomlmError(
            "There is no GPU here to run on. Leave out target, or use it with `tomlm compile` or `tomlm spec explain`."
        )
    keep_compiled_programs()
    opened, text = _open(model, options)
    engine = Engine(
        opened.compiled,
        kv_memory=kv_memory or opened.kv_memory,
        sampled_vocab=text.tokenizer.size if text.tokenizer else None,
        drafter=_drafter(options),
        progress=progress,
    )
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else opened.model_type or "model"
    return Model(name, engine, text, functools.partial(_with_adapter_slots, opened))


def save_artifact(model: Any, destination: Path, options: Options, progress: Progress) -> None:
    options, kv_memory = _given(options), parse_size(options.get("kv_memory"))
    if options.keys() & {"draft", "draft_quantize"}:
        raise TomlmError("An artifact holds one model. Give --draft when you run it.")
    opened, text = _open(model, options)
    kv_memory, manifest = kv_memory or opened.kv_memory, opened.compiled.manifest
    recorded = {name: value for name, value in opened.options.items() if name != "spec"}
    build = Build(model_type=opened.model_type, options=recorded, kv_memory=kv_memory)
    pages = _fixed_pages(manifest, options.get("target"), kv_memory)
    write_artifact(destination, opened.compiled, build, text.files, pages, progress)
    logger.info("Wrote %s, with %s MB of weights", destination, f"{manifest.weight_bytes / 1e6:,.1f}")


def parse_size(size: object) -> int | None:
    """Bytes, from a number or from text such as 4GiB or 500MB. A bare K, M, G or T is a power of 1,024."""
    if size is None:
        return None
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        base = 1000 if match[3] == "b" else 1024
        if count := int(float(match[1]) * base ** " kmgt".index(match[2] or " ")):
            return count
    raise TomlmError(f"kv_memory must be a size above zero, such as 4GiB, 500MB or a number of bytes, not {size!r}.")


def _given(options: Options) -> Options:
    for name in options.keys() - LoadOptions.__optional_keys__:
        hint = did_you_mean(name, LoadOptions.__optional_keys__) or " Request options go to generate and chat."
        raise TomlmError(f"There is no compile option '{name}'.{hint}")
    for name in ("spec", "draft", "tokenizer"):
        if not isinstance(options.get(name), str | os.PathLike | None):
            raise TomlmError(f"{name} must be a name or a path, not {options[name]!r:.80}.")
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _open(model: Any, options: Options) -> tuple[Opened, TextAssets]:
    choices = {name: value for name, value in options.items() if name in CompileChoices.__optional_keys__}
    tokenizer = locate_tokenizer(options["tokenizer"]) if "tokenizer" in options else None
    opened = open_source(model, choices, options.get("config"), tokenizer, relower="relower" in options)
    folder = tokenizer or opened.folder
    text = TextAssets.read(folder, opened.folder) if folder else TextAssets()
    if tokenizer and text.tokenizer is None:
        raise TomlmError(f"{tokenizer} has no tokenizer.json. Name a folder or a hub id that has one.")
    return opened, text


def _drafter(options: Options) -> Literal["ngram"] | CompiledSpec | None:
    draft = options.get("draft")
    if draft is None or draft == "ngram":
        if "draft_quantize" in options:
            raise TomlmError("draft_quantize needs a draft model. Name one with draft, or leave it out.")
        return None if draft is None else "ngram"
    choices = {"quantize": options.get("draft_quantize"), "random_weights": options.get("random_weights")}
    return open_source(draft, _given(choices), relower="relower" in options).compiled


def _with_adapter_slots(opened: Opened, rank: int) -> CompiledSpec | None:
    """The model with room for an adapter of this rank, unless a lower limit was chosen."""
    manifest = opened.compiled.manifest
    if rank > opened.options.get("adapter_rank", rank):
        return None
    rank = opened.options.get("adapter_rank") or max(manifest.adapter_rank, 1 << (rank - 1).bit_length())
    slots = manifest.adapter_slots or SLOTS_ON_DEMAND
    return opened.lowered_again("The model has no slot for this adapter", max_adapters=slots, adapter_rank=rank)


def _fixed_pages(manifest: Manifest, target: str | None, kv_memory: int | None) -> tuple[int, ...] | None:
    """The pool to export for. GPU kernels take no symbolic sizes, and JAX crashes on them inside `shard_map`."""
    if manifest.kernels.platform == "cpu" and manifest.devices == 1:
        return None
    if target:
        from tomlm.tools.gpu.report import pool_pages

        return pool_pages(manifest, target, kv_memory)
    free = Placement(manifest).free_bytes() - manifest.weight_bytes_per_device
    return sizing.size_pool(manifest, kv_memory or sizing.default_budget(manifest, free)).pages
