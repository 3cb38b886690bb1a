"""Build a tokenizer from a checkpoint's files, in whichever form they come. `files` holds their paths by name."""

import json
import logging
from pathlib import Path
from typing import Any

import tokenizers

from tomlm.core.files import foreign_tokenizer, read_json, read_text
from tomlm.text import wordpiece
from tomlm.text.conversion import convert
from tomlm.text.implied import TokenizerClass
from tomlm.text.overrides import apply_overrides
from tomlm.text.tokenizer import Tokenizer, library_faults

logger = logging.getLogger(__name__)

CONVERT = "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) in transformers writes one"


def read_tokenizer_config(files: dict[str, Path]) -> dict[str, Any]:
    names = ("tokenizer_config.json", "special_tokens_map.json")
    config, older = (read_json(files[name]) if name in files else {} for name in names)
    # As in transformers, a config that lists its added tokens supersedes special_tokens_map.json.
    return config if "added_tokens_decoder" in config else config | older


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Find `bos_token` and its kin, which templates use as variables."""
    extra = config.get("extra_special_tokens")
    named = config | extra if isinstance(extra, dict) else config
    return {key: text for key, token in named.items() if key.endswith("_token") and (text := _content(token))}


def vocabulary_file(folder: Path, files: dict[str, Path]) -> Path | None:
    path = files.get("tokenizer.json")
    if not path and "merges.txt" in files:
        path = files.get("vocab.json")
    path = path or files.get("vocab.txt")
    path = path or foreign_tokenizer(folder)
    if not path and "vocab.json" in files:
        logger.warning("%s has vocab.json but no tokenizer.json, so it runs on ids alone. %s.", folder, CONVERT)
    return path


def read_tokenizer(
    path: Path, files: dict[str, Path], config: dict[str, Any], kind: TokenizerClass
) -> tuple[Tokenizer, dict[str, str]]:
    """Return the tokenizer whose vocabulary is at `path`, and its named tokens, such as `eos_token`."""
    problem = f"{path} and its tokenizer_config.json do not make a tokenizer"
    with library_faults(problem, "Download them again, or upgrade the tokenizers package."):
        whole = path.name == "tokenizer.json"
        if whole:
            backend = _load(read_json(path), config, kind)
        elif path.name == "vocab.txt":
            config = wordpiece.SPECIAL_TOKENS | {key: value for key, value in config.items() if value is not None}
            backend = wordpiece.assemble(path, config, named_tokens(config))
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
        named = named_tokens(config)
        if not whole:
            add_ends(backend, config, named)
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        return Tokenizer(backend), named


def _load(file: dict[str, Any], config: dict[str, Any], kind: TokenizerClass) -> tokenizers.Tokenizer:
    apply_overrides(file, config, kind, named_tokens(kind.tokens | config).values())
    wordpiece.apply_settings(file, config)
    return tokenizers.Tokenizer.from_str(json.dumps(file))


def add_ends(backend: tokenizers.Tokenizer, config: dict[str, Any], named: dict[str, str]) -> None:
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
    special = [text for text in (*named_tokens(config).values(), *unnamed) if text]
    tokens = {token["content"]: token for _, token in sorted(_listed(files, config).items())}
    tokens |= {text: tokens.get(text, {"content": text}) | {"special": True} for text in special}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([tokenizers.AddedToken(**token) for text, token in tokens.items() if text not in known])
