"""Start a model again from what its last start left, without importing the compiler."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax

from tomlm.core.contract.compiled import CompiledSpec, Function
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.record import Record
from tomlm.core.errors import TomlmError
from tomlm.core.files import LOCAL_SPEC
from tomlm.core.formats.gguf.names import is_gguf
from tomlm.core.options import CompileOptions
from tomlm.core.warm import WarmCache
from tomlm.loading.caches import machine_name, models_folder
from tomlm.loading.opened import OpenedModel
from tomlm.loading.sources import open_model
from tomlm.loading.warm_functions import kept_functions
from tomlm.runtime.artifact import is_artifact

MAX_FILES = 1000
"""A checkpoint with more files than this would take longer to check than it is worth."""

Notice = tuple[str, int, str]
"""A logger's name, a level and a message."""

_notices = contextvars.ContextVar[list[Notice] | None]("notices", default=None)
_IMPORTED_NS = time.time_ns()


class _Remembered(Record):
    """What the compiler made of a checkpoint, less the functions, and what it had to say."""

    manifest: Manifest
    plan: str
    model_type: str | None
    config_json: str
    has_tower: bool
    also_pools: bool
    unrounded: tuple[str, ...]
    notices: tuple[Notice, ...]


def open_warm(path: Path, options: CompileOptions, tokenizer: Path | None, relower: bool) -> OpenedModel:
    """As `open_model`, but with a warm cache if the model may have one."""
    compile_model = functools.cache(functools.partial(open_model, path, options, None, tokenizer, relower))
    for_files = _cache_for(path, options, tokenizer)
    if for_files is None:
        return compile_model()
    warm = for_files.depending_on(options, logging.getLogger("tomlm").getEffectiveLevel())

    if remembered := warm.read("model", _read_remembered):
        for source, level, message in remembered.notices:
            logging.getLogger(source).log(level, "%s", message)
        return _keeping_weights(_revive(remembered, warm, path, options, compile_model), for_files)

    with _recording_notices() as notices:
        opened = compile_model()
    compiled = opened.compiled
    if compiled.manifest.pooler is not None:
        return opened
    warm.write("model", _remember(opened, notices).model_dump_json().encode())
    functions = kept_functions(compiled.manifest, warm, lambda: compiled.functions)
    opened = dataclasses.replace(opened, compiled=dataclasses.replace(compiled, functions=functions))
    return _keeping_weights(opened, for_files)


def _keeping_weights(opened: OpenedModel, for_files: WarmCache) -> OpenedModel:
    """Most options leave the weights as they are, so starts that differ only in those share one copy."""
    compiled = opened.compiled
    warm = for_files.depending_on(compiled.plan, compiled.manifest.weights, compiled.manifest.kernels)
    return dataclasses.replace(opened, compiled=dataclasses.replace(compiled, warm=warm))


def _read_remembered(file: IO[bytes]) -> _Remembered:
    return _Remembered.model_validate_json(file.read())


def _remember(opened: OpenedModel, notices: list[Notice]) -> _Remembered:
    return _Remembered(
        manifest=opened.compiled.manifest,
        plan=opened.compiled.plan,
        model_type=opened.model_type,
        config_json=json.dumps(opened.config),
        has_tower=opened.compiled.open_tower is not None,
        also_pools=opened.compile_pooling is not None,
        unrounded=tuple(opened.compiled.unrounded),
        notices=tuple(notices),
    )


def _revive(
    remembered: _Remembered,
    warm: WarmCache,
    path: Path,
    options: CompileOptions,
    compile_model: Callable[[], OpenedModel],
) -> OpenedModel:
    """A model that calls the compiler only when it is asked for something that was not kept."""
    manifest = remembered.manifest

    def afresh() -> Any:
        with _without_repeating(remembered.notices):
            opened = compile_model()
        if opened.compiled.manifest.identity != manifest.identity:
            raise TomlmError(f"{path} has changed since the model was loaded from it. Load the model again.")
        return opened

    def read_weight(*arguments: Any) -> Any:
        return afresh().compiled.read_weight(*arguments)

    def read_unrounded(name: str, *arguments: Any) -> Any:
        return afresh().compiled.unrounded[name](*arguments)

    @functools.cache
    def functions() -> Mapping[str, Function]:
        """From the plan alone, since the checkpoint may be gone by the time that a new bucket is needed."""
        from tomlm.compiler.pipeline import relower

        return relower(remembered.plan, manifest, read_weight, options).functions

    compiled = CompiledSpec(
        manifest,
        remembered.plan,
        kept_functions(manifest, warm, functions),
        read_weight,
        open_tower=(lambda: afresh().compiled.open_tower()) if remembered.has_tower else None,
        unrounded={name: functools.partial(read_unrounded, name) for name in remembered.unrounded},
    )
    return OpenedModel(
        compiled,
        options.given(),
        path,
        remembered.model_type,
        config=json.loads(remembered.config_json),
        compile_pooling=(lambda: afresh().compile_pooling()) if remembered.also_pools else None,
    )


