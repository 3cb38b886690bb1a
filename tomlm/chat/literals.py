"""Values written nearly as JSON: as in Python, or with bare keys and a mark of their own around strings."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from tomlm.chat.chat_format import Notation

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PUNCTUATION = {"(": "[", ")": "]", "=": ":"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_ESCAPE = re.compile(r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


def to_json(text: str, quote: str | None = None) -> str:
    """Respell a value as JSON. What makes no sense is carried over, so the result need not be valid."""
    tokens = list(_token_pattern(quote).finditer(text))
    following = [token[0] for token in tokens[1:]] + [""]
    written = []
    for token, after in zip(tokens, following, strict=False):
        if token.lastgroup == "raw":
            written.append(dumps(token["raw"]))
        elif token.lastgroup == "quoted":
            written.append(dumps(_unescape(token["quoted"])))
        elif token.lastgroup == "word":
            word = PYTHON_WORDS.get(token[0], token[0])
            is_scalar = after not in (":", "=") and _SCALAR.fullmatch(word)
            written.append(word if is_scalar else dumps(token[0]))
        elif not (token[0] == "," and after in ("]", "}", ")")):
            mark = _PUNCTUATION.get(token[0], token[0])
            written.append(f"{mark} " if mark in ",:" else mark)
    return "".join(written)


def object_or_none(text: str) -> dict[str, Any] | None:
    """Parse a call's arguments. Return None if they are not a valid JSON object."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def is_closed(text: str, quote: str | None = None) -> bool:
    """Whether every string and bracket that this text opens also ends in it."""
    depth = 0
    for token in _token_pattern(quote).finditer(text):
        if token.lastgroup == "unclosed":
            return False
        if token.lastgroup == "mark":
            depth += (token[0] in "([{") - (token[0] in ")]}")
    return depth <= 0


def write_pairs(pairs: Mapping[str, Any], notation: Notation) -> str:
    keys = sorted(pairs) if notation.sort_keys else pairs
    return notation.comma.join(f"{key}{notation.assign}{_write(pairs[key], notation)}" for key in keys)


def _write(value: Any, notation: Notation) -> str:
    if notation.quote is None:
        return repr(value) if value is None or isinstance(value, bool) else dumps(value)
    if isinstance(value, str):
        return f"{notation.quote}{value}{notation.quote}"
    if isinstance(value, Mapping):
        return "{" + write_pairs(value, notation) + "}"
    if isinstance(value, list):
        return "[" + notation.comma.join(_write(item, notation) for item in value) + "]"
    return dumps(value)


@functools.cache
def _token_pattern(quote: str | None) -> re.Pattern[str]:
    own_quote = re.escape(quote) if quote else "(?!)"
    letter = rf"(?!{own_quote})[^][(){{}},:=\s]"
    kinds = (
        rf"{own_quote}(?P<raw>.*?){own_quote}",
        # Models leave apostrophes unescaped, so a quote ends a string only where a value can end.
        r"""(?P<quote>["'])(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)(?=\s*(?:[]),:}]|\Z))""",
        rf"""(?P<unclosed>(?:{own_quote}|["']).*)""",
        rf"(?P<word>(?:{letter})+(?: +(?:{letter})+)*)",
        r"(?P<mark>\S)",
    )
    return re.compile("|".join(kinds), re.DOTALL)


def _unescape(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPES.get(code, escape[0])

    # JSON spells a character past U+FFFF as two escapes, which UTF-16 joins again.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dumps(value: Any) -> str:
    """Write JSON as models do, with no escapes for characters outside ASCII."""
    return json.dumps(value, ensure_ascii=False)
