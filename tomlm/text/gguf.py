"""Read a GGUF file's tokenizer, chat template and generation defaults, as the files that a checkpoint keeps them in."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from gguf import TokenType
from pydantic import BaseModel, ValidationError

from tomlm.core.errors import TomlmError, describe_fault
from tomlm.core.formats.gguf.file import GgufFile
from tomlm.text import vocabularies
from tomlm.text.vocabularies import AddedToken, Splitter, TokenizerJson

logger = logging.getLogger(__name__)

USE_ANOTHER = "Name the original model's tokenizer with --tokenizer."
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


class _Vocabulary(BaseModel):
    """The keys under tokenizer.ggml."""

    model: str
    pre: str = ""
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


@dataclasses.dataclass(frozen=True)
class GgufText:
    tokenizer: TokenizerJson | None
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any]


def read_gguf_text(path: Path) -> GgufText:
    metadata = GgufFile.open(path).metadata
    if metadata.get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
        return GgufText(None, {}, _sampling(metadata))
    vocabulary = _read_vocabulary(path, metadata)
    ends = _end_tokens(vocabulary)
    added = _added_tokens(vocabulary, ends, str(metadata.get("general.name", "")).lower())
    ids = {"bos": vocabulary.bos_token_id, "eos": vocabulary.eos_token_id, "unk": vocabulary.unknown_token_id}
    if vocabulary.model == "llama":
        ids = {role: usual if id is None else id for (role, id), usual in zip(ids.items(), (1, 2, 0), strict=True)}
        tokenizer, adds_bos = _sentencepiece(vocabulary, added), True
    else:
        splitter = _splitter(path, vocabulary.pre)
        tokenizer, adds_bos = _byte_level(vocabulary, splitter, added), splitter.adds_bos

    ids["pad"] = vocabulary.padding_token_id
    tokens = vocabulary.tokens
    config: dict[str, Any] = {
        f"{role}_token": tokens[id] for role, id in ids.items() if id is not None and 0 <= id < len(tokens)
    }
    config["add_bos_token"] = adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    config["add_eos_token"] = vocabulary.add_eos_token
    if template := metadata.get("tokenizer.chat_template"):
        named = {"default": template, "tool_use": metadata.get("tokenizer.chat_template.tool_use")}
        config["chat_template"] = [{"name": name, "template": text} for name, text in named.items() if text]
    if "eos_token" in config:
        ends.add(tokens.index(config["eos_token"]))
    return GgufText(tokenizer, config, _sampling(metadata) | {"eos_token_id": sorted(ends)})


def _read_vocabulary(path: Path, metadata: dict[str, Any]) -> _Vocabulary:
    try:
        vocabulary = _Vocabulary.model_validate(
            {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        )
    except ValidationError as error:
        raise TomlmError(f"{path} has a faulty tokenizer. {describe_fault(error)[1]} {USE_ANOTHER}") from None
    if vocabulary.model not in ("llama", "gpt2"):
        raise TomlmError(f"{path} has a tokenizer of the kind {vocabulary.model!r:.80}, not read here. {USE_ANOTHER}")
    tokens = vocabulary.tokens
    types = vocabulary.token_type = vocabulary.token_type or [TokenType.NORMAL] * len(tokens)
    vocabulary.scores = vocabulary.scores or [0.0] * len(tokens)
    if not len(tokens) == len(types) == len(vocabulary.scores):
        raise TomlmError(f"{path} has a faulty tokenizer: its lists differ in length. {USE_ANOTHER}")
    # The converter pads the vocabulary to the embedding's size, with tokens that must never be sampled.
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    return vocabulary


def _end_tokens(vocabulary: _Vocabulary) -> set[int]:
    rules, tokens = vocabularies.rules()["gguf"], vocabulary.tokens
    ends = {token for token in rules["end_tokens"] if rules["unless_beside"].get(token) not in tokens}
    return {id for id, token in enumerate(tokens) if token in ends}


def _added_tokens(vocabulary: _Vocabulary, ends: set[int], model_name: str) -> list[AddedToken]:
    rule = vocabularies.rules()["gguf"]["strips_after"]
    strips = any(name in model_name for name in rule["names"])
    return [
        AddedToken(id, token, special=kind in _SPECIAL or id in ends, rstrip=strips and token not in rule["except"])
        for id, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.token_type, strict=False))
        if token and (kind in _SPECIAL or kind == TokenType.USER_DEFINED or id in ends)
    ]


def _sentencepiece(vocabulary: _Vocabulary, added: list[AddedToken]) -> TokenizerJson:
    entries = list(zip(vocabulary.tokens, vocabulary.scores, vocabulary.token_type, strict=False))
    scores = {token: score for token, score, kind in entries if kind not in _SPECIAL}
    unknown = next((token for token, _, kind in entries if kind == TokenType.UNKNOWN), None)
    merges = vocabularies.merges_by_priority(scores)
    model = vocabularies.bpe(vocabulary.tokens, merges, byte_fallback=True, unk_token=unknown)
    return vocabularies.sentencepiece(model, added, vocabulary.add_space_prefix)


def _byte_level(vocabulary: _Vocabulary, splitter: Splitter, added: list[AddedToken]) -> TokenizerJson:
    merges = [merge.split(" ", 1) for merge in vocabulary.merges]
    return vocabularies.byte_level(vocabulary.tokens, merges, splitter, added)


def _splitter(path: Path, name: str) -> Splitter:
    if not name:
        logger.warning("%s does not say how text is cut into words, so ids may be wrong. %s", path, USE_ANOTHER)
    for splitter in vocabularies.splitters():
        if (name or "default") in splitter.names:
            return splitter
    raise TomlmError(f"{path} has the pre-tokenizer {name!r:.80}, which is not known here. {USE_ANOTHER}")


def _sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    stated = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    settings = {name: value for name, value in stated.items() if value is not None}
    return settings | {
        "do_sample": bool(settings),
        "repetition_penalty": metadata.get("general.sampling.penalty_repeat"),
    }