def _cache_for(path: Path, options: CompileOptions, tokenizer: Path | None) -> WarmCache | None:
    """The cache for exactly these files and this software, or None for a model that gets none."""
    is_on_one_cpu = jax.default_backend() == "cpu" and jax.process_count() * options.tp * options.ep == 1
    # A user's spec may extend files anywhere, and an artifact has no compiler to skip.
    is_checkpoint = is_gguf(path) or (path.is_dir() and not is_artifact(path) and not (path / LOCAL_SPEC).exists())
    if not (is_on_one_cpu and is_checkpoint) or options.spec or options.random_weights or options.expert_memory:
        return None
    named = [path, tokenizer, *(value for _, value in options if isinstance(value, Path))]
    try:
        files = list(itertools.islice((file for each in named if each for file in _files_of(each)), MAX_FILES + 1))
        stamps, own_stamps = _stamps(files), _own_stamps()
    except OSError:  # The compiler explains a broken link, if it matters.
        return None
    # After an edit or an upgrade, the code that this process runs may not be the code that the stamps stand for.
    was_edited = any(changed_ns > _IMPORTED_NS for *_, changed_ns in own_stamps)
    if len(files) > MAX_FILES or was_edited or (folder := models_folder()) is None:
        return None
    return WarmCache(folder / "any").depending_on(
        (str(path.absolute()), stamps, own_stamps),
        (jax.__version__, machine_name(), sorted(jax.config.values.items())),
        (os.environ.get("XLA_FLAGS"), os.environ.get("TOMLM_KERNELS")),
    )


def _files_of(path: Path) -> Iterable[Path]:
    """A folder's files, or a file. A GGUF file may be one part of several."""
    if is_gguf(path):
        return (each for each in path.parent.iterdir() if each.suffix.lower() == path.suffix.lower())
    return path.rglob("*") if path.is_dir() else [path]


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    found = ((str(file.absolute()), file.stat()) for file in files if not file.is_dir())
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found)


def _own_stamps() -> list[tuple[str, int, int, int]]:
    """The stamps of tomlm's code and specs. A version number would miss an edit in a checkout."""
    roots = {root for name in ("tomlm", "tomlm.core.kernels.cpu") for root in importlib.import_module(name).__path__}
    return _stamps(
        Path(folder, name)
        for root in roots
        for folder, _, names in os.walk(root, followlinks=True)
        for name in names
        if name.endswith((".py", ".toml", ".so"))
    )


@contextlib.contextmanager
def _without_repeating(notices: tuple[Notice, ...]) -> Iterator[None]:
    """Drop what this start has logged from memory already, should the compiler say it again."""

    def is_new(record: logging.LogRecord) -> bool:
        return (record.name, record.levelno, record.getMessage()) not in notices

    with contextlib.ExitStack() as filters:
        for source in {source for source, _, _ in notices}:
            logging.getLogger(source).addFilter(is_new)
            filters.callback(logging.getLogger(source).removeFilter, is_new)
        yield


@contextlib.contextmanager
def _recording_notices() -> Iterator[list[Notice]]:
    """Collect what this thread logs. A handler would not do: with one, Python stops printing warnings by default."""
    _watch_log_records()
    notices: list[Notice] = []
    token = _notices.set(notices)
    try:
        yield notices
    finally:
        _notices.reset(token)


@functools.cache
def _watch_log_records() -> None:
    make_record = logging.getLogRecordFactory()

    def make_and_note(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if (notices := _notices.get()) is not None and record.name.startswith("tomlm."):
            notices.append((record.name, record.levelno, record.getMessage()))
        return record

    logging.setLogRecordFactory(make_and_note)
