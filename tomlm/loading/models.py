"""Load a model into an engine, or write it as an artifact."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import jax

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.options import CompileOptions
from tomlm.loading.adapters import AdapterLoader
from tomlm.loading.caches import keep_compiled_programs
from tomlm.loading.pools import target_pool
from tomlm.loading.sources import OpenedModel, locate_tokenizer, open_model
from tomlm.options import LoadOptions
from tomlm.runtime.artifact import Build, write_artifact
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.schedule.cache import sizing
from tomlm.text.assets import TextAssets

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """All that a frontend needs in order to take requests."""

    name: str
    engine: Engine
    text: TextAssets
    adapters: AdapterLoader


def load_model(model: Any, options: LoadOptions, progress: Progress | None = None) -> LoadedModel:
    """Compile a model, or open its artifact, and start an engine on it."""
    if options.target and jax.default_backend() != "gpu":
        raise TomlmError(
            "There is no GPU here to run on. Leave out target, or use it with `tomlm compile` or `tomlm spec explain`."
        )
    keep_compiled_programs()
    opened, text = _open_with_text(model, options)
    draft = _open_draft(options)
    kv_memory = options.kv_memory or opened.kv_memory

    models = [opened, draft] if draft else [opened]
    manifests = [each.compiled.manifest for each in models]
    budgets = sizing.cache_budgets(manifests, Placement(manifests[0]).free_bytes(), kv_memory)
    compiled = [_for_budget(each, budget) for each, budget in zip(models, budgets, strict=True)]
    engine = Engine(
        compiled[0],
        kv_memory=kv_memory,
        sampled_vocab=text.tokenizer.size if text.tokenizer else None,
        drafter=compiled[1] if draft else "ngram" if options.draft else None,
        progress=progress,
    )
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else opened.model_type or "model"
    return LoadedModel(name, engine, text, AdapterLoader(engine, opened))


def save_artifact(model: Any, destination: Path, options: LoadOptions, progress: Progress) -> None:
    """Compile a model, and write it as a folder that runs without the compiler."""
    if isinstance(options, dict):  # SHIM
        options = LoadOptions.parse(**options)
    if options.draft is not None or options.draft_quantize:
        raise TomlmError("An artifact holds one model. Give --draft when you run it.")
    opened, text = _open_with_text(model, options)
    manifest = opened.compiled.manifest
    kv_memory = options.kv_memory or opened.kv_memory
    recorded = {name: value for name, value in opened.recorded_options.items() if name != "spec"}
    build = Build(model_type=opened.model_type, options=recorded, kv_memory=kv_memory)
    pages = _pages_to_export(manifest, options.target, kv_memory)
    write_artifact(destination, opened.compiled, build, text.files, pages, progress)
    logger.info("Wrote %s, with %s MB of weights", destination, f"{manifest.weight_bytes / 1e6:,.1f}")


def _open_with_text(model: Any, options: LoadOptions) -> tuple[OpenedModel, TextAssets]:
    tokenizer = None if options.tokenizer is None else locate_tokenizer(options.tokenizer)
    opened = open_model(model, options.for_compiler(), options.config, tokenizer, options.relower)
    folder = tokenizer or opened.folder
    text = TextAssets.read(folder, opened.folder) if folder else TextAssets()
    if tokenizer and text.tokenizer is None:
        raise TomlmError(f"{tokenizer} has no tokenizer.json. Name a folder or a hub id that has one.")
    return opened, text


def _open_draft(options: LoadOptions) -> OpenedModel | None:
    """The draft model, if the options name one."""
    if options.draft is None or options.draft == "ngram":
        if options.draft_quantize:
            raise TomlmError("draft_quantize needs a draft model. Name one with draft, or leave it out.")
        return None
    chosen = CompileOptions.parse(quantize=options.draft_quantize, random_weights=options.random_weights or None)
    return open_model(options.draft, chosen, relower=options.relower)


def _for_budget(opened: OpenedModel, budget: int) -> CompiledSpec:
    """The model with programs that fit the pool. Some artifacts' stored programs serve only one size of pool."""
    compiled = opened.compiled
    if compiled.fixed_pages in (None, sizing.size_pool(compiled.manifest, budget).pages):
        return compiled
    return opened.lowered_again(f"{opened.folder} was compiled for another size of cache")


def _pages_to_export(manifest: Manifest, target: str | None, kv_memory: int | None) -> tuple[int, ...] | None:
    """The pool to export for, or None for any. GPU kernels take no symbolic sizes, and nor does `shard_map`."""
    if manifest.kernels.platform == "cpu" and manifest.devices == 1:
        return None
    if target:
        return target_pool(manifest, target, kv_memory).pages
    free = Placement(manifest).free_bytes() - manifest.weight_bytes_per_device
    return sizing.size_pool(manifest, kv_memory or sizing.default_budget(manifest, free)).pages
