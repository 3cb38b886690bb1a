"""The parts of a Lark grammar as llguidance reads it, where special tokens are matched by id and never as text."""

import json
import re
from collections.abc import Collection

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.patterns import Pattern
from tomlm.chat.schemas import Schema
from tomlm.text.grammar import Grammars
from tomlm.text.json_schema import lark_definition, require_small

ANY = "/(?s:.*)/"
_SLOTS = {"{id}": "/[A-Za-z0-9]{9}/", "{index}": "/[0-9]{1,4}/", "{any}": ""}


class LarkWriter:
    """Collects a grammar's rules. Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, form: ChatFormat, grammars: Grammars, stop_ids: Collection[int]) -> None:
        self._stop_ids = stop_ids
        self._json_bytes = 0
        self._rules: dict[str, str] = {}
        marks = form.marks
        self._special = {text: token for text, token in grammars.special_tokens.items() if text in marks}
        longest_first = sorted([*self._special, *_SLOTS], key=len, reverse=True)
        self._not_text = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}{definition}" for name, definition in self._rules.items())])

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules[name] = f"{options}: {body}"
        return name

    def redefine(self, name: str, body: str) -> None:
        """Give a rule its body after it was named, so that it can refer to itself."""
        self._rules[name] = f": {body}"

    def terminal(self, body: str, name: str | None = None) -> str:
        name = name or f"TERMINAL_{len(self._rules)}"
        self._rules[name] = f": {body}"
        return name

    def json(self, schema: Schema, is_checked: bool = True) -> str:
        """A value of this schema. Unless it `is_checked`, the rules that no grammar can enforce are let go."""
        name = self.rule("")
        self._rules[name] = lark_definition(schema, is_checked)
        self._json_bytes += len(self._rules[name])
        require_small("grammar", self._json_bytes)
        return name

    def wrap(self, pattern: Pattern, body: str) -> str:
        return f"{self.literal(pattern.opener.text)} {body} {self.literal(pattern.closer.text)}"

    def literal(self, text: str) -> str:
        """Exactly this text, with its special tokens by id. A stop id is left out, since one ends every reply."""
        terms = []
        for piece in filter(None, self._not_text.split(text)):
            if piece in _SLOTS:
                terms.append(_SLOTS[piece])
            elif piece not in self._special:
                terms.append(quoted(piece))
            elif self._special[piece] not in self._stop_ids:
                terms.append(f"<[{self._special[piece]}]>")
        return " ".join(terms)

    def text_until(self, closer: str) -> str:
        """Any text and then `closer`."""
        if not any(text in closer for text in self._special):
            return self.text_then(closer, ANY)
        # The parser reads text, so it would take ordinary tokens that spell the closer for the closer itself.
        return self.text_then(closer.lstrip(), self.terminal(text_without([closer])))

    def text_then(self, marker: str, text: str) -> str:
        """The terminal `text` and then `marker`. Text ends at a special token, but must be told to at plain text."""
        plain, *others = self._not_text.split(marker)
        rest = self.literal("".join(others))
        if not plain:
            return f"{text}? {rest}"
        if others and others[0] in self._special:
            return f"{self.terminal(f'{text} {quoted(plain)}')} {rest}"
        return f"{self.rule(f'{text} {quoted(plain)}', '[lazy]')} {rest}"


def text_without(markers: Collection[str]) -> str:
    """A terminal's body: any text that holds none of these markers, however they are spaced."""
    spaced = (r"\s*".join(map(re.escape, "".join(marker.split()))) for marker in markers)
    any_marker = "|".join(spaced).replace("/", r"\/")
    return f"{ANY} & ~/(?s:.*)({any_marker})(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
