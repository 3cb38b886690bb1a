"""The one error that bad input raises."""

import difflib
from collections.abc import Iterable


class TomlmError(Exception):
    """Bad input. The message names the cause and the repair."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
