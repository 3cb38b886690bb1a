"""Turn pydantic's complaint about a plan into a problem at the line of the spec that caused it."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.model import Settings, Spec, is_inside
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.vocabulary import is_expression
from tomlm.core.errors import did_you_mean

MAX_VALUE_SHOWN = 80


@contextlib.contextmanager
def blaming(spec: Spec, settings: Settings, at: Key) -> Iterator[None]:
    """Raise `SpecError` for any faults that pydantic finds in the table `at` of these settings."""
    try:
        yield
    except ValidationError as error:
        raise SpecError(blame(each, spec, settings, at) for each in error.errors()) from None


def blame(error: ErrorDetails, spec: Spec, settings: Settings, at: Key) -> Problem:
    """Place an error in validating the table `at` of these settings."""
    key, reason = _written_key(error, settings, at), describe(error)
    field = str(error["loc"][-1]) if error["loc"] else ""
    names_the_field = key[-1:] == (field,) and "norm" not in field
    if not names_the_field:
        if error["type"] == "missing":
            reason = f"'{field}' is required, but is missing or null."
        elif ("norm", field) in settings:  # Every norm takes its defaults from [norm].
            key = ("norm", field)
        elif field and key in settings and field != key[-1]:
            reason = f"{field}: {reason}"
    if key in settings:
        return Problem(settings[key].origin, reason + _remark(settings[key], spec))

    # The key is a table. Its last setting stands for it.
    origins = [entry.origin for written, entry in settings.items() if key and is_inside(written, key)]
    if origins:
        return Problem(dataclasses.replace(origins[-1], key=".".join(key)), reason)
    return Problem(f"{spec.path}: {'.'.join(key)}" if key else str(spec.path), reason)


def describe(error: ErrorDetails) -> str:
    """Say what is wrong, in the words of a spec."""
    context = error.get("ctx", {})
    match error["type"]:
        case "value_error":
            return str(context["error"])
        case "missing":
            return "it is required, but is null."
        case "extra_forbidden":
            return "this key does not apply to the type or scheme chosen. Remove it."
        case "union_tag_not_found":
            return f"the key {context['discriminator']} is required."
        case "union_tag_invalid":
            return _expected_one_of(context["expected_tags"], context["tag"])
        case "literal_error":
            return _expected_one_of(context["expected"], error["input"])
    return f"{error['msg'].replace('Input should be', 'expected')}, not {repr(error['input'])[:MAX_VALUE_SHOWN]}."


def _expected_one_of(quoted_options: str, given: object) -> str:
    options = re.findall("'([^']*)'", quoted_options)
    return f"expected {quoted_options}, not {given!r}.{did_you_mean(str(given), options)}"


def _written_key(error: ErrorDetails, settings: Settings, at: Key) -> Key:
    """Follow the error's location as far as the spec has keys for it, passing over indices and the tags of unions."""
    key = at
    for name in map(str, error["loc"]):
        longer = (*key, name)
        if longer in settings or any(is_inside(written, longer) for written in settings):
            key = longer
    if error["type"] == "union_tag_invalid":
        tag = (*key, error["ctx"]["discriminator"].strip("'"))
        if tag in settings:
            return tag
    return key


def _remark(entry: Entry, spec: Spec) -> str:
    if is_expression(entry.value):
        return f" It comes from `{entry.value[1:]}`."
    if entry.value in [*spec.config, *spec.lets]:
        return f' To read that name, write "={entry.value}".'
    return ""
