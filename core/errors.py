"""The one error that bad input raises, and help in wording it."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


class TomlmError(Exception):
    """Bad input. The message names the cause and the repair."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def describe_fault(error: ValidationError) -> tuple[str, str]:
    """The field and a message for one fault: the deepest, which for a union is in the branch that came closest."""
    fault = max(error.errors(include_url=False), key=lambda fault: (len(fault["loc"]), "_type" not in fault["type"]))
    field = ".".join(str(part)[:64] for part in fault["loc"] if not str(part).startswith("list["))
    if fault["type"] == "extra_forbidden":
        return field, f"'{field}' is not supported. Remove it, or check its spelling."
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return field, f"{field}: {message}." if field else f"{message}."
