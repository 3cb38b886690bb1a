"""The compiler's input: a config, weights, and the folder that they came from."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.spec.model import WeightMap
from tomlm.compiler.spec.reader import published_names
from tomlm.core.errors import TomlmError
from tomlm.core.files import MAX_CONFIG_BYTES, foreign_tokenizer, member, read_file, read_json
from tomlm.core.formats.gguf.names import is_gguf
from tomlm.core.formats.opening import open_store
from tomlm.core.formats.published import SAVED_BY_MLX, SETTINGS_FILES, is_from_mlx, quantization_settings
from tomlm.core.formats.safetensors import saved_by
from tomlm.core.formats.stores import Store


@dataclasses.dataclass(frozen=True)
class Source:
    config: dict[str, Any]
    weights: Any = None
    """A checkpoint's folder, an open store, a pytree, or None."""
    tokenizer: Path | None = None
    """The folder with the tokenizer, if that is not the one with the weights."""
    weight_map: WeightMap | None = None
    """The tensors' names, if the file's format has its own and the spec's do not apply."""
    vocabulary: list[Any] | None = None
    """The ids of the tokens and of the added tokens, if the weights' file holds the tokenizer too."""

    @classmethod
    def of(cls, folder: Path) -> "Source":
        """Open a checkpoint's folder, or a GGUF file."""
        if is_gguf(folder):
            from tomlm.compiler.gguf import translate  # The gguf package is slow to import.

            file = translate(folder)
            return cls(file.config, file.weights, weight_map=file.weight_map, vocabulary=file.vocabulary)
        if not (folder / "config.json").exists():
            raise TomlmError(f"{folder} has no config.json. Give a checkpoint's folder, an artifact or a hub id.")
        config = read_json(member(folder, "config.json"), MAX_CONFIG_BYTES)
        for name, method in SETTINGS_FILES.items():
            if not quantization_settings(config) and (folder / name).exists():
                declared = read_json(member(folder, name), MAX_CONFIG_BYTES)
                config["quantization_config"] = {"quant_method": method} | declared
        if saved_by(folder) == "mlx":
            config[SAVED_BY_MLX] = True
        return cls(config, folder)

    @property
    def folder(self) -> Path | None:
        return self.weights if isinstance(self.weights, Path) else None

    def open(self) -> Store:
        if self.weights is None:
            raise TomlmError("A spec alone has no weights. Give a checkpoint with --spec, or pass --random-weights.")
        return self.weights if isinstance(self.weights, Store) else open_store(self.weights)

    def as_stored(self, bound: Bound) -> Bound:
        """The bound spec, with the weight map that these tensors are named by."""
        weights = self.weight_map or bound.scope.spec.weights
        if is_from_mlx(self.config):
            renamed = published_names("mlx").weights.names
            names = {role: (*first, *weights.names.get(role, ())) for role, first in renamed.items()}
            weights = dataclasses.replace(weights, names=weights.names | names)
        return bound.with_weight_map(weights)

    def stop_ids(self, decoder_config: dict[str, Any]) -> tuple[int, ...]:
        """Every `eos_token_id` that any of the checkpoint's configs lists."""
        configs = [self.config, decoder_config]
        if generation := self._file("generation_config.json"):
            configs.append(read_json(generation, MAX_CONFIG_BYTES))
        ids = []
        for config in configs:
            value = config.get("eos_token_id")
            if value is not None:
                ids += value if isinstance(value, list) else [value]
        if wrong := [each for each in ids if type(each) is not int]:
            raise TomlmError(f"The config's eos_token_id must be an id or a list of ids, but it holds {wrong[0]!r}.")
        return tuple(sorted(set(ids)))

    def tokenizer_identity(self) -> str | None:
        """A hash of what each id means, so that the layout of the file does not matter."""
        if self.tokenizer and is_gguf(self.tokenizer):
            return Source.of(self.tokenizer).tokenizer_identity()
        if file := self._file("tokenizer.json"):
            tokenizer = read_json(file)
            model, added = tokenizer.get("model"), tokenizer.get("added_tokens")
            try:
                meaning: Any = [model and model["vocab"], [(token["id"], token["content"]) for token in added or ()]]
            except (KeyError, TypeError):
                raise TomlmError(f"{file} is not a tokenizer: it lacks a vocabulary. Download it again.") from None
        elif file := self._file("vocab.json"):
            meaning = [read_json(file), []]
        elif (folder := self.tokenizer or self.folder) and (file := foreign_tokenizer(folder)):
            return hashlib.sha256(read_file(file)).hexdigest()
        elif (meaning := self.vocabulary) is None:
            return None
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()

    def _file(self, name: str) -> Path | None:
        folder = self.tokenizer or self.folder
        return member(folder, name) if folder and (folder / name).exists() else None
