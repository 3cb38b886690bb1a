"""Read the text files of a checkpoint or an artifact: its tokenizer, chat template and generation defaults."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import tokenizers

from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json, read_text
from tomlm.text.defaults import GenerationDefaults
from tomlm.text.implied import IMPLIED_FILE, ImpliedSettings, TokenizerClass
from tomlm.text.template import ChatTemplate
from tomlm.text.tokenizer import Tokenizer, library_faults
from tomlm.text.tokenizer_files import add_ends, named_tokens, read_tokenizer, read_tokenizer_config, vocabulary_file

MAX_TEMPLATE_BYTES = 2**20
GENERATION_CONFIG = "generation_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    GENERATION_CONFIG,
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
)
VOCABULARY_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "vocab.txt")
"""The files that are read only if there is no tokenizer.json."""


@dataclasses.dataclass(frozen=True)
class TextAssets:
    """All that a model needs in order to read and write text. It may have none of it."""

    tokenizer: Tokenizer | None = None
    chat_template: ChatTemplate | None = None
    defaults: GenerationDefaults = dataclasses.field(default_factory=GenerationDefaults)
    stop_ids: frozenset[int] = frozenset()
    files: dict[str, Path | str] = dataclasses.field(default_factory=dict)
    """What an artifact must keep, by name: each file that was read, and the text of what those do not say."""

    @classmethod
    def read(cls, folder: Path, checkpoint: Path | None = None, chat_template: Path | None = None) -> Self:
        """Read a folder or a GGUF file. The generation defaults of a separate `checkpoint` come first.

        `chat_template` is a Jinja file that takes the place of the folder's templates.
        """
        if folder.is_file():
            return cls._read_gguf(folder, chat_template)
        names = TEXT_FILES if (folder / "tokenizer.json").exists() else TEXT_FILES + VOCABULARY_FILES
        files = {name: member(folder, name) for name in names if (folder / name).exists()}
        if checkpoint and (checkpoint / GENERATION_CONFIG).exists():
            files[GENERATION_CONFIG] = member(checkpoint, GENERATION_CONFIG)
        if chat_template:
            files.pop(TOOL_TEMPLATE, None)
            files["chat_template.jinja"] = chat_template
        config = read_tokenizer_config(files)
        implied = ImpliedSettings.read(folder, config)
        if GENERATION_CONFIG in files:
            implied.generation = {}
            defaults = GenerationDefaults.read(files[GENERATION_CONFIG])
        else:
            if checkpoint:
                implied.generation = ImpliedSettings.read(checkpoint, {}).generation
            defaults = GenerationDefaults.parse(implied.generation, (checkpoint or folder) / "config.json")
        kept: dict[str, Path | str] = dict(files)
        if implied != ImpliedSettings():
            kept[IMPLIED_FILE] = implied.model_dump_json()
        path = vocabulary_file(folder, files)
        if path is None:
            return cls(defaults=defaults, stop_ids=frozenset(defaults.stop_ids), files=kept)
        tokenizer, special_tokens = read_tokenizer(path, files, config, implied.tokenizer)
        if path not in files.values():  # An artifact keeps the conversion, and so needs no other library.
            kept["tokenizer.json"] = tokenizer.json
            kept["tokenizer_config.json"] = json.dumps(config | special_tokens)
            implied.tokenizer = TokenizerClass()
            kept[IMPLIED_FILE] = implied.model_dump_json()
        eos = tokenizer.token_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
        stop_ids = frozenset(defaults.stop_ids if eos is None else (*defaults.stop_ids, eos))
        return cls(tokenizer, _read_template(files, config, special_tokens), defaults, stop_ids, kept)

    @classmethod
    def _read_gguf(cls, path: Path, chat_template: Path | None) -> Self:
        from tomlm.text.gguf import USE_ANOTHER, read_gguf_text  # The gguf package is slow to import.

        text = read_gguf_text(path)
        config, defaults = text.tokenizer_config, GenerationDefaults.parse(text.generation_config, path)
        kept: dict[str, Path | str] = {GENERATION_CONFIG: json.dumps(text.generation_config)}
        if text.tokenizer is None:
            return cls(defaults=defaults, files=kept)
        special_tokens = named_tokens(config)
        with library_faults(f"{path} has a faulty tokenizer", USE_ANOTHER):
            backend = tokenizers.Tokenizer.from_str(json.dumps(text.tokenizer))
            add_ends(backend, config, special_tokens)
            tokenizer = Tokenizer(backend)
        given = {"chat_template.jinja": chat_template} if chat_template else {}
        kept |= {"tokenizer.json": tokenizer.json, "tokenizer_config.json": json.dumps(config)} | given
        template = _read_template({"tokenizer_config.json": path} | given, config, special_tokens)
        return cls(tokenizer, template, defaults, frozenset(defaults.stop_ids), kept)


def _read_template(files: dict[str, Path], config: dict[str, Any], tokens: dict[str, str]) -> ChatTemplate | None:
    if path := files.get("chat_template.jinja"):
        for_tools = read_text(files[TOOL_TEMPLATE], MAX_TEMPLATE_BYTES) if TOOL_TEMPLATE in files else None
        return ChatTemplate(read_text(path, MAX_TEMPLATE_BYTES), tokens, str(path), for_tools)
    if config.get("chat_template"):
        path, stated = files.get("tokenizer_config.json"), config["chat_template"]
    elif path := files.get("chat_template.json"):
        stated = read_json(path).get("chat_template")
    else:
        return None
    entries = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
    named = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
    if "default" not in named or not all(isinstance(source, str) for source in named.values()):
        raise TomlmError(f"{path}: chat_template must be text, or a list of templates with one named 'default'.")
    if any(len(str(source)) > MAX_TEMPLATE_BYTES for source in named.values()):
        raise TomlmError(f"{path}: chat_template is longer than the limit of {MAX_TEMPLATE_BYTES:,} characters.")
    return ChatTemplate(str(named["default"]), tokens, str(path), named.get("tool_use"))
