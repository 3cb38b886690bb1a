"""One TOML file, with the line that each key stands on."""

import dataclasses
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.core.files import read_text

MAX_BYTES = 256 * 1024
MAX_NESTING = 16

Key = tuple[str, ...]
"""A dotted key, such as `("attention", "heads")`."""
_PART = r"""[\w-]+|"[^"]*"|'[^']*'"""
_DOTTED = rf"(?:{_PART})(?:\s*\.\s*(?:{_PART}))*"
_HEADER = re.compile(rf"\s*(\[\[?)\s*({_DOTTED})\s*\]")
_OVERLONG_KEY = re.compile(rf"^[ \t\[]*(?:(?:{_PART})[ \t]*\.[ \t]*){{{MAX_NESTING}}}", re.MULTILINE)
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED})\s*=(?!=)")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A value as written: a literal, or an expression if it is a string that starts with `=`."""

    value: Any
    origin: Origin


class Document:
    """A parsed TOML file. tomllib keeps no line numbers, so they are found here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = read_text(path, MAX_BYTES)
        # tomllib takes quadratic time over the parts of one key.
        if deep := _OVERLONG_KEY.search(self.text):
            raise self._too_deep(self.text.count("\n", 0, deep.end()) + 1)
        try:
            self.data = tomllib.loads(self.text)
        except RecursionError:
            raise self._too_deep(1) from None
        except ValueError as error:
            line = re.search(r"at line (\d+)", str(error))
            origin = Origin(str(path), int(line[1]) if line else self.text.count("\n") + 1, "")
            raise SpecError([Problem(origin, f"this is not valid TOML: {error}.")]) from None
        if _is_deeper(self.data, MAX_NESTING):
            raise self._too_deep(1)
        self._lines = dict(_locate(self.text))

    def _too_deep(self, line: int) -> SpecError:
        message = f"tables and lists nest more than {MAX_NESTING} deep. No spec needs that."
        return SpecError([Problem(Origin(str(self.path), line, ""), message)])

    def origin(self, key: Key) -> Origin:
        """Find a key's line. A key inside an inline table is placed at the key that holds the table."""
        outer = key
        while outer and outer not in self._lines:
            outer = outer[:-1]
        return Origin(str(self.path), self._lines.get(outer, 1), ".".join(key))

    def entries(self, table: dict[str, Any], at: Key) -> dict[Key, Entry]:
        """Flatten the table that stands at `at` into entries, whose keys start from that table."""
        return {key: Entry(value, self.origin((*at, *key))) for key, value in _leaves(table, ())}


def _leaves(table: dict[str, Any], at: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*at, name))
        else:
            yield (*at, name), value


def _is_deeper(value: Any, levels: int) -> bool:
    if levels < 0:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_is_deeper(child, levels - 1) for child in value)


def _locate(text: str) -> Iterator[tuple[Key, int]]:
    """Yield each header and assignment with its line. The tables of a `[[list]]` are keyed by their index."""

    def split(dotted: str) -> Key:
        return tuple(part.strip("\"'") for part in re.findall(_PART, dotted))

    table: Key = ()
    items: Counter[Key] = Counter()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = split(header[2])
            if header[1] == "[[":
                items[table] += 1
            outermost, *inner = table
            if count := items[(outermost,)]:
                table = (outermost, str(count - 1), *inner)
            yield table, number
        elif assignment := _ASSIGNMENT.match(line):
            yield (*table, *split(assignment[1])), number
