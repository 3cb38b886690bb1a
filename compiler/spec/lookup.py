"""Find the spec for a config."""

import functools
import logging
import re
import tomllib
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.reader import SHIPPED, read_spec, shipped_parts, shipped_specs, with_part
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import LOCAL_SPEC, member

log = logging.getLogger(__name__)

OTHER_TYPES = SHIPPED / "published" / "model_types.toml"


def find_spec(config: dict[str, Any], given: str | Path | None = None, folder: Path | None = None) -> Spec:
    """Read the spec `given` by path or name; else the one beside the weights; else the shipped one for the type."""
    within = None
    if given is not None:
        path = _named(str(given))
    elif folder is not None and (folder / LOCAL_SPEC).exists():
        path, within = member(folder, LOCAL_SPEC), folder
    else:
        path = _shipped_for(config)
    spec = read_spec(path, within=within)
    for variant in other_types()["variants"]:
        if path == shipped_specs()[variant["spec"]] and config.get(variant["key"]) is True:
            return with_part(spec, variant["part"])
    inner = config.get(spec.wraps) if spec.wraps else None
    if path in shipped_specs().values() and isinstance(inner, dict) and "model_type" in inner:
        # One wrapper may hold several kinds of decoder. Another may describe its own.
        decoder = _shipped_for(inner)
        if decoder != path:
            return read_spec(path, parent=decoder)
    return spec


def _named(name: str) -> Path:
    path = shipped_specs().get(name, Path(name))
    if path.exists():
        return path
    if name in shipped_parts():
        raise TomlmError(f"'{name}' is a part, not a whole spec. Write a spec with use = [\"{name}\"], and name that.")
    hint = did_you_mean(name, shipped_specs()) or " Give a file, or a name from `tomlm spec list`."
    raise TomlmError(f"There is no spec '{name}'.{hint}")


def _shipped_for(config: dict[str, Any]) -> Path:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise TomlmError("The config has no model_type, so no shipped spec can be chosen. Name one with --spec.")
    if path := _serving(model_type):
        return path
    unserved = f"No shipped spec serves the model_type '{model_type}'"
    if reason := _why_unserved(config):
        raise TomlmError(f"{unserved}: {reason}. Choose another model, or describe this one in a spec of your own.")
    if path := _by_architecture(config):
        log.warning("%s. Using '%s', since the config's architectures name that model.", unserved, path.stem)
        return path
    inner = config.get("text_config")
    if isinstance(inner, dict) and (decoder := _serving(str(inner.get("model_type")))):
        raise TomlmError(
            f"{unserved}, but '{decoder.stem}' serves its decoder. To run the text path, write a spec with "
            f'extends = "{decoder.stem}" and wraps = "text_config", and pass it with --spec.'
        )
    raise TomlmError(f"{unserved}. Draft one with `tomlm spec new CHECKPOINT`, then pass it with --spec.")


def _serving(model_type: str) -> Path | None:
    return (
        shipped_specs().get(model_type)
        or shipped_types().get(model_type)
        or shipped_specs().get(other_types()["aliases"].get(model_type))
    )


def _why_unserved(config: dict[str, Any]) -> str | None:
    for entry in other_types()["unserved"]:
        if config["model_type"] in entry["model_types"]:
            return str(entry["because"])
    if config.get("is_encoder_decoder"):
        return "it has an encoder as well as a decoder, and a spec describes only one of them"
    return why_no_text(config)


def why_no_text(config: dict[str, Any]) -> str | None:
    """Why the model cannot generate text, if its `architectures` say that it was made for another task."""
    for name in architectures(config):
        if re.search(r"For(MaskedLM|\w*Classification|QuestionAnswering|MultipleChoice|CTC)$", name):
            return f"it is a {name}, which does not predict the next token"
    return None


def _by_architecture(config: dict[str, Any]) -> Path | None:
    """The spec for a class such as SomeModelV2ForCausalLM, whose type is some_model_v2."""
    by_class = {re.sub("[-_]", "", name) + "forcausallm": path for name, path in shipped_types().items()}
    return next((by_class[name.lower()] for name in architectures(config) if name.lower() in by_class), None)


def architectures(config: dict[str, Any]) -> list[str]:
    names = config.get("architectures")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


@functools.cache
def other_types() -> dict[str, Any]:
    """What is known of the types that no spec lists: `aliases`, `variants`, and why some are `unserved`."""
    return tomllib.loads(OTHER_TYPES.read_text("utf-8"))


@functools.cache
def shipped_types() -> dict[str, Path]:
    """Map each `model_type` to the shipped spec that serves it."""
    return {
        model_type: path
        for path in shipped_specs().values()
        for model_type in tomllib.loads(path.read_text("utf-8")).get("model_types", ())
    }
