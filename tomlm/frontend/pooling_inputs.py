"""Turn what a caller gives to `embed`, `rerank` or `classify` into the engine's inputs."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tomlm.core.contract.pooling import ChatInput, TextSettings
from tomlm.core.errors import TomlmError
from tomlm.frontend.prompts import as_ids, is_chat
from tomlm.options.pooling import PoolingOptions
from tomlm.runtime.pooling import PoolInput
from tomlm.text.assets import TextAssets
from tomlm.text.sequences import SequenceTokenizer
from tomlm.text.template import Message

Input = str | Sequence[str] | Sequence[int] | Sequence[Message]
"""A text, a pair of texts, token ids or a chat."""
_TEXTS_AT_ONCE = 1024  # The tokenizer's own results take hundreds of bytes for each token.
_USUAL_PROMPT_NAMES = {"query": (), "document": ("passage", "corpus")}
"""The prompt names that every model takes, with their synonyms. A model that has no such prompt uses none."""


class InputTooLongError(TomlmError):
    def __init__(self, index: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, and input {index} is longer. "
            "Shorten or split it, or set crop_prompt to crop it."
        )
        self.limit = limit


class InputReader:
    """Tokenises inputs as sentence-transformers does, except that an overlong one is refused unless cropping is on."""

    def __init__(self, name: str, text: TextAssets, settings: TextSettings, limit: int) -> None:
        self._name, self._text, self._settings, self._limit = name, text, settings, limit

    def read(self, inputs: Sequence[Input], options: PoolingOptions) -> list[PoolInput]:
        prompt, read = self._prompt(options), list[PoolInput]()
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            some = [self._as_read(each, prompt, options) for each in inputs[start : start + _TEXTS_AT_ONCE]]
            texts = [text for each in some if isinstance(each, tuple) for text in each]
            encoded = iter(self._tokenizer.encode(texts) if texts else ())
            prompt_length = self._prompt_length(prompt) if prompt and texts else 0
            for index, each in enumerate(some, start):
                if isinstance(each, tuple):
                    read.append(self._framed(list(itertools.islice(encoded, len(each))), prompt_length, index, options))
                else:
                    read.append(self._unframed(each, index, options))
                if not read[-1].ids:
                    raise TomlmError(f"Input {index} is empty. Give at least one token.")
        return read

    def _as_read(self, given: Any, prompt: str, options: PoolingOptions) -> tuple[str, ...] | list[Any]:
        """One text or two as a tuple, with the prompt in place; or else a list, of messages or of ids."""
        is_pair = isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(text, str) for text in given)
        system = [self._message("system", prompt)] if prompt else []
        if isinstance(given, str) or is_pair:
            texts = list(given) if is_pair else [given]
            if self._settings.chat is None and not (is_pair and self._has_pair_template):
                return (prompt + texts[0], *texts[1:])
            roles = ("query", "document") if is_pair else ("user",)
            if is_pair and not self._has_pair_template:
                raise TomlmError(
                    f"{self._name} reads a pair through its chat template, which must take the roles 'query' and "
                    "'document', and it has no such template. Give one with --chat-template."
                )
            return [*system, *map(self._message, roles, texts)]
        if is_chat(given):
            return [*system, *given]
        if options.prompt or options.prompt_name:
            raise TomlmError("Token ids are read as they are, so no prompt can go before them. Give text instead.")
        try:
            return list(as_ids(given))
        except TomlmError:
            raise TomlmError(f"An input is a text, a pair of texts, token ids or a chat, not {given!r:.80}.") from None

    def _framed(
        self, texts: Sequence[Sequence[int]], prompt_length: int, index: int, options: PoolingOptions
    ) -> PoolInput:
        framing = self._tokenizer.framings[len(texts)]
        room = self._limit - framing.special_tokens
        if sum(map(len, texts)) > room:
            if not options.crop_prompt or room < 1:
                raise InputTooLongError(index, self._limit)
            texts = self._tokenizer.crop(texts, room)
        ids, types = framing.around(texts)
        return PoolInput(ids, types if self._settings.marks_pairs and any(types) else (), prompt_length)

    def _unframed(self, given: list[Any], index: int, options: PoolingOptions) -> PoolInput:
        """Make the input for token ids or for a chat. Neither gets the tokenizer's special tokens."""
        ids = self._chat_ids(given) if is_chat(given) else given
        if len(ids) <= self._limit:
            return PoolInput(ids)
        if not options.crop_prompt:
            raise InputTooLongError(index, self._limit)
        if self._settings.crops_start:
            return PoolInput(ids[-self._limit :])
        ending = self._chat_ending(given)[-self._limit :] if is_chat(given) else []
        return PoolInput(ids[: self._limit - len(ending)] + ending)

    def _chat_ids(self, messages: Sequence[Message]) -> list[int]:
        if self._text.chat_template is None:
            raise TomlmError(f"{self._name} has no chat template. Give it plain text, or a --chat-template.")
        arguments: dict[str, Any] = {"add_generation_prompt": False} | (self._settings.chat or ChatInput()).arguments
        arguments.pop("restore_suffix", None)
        return self._tokenizer.encode([self._text.chat_template.render(messages, **arguments)])[0]

    def _chat_ending(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that the template puts after the last message. The model reads its answer there, so they stay."""
        roles = [str(message["role"]) for message in messages]
        one, other = (self._chat_ids([self._message(role, text) for role in roles]) for text in ("x", "0 7"))
        is_shared = map(operator.eq, reversed(one), reversed(other))
        return one[len(one) - sum(itertools.takewhile(bool, is_shared)) :]

    def _message(self, role: str, text: str) -> Message:
        has_parts = self._settings.chat is not None and self._settings.chat.has_parts
        return {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}

    def _prompt(self, options: PoolingOptions) -> str:
        prompts, name = self._settings.prompts, options.prompt_name
        if options.prompt is not None:
            if name is not None:
                raise TomlmError("prompt and prompt_name each choose the prompt. Give one.")
            return options.prompt
        if name is None:
            return prompts.get(self._settings.default_prompt or "", "")
        known = [*dict.fromkeys([*prompts, *_USUAL_PROMPT_NAMES])]
        if name not in known:
            raise TomlmError(f"{self._name} has no prompt called {name!r:.80}. Use one of: {', '.join(known)}.")
        return next((prompts[each] for each in (name, *_USUAL_PROMPT_NAMES.get(name, ())) if each in prompts), "")

    def _prompt_length(self, prompt: str) -> int:
        """The prompt's tokens and the special ones before it, counted as if it stood alone."""
        assert self._text.tokenizer is not None
        ids, _ = self._tokenizer.framings[1].around(self._tokenizer.encode([prompt]))
        return len(ids) - (bool(ids) and ids[-1] in self._text.tokenizer.special_ids)

    @functools.cached_property
    def _has_pair_template(self) -> bool:
        template = self._text.chat_template
        if template is None:
            return False
        return any(f"{quote}{role}{quote}" in template.source for quote in "'\"" for role in ("query", "document")) or (
            self._settings.chat is not None and self._renders_both_texts()
        )

    def _renders_both_texts(self) -> bool:
        """A template that names neither role may still write out every message, or take them by their places."""
        assert self._text.chat_template is not None
        pair = [self._message("query", "<the query>"), self._message("document", "<the document>")]
        try:
            rendered = self._text.chat_template.render(pair, add_generation_prompt=False)
        except TomlmError:
            return False
        return "<the query>" in rendered and "<the document>" in rendered

    @functools.cached_property
    def _tokenizer(self) -> SequenceTokenizer:
        if self._text.tokenizer is None:
            raise TomlmError(
                f"{self._name} has no tokenizer.json, so it cannot read text. "
                "Give it token ids, or name a tokenizer (--tokenizer)."
            )
        settings = self._settings
        return SequenceTokenizer(self._text.tokenizer, self._limit, settings.lower_case, settings.crops_start)
