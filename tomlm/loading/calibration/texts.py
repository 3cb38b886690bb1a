"""The texts that a model is calibrated on, as ids: pieces of a user's file, or what the model itself writes."""

import concurrent.futures
import functools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.core.files import read_text
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.placement import Progress
from tomlm.runtime.request import Request, Sampling, Update
from tomlm.text.assets import TextAssets
from tomlm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")
Texts = list[list[int]]

CHARACTERS_FOR_A_TOKEN = 16
"""More than a token usually has. It bounds how much of a large file is tokenised."""
MOST_LINES = 1024
"""How many lines of a JSONL file are read."""


def pieces_of_file(path: Path, assets: TextAssets, count: int, length: int) -> Texts:
    """Up to `count` texts of up to `length` tokens, from all over a file."""
    path, tokenizer = Path(os.path.expanduser(path)), assets.tokenizer  # noqa: PTH111 - It never raises.
    if not os.path.exists(path) or os.path.isdir(path):  # noqa: PTH110, PTH112 - Path's raise for an overlong name.
        raise TomlmError(
            f"There is no file {str(path)!r:.200}. calibrate takes a file of text, or nothing. "
            "If that is the model's name, put it before --calibrate."
        )
    if tokenizer is None:
        raise TomlmError(f"This model has no tokenizer to read {path} with. Name one, or give calibrate no file.")
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        text = "\n\n".join(_text_of(f"{path}, line {at}", line, assets) for at, line in _spread(lines, MOST_LINES))
    if not text.strip():
        raise TomlmError(f"{path} holds no text. Give calibrate a file of text, or no file.")

    before, after = _special_tokens(tokenizer)
    room, span = max(length - len(before) - len(after), 1), length * CHARACTERS_FOR_A_TOKEN
    passages = (text[start : start + span] for start in _spread(range(0, len(text), span), count))
    ids = [id for passage in passages for id in tokenizer.encode(passage, add_special_tokens=False)]
    if not ids:
        raise TomlmError(f"This model's tokenizer finds no token in {path}. Give calibrate a file of other text.")
    if len(ids) < count * room // 2:
        logger.warning(
            "%s has %s tokens, and calibration uses up to %s. More text, or no file, may give a better model.",
            path,
            f"{len(ids):,}",
            f"{count * length:,}",
        )
    starts = _spread(range(0, len(ids), room), count)
    return [[*before, *ids[start : start + room], *after][:length] for start in starts]


def own_prompts(tokenizer: Tokenizer | None, vocab: int, count: int) -> Texts:
    """Each is one token, drawn from the whole vocabulary, so that the texts that follow differ in kind."""
    before = _special_tokens(tokenizer)[0] if tokenizer else []
    return [[*before, id] for id in np.random.default_rng(0).integers(vocab, size=count).tolist()]


def write_texts(model: CompiledSpec, prompts: Texts, vocab: int, progress: Progress) -> Texts:
    """Have the model continue each prompt, past any stop token, until its context is full."""
    length = model.manifest.max_context
    texts = [prompt[:length] for prompt in prompts]
    ends: list[concurrent.futures.Future[Exception | None]] = [concurrent.futures.Future() for _ in texts]

    def listen(index: int, update: Update) -> bool:
        texts[index] += [token.id for token in update.tokens]
        if index == 0:
            progress("Writing calibration text", len(texts[0]), length)
        if update.finish_reason:
            ends[index].set_result(update.error)
        return True

    engine = Engine(model, sampled_vocab=vocab)
    try:
        with engine.together():
            for index, prompt in enumerate(texts):
                request = Request(tuple(prompt), length - len(prompt), Sampling(seed=index))
                engine.submit(request, functools.partial(listen, index))
        for end in ends:
            if error := end.result():
                raise error
    finally:
        engine.close()
    return texts


def _text_of(place: str, line: str, assets: TextAssets) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise TomlmError(f"{place} is not JSON. Correct it, or rename the file to have it read as text.") from None
    match record:
        case str(text) | {"text": str(text)} | {"prompt": str(text)}:
            return text
        case {"messages": list(messages)} if all(isinstance(message, dict) for message in messages):
            if assets.chat_template is None:
                raise TomlmError(f"{place} is a chat, and this model has no chat template. Give it as text.")
            try:
                return assets.chat_template.render(messages, add_generation_prompt=False)
            except TomlmError as error:
                raise TomlmError(f"{place}: {error}") from None
    raise TomlmError(f'{place} has no text. Give each line a "text", a "prompt" or a list of "messages".')


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before any text, and those that it puts after."""
    encoding = tokenizer.backend.encode("a")
    own = [place for place, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _spread(items: Sequence[T], most: int) -> list[T]:
    """All the items, or `most` of them at even distances."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]
