"""Open a model from any source: a checkpoint, a GGUF file, a spec, a tree of arrays or an artifact.

The compiler is imported only where it is called, so that an artifact runs on an installation that has none.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json
from tomlm.core.formats.gguf.names import is_gguf
from tomlm.core.options import CompileOptions
from tomlm.loading.artifacts import open_artifact
from tomlm.loading.locating import locate
from tomlm.loading.opened import (
    DrafterChoice,
    OpenedModel,
    drafter_arguments,
    need_compiler,
)
from tomlm.options.load import Config
from tomlm.runtime.artifact import is_artifact

if TYPE_CHECKING:
    from tomlm.compiler.source import Source

logger = logging.getLogger(__name__)


def open_model(
    model: Any,
    options: CompileOptions,
    config: Config | None = None,
    tokenizer: Path | None = None,
    relower: bool = False,
    drafter: DrafterChoice | None = None,
) -> OpenedModel:
    """Open a hub id, a tree of arrays, or the path of a checkpoint, a GGUF file, an artifact or a spec."""
    path = None
    if isinstance(model, str | os.PathLike):
        # A separate config replaces the checkpoint's, so that one cannot be checked before the download.
        path = locate(model, not options.random_weights, options if config is None else None, drafter)
    if path and is_artifact(path):
        if config is not None:
            raise TomlmError(f"{path} is an artifact, which has its own plan. Leave out the config.")
        return open_artifact(path, options, relower, drafter)
    need_compiler(f"{path or 'A tree of weights'} is not an artifact")
    from tomlm.compiler.source import Source

    gguf_file = path if path and is_gguf(path) else None
    if gguf_file:
        if config is not None:
            raise TomlmError(f"{path} is a GGUF file, which holds its own config. Leave out the config.")
        source = Source.of(gguf_file)
    elif path and path.is_file():
        if options.spec is not None:
            raise TomlmError(f"{path} is a spec already. Leave out the spec option, or name a checkpoint.")
        source = Source({} if config is None else _read_config(config))
        options = options.replace(spec=path)
    elif config is not None:
        source = Source(_read_config(config), path or model)
    elif path:
        source = Source.of(path)
    else:
        raise TomlmError(f"A model is a hub id or a path, not a {type(model).__name__}. A pytree also needs config=.")
    compiled, compile_pooling = _compile(dataclasses.replace(source, tokenizer=tokenizer), options, drafter)
    model_type = source.config.get("model_type")
    model_type = model_type if isinstance(model_type, str) else None
    folder = gguf_file or source.folder
    return OpenedModel(
        compiled, options.given(), folder, model_type, config=source.config, compile_pooling=compile_pooling
    )


def _compile(
    source: "Source", options: CompileOptions, drafter: DrafterChoice | None
) -> tuple[CompiledSpec, Callable[[], CompiledSpec] | None]:
    """Compile a checkpoint. One that can both generate and pool also gets a function that compiles it to pool."""
    from tomlm.compiler.pipeline import compile_model
    from tomlm.compiler.sentence_files import MODULES

    drafting = drafter_arguments(drafter)
    if options.task is None and source.folder and (source.folder / MODULES).exists():
        try:
            generating = compile_model(source, options.replace(task="generate"), **drafting)
        except TomlmError as error:  # It is an encoder, or it was saved without its LM head.
            logger.debug("The model does not generate. %s", error)
        else:
            for_pooling = options.replace(max_adapters=None, kv_layout=None, kv_dtype=None)
            return generating, functools.partial(compile_model, source, for_pooling)
    return compile_model(source, options, **drafting), None


def _read_config(config: Config) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if os.fspath(config).lower().endswith(".json"):
        return read_json(Path(config))
    return read_json(member(locate(config, weights=False), "config.json"))
