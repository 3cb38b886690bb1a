"""Token masks for JSON Schemas, regular expressions and lists of choices, by llguidance."""

import functools
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt32
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.runtime.request import Grammar

MAX_GRAMMAR_BYTES = 2**20
MAX_SCHEMA_DEPTH = 100
# Room for indented JSON, but not for a model that would write blanks for ever.
_WHITESPACE = r" |\n[ \t]{0,20}"
_LIMITS = LLParserLimits(verbose_errors=False)

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_RULES = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$anchor", "$comment", "discriminator", "contentEncoding", "contentMediaType"),
}
_KEYWORDS = _HOLD_SCHEMAS | _HOLD_NAMED_SCHEMAS | _RULES | _ANNOTATIONS


class Grammars:
    """Compiles grammars for one tokenizer. Building this takes about half a second, so keep it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, stop_ids: Collection[int]) -> None:
        if not stop_ids:
            raise TomlmError("Structured output needs a token to end on. Set eos_token_id in the model's config.json.")
        whole_text = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
        try:
            self._tokenizer = LLTokenizer(json.dumps(whole_text), eos_token=sorted(stop_ids))
        except ValueError as error:
            raise TomlmError(f"Structured output does not work with this model's tokenizer: {error}") from None
        ids = np.arange(32 * math.ceil(self._tokenizer.vocab_size / 32))  # A mask is whole words of 32 bits.
        self._stop_ids = frozenset(stop_ids)
        self._stop_mask = _pack(np.isin(ids, list(stop_ids)))
        self._text_mask = _pack(ids < vocab_size) & ~self._stop_mask
        self.special_tokens: dict[str, int] = {
            token["content"]: token["id"]
            for token in whole_text.get("added_tokens", ())
            if self._tokenizer.is_special_token(token["id"])
        }
        """Tokens that a Lark grammar matches only by id, as `<[id]>`, and never by their text."""
        self._start = functools.lru_cache(maxsize=64)(self._build)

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
            start = self._start("JSON Schema", LLMatcher.grammar_from_json_schema(_checked_schema(json_schema)))
        elif regex is not None:
            start = self._start("regular expression", LLMatcher.grammar_from_regex(_unicode(regex)))
        elif lark is not None:
            start = self._start("grammar", LLMatcher.grammar_from_lark(_unicode(lark)))
        else:
            start = self._start("list of choices", LLMatcher.grammar_from_lark(_lark_choices(choices)))
        return lambda: _MatcherGrammar(start.deep_copy(), self._stop_ids, self._stop_mask, self._text_mask)

    @staticmethod
    def lark_json(schema: Mapping[str, Any]) -> str:
        """The body of a Lark rule that matches what `compile(json_schema=schema)` does."""
        return f"%json {_checked_schema(schema)}"

    def _build(self, kind: str, grammar: str) -> LLMatcher:
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise TomlmError(f"This {kind} is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes. Simplify it.")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Shows a grammar that nothing matches now, and not in the middle of a step.
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise TomlmError(f"This {kind} cannot be enforced: {problem.strip()}\nCorrect or simplify it.")
        return matcher


class _MatcherGrammar:
    """One sample's place in a grammar.

    Stop ids are counted here and never shown to the matcher, which can roll back some of them and not others.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        stop_ids: frozenset[int],
        stop_mask: UInt32[np.ndarray, " words"],
        text_mask: UInt32[np.ndarray, " words"],
    ) -> None:
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._stop_mask = stop_mask
        self._text_mask = text_mask
        self._stops_taken = 0

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        if self._stops_taken:
            return self._stop_mask
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._text_mask)]
        self._require(not self._matcher.is_error())
        allowed: np.ndarray = mask & self._text_mask
        if self._matcher.is_accepting():
            allowed |= self._stop_mask
        return allowed

    def advance(self, token: int) -> None:
        if token in self._stop_ids:
            self._require(self._matcher.is_accepting())
            self._stops_taken += 1
        else:
            self._require(not self._stops_taken and self._matcher.consume_token(token))

    def rewind(self, tokens: int) -> None:
        stops = min(tokens, self._stops_taken)
        self._stops_taken -= stops
        if tokens > stops:
            self._require(self._matcher.rollback(tokens - stops))

    def _require(self, success: bool) -> None:
        if not success:
            cause = self._matcher.get_error().strip() or "a token came that it does not allow"
            raise TomlmError(f"The grammar could not be followed: {cause}. Simplify the schema or pattern.")


def _pack(flags: Bool[np.ndarray, " tokens"]) -> UInt32[np.ndarray, " words"]:
    return np.packbits(flags, bitorder="little").view(np.uint32)


def _checked_schema(schema: Mapping[str, Any]) -> str:
    """The schema as llguidance should see it."""
    _refuse_unknown_keywords(schema, ())
    try:
        text = json.dumps({**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE}}, allow_nan=False)
        LLMatcher.grammar_from_json_schema(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise TomlmError(f"This JSON Schema is not plain JSON, or is nested too deeply: {error}") from None
    return text


def _refuse_unknown_keywords(schema: object, path: tuple[object, ...]) -> None:
    """Refuse a misspelt keyword, which llguidance would skip. It refuses the standard ones that it lacks itself."""
    if len(path) > MAX_SCHEMA_DEPTH:
        raise TomlmError(f"This JSON Schema is nested more than {MAX_SCHEMA_DEPTH} deep. Flatten it with $defs.")
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            _refuse_unknown_keywords(item, (*path, index))
    if not isinstance(schema, Mapping):
        return
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            _refuse_unknown_keywords(value, (*path, keyword))
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            for name, member in value.items():
                _refuse_unknown_keywords(member, (*path, keyword, name))
        elif keyword not in _KEYWORDS and not is_annotation(str(keyword)):
            repair = did_you_mean(str(keyword), _KEYWORDS) or " Remove it."
            place = "/".join(map(str, ("#", *path)))
            raise TomlmError(f"The JSON Schema keyword '{keyword}' at {place} cannot be enforced.{repair}")


def is_annotation(keyword: str) -> bool:
    """Whether a keyword leaves the valid values as they are. `x-guidance` could switch llguidance's checks off."""
    return keyword in _ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance")


def _lark_choices(choices: Sequence[str] | None) -> str:
    if isinstance(choices, str) or not choices:
        raise TomlmError("choices must be a list of one or more strings.")
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(_unicode(choice)) for choice in choices)


def _unicode(text: str) -> str:
    if text.encode(errors="replace").decode() != text:
        raise TomlmError(f"{text!r} holds half of a surrogate pair, which is not a character. Remove it.")
    return text
