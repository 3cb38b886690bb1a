"""What a checkpoint's config.json and its tokenizer's class imply, beyond what its text files say.

An artifact has no config.json, and may run where there are no shipped specs, so it keeps the result in a file.
"""

import functools
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from tomlm.core.errors import TomlmError, describe_fault
from tomlm.core.files import MAX_CONFIG_BYTES, member, read_json
from tomlm.runtime.artifact import is_artifact
from tomlm.text.defaults import settings_in_config

IMPLIED_FILE = "implied_settings.json"
CLASSES = Path(__file__).parents[1] / "model_specs" / "published" / "tokenizers.toml"


class TokenizerClass(BaseModel):
    """What one of transformers' classes adds to the files. With no fields set, it adds nothing."""

    tokens: dict[str, str] = {}
    steps: tuple[str, ...] = ()


class ImpliedSettings(BaseModel):
    generation: dict[str, Any] = {}
    """Generation settings from before there was a generation_config.json."""
    tokenizer: TokenizerClass = TokenizerClass()

    @classmethod
    def read(cls, folder: Path, tokenizer_config: dict[str, Any]) -> Self:
        if not is_artifact(folder):
            config = _read_if_present(folder, "config.json")
            return cls(generation=settings_in_config(config), tokenizer=_tokenizer_class(config, tokenizer_config))
        try:
            return cls.model_validate(_read_if_present(folder, IMPLIED_FILE))
        except ValidationError as error:
            raise TomlmError(f"{folder / IMPLIED_FILE}: {describe_fault(error)[1]} Compile the model again.") from None


def _read_if_present(folder: Path, name: str) -> dict[str, Any]:
    return read_json(member(folder, name), MAX_CONFIG_BYTES) if (folder / name).exists() else {}


def _tokenizer_class(config: dict[str, Any], tokenizer_config: dict[str, Any]) -> TokenizerClass:
    model_type = config.get("model_type")
    named = tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class")
    if (model_type is None and named is None) or model_type in _known()["files_alone"]:
        return TokenizerClass()
    for name, entry in _known()["classes"].items():
        if named in (name, name + "Fast") or (named is None and model_type in entry["model_types"]):
            return TokenizerClass.model_validate(entry)
    return TokenizerClass()


@functools.cache
def _known() -> dict[str, Any]:
    return tomllib.loads(CLASSES.read_text("utf-8"))
