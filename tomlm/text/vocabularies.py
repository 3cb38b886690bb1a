"""Build the contents of a tokenizer.json from a bare vocabulary, so that every tokenizer runs on one library."""

import dataclasses
import functools
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

RULES = Path(__file__).parents[1] / "model_specs" / "published" / "vocabularies.toml"
SPACE = "▁"
MAX_MERGED_LENGTH = 1024
"""A longer token is never made by merging. Finding a token's merges takes time that grows with its length squared."""
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}

TokenizerJson = dict[str, Any]


class Splitter(BaseModel):
    """How byte-level BPE cuts text into words. `vocabularies.toml` lists these, and explains the fields."""

    patterns: list[str]
    names: list[str] = []
    classes: list[str] = []
    whole_words: bool = False
    adds_bos: bool = False


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A token that is found in a text before the rest is cut up."""

    id: int
    content: str
    special: bool
    rstrip: bool = False


@functools.cache
def rules() -> dict[str, Any]:
    return tomllib.loads(RULES.read_text("utf-8"))


def splitters() -> list[Splitter]:
    return [Splitter.model_validate(each) for each in rules()["splitters"]]


def merges_by_priority(priorities: Mapping[str, float]) -> list[tuple[str, str]]:
    """The merges of a vocabulary in which any two tokens may join into a third, and the highest priority goes first.

    SentencePiece and tiktoken break a tie by taking the leftmost pair, which a list of merges cannot say. In a run of
    one character, that pair is the one with the longest left half.
    """
    return [
        (token[:cut], token[cut:])
        for token in sorted(priorities, key=lambda token: (-priorities[token], -len(token)))
        if len(token) <= MAX_MERGED_LENGTH
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in priorities and token[cut:] in priorities
    ]


def bpe(tokens: Sequence[str], merges: Sequence[Sequence[str]], **settings: Any) -> dict[str, Any]:
    """A BPE model. A token's id is its place in the list."""
    return {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges} | settings


def byte_level(
    tokens: Sequence[str], merges: Sequence[Sequence[str]], splitter: Splitter, added: Iterable[AddedToken]
) -> TokenizerJson:
    """A tokenizer like GPT-2's, whose tokens spell each byte as a letter."""
    return _tokenizer(
        bpe(tokens, merges, ignore_merges=splitter.whole_words),
        added,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [*map(isolate, splitter.patterns), _BYTE_LEVEL]},
        decoder=_BYTE_LEVEL,
    )


def sentencepiece(
    model: dict[str, Any], added: Iterable[AddedToken], space_first: bool, normalizers: Sequence[Any] = ()
) -> TokenizerJson:
    """A tokenizer that writes a space as ▁. With `space_first`, one goes before the text and after each added token."""
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if space_first:
        normalizers = [*normalizers, PREPEND_SPACE]
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return _tokenizer(
        model,
        added,
        normalizer={"type": "Sequence", "normalizers": [*normalizers, MARK_SPACES]},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def isolate(pattern: str) -> dict[str, Any]:
    """The step that makes each match of a pattern a piece of its own."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _tokenizer(model: dict[str, Any], added: Iterable[AddedToken], **stages: Any) -> TokenizerJson:
    unset = {"single_word": False, "lstrip": False, "normalized": False}
    return {"version": "1.0", "model": model, "added_tokens": [vars(each) | unset for each in added]} | stages
