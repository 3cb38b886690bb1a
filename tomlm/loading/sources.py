"""From whatever MODEL names to a compiled spec.

The compiler is imported only where it is called, so that an artifact runs on an installation that has none.
"""

import dataclasses
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import FOREIGN_TOKENIZERS, member, read_json
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.gguf.names import is_gguf, models_among
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.options import CompileOptions
from tomlm.loading import hub
from tomlm.options.load import Config
from tomlm.runtime.artifact import Artifact, is_artifact
from tomlm.text.assets import TEXT_FILES, VOCABULARY_FILES
from tomlm.text.implied import IMPLIED_FILE

if TYPE_CHECKING:
    from tomlm.compiler.source import Source

logger = logging.getLogger(__name__)

_OPTIONS_THAT_CHOOSE_WEIGHTS = ("spec", "task", "random_weights")


class DrafterChoice(NamedTuple):
    """A drafter that reads the model's hidden states, and so is compiled into it."""

    source: Literal["mtp"] | Path
    quantize: NamedEncoding | None


@dataclasses.dataclass(frozen=True)
class OpenedModel:
    """A compiled model whose weights are not yet read, and where it came from."""

    compiled: CompiledSpec
    recorded_options: Mapping[str, Any]
    """The compile options behind it, as an artifact records them. A later tomlm's may hold some that this one lacks."""
    folder: Path | None
    """Where its tokenizer would be: a folder, or a GGUF file."""
    model_type: str | None
    kv_memory: int | None = None
    """The size of cache that an artifact was compiled for."""
    config: Mapping[str, Any] | None = None
    """The checkpoint's config, which an artifact does not keep."""
    compile_pooling: Callable[[], CompiledSpec] | None = None
    """For a language model that sentence-transformers' files also describe: compiles it to embed or score."""

    @property
    def options(self) -> CompileOptions:
        return _parse_recorded(self.recorded_options)

    def lowered_again(self, why: str, **changes: Any) -> CompiledSpec:
        """The same plan and weights, lowered for this machine with some options changed."""
        compiled = _relower(self.compiled, self.options.replace(**changes), why)
        return dataclasses.replace(compiled, open_tower=self.compiled.open_tower)


def open_model(
    model: Any,
    options: CompileOptions,
    config: Config | None = None,
    tokenizer: Path | None = None,
    relower: bool = False,
    drafter: DrafterChoice | None = None,
) -> OpenedModel:
    """Open a hub id, a tree of arrays, or the path of a checkpoint, a GGUF file, an artifact or a spec."""
    is_named = isinstance(model, str | os.PathLike)
    path = locate(model, not options.random_weights, options if config is None else None) if is_named else None
    if path and is_artifact(path):
        if config is not None:
            raise TomlmError(f"{path} is an artifact, which has its own plan. Leave out the config.")
        return _open_artifact(path, options, relower, drafter)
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
    """A checkpoint that can both generate and pool is compiled to generate, with a way to compile the other."""
    from tomlm.compiler.pipeline import compile_model
    from tomlm.compiler.sentence_files import MODULES

    drafting = _for_compiler(drafter)
    if options.task is None and source.folder and (source.folder / MODULES).exists():
        try:
            generating = compile_model(source, options.replace(task="generate"), **drafting)
        except TomlmError as error:  # It is an encoder, or it was saved without its LM head.
            logger.debug("The model does not generate. %s", error)
        else:
            for_pooling = options.replace(max_adapters=None, kv_layout=None, kv_dtype=None)
            return generating, functools.partial(compile_model, source, for_pooling)
    return compile_model(source, options, **drafting), None


def _for_compiler(drafter: DrafterChoice | None) -> dict[str, Any]:
    return {"drafter": drafter.source, "draft_quantize": drafter.quantize} if drafter else {}


def locate(name: str | os.PathLike[str], weights: bool, options: CompileOptions | None = None) -> Path:
    """A path that exists, or else the hub's checkpoint of that name.

    With `options`, no weights are downloaded for a config that cannot be compiled with them. A GGUF file
    holds its config and its weights together, and so is fetched whatever `weights` says.
    """

    def check(folder: Path) -> None:
        from tomlm.compiler.pipeline import check_config
        from tomlm.compiler.source import Source

        if options is not None:
            check_config(Source.of(folder), options)

    def fetch(hub_id: str) -> Path:
        need_compiler(f"{hub_id} is not an artifact")
        return hub.fetch(hub_id, weights, check)

    if isinstance(name, str) and not os.path.exists(name) and (gguf_id := hub.split_gguf_id(name)):  # noqa: PTH110
        need_compiler(f"{name} is not an artifact")
        from tomlm.compiler.gguf import find_dialect

        return hub.fetch_gguf(*gguf_id, check=find_dialect)
    path = _locate(name, fetch)
    return _gguf_model_in(path) or path


def _gguf_model_in(folder: Path) -> Path | None:
    """The one GGUF model in a folder that holds no other weights."""
    models = models_among(path.name for path in folder.glob("*"))
    if not models or any(folder.glob("*.safetensors")) or is_artifact(folder):
        return None
    if len(models) > 1:
        raise TomlmError(f"{folder} holds several GGUF models. Name one of its files: {', '.join(models)}.")
    return member(folder, models[0])


