"""Apply the settings that tokenizer_config.json holds to the contents of a tokenizer.json, as transformers does."""

import logging
from collections.abc import Collection
from typing import Any

import tokenizers

from tomlm.text.implied import TokenizerClass
from tomlm.text.vocabularies import MARK_SPACES, PREPEND_SPACE, SPACE

logger = logging.getLogger(__name__)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def apply_overrides(
    file: dict[str, Any], config: dict[str, Any], kind: TokenizerClass, named_tokens: Collection[str]
) -> None:
    """Apply the config's settings to `file`, the contents of a tokenizer.json, in place."""
    listed = {token["content"]: token for token in config.get("added_tokens_decoder", {}).values()}
    for token in file.get("added_tokens") or ():
        if token["content"] in listed:
            stated = tokenizers.AddedToken(**listed[token["content"]])
            token.update({flag: getattr(stated, flag) for flag in _FLAGS})
        if token["content"] in named_tokens:
            token["special"] = True
    if not kind.steps:
        return
    if "Metaspace" in kind.steps and _only_marks_spaces(file):
        _place_first_space(file, config)
    if "ByteLevel" in kind.steps and isinstance(config.get("add_prefix_space"), bool):
        for step in _steps(file, "pre_tokenizer"):
            if step["type"] == "ByteLevel":
                step["add_prefix_space"] = config["add_prefix_space"]
    steps = [*_steps(file, "normalizer"), *_steps(file, "pre_tokenizer")]
    if dropped := sorted({step["type"] for step in steps} - set(kind.steps)):
        logger.info("Following tokenizer.json's rules for %s, which transformers may drop.", ", ".join(dropped))


def _steps(file: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    step = file.get(stage)
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    return list(step["pretokenizers" if stage == "pre_tokenizer" else f"{stage}s"])


def _only_marks_spaces(file: dict[str, Any]) -> bool:
    """Whether the file has SentencePiece's layout, in its older form (a normaliser) or its newer one."""
    normalizers, splitters = _steps(file, "normalizer"), _steps(file, "pre_tokenizer")
    if splitters:
        return not normalizers and [step["type"] for step in splitters] == ["Metaspace"]
    return normalizers in ([PREPEND_SPACE, MARK_SPACES], [MARK_SPACES])


def _place_first_space(file: dict[str, Any], config: dict[str, Any]) -> None:
    """A space goes before the text. With `legacy`, one also goes after each added token."""
    splitter = next(iter(_steps(file, "pre_tokenizer")), {})
    has_prefix = PREPEND_SPACE in _steps(file, "normalizer") or (splitter and splitter.get("prepend_scheme") != "never")
    add_prefix = config.get("add_prefix_space")
    if add_prefix is None and not has_prefix:
        logger.info("Following tokenizer.json, which puts no space before a text. transformers would put one.")
        return
    if add_prefix is False:
        scheme = "never"
        if decoders := [step for step in _steps(file, "decoder") if step["type"] != "Strip"]:
            file["decoder"] = {"type": "Sequence", "decoders": decoders}
    else:
        scheme = "always" if config.get("legacy") else "first"
    split = splitter.get("split", False)
    file["normalizer"] = None
    file["pre_tokenizer"] = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}
