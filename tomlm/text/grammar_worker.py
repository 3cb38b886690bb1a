"""The processes in which llguidance runs.

A grammar can overflow llguidance's stack, or take minutes and gigabytes, when it is compiled or at any later token.
Only the operating system can bound those. So one process reads the tokenizer, and forks another for each grammar, which
is all that a grammar can end. This file is run by its path, so that it imports nothing of tomlm's.
"""

import contextlib
import fractions
import functools
import json
import os
import re
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

_LIMITS = LLParserLimits(verbose_errors=False)
_BYTES_FOR_A_SAMPLE = 4 * 2**20
# llguidance places a fault in the Lark grammar and quotes that, but the user never saw it.
_NOISE = re.compile(r"^at \d+\(\d+\): |\n *\d+ \| .*(\n *\^)?|<non-verbose/>")
_MAX_DIGITS = 20  # As many as the largest 64-bit integer has.
_LONG_NUMBER = re.compile(rb"(\d{%d}|\d[eE][-+]?\d{3})\Z" % _MAX_DIGITS)


class RefusalError(Exception):
    """Why a grammar or its output is no good."""


class Vocabulary:
    """A tokenizer, and some sets of its tokens. Each set is an integer with a bit for each token."""

    def __init__(self, tokenizer_json: str, stop_ids: list[int]) -> None:
        whole_text = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
        self.tokenizer = LLTokenizer(json.dumps(whole_text), eos_token=stop_ids)
        self.special_tokens = {
            token["content"]: token["id"]
            for token in whole_text.get("added_tokens", ())
            if self.tokenizer.is_special_token(token["id"])
        }
        texts = [self.tokenizer.decode_bytes([id]) for id in range(self.tokenizer.vocab_size)]
        self._digits = sum(1 << id for id, text in enumerate(texts) if text[:1].isdigit())
        self._zeros = sum(1 << id for id, text in enumerate(texts) if text and not text.strip(b"0"))
        self._letter = sum(1 << id for id, text in enumerate(texts) if text == b"z")

    def end_long_number(self, tokens: list[int], mask: bytes) -> bytes:
        """Take digits out of the mask once a number is long enough, since a model can write them for ever."""
        if not _LONG_NUMBER.search(self.tokenizer.decode_bytes(tokens[-_MAX_DIGITS:])):
            return mask
        allowed = int.from_bytes(mask, "little")
        if allowed & self._letter:  # This is free text.
            return mask
        text = self.tokenizer.decode_bytes(tokens)
        before = text.rstrip(b"0123456789+-.eE")
        if before.endswith(b'"') or before[-1:].isalpha():  # This is a string with a pattern.
            return mask
        if allowed & ~self._digits:
            allowed &= ~self._digits
        elif b"." in text[len(before) :] and allowed & ~self._zeros:  # 0.000 can't end yet if it must exceed 0.
            allowed &= ~self._zeros
        return allowed.to_bytes(len(mask), "little")


class CompiledGrammar:
    """One grammar, and where each sample is in it."""

    def __init__(self, vocabulary: Vocabulary, lark: str, has_json: bool) -> None:
        self._vocabulary, self._lark, self._has_json = vocabulary, lark, has_json
        self._start = self._compile(lark)
        self.samples: dict[int, tuple[LLMatcher, list[int]]] = {}
        self._has_checks = has_json and "[capture=" in lark
        if self._has_checks:
            _validator()  # The import is slow, and the engine would wait for it.
        self._mask(self._start, [])  # Shows a grammar that nothing matches now, and not in the middle of a step.

    def allowed(self, sample: int, kept: int, added: list[int]) -> tuple[bytes, bool]:
        """The tokens that may follow the sample's first `kept` and then `added`, and whether it may end there."""
        matcher, tokens = self._move(sample, kept, added)
        matcher, mask = self._mask(matcher, tokens)
        self.samples[sample] = matcher, tokens
        if self._has_json:
            mask = self._vocabulary.end_long_number(tokens, mask)
        return mask, matcher.is_accepting()

    def end(self, sample: int, kept: int, added: list[int]) -> None:
        """Check each captured value against the schema that is the capture's name."""
        matcher, tokens = self._move(sample, kept, added)
        if not matcher.is_accepting():
            raise RefusalError("it cannot end here")
        if self._has_checks:
            matcher = self._replayed(tokens)  # A matcher keeps the captures of tokens that it has rolled back.
            matcher.consume_token(self._vocabulary.tokenizer.eos_token)
            for schema, value in matcher.get_captures():
                _check(json.loads(value), json.loads(schema))

    def _move(self, sample: int, kept: int, added: list[int]) -> tuple[LLMatcher, list[int]]:
        if sample not in self.samples:
            self.samples[sample] = self._start.deep_copy(), []
        matcher, tokens = self.samples[sample]
        if kept < len(tokens):
            matcher.rollback(len(tokens) - kept)
        tokens[kept:] = added
        for token in added:
            matcher.consume_token(token)
        _require_sound(matcher)
        return matcher, tokens

    def _mask(self, matcher: LLMatcher, tokens: list[int]) -> tuple[LLMatcher, bytes]:
        """Return the mask of allowed tokens, and the matcher to go on with.

        Where the grammar forces a text, llguidance allows only the tokenizer's spelling of it, which models know best.
        A tokenizer may change that text, by normalising it or by finding an added token in it. Then any spelling goes.
        """
        forced = matcher.compute_ff_tokens()
        if matcher.is_error() or (forced and not matcher.validate_tokens(forced[:1])):
            matcher = self._replayed(tokens)
        mask = matcher.compute_bitmask()
        _require_sound(matcher)
        return matcher, mask

    def _replayed(self, tokens: list[int]) -> LLMatcher:
        matcher = self._start_in_any_spelling.deep_copy()
        for token in tokens:
            matcher.consume_token(token)
        _require_sound(matcher)
        return matcher

    @functools.cached_property
    def _start_in_any_spelling(self) -> LLMatcher:
        return self._compile('%llguidance {"no_forcing": true}\n' + self._lark)

    def _compile(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary.tokenizer, lark, log_level=0, limits=_LIMITS)
        _require_sound(matcher)
        # It warns that it takes oneOf for anyOf, which the check at the end makes up for.
        if warnings := [warning for warning in matcher.get_grammar_warnings() if not warning.startswith("oneOf")]:
            raise RefusalError("; ".join(warnings))
        return matcher


