"""Refuse a tokenizer.json whose rules could blow a text up. Forty that each double it would fill any memory."""

import base64
import json
import math
from pathlib import Path
from typing import Any

import tokenizers

from tomlm.core.errors import TomlmError

MAX_GROWTH = 2**15

# For each stage, the most characters that a kind of rule makes of one. Unicode gives the figures for its normal forms.
_FIXED_GROWTH: dict[str, dict[str, int]] = {
    "normalizer": {"NFC": 3, "NFD": 4, "NFKC": 18, "NFKD": 18, "Lowercase": 2, "BertNormalizer": 4, "ByteLevel": 4},
    "pre_tokenizer": {"ByteLevel": 5, "Metaspace": 2},
    "post_processor": {},
    "decoder": {"BPEDecoder": 2, "CTC": 2, "WordPiece": 2},
}


def check_growth(stored: dict[str, Any], path: Path) -> None:
    """Call this before the library loads the file, since it normalises the added tokens as it does so."""
    by_stage = growth_by_stage(stored)
    if math.prod(by_stage.values()) > MAX_GROWTH:
        raise TomlmError(
            f"{path}: its rules, most of all its {max(by_stage, key=by_stage.__getitem__)}, could make a text longer "
            f"than the limit of {MAX_GROWTH:,} times its length. Correct the file, or name another with --tokenizer."
        )


def growth_by_stage(stored: dict[str, Any]) -> dict[str, float]:
    """The worst factor by which each stage could lengthen a text."""
    rules = {stage: stored.get(stage) for stage in _FIXED_GROWTH}
    # The library takes several spellings of a rule, some with no type, and writes only one.
    bare = tokenizers.Tokenizer.from_str(json.dumps(rules | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
    rules = json.loads(bare.to_str())
    return {stage: _growth(rules[stage], fixed) for stage, fixed in _FIXED_GROWTH.items()}


def _growth(rule: dict[str, Any] | None, fixed: dict[str, int]) -> float:
    if rule is None:
        return 1
    match rule:
        case {"type": "Sequence"}:
            (members,) = (value for key, value in rule.items() if key != "type")
            return math.prod((_growth(member, fixed) for member in members), start=1.0)
        case {"type": "Replace", "pattern": {"String": pattern}, "content": content} if pattern:
            return max(len(content) / len(pattern), 1)
        case {"type": "Replace", "content": added} | {"type": "Prepend", "prepend": added}:
            return 1 + len(added)  # A regular expression can match between any two characters.
        case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
            return _longest_replacement(base64.b64decode(charsmap))
        case {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}:
            lengths = {name: len(token["ids"]) for name, token in special.items()}
            return max(_template_length(single, lengths), _template_length(pair, lengths) / 2, 1)
    return fixed.get(rule["type"], 1)


def _longest_replacement(charsmap: bytes) -> int:
    """SentencePiece's table is the size of a trie, the trie, and then the replacements with a zero after each."""
    replacements = charsmap[4 + int.from_bytes(charsmap[:4], "little") :].decode(errors="replace")
    return max(1, *map(len, replacements.split("\0")))


def _template_length(pieces: list[dict[str, Any]], lengths: dict[str, int]) -> int:
    """How many tokens a post-processor's template makes of texts of one token."""
    return sum(lengths.get(piece["SpecialToken"]["id"], 0) if "SpecialToken" in piece else 1 for piece in pieces)
