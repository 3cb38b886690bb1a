"""Find a model or a tokenizer by its name: on the disk, or else on the hub."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import FOREIGN_TOKENIZERS, member
from tomlm.core.formats.gguf.names import is_gguf, models_among
from tomlm.core.options import CompileOptions
from tomlm.loading import hub
from tomlm.loading.opened import DrafterChoice, need_compiler
from tomlm.runtime.artifact import is_artifact


def locate(
    name: str | os.PathLike[str],
    weights: bool,
    options: CompileOptions | None = None,
    drafter: DrafterChoice | None = None,
) -> Path:
    """Return the path itself if it exists, or else fetch the hub's checkpoint of that name.

    With `options`, a checkpoint that cannot be compiled with them, or with `drafter`, is refused before its weights are
    downloaded. A GGUF file holds its config and its weights together, and so is fetched whatever `weights` says.
    """

    def check(folder: Path, tensor_names: Collection[str] | None) -> None:
        from tomlm.compiler.pipeline import check_config
        from tomlm.compiler.source import Source

        if options is not None:
            check_config(Source.of(folder), options, drafter.source if drafter else None, tensor_names)

    def fetch(hub_id: str) -> Path:
        need_compiler(f"{hub_id} is not an artifact")
        return hub.fetch(hub_id, weights, check)

    if isinstance(name, str) and not os.path.exists(name) and (gguf_id := hub.split_gguf_id(name)):  # noqa: PTH110
        need_compiler(f"{name} is not an artifact")
        from tomlm.compiler.gguf import find_dialect

        if drafter and drafter.source == "mtp":
            raise TomlmError(f"{name} is GGUF, from which tomlm reads no MTP layers. Name the original checkpoint.")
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
