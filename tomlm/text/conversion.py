"""Convert a SentencePiece model, a tiktoken file or a tekken.json into the contents of a tokenizer.json.

Each is read by its own library, which is imported only then.
"""

import base64
import dataclasses
import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.core.files import read_file, read_json
from tomlm.text import vocabularies
from tomlm.text.tokenizer import BYTE_OF_LETTER
from tomlm.text.vocabularies import AddedToken, Splitter, TokenizerJson

logger = logging.getLogger(__name__)

MAX_RESERVED = 2**16
"""The most ids that may follow a file's own tokens."""
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}


@dataclasses.dataclass(frozen=True)
class Converted:
    tokenizer: TokenizerJson
    defaults: dict[str, Any]
    """What the file itself says of the settings in tokenizer_config.json."""


def convert(path: Path, config: Mapping[str, Any], listed: Mapping[int, str]) -> Converted:
    """Convert one file. `config` is the tokenizer_config.json, and `listed` has the tokens that other files add."""
    if path.suffix == ".json":
        return _tekken(path)
    data = read_file(path)
    if _TIKTOKEN_LINE.match(data):  # Both kinds go by the name tokenizer.model.
        return _tiktoken(path, data, config, listed)
    return _sentencepiece(data, config, listed)


def _sentencepiece(data: bytes, config: Mapping[str, Any], listed: Mapping[int, str]) -> Converted:
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    processor, file = SentencePieceProcessor(model_proto=data), ModelProto.FromString(data)
    kinds, training, normalizing = ModelProto.SentencePiece, file.trainer_spec, file.normalizer_spec
    if training.model_type not in (training.BPE, training.UNIGRAM) or training.treat_whitespace_as_suffix:
        raise ValueError("only BPE and unigram models that put a space before a word are read")
    tokens = _with_listed([piece.piece for piece in file.pieces], listed)
    pieces = [(id, piece) for id, piece in enumerate(file.pieces) if piece.piece == tokens[id]]
    scores = {piece.piece: piece.score for _, piece in pieces if piece.type == kinds.NORMAL}
    symbols = sorted((piece.piece for _, piece in pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    special = [AddedToken(id, each.piece, True) for id, each in pieces if each.type in (kinds.CONTROL, kinds.UNKNOWN)]

    if training.model_type == training.BPE:
        merges = vocabularies.merges_by_priority(scores)
        unknown = tokens[processor.unk_id()]
        model = vocabularies.bpe(tokens, merges, unk_token=unknown, fuse_unk=True, ignore_merges=bool(symbols))
    else:
        # No text is to be cut into, say, the token for a byte just because it spells that token.
        lowest = min(scores.values())
        vocab = [(token, scores.get(token, 0.0 if token in symbols else lowest * len(token))) for token in tokens]
        model = {"type": "Unigram", "vocab": vocab, "unk_id": processor.unk_id()}
    model["byte_fallback"] = training.byte_fallback

    normalizers: list[dict[str, Any]] = []
    if charsmap := normalizing.precompiled_charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    if normalizing.remove_extra_whitespaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z| +(?= )"}, "content": ""})
    space_first = normalizing.add_dummy_prefix and config.get("add_prefix_space") is not False
    tokenizer = vocabularies.sentencepiece(model, special, space_first, normalizers)
    if symbols:  # These are never merged with their neighbours.
        tokenizer["pre_tokenizer"] = vocabularies.isolate("|".join(map(re.escape, symbols)))

    ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "unk_token": processor.unk_id()}
    return Converted(tokenizer, {name: tokens[id] for name, id in ids.items() if id >= 0} | {"add_bos_token": True})


def _tiktoken(path: Path, data: bytes, config: Mapping[str, Any], listed: Mapping[int, str]) -> Converted:
    from tiktoken.load import load_tiktoken_bpe

    # With no hash to check, the library would serve its own copy of whatever once had this path.
    ranks = load_tiktoken_bpe(str(path.absolute()), hashlib.sha256(data).hexdigest())
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks do not count up from 0")
    named = config.get("tokenizer_class")
    known = vocabularies.splitters()
    splitter = next((each for each in known if named in each.classes), None)
    if splitter is None:
        logger.warning(
            "%s does not say how text is cut into words, so the rule of cl100k_base is used. "
            "If the model has its own, name a copy that has a tokenizer.json with --tokenizer.",
            path,
        )
        splitter = next(each for each in known if "cl100k_base" in each.names)
    own = [_spell(token) for token in sorted(ranks, key=ranks.__getitem__)]
    tokens = _with_listed(own, listed)
    reserved = [AddedToken(id, tokens[id], True) for id in range(len(own), len(tokens)) if id not in listed]
    return Converted(_by_rank(tokens, own, splitter.patterns, reserved), {})


def _tekken(path: Path) -> Converted:
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    pattern, tekken = read_json(path)["config"]["pattern"], Tekkenizer.from_file(path)
    special = [tekken.id_to_piece(id) for id in range(tekken.num_special_tokens)]
    ranked = [
        _spell(tekken.id_to_byte_piece(id, SpecialTokenPolicy.RAISE)) for id in range(len(special), tekken.n_words)
    ]
    added = [AddedToken(id, token, True) for id, token in enumerate(special)]
    ids = {"bos_token": tekken.bos_id, "eos_token": tekken.eos_id, "unk_token": tekken.unk_id}
    defaults = {name: special[id] for name, id in ids.items()} | {"add_bos_token": True}
    return Converted(_by_rank([*special, *ranked], ranked, [pattern], added), defaults)


def _by_rank(tokens: list[str], ranked: list[str], patterns: list[str], added: list[AddedToken]) -> TokenizerJson:
    """Build a tokenizer that acts as tiktoken does: it takes a word whole if it can, or else merges by rank."""
    merges = vocabularies.merges_by_priority({token: -rank for rank, token in enumerate(ranked)})
    return vocabularies.byte_level(tokens, merges, Splitter(patterns=patterns, whole_words=True), added)


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_LETTER_OF_BYTE)


def _with_listed(tokens: list[str], listed: Mapping[int, str]) -> list[str]:
    """The tokens by id. A listed one may rename one of the file's, or come after them, with a gap or without."""
    size = max(len(tokens), max(listed, default=-1) + 1)
    if size > len(tokens) + MAX_RESERVED:
        raise TomlmError(f"An added token has the id {size - 1:,}, far past the vocabulary. Correct its file.")
    return [listed.get(id, tokens[id] if id < len(tokens) else f"<|reserved_token_{id}|>") for id in range(size)]
