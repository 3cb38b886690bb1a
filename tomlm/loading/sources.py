"""From whatever MODEL names to a compiled spec. The compiler is imported only if it is needed."""

import dataclasses
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import member, read_json
from tomlm.core.kernels.choice import choose_kernels
from tomlm.loading import hub
from tomlm.runtime.artifact import Artifact, is_artifact

logger = logging.getLogger(__name__)

Options = dict[str, Any]
_CHOOSE_WEIGHTS = ("spec", "random_weights")


@dataclasses.dataclass(frozen=True)
class Opened:
    compiled: CompiledSpec
    options: Options
    """The compile options behind it."""
    folder: Path | None
    """Where its tokenizer would be."""
    model_type: str | None
    kv_memory: int | None = None
    """What an artifact was compiled for."""

    def lowered_again(self, why: str, **changes: Any) -> CompiledSpec:
        return _relower(self.compiled, self.options | changes, why)


def open_source(
    model: Any, options: Options, config: Any = None, tokenizer: Path | None = None, relower: bool = False
) -> Opened:
    """`model` is a hub id, the path of a checkpoint, an artifact or a spec, or a tree of arrays."""
    path = locate(model, weights=not options.get("random_weights")) if isinstance(model, str | os.PathLike) else None
    if path and is_artifact(path):
        if config is not None:
            raise TomlmError(f"{path} is an artifact, which has its own plan. Leave out the config.")
        return _open_artifact(path, options, relower)
    _need_compiler(f"{path or 'A tree of weights'} is not an artifact")
    from tomlm.compiler.options import CompileOptions
    from tomlm.compiler.pipeline import compile_model
    from tomlm.compiler.source import Source

    if path and path.is_file():
        if "spec" in options:
            raise TomlmError(f"{path} is a spec already. Leave out the spec option, or name a checkpoint.")
        source, options = Source({} if config is None else _read_config(config)), options | {"spec": path}
    elif config is not None:
        source = Source(_read_config(config), path or model)
    elif path:
        source = Source.of(path)
    else:
        raise TomlmError(f"A model is a hub id or a path, not a {type(model).__name__}. A pytree also needs config=.")
    compiled = compile_model(dataclasses.replace(source, tokenizer=tokenizer), CompileOptions(**options))
    model_type = source.config.get("model_type")
    return Opened(compiled, options, source.folder, model_type if isinstance(model_type, str) else None)


def locate(name: str | os.PathLike[str], weights: bool) -> Path:
    """A path that exists, or else the hub's checkpoint of that name."""

    def fetch(hub_id: str) -> Path:
        _need_compiler(f"{hub_id} is not an artifact")
        return hub.fetch(hub_id, weights)

    return _locate(name, fetch)


def locate_tokenizer(name: str | os.PathLike[str]) -> Path:
    """The folder of a tokenizer that is named by its folder, its tokenizer.json or a hub id."""
    return _locate(Path(name).parent if Path(name).name == "tokenizer.json" else name, hub.fetch_tokenizer)


def _locate(name: str | os.PathLike[str], fetch: Callable[[str], Path]) -> Path:
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    if text and os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an overlong name.
        if path.is_file() and path.suffix.lower() != ".toml":
            raise TomlmError(f"{path} is a file. Name a folder of safetensors and config.json, or a .toml spec.")
        return path
    if isinstance(name, str) and hub.is_hub_id(name) and path.suffix.lower() != ".toml":
        return fetch(name)
    neighbours = [other.name for other in path.parent.iterdir()] if os.path.isdir(path.parent) else []  # noqa: PTH112
    raise TomlmError(f"There is no file or folder '{text}'.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def _read_config(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if not isinstance(config, str | os.PathLike):
        raise TomlmError(f"config is a dict, a file, a folder or a hub id, not {config!r:.80}.")
    is_file = os.fspath(config).lower().endswith(".json")
    return read_json(Path(config) if is_file else member(locate(config, weights=False), "config.json"))


def _open_artifact(folder: Path, given: Options, relower: bool) -> Opened:
    artifact = Artifact(folder, functions=not relower)
    manifest, stored = artifact.manifest, artifact.build.options
    in_effect = stored | {"dtype": manifest.kernels.dtype, "max_context": manifest.max_context}
    in_effect |= {"tp": manifest.tp, "ep": manifest.ep, "max_adapters": manifest.adapter_slots}
    changed = [name for name, value in given.items() if in_effect.get(name) != value]
    for name in set(changed).intersection(_CHOOSE_WEIGHTS):
        raise TomlmError(f"{folder} is an artifact, whose spec and weights are fixed. Leave out {name}.")
    if "quantize" in changed and "quantize" in stored:
        raise TomlmError(f"{folder} is already {stored['quantize']}. Quantise the original checkpoint instead.")
    options = {name: value for name, value in stored.items() if name != "target"} | given
    again: Callable[[str], CompiledSpec] = functools.partial(_relower, artifact, options)
    if relower:
        compiled = again(f"{folder} is opened with relower")
    elif changed:
        compiled = again(f"{folder} was compiled with another {changed[0]}")
    elif obstacle := artifact.obstacle():
        compiled = again(f"The functions in {folder} can't be used: {obstacle}")
    else:
        compiled = artifact.compiled(lambda: again(f"{folder} was compiled for another size of cache"))
        if (best := choose_kernels(manifest.kernels.dtype).name) != manifest.kernels.name:
            logger.warning("%s uses the %s kernels. With relower it would use %s.", folder, manifest.kernels.name, best)
    return Opened(compiled, options, folder, artifact.build.model_type, artifact.build.kv_memory)


def _relower(model: CompiledSpec | Artifact, options: Options, why: str) -> CompiledSpec:
    _need_compiler(why)
    from tomlm.compiler.options import CompileOptions
    from tomlm.compiler.pipeline import relower

    names = {field.name for field in dataclasses.fields(CompileOptions)}
    for name in options.keys() - names:
        raise TomlmError(f"The artifact was compiled with {name}, which this tomlm lacks. Upgrade tomlm.")
    logger.info("%s, so its plan is lowered again", why)
    kept = {name: value for name, value in options.items() if name not in _CHOOSE_WEIGHTS}
    return relower(model.plan, model.manifest, model.read_weight, CompileOptions(**kept))


def _need_compiler(why: str) -> None:
    found = importlib.util.find_spec("tomlm.compiler")
    if found is None or found.origin is None:
        raise TomlmError(f"{why}, and this installation has no compiler. Use `tomlm compile` where there is one.")