def locate_tokenizer(name: str | os.PathLike[str]) -> Path:
    """The folder or GGUF file of a tokenizer, which may also be named by its own file or by a hub id."""
    is_its_file = any(Path(name).match(pattern) for pattern in ("tokenizer.json", *FOREIGN_TOKENIZERS))
    return _locate(Path(name).parent if is_its_file else name, hub.fetch_tokenizer)


def _locate(name: str | os.PathLike[str], fetch: Callable[[str], Path]) -> Path:
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    is_spec = path.suffix.lower() == ".toml"
    if text and os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an overlong name.
        if path.is_file() and not is_spec and not is_gguf(path):
            raise TomlmError(
                f"{path} is a file. Name a folder of safetensors and config.json, a GGUF file, or a .toml spec."
            )
        return path
    if isinstance(name, str) and hub.is_hub_id(name) and path.suffix.lower() not in (".toml", ".gguf"):
        return fetch(name)
    neighbours = [other.name for other in path.parent.iterdir()] if os.path.isdir(path.parent) else []  # noqa: PTH112
    raise TomlmError(f"There is no file or folder '{text}'.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def _read_config(config: Config) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if os.fspath(config).lower().endswith(".json"):
        return read_json(Path(config))
    return read_json(member(locate(config, weights=False), "config.json"))


def _open_artifact(folder: Path, options: CompileOptions, relower: bool, drafter: DrafterChoice | None) -> OpenedModel:
    artifact = Artifact(folder, functions=not relower)
    artifact.refuse_added((*TEXT_FILES, *VOCABULARY_FILES, IMPLIED_FILE))
    if artifact.manifest.max_rollback is None:  # It has no state to roll back.
        options = options.replace(max_rollback=None)
    changed = _changed_options(artifact, options)
    recorded = {name: value for name, value in artifact.build.options.items() if name != "target"} | options.given()
    stored = artifact.manifest.drafter
    if drafter and drafter.source == "mtp" and stored and stored.is_from_target:
        if drafter.quantize:
            raise TomlmError(f"{folder} holds its drafter already. Give --draft-quantize when you compile it.")
        drafter = None
    if relower:
        why_lower = f"{folder} is opened with relower"
    elif drafter:
        why_lower = f"{folder} is given a drafter"
    elif changed:
        why_lower = f"{folder} was compiled with another {changed[0]}"
    elif obstacle := artifact.obstacle():
        why_lower = f"The functions in {folder} can't be used: {obstacle}"
    else:
        why_lower = None

    if why_lower:
        compiled = _relower(artifact, _parse_recorded(recorded), why_lower, drafter)
    else:
        compiled, kernels = artifact.compiled(), artifact.manifest.kernels
        if (best := choose_kernels(kernels.dtype).name) != kernels.name:
            logger.warning("%s uses the %s kernels. With relower it would use %s.", folder, kernels.name, best)

    def open_tower() -> CompiledSpec:
        tower = Artifact(artifact.tower_folder(), functions=not why_lower)
        if why := why_lower or ((obstacle := tower.obstacle()) and f"The image tower can't be used: {obstacle}"):
            return _relower(tower, _parse_recorded(recorded), why)
        return tower.compiled()

    if IMAGE_PREFILL in compiled.manifest.programs:
        compiled = dataclasses.replace(compiled, open_tower=open_tower)
    return OpenedModel(compiled, recorded, folder, artifact.build.model_type, artifact.build.kv_memory)


def _changed_options(artifact: Artifact, options: CompileOptions) -> list[str]:
    """Name the given options that differ from the artifact's, and refuse those that its weights rule out."""
    manifest, stored = artifact.manifest, artifact.build.options
    in_effect = stored | {
        "dtype": manifest.kernels.dtype,
        "max_context": manifest.max_context,
        "tp": manifest.tp,
        "ep": manifest.ep,
        "max_adapters": manifest.adapter_slots,
        "max_rollback": manifest.max_rollback,
    }
    changed = [name for name, value in options.given().items() if in_effect.get(name) != value]
    for name in changed:
        if name in _OPTIONS_THAT_CHOOSE_WEIGHTS:
            raise TomlmError(f"{artifact.folder} is an artifact, whose spec and weights are fixed. Leave out {name}.")
    if "quantize" in changed and "quantize" in stored:
        raise TomlmError(
            f"{artifact.folder} is already {stored['quantize']}. Quantise the original checkpoint instead."
        )
    return changed


def _parse_recorded(recorded: Mapping[str, Any]) -> CompileOptions:
    for name in recorded:
        if name not in CompileOptions.model_fields:
            raise TomlmError(f"The artifact was compiled with {name}, which this tomlm lacks. Upgrade tomlm.")
    return CompileOptions.parse(**recorded)


def _relower(
    model: CompiledSpec | Artifact, options: CompileOptions, why: str, drafter: DrafterChoice | None = None
) -> CompiledSpec:
    need_compiler(why)
    from tomlm.compiler.pipeline import relower

    logger.info("%s, so its plan is lowered again", why)
    options = options.replace(spec=None, random_weights=None)
    return relower(model.plan, model.manifest, model.read_weight, options, **_for_compiler(drafter))


def need_compiler(why: str) -> None:
    found = importlib.util.find_spec("tomlm.compiler")
    if found is None or found.origin is None:
        raise TomlmError(f"{why}, and this installation has no compiler. Use `tomlm compile` where there is one.")
