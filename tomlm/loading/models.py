"""Load a model into an engine, or write it as an artifact."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.cuda import driver, targets
from tomlm.core.options import MAX_ROLLBACK
from tomlm.loading.adapters import AdapterLoader
from tomlm.loading.caches import keep_compiled_programs
from tomlm.loading.calibration import with_calibration
from tomlm.loading.drafts import find_drafter, open_draft_model
from tomlm.loading.locating import locate, locate_tokenizer
from tomlm.loading.opened import DrafterChoice, OpenedModel
from tomlm.loading.sources import open_model
from tomlm.loading.warm_start import open_warm
from tomlm.options import LoadOptions
from tomlm.runtime.artifact import Build, is_artifact, write_artifact
from tomlm.runtime.engine import Engine
from tomlm.runtime.engine.offload import KVOffload
from tomlm.runtime.execute.memory import size_pools
from tomlm.runtime.execute.placement import Progress
from tomlm.runtime.pooling import PoolingEngine
from tomlm.runtime.schedule.cache.sizing import PoolSize
from tomlm.text.assets import TextAssets

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """All that a frontend needs in order to take requests."""

    name: str
    engine: Engine | PoolingEngine
    text: TextAssets
    adapters: AdapterLoader | None
    """None for a model that embeds or scores."""
    opened: OpenedModel | None = None
    """Where the model came from, which says how new weights for it are named."""
    open_pooling: Callable[[], PoolingEngine] | None = None
    """For a model that generates and also embeds or scores: starts the engine for that, on the same weights."""


def load_model(model: Any, options: LoadOptions, progress: Progress | None = None) -> LoadedModel:
    """Compile a model, or open its artifact, and start an engine on it."""
    if options.target:
        _check_can_run(options.target)
        # The card that is here may be another of the target's generation, and only its own kernels get checked on it.
        options = options.replace(target=None)
    kv_offload = _kv_offload(options)
    keep_compiled_programs()
    compiled_in = find_drafter(options)
    opened, text = _open_with_text(model, options, compiled_in, may_be_warm=compiled_in is None)
    opened = with_calibration(opened, text, options, progress)
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else opened.model_type or "model"
    if opened.compiled.manifest.pooler is not None:
        _refuse_generation_options(name, options)
        return LoadedModel(name, PoolingEngine(opened.compiled, progress), text, None)
    draft = None if options.draft in (None, "ngram") or compiled_in else open_draft_model(options)

    models = [opened, draft] if draft else [opened]
    pools = size_pools([each.compiled.manifest for each in models], options.kv_memory or opened.kv_memory)
    compiled = [_for_pool(each, pool) for each, pool in zip(models, pools, strict=True)]
    drafter: Literal["ngram"] | CompiledSpec | None = "ngram" if options.draft == "ngram" else None
    if draft:
        drafter = compiled[1]
    engine = Engine(
        compiled[0],
        pools=pools,
        kv_offload=kv_offload,
        sampled_vocab=text.tokenizer.size if text.tokenizer else None,
        drafter=drafter,
        progress=progress,
    )

    def open_pooling() -> PoolingEngine:
        assert opened.compile_pooling is not None
        return PoolingEngine(opened.compile_pooling(), progress, generator=engine)

    adapters = AdapterLoader(engine, opened)
    return LoadedModel(name, engine, text, adapters, opened, open_pooling if opened.compile_pooling else None)


def save_artifact(model: Any, destination: Path, options: LoadOptions, progress: Progress) -> None:
    """Compile a model, and write it as a folder that runs without the compiler."""
    drafter = find_drafter(options)
    if options.draft is not None and drafter is None:
        raise TomlmError(
            "An artifact holds one model, and at most a drafter that reads its hidden states. "
            f"Give --draft {options.draft} when you run it."
        )
    if options.kv_offload or options.kv_offload_dir:
        raise TomlmError("An artifact holds no KV pages. Give --kv-offload when you run it.")
    opened, text = _open_with_text(model, options, drafter)
    opened = with_calibration(opened, text, options, progress)
    manifest = opened.compiled.manifest
    kv_memory = options.kv_memory or opened.kv_memory
    recorded = {name: value for name, value in opened.recorded_options.items() if name != "spec"}
    build = Build(model_type=opened.model_type, options=recorded, kv_memory=kv_memory)
    pages = _pages_to_export(manifest, options.target, kv_memory)
    write_artifact(destination, opened.compiled, build, text.files, pages, progress)
    logger.info("Wrote %s, with %s MB of weights", destination, f"{manifest.weight_bytes / 1e6:,.1f}")


def _open_with_text(
    model: Any, options: LoadOptions, drafter: DrafterChoice | None, may_be_warm: bool = False
) -> tuple[OpenedModel, TextAssets]:
    template = options.chat_template
    if template and not os.path.isfile(template):  # noqa: PTH113 - Path.is_file raises for an overlong name.
        raise TomlmError(
            f"There is no file {str(template)!r:.200}. chat_template names a file that holds a Jinja template."
        )
    tokenizer = None if options.tokenizer is None else locate_tokenizer(options.tokenizer)
    for_compiler = options.for_compiler()
    is_named = isinstance(model, str | os.PathLike) and options.config is None
    path = locate(model, not options.random_weights, for_compiler) if may_be_warm and is_named else None
    # The compiler knows how far a drafter of its own drafts, and an artifact keeps any rollback that it has.
    needs_rollback = options.draft is not None and drafter is None
    if needs_rollback and not (path and is_artifact(path)):
        for_compiler = for_compiler.replace(max_rollback=options.max_rollback or MAX_ROLLBACK)
    if path:
        opened = open_warm(path, for_compiler, tokenizer, options.relower)
    else:
        opened = open_model(model, for_compiler, options.config, tokenizer, options.relower, drafter)
    if needs_rollback and opened.compiled.manifest.max_rollback == 0:
        opened = _with_rollback(opened)
    folder = tokenizer or opened.folder
    text = TextAssets.read(folder, opened.folder, template) if folder else TextAssets()
    if tokenizer and text.tokenizer is None:
        raise TomlmError(f"{tokenizer} has no tokenizer.json. Name a folder or a hub id that has one.")
    if template and text.tokenizer is None:
        raise TomlmError("A chat template needs a tokenizer, and this model has none. Name one with tokenizer.")
    return opened, text


def _with_rollback(opened: OpenedModel) -> OpenedModel:
    change = {"max_rollback": MAX_ROLLBACK}
    compiled = opened.lowered_again(f"{opened.folder} was compiled without --max-rollback, which drafts need", **change)
    return dataclasses.replace(opened, compiled=compiled, recorded_options={**opened.recorded_options, **change})


def _kv_offload(options: LoadOptions) -> KVOffload | None:
    folder = options.kv_offload_dir
    if options.kv_offload is None:
        if folder is not None:
            raise TomlmError("kv_offload_dir needs a size. Give one with kv_offload, such as 20GiB.")
        return None
    return KVOffload(options.kv_offload, folder and Path(os.path.expanduser(folder)))  # noqa: PTH111 - It never raises.


def _refuse_generation_options(name: str, options: LoadOptions) -> None:
    if given := [option for option in options.given() if option.startswith(("draft", "kv_"))]:
        raise TomlmError(f"{name} embeds or scores, so it has no KV cache and drafts nothing. Leave out {given[0]}.")


def _for_pool(opened: OpenedModel, pool: PoolSize) -> CompiledSpec:
    """The model with programs that fit the pool. Some artifacts' stored programs serve only one size of pool."""
    if opened.compiled.fixed_pages in (None, pool.pages):
        return opened.compiled
    return opened.lowered_again(f"{opened.folder} was compiled for another size of cache")


def _check_can_run(target: str) -> None:
    card = targets.local_card()
    if card is None:
        raise TomlmError(
            "There is no GPU here to run on. Leave out target, or use it with `tomlm compile` or `tomlm spec explain`."
        )
    if card.capability != targets.TARGETS[target].capability:
        raise TomlmError(
            f"This GPU is the {card.device_kind}, which can't run code for the {target}. Leave out target."
        )


def _pages_to_export(manifest: Manifest, target: str | None, kv_memory: int | None) -> tuple[int, ...] | None:
    """The pool to export for, or None for any. GPU kernels take no symbolic sizes, and nor does `shard_map`."""
    if not manifest.cache_groups:
        return ()
    if manifest.kernels.platform == "cpu" and manifest.devices == 1:
        return None
    free = driver.usable_bytes(targets.TARGETS[target].memory_bytes) if target else None
    (pool,) = size_pools([manifest], kv_memory, free)
    return pool.pages
