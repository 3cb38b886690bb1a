"""BERT's kind of tokenizer, whose settings are in tokenizer_config.json. Older checkpoints have only a vocab.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from tomlm.core.files import read_text

SPECIAL_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def assemble(path: Path, config: Mapping[str, Any], named: Mapping[str, str]) -> tokenizers.Tokenizer:
    """Build a tokenizer from a vocab.txt, which has a token on each line. `named` has its special tokens."""
    lines = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {token: id for id, token in enumerate(lines)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=named["unk_token"]))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(**_stated_settings(config))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    ends = [(named[name], vocabulary[named[name]]) for name in ("sep_token", "cls_token")]
    backend.post_processor = tokenizers.processors.BertProcessing(*ends)
    return backend


def apply_settings(file: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Change the contents of a tokenizer.json in place. Where the two files differ, transformers follows the config."""
    normalizer = file.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        normalizer.update(_stated_settings(config))


def _stated_settings(config: Mapping[str, Any]) -> dict[str, bool]:
    return {ours: config[key] for key, ours in _NORMALIZER_SETTINGS.items() if isinstance(config.get(key), bool)}
