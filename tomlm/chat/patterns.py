"""A chat format's patterns: literal text with slots, such as `<think>{text}</think>`, matched as text arrives."""

import dataclasses
import functools
import re

NAME = r"[\w.-]{1,128}"
_SLOTS = {
    "{name}": f"(?P<name>{NAME}+)",
    "{any}": ".{0,64}?",
    "{id}": r"\w{1,64}+",
    "{index}": r"\d{1,9}+",
    "{is_string}": r"(?P<is_string>[a-z]{1,5}+)",
}
SLOT = re.compile("|".join(map(re.escape, _SLOTS)))
BODY = re.compile(r"\{(?:text|arguments|calls)\}")
_NAME_THEN_ARGUMENTS = re.compile(r'(?s)(?P<before>.*\{\s*)(?P<name>"\w+": "\{name\}"),\s*(?P<arguments>"\w+": )')


@dataclasses.dataclass(frozen=True)
class Marker:
    """Literal text in which white space is free to vary, and slots such as `{name}` stand for short runs."""

    text: str

    @functools.cached_property
    def _atoms(self) -> list[str]:
        text = self.text.strip().replace('{"', '{ "')  # Models also spread JSON over lines.
        atoms: list[str] = []
        for piece in re.findall(rf"{SLOT.pattern}|\s+|.", text):
            if piece.isspace():
                atoms.append(r"\s{0,32}+")
            elif piece == "{name}" and _SLOTS[piece] in atoms:
                atoms.append(f"{NAME}+")
            else:
                atoms.append(_SLOTS.get(piece, re.escape(piece)))
        if text.endswith("{name}"):
            atoms.append(r"(?=[^\w.-])")  # Only the next character shows that the name is whole.
        return atoms

    @functools.cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile("".join(self._atoms))

    @functools.cached_property
    def begun(self) -> re.Pattern[str]:
        """A pattern that matches an end of the text that more text could turn into this marker."""
        first, *others = self._atoms
        return re.compile(first + "".join(rf"(?:{atom}|\Z)" for atom in others) + r"\Z")

    def __bool__(self) -> bool:
        return bool(self.text.strip())


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The markers on either side of a body."""

    opener: Marker
    closer: Marker

    @classmethod
    @functools.cache
    def parse(cls, text: str) -> "Pattern":
        opener, closer = BODY.split(text)
        return cls(Marker(opener), Marker(closer))

    @functools.cached_property
    def unwrapped(self) -> "Pattern | None":
        """This call without the outer tags on its first and last lines, which models sometimes leave out."""
        _, _, opener = self.opener.text.partition("\n")
        closer, _, outer_closer = self.closer.text.partition("\n")
        if opener.startswith("<") and "{name}" in opener and closer.strip() and outer_closer.strip():
            return Pattern(Marker(opener), Marker(closer))
        return None

    @functools.cached_property
    def name_last(self) -> "Pattern | None":
        """This call with its name after its arguments, if it is a JSON object, whose keys may come in any order."""
        if not (parts := _NAME_THEN_ARGUMENTS.fullmatch(self.opener.text)):
            return None
        return Pattern(Marker(parts["before"] + parts["arguments"]), Marker(f", {parts['name']} {self.closer.text}"))

    def unpad(self, body: str) -> str:
        """A body without the white space that the pattern itself puts around it."""
        opener, closer = self.opener.text, self.closer.text
        before = opener.removeprefix(opener.rstrip())
        after = closer.removesuffix(closer.lstrip())
        return body.removeprefix(before).removesuffix(after)

    def write(self, body: str, **slots: str) -> str:
        return fill(self.opener.text, **slots) + body + self.closer.text


def fill(text: str, **slots: str) -> str:
    """Put values in a text's slots. A slot that is given none is left empty."""
    return SLOT.sub(lambda slot: slots.get(slot[0].strip("{}"), ""), text)
