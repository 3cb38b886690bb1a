"""A chat format's patterns: literal text with slots, such as `<think>{text}</think>`, matched as text arrives."""

import dataclasses
import functools
import re

NAME = r"[\w.-]{1,64}"
_SLOTS = {"{name}": f"(?P<name>{NAME}+)", "{any}": ".{0,64}?"}
_BODY = re.compile(r"\{(?:text|arguments)\}")


@dataclasses.dataclass(frozen=True)
class Marker:
    """Literal text in which white space is free to vary, and `{name}` and `{any}` stand for short runs."""

    text: str

    @functools.cached_property
    def _atoms(self) -> list[str]:
        text = self.text.strip().replace('{"', '{ "')  # Models also spread JSON over lines.
        pieces = re.findall(r"\{name\}|\{any\}|\s+|.", text)
        return [r"\s{0,32}+" if piece.isspace() else _SLOTS.get(piece, re.escape(piece)) for piece in pieces]

    @functools.cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile("".join(self._atoms))

    @functools.cached_property
    def begun(self) -> re.Pattern[str]:
        """A pattern that matches an end of the text that more text could turn into this marker."""
        first, *others = self._atoms
        return re.compile(first + "".join(rf"(?:{atom}|\Z)" for atom in others) + r"\Z")


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The markers on either side of a body."""

    opener: Marker
    closer: Marker

    @classmethod
    @functools.cache
    def parse(cls, text: str) -> "Pattern":
        opener, closer = _BODY.split(text)
        return cls(Marker(opener), Marker(closer))

    def unpad(self, body: str) -> str:
        """A body without the white space that the pattern itself puts around it."""
        opener, closer = self.opener.text, self.closer.text
        before = opener.removeprefix(opener.rstrip())
        after = closer.removesuffix(closer.lstrip())
        return body.removeprefix(before).removesuffix(after)

    def write(self, body: str, name: str = "") -> str:
        return self.opener.text.replace("{name}", name) + body + self.closer.text
