"""Token masks for JSON Schemas, regular expressions and lists of choices, by llguidance."""

import functools
import itertools
import json
import math
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import cachetools
import numpy as np
from jaxtyping import Bool, UInt32

from tomlm.core.errors import TomlmError
from tomlm.runtime.request import Grammar
from tomlm.text.grammar_process import ForkServer, GrammarError, GrammarProcess
from tomlm.text.json_schema import lark_definition, require_small

KEPT_GRAMMARS = 16
MAX_COMPILING = 4

_sample_numbers = itertools.count()


class Grammars:
    """Compiles grammars for one tokenizer. Building this takes about half a second, so keep it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, stop_ids: Collection[int]) -> None:
        if not stop_ids:
            raise TomlmError("Structured output needs a token to end on. Set eos_token_id in the model's config.json.")
        self._new_server = functools.partial(ForkServer, tokenizer_json, sorted(stop_ids))
        self._server = self._new_server()
        ids = np.arange(32 * math.ceil(self._server.vocab_size / 32))  # A mask is whole words of 32 bits.
        self._stop_ids = frozenset(stop_ids)
        self._stop_mask = _pack(np.isin(ids, list(stop_ids)))
        self._text_mask = _pack(ids < vocab_size) & ~self._stop_mask
        self.special_tokens = self._server.special_tokens
        """Tokens that a Lark grammar matches only by id, as `<[id]>`, and never by their text."""
        self._kept = cachetools.LRUCache[tuple[str, str], GrammarProcess](KEPT_GRAMMARS)
        self._lock = threading.Lock()
        self._compiling = threading.Semaphore(MAX_COMPILING)

    def compile(
        self,
        *,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        lark: str | None = None,
    ) -> Callable[[], Grammar]:
        """Compile one form of output. The result makes a fresh grammar for each sample."""
        if sum(form is not None for form in (json_schema, regex, choices, lark)) > 1:
            raise TomlmError("Give only one of json_schema, regex and choices.")
        if json_schema is not None:
            process = self._process("JSON Schema", "lark", f"start: value\nvalue{lark_definition(json_schema)}")
        elif regex is not None:
            process = self._process("regular expression", "regex", _unicode(regex))
        elif lark is not None:
            process = self._process("grammar", "lark", _unicode(lark))
        else:
            process = self._process("list of choices", "choices", _lark_choices(choices))
        return functools.partial(_SampleGrammar, process, self._stop_ids, self._stop_mask, self._text_mask)

    def _process(self, kind: str, form: str, text: str) -> GrammarProcess:
        require_small(kind, len(text))
        with self._lock:
            process = self._kept.get((form, text))
        if process and process.is_alive:
            return process
        with self._compiling:
            with self._lock:
                if not self._server.is_alive:
                    self._server = self._new_server()
                process = self._server.fork()
            try:
                process.ask(form, text)
            except GrammarError as error:
                raise TomlmError(f"This {kind} cannot be enforced: {error}\nCorrect or simplify it.") from None
        with self._lock:
            self._kept[form, text] = process
        return process


class _SampleGrammar:
    """One sample's place in a grammar. Moves are sent with the next request for a mask, so a token costs one message.

    Stop ids are counted here and never shown to llguidance, which can roll back some of them and not others.
    """

    def __init__(
        self,
        process: GrammarProcess,
        stop_ids: frozenset[int],
        stop_mask: UInt32[np.ndarray, " words"],
        text_mask: UInt32[np.ndarray, " words"],
    ) -> None:
        self._process = process
        self._stop_ids = stop_ids
        self._stop_mask = stop_mask
        self._text_mask = text_mask
        self._number = next(_sample_numbers)
        self._told = 0
        """How many of the sample's tokens the process knows."""
        self._untold: list[int] = []
        self._stops_taken = 0
        weakref.finalize(self, process.gone.append, self._number)

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        if self._stops_taken:
            return self._stop_mask
        mask, may_end = self._ask("allowed")
        allowed: np.ndarray = np.frombuffer(mask, np.uint32)[: len(self._text_mask)] & self._text_mask
        if may_end:
            allowed |= self._stop_mask
        return allowed

    def advance(self, token: int) -> None:
        if token not in self._stop_ids:
            self._untold.append(token)
            return
        if not self._stops_taken:
            self._ask("end")
        self._stops_taken += 1

    def rewind(self, tokens: int) -> None:
        for _ in range(tokens):
            if self._stops_taken:
                self._stops_taken -= 1
            elif self._untold:
                self._untold.pop()
            else:
                self._told -= 1

    def _ask(self, action: str) -> Any:
        kept, added = self._told, self._untold
        self._told, self._untold = kept + len(added), []
        gone = [self._process.gone.popleft() for _ in range(len(self._process.gone))]
        try:
            return self._process.ask(action, gone, self._number, kept, added)
        except GrammarError as error:
            if action == "end":
                repair = "Try again, or state that rule in the prompt."
                raise TomlmError(f"The schema was not met: {error}. {repair}") from None
            raise TomlmError(f"The grammar could not be followed: {error}. Simplify the schema or pattern.") from None


def _pack(flags: Bool[np.ndarray, " tokens"]) -> UInt32[np.ndarray, " words"]:
    return np.packbits(flags, bitorder="little").view(np.uint32)


def _lark_choices(choices: Sequence[str] | None) -> str:
    if isinstance(choices, str) or not choices:
        raise TomlmError("choices must be a list of one or more strings.")
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(_unicode(choice)) for choice in choices)


def _unicode(text: str) -> str:
    if text.encode(errors="replace").decode() != text:
        raise TomlmError(f"{text!r} holds half of a surrogate pair, which is not a character. Remove it.")
    return text
