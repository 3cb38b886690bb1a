"""Find the spec for a config."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.reader import read_spec, shipped_parts, shipped_specs
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import member

LOCAL_SPEC = "tomlm.toml"


def find_spec(config: dict[str, Any], given: str | Path | None = None, folder: Path | None = None) -> Spec:
    """Read the spec `given` by path or name; else the one beside the weights; else the shipped one for the type."""
    within = None
    if given is not None:
        path = _named(str(given))
    elif folder is not None and (folder / LOCAL_SPEC).exists():
        path, within = member(folder, LOCAL_SPEC), folder
    else:
        path = _shipped_for(config.get("model_type"))
    spec = read_spec(path, within=within)
    inner = config.get(spec.wraps) if spec.wraps else None
    if path in shipped_specs().values() and isinstance(inner, dict) and "model_type" in inner:
        # One wrapper may hold several kinds of decoder.
        return read_spec(path, parent=_shipped_for(inner["model_type"]))
    return spec


def _named(name: str) -> Path:
    path = shipped_specs().get(name, Path(name))
    if path.exists():
        return path
    if name in shipped_parts():
        raise TomlmError(f"'{name}' is a part, not a whole spec. Write a spec with use = [\"{name}\"], and name that.")
    hint = did_you_mean(name, shipped_specs()) or " Give a file, or a name from `tomlm spec list`."
    raise TomlmError(f"There is no spec '{name}'.{hint}")


def _shipped_for(model_type: Any) -> Path:
    if not isinstance(model_type, str):
        raise TomlmError("The config has no model_type, so no shipped spec can be chosen. Name one with --spec.")
    path = shipped_specs().get(model_type) or shipped_types().get(model_type)
    if path is None:
        raise TomlmError(
            f"No shipped spec serves the model_type '{model_type}'.{did_you_mean(model_type, shipped_types())} "
            "Draft one with `tomlm spec new CHECKPOINT`, then pass it with --spec."
        )
    return path


@functools.cache
def shipped_types() -> dict[str, Path]:
    """Map each `model_type` to the shipped spec that serves it."""
    return {
        model_type: path
        for path in shipped_specs().values()
        for model_type in tomllib.loads(path.read_text("utf-8")).get("model_types", ())
    }
