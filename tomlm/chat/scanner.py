"""Find markers in text that is still arriving. Each search is a generator, which yields when it needs more text."""

import dataclasses
import re
from collections.abc import Collection, Generator
from typing import TypeVar

from tomlm.chat.patterns import Marker

T = TypeVar("T")
Reading = Generator[None, None, T]


@dataclasses.dataclass(frozen=True)
class Found:
    """A marker, and the text that it matched."""

    marker: Marker
    match: re.Match[str]


class Scanner:
    """Holds the text that has arrived and is not yet read."""

    def __init__(self) -> None:
        self.pending = ""
        self.ended = False
        self.position = 0
        """How many characters have been read."""
        self._read: list[str] = []

    def take(self, count: int) -> str:
        text, self.pending = self.pending[:count], self.pending[count:]
        self.position += len(text)
        self._read.append(text)
        return text

    def take_blanks(self) -> None:
        self.take(len(self.pending) - len(self.pending.lstrip()))

    def since(self, position: int) -> str:
        """The text that has been read from this position on."""
        return "".join(self._read)[position:]

    def next_of(self, markers: Collection[Marker]) -> Reading[Found | None]:
        """Read past one of these markers if nothing but white space comes before it."""
        while True:
            text = self.pending.lstrip()
            for marker in markers:
                if match := marker.whole.match(text):
                    self.take_blanks()
                    self.take(match.end())
                    return Found(marker, match)
            if self.ended or (text and not any(marker.begun.match(text) for marker in markers)):
                return None
            yield

    def until(self, markers: Collection[Marker]) -> Reading[tuple[str, Found | None]]:
        """Read past the next marker, or to the end, and return the text before it."""
        text = ""
        while True:
            safe, found = self.find(markers)
            text += self.take(safe)
            if found:
                self.take(len(found.match[0]))
            if found or self.ended:
                return text, found
            yield

    def find(self, markers: Collection[Marker]) -> tuple[int, Found | None]:
        """How much of the pending text is surely no marker, and the marker that follows it, if that is whole."""
        text = self.pending
        whole = [Found(marker, match) for marker in markers if (match := marker.whole.search(text))]
        begun = [match.start() for marker in markers if not self.ended and (match := marker.begun.search(text))]
        safe = min(begun, default=len(text))
        if whole:
            first = min(whole, key=lambda found: found.match.span())
            if first.match.start() <= safe:
                return first.match.start(), first
        return safe, None
