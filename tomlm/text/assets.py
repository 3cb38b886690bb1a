"""Read the text files of a checkpoint or an artifact: its tokenizer, chat template and generation defaults."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, Self

import tokenizers

from tomlm.core.errors import TomlmError
from tomlm.core.files import foreign_tokenizer, member, read_json, read_text
from tomlm.text import wordpiece
from tomlm.text.conversion import convert
from tomlm.text.defaults import GenerationDefaults
from tomlm.text.implied import IMPLIED_FILE, ImpliedSettings, TokenizerClass
from tomlm.text.overrides import apply_overrides
from tomlm.text.template import ChatTemplate
from tomlm.text.tokenizer import Tokenizer, library_faults

logger = logging.getLogger(__name__)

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
"""Read only where there is no tokenizer.json."""
CONVERT = "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) in transformers writes one"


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
        config = _read_config(files)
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
        path = _vocabulary_file(folder, files)
        if path is None:
            return cls(defaults=defaults, stop_ids=frozenset(defaults.stop_ids), files=kept)
        tokenizer, special_tokens = _read_tokenizer(path, files, config, implied.tokenizer)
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
        special_tokens = _named_tokens(config)
        with library_faults(f"{path} has a faulty tokenizer", USE_ANOTHER):
            backend = tokenizers.Tokenizer.from_str(json.dumps(text.tokenizer))
            _add_ends(backend, config, special_tokens)
            tokenizer = Tokenizer(backend)
        given = {"chat_template.jinja": chat_template} if chat_template else {}
        kept |= {"tokenizer.json": tokenizer.json, "tokenizer_config.json": json.dumps(config)} | given
        template = _read_template({"tokenizer_config.json": path} | given, config, special_tokens)
        return cls(tokenizer, template, defaults, frozenset(defaults.stop_ids), kept)


def _read_config(files: dict[str, Path]) -> dict[str, Any]:
    names = ("tokenizer_config.json", "special_tokens_map.json")
    config, older = (read_json(files[name]) if name in files else {} for name in names)
    # As in transformers, a config that lists its added tokens supersedes special_tokens_map.json.
    return config if "added_tokens_decoder" in config else config | older


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Find `bos_token` and its kin, which templates use as variables."""
    extra = config.get("extra_special_tokens")
    named = config | extra if isinstance(extra, dict) else config
    return {key: text for key, token in named.items() if key.endswith("_token") and (text := _content(token))}


def _vocabulary_file(folder: Path, files: dict[str, Path]) -> Path | None:
    path = files.get("tokenizer.json")
    if not path and "merges.txt" in files:
        path = files.get("vocab.json")
    path = path or files.get("vocab.txt")
    path = path or foreign_tokenizer(folder)
    if not path and "vocab.json" in files:
        logger.warning("%s has vocab.json but no tokenizer.json, so it runs on ids alone. %s.", folder, CONVERT)
    return path


def _read_tokenizer(
    path: Path, files: dict[str, Path], config: dict[str, Any], kind: TokenizerClass
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its named tokens."""
    problem = f"{path} and its tokenizer_config.json do not make a tokenizer"
    with library_faults(problem, "Download them again, or upgrade the tokenizers package."):
        whole = path.name == "tokenizer.json"
        if whole:
            backend = _load(read_json(path), config, kind)
        elif path.name == "vocab.txt":
            config = wordpiece.SPECIAL_TOKENS | {key: value for key, value in config.items() if value is not None}
            backend = wordpiece.assemble(path, config, _named_tokens(config))
        elif path.name == "vocab.json":
            backend = _assemble(files, config)
        else:
            converted = convert(path, config, {id: each["content"] for id, each in _listed(files, config).items()})
            config = converted.defaults | {key: value for key, value in config.items() if value is not None}
            # The file's own library decides where spaces go, unless the config asks for transformers' newer rule.
            rules = kind if config.get("legacy") is False else kind.model_copy(update={"steps": ()})
            backend = _load(converted.tokenizer, config, rules)
        # A default that the vocabulary lacks would get an id that the model has never seen.
        config = {name: text for name, text in kind.tokens.items() if backend.token_to_id(text) is not None} | config
        _add_tokens(backend, files, config)
        named = _named_tokens(config)
        if not whole:
            _add_ends(backend, config, named)
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        return Tokenizer(backend), named


def _load(file: dict[str, Any], config: dict[str, Any], kind: TokenizerClass) -> tokenizers.Tokenizer:
    apply_overrides(file, config, kind, _named_tokens(kind.tokens | config).values())
    wordpiece.apply_settings(file, config)
    return tokenizers.Tokenizer.from_str(json.dumps(file))


def _add_ends(backend: tokenizers.Tokenizer, config: dict[str, Any], named: dict[str, str]) -> None:
    """Put BOS and EOS around each text, if the config asks. A tokenizer.json has its own rule, which stands."""
    first, last = (
        [named[end]] if config.get(f"add_{end}") and end in named else [] for end in ("bos_token", "eos_token")
    )
    if first or last:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*first, "$A", *last], special_tokens=[(text, backend.token_to_id(text)) for text in {*first, *last}]
        )


def _assemble(files: dict[str, Path], config: dict[str, Any]) -> tokenizers.Tokenizer:
    """Build a byte-level BPE tokenizer from vocab.json and merges.txt."""
    logger.warning(
        "%s has no tokenizer.json, so words are split by the standard byte-level rule. If the model has its own, %s.",
        files["vocab.json"].parent,
        CONVERT,
    )
    lines = [line for line in read_text(files["merges.txt"]).split("\n") if line and not line.startswith("#version")]
    merges = [(left, right) for left, right in (line.split(" ") for line in lines)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(read_json(files["vocab.json"]), merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _listed(files: dict[str, Path], config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """The added tokens that the side files list, by id."""
    plain = read_json(files["added_tokens.json"]) if "added_tokens.json" in files else {}
    listed: dict[int, dict[str, Any]] = {id: {"content": text} for text, id in plain.items()}
    return listed | {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()}


def _add_tokens(backend: tokenizers.Tokenizer, files: dict[str, Path], config: dict[str, Any]) -> None:
    """Add the tokens that only the side files list. The library numbers them in the order they come."""
    extra = [config.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    unnamed = [_content(token) for tokens in extra if isinstance(tokens, list) for token in tokens]
    special = [text for text in (*_named_tokens(config).values(), *unnamed) if text]
    tokens = {token["content"]: token for _, token in sorted(_listed(files, config).items())}
    tokens |= {text: tokens.get(text, {"content": text}) | {"special": True} for text in special}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([tokenizers.AddedToken(**token) for text, token in tokens.items() if text not in known])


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