def _require_sound(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise RefusalError(_NOISE.sub("", matcher.get_error()).strip())


def _check(value: Any, schema: dict[str, Any]) -> None:
    if (error := next(_validator()(schema).iter_errors(value), None)) is not None:
        raise RefusalError(f"the output breaks its '{error.validator}' at {error.json_path}: {error.message}")


@functools.cache
def _validator() -> Callable[[dict[str, Any]], Any]:
    import jsonschema
    import referencing

    def multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
        """This reads decimals as they are written, like the grammar, so that 0.3 is a multiple of 0.1."""
        if validator.is_type(value, "number") and fractions.Fraction(str(value)) % fractions.Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    def pattern(validator: Any, regex: str, value: Any, schema: Any) -> Iterator[Exception]:
        with contextlib.suppress(re.error):  # Python lacks some of Rust's syntax, and the grammar has enforced that.
            if isinstance(value, str) and not re.search(regex, value):
                yield jsonschema.ValidationError(f"{value!r} does not match {regex!r}")

    def validator(schema: dict[str, Any]) -> Any:
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        ours = jsonschema.validators.extend(draft, {"multipleOf": multiple_of, "pattern": pattern})
        # With a registry of its own, it never fetches what a `$ref` names.
        return ours(schema, registry=referencing.Registry(), format_checker=draft.FORMAT_CHECKER)

    return validator


def serve_grammar(connection: Connection, vocabulary: Vocabulary, max_seconds: float, max_bytes: int) -> None:
    """Compile the grammar that comes first, and then answer questions on it. An answer is a refusal and a result."""
    baseline = psutil.Process().memory_info().vms
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)

    @functools.lru_cache(maxsize=1)
    def make_room(samples: int) -> None:
        with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and a user's may be lower already.
            resource.setrlimit(resource.RLIMIT_AS, (baseline + max_bytes + samples * _BYTES_FOR_A_SAMPLE, ceiling))

    make_room(0)
    while True:
        question = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # Nothing handles the signal, so it ends the process.
        result = None
        try:
            match question:
                case ["regex", regex]:
                    grammar = CompiledGrammar(vocabulary, f"start: /{regex_to_lark(regex, '')}/", has_json=False)
                case ["choices" | "lark" as form, lark]:
                    grammar = CompiledGrammar(vocabulary, lark, has_json=form == "lark")
                case ["allowed" | "end" as action, gone, *place]:
                    for sample in gone:
                        grammar.samples.pop(sample, None)
                    make_room(len(grammar.samples))
                    result = getattr(grammar, action)(*place)
        except MemoryError:
            return
        except Exception as error:  # The validator can raise anything on a schema that is malformed.
            connection.send((f"{error!s:.600}" or type(error).__name__, None))
        else:
            connection.send((None, result))


def serve(control: socket.socket, max_seconds: float, max_bytes: int) -> None:
    """Read the tokenizer, and then fork a process for each socket that is sent, until the sender has gone."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps them.
    with Connection(os.dup(control.fileno())) as setup:
        try:
            vocabulary = Vocabulary(*setup.recv())
        except ValueError as error:
            setup.send((str(error), None))
            return
        setup.send((None, (vocabulary.tokenizer.vocab_size, vocabulary.special_tokens)))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    serve_grammar(connection, vocabulary, max_seconds, max_bytes)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=sys.stdin.fileno()), *json.loads(sys.argv[1]))
