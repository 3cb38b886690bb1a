"""The right answers that a file holds beside its texts, read as people write them."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.decide.fields import Field, field_named, label
from tomlm.options.decide import Choice
from tomlm.serve.jobs.reader import JobInput, Line

logger = logging.getLogger(__name__)

_OTHER_SPELLINGS = {"true": ("yes", "y", "1"), "false": ("no", "n", "0"), "null": ("none",)}


class AnswerColumns:
    """Reads each line's right values. Making it checks the whole file, so that a mistake shows before the job runs."""

    def __init__(self, source: JobInput, fields: Mapping[str, Field], flags: Sequence[str]) -> None:
        """Each of `flags` is a value of `--answer-column`: FIELD=COLUMN, or only COLUMN where the field is evident."""
        self._fields = fields
        self._columns: dict[str, str] = {}
        for flag in flags:
            name, column = _field_and_column(flag, fields)
            if self._columns.setdefault(name, column) != column:
                raise TomlmError(f"--answer-column gives the field '{name}' two columns. Give it one.")
        for name, column in self._columns.items():
            _check(source, fields[name], column)

    def of(self, line: Line) -> dict[str, Any]:
        """The right value of each field for which the line has one."""
        found = {name: _answer(line, self._fields[name], column) for name, column in self._columns.items()}
        return {name: value for name, value in found.items() if not isinstance(value, _Blank | TomlmError)}


class _Blank:
    """No answer. It is not None, since null can be a right answer."""


def _field_and_column(flag: str, fields: Mapping[str, Field]) -> tuple[str, str]:
    name, equals, column = flag.partition("=")
    if equals:
        return field_named(fields, name).name, column
    if namesake := _closest_name(flag, list(fields)):
        return namesake, flag
    if len(fields) > 1:
        example = f"{next(iter(fields))}={flag}"
        raise TomlmError(f"The schema has several fields. Say which one '{flag}' answers: --answer-column {example}.")
    return next(iter(fields)), flag


def _check(source: JobInput, field: Field, column: str) -> None:
    usable, unusable, first_fault, names = 0, 0, "", list[str]()
    for line in source:
        names = names or list(_row(line))
        answer = _answer(line, field, column)
        if isinstance(answer, TomlmError):
            unusable += 1
            first_fault = first_fault or f"Line {line.number}: {answer}"
        elif not isinstance(answer, _Blank):
            usable += 1
    if not usable:
        if not first_fault and _closest_name(column, names) is None:
            repair = did_you_mean(column, names) or f" It has {names!r:.200}."
            raise TomlmError(f"{source.path} has no column '{column}' for --answer-column.{repair}")
        raise TomlmError(f"{source.path} has no right answers under '{column}'. {first_fault or 'Add some.'}")
    if unusable:
        logger.warning("Left out %d of the answers under '%s'. %s", unusable, column, first_fault)


def _row(line: Line) -> Mapping[str, Any]:
    return line.cells or ({} if isinstance(line.value, TomlmError) else line.value)


def _closest_name(wanted: str, names: Sequence[str]) -> str | None:
    """The name itself, or else the first that differs only in letter case or in the spaces around it."""
    return wanted if wanted in names else next((name for name in names if _folded(name) == _folded(wanted)), None)


def _answer(line: Line, field: Field, column: str) -> Choice | list[Choice] | _Blank | TomlmError:
    row = _row(line)
    if (key := _closest_name(column, list(row))) is None:
        return _Blank()
    cell = row[key]
    if (cell is None and None not in field.choices) or (isinstance(cell, str) and not cell.strip()):
        return _Blank()
    try:
        return _choice(field, cell) if field.count is None else [_choice(field, each) for each in _members(field, cell)]
    except TomlmError as error:
        return error


def _members(field: Field, cell: Any) -> list[Any]:
    """The choices in a multi-select field's cell: a JSON list, or labels with commas, semicolons or bars between."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or cell in field.choices:
        return [cell]
    parts = (part.strip().strip("\"'") for part in re.split(r"[,;|]", cell.strip().strip("[]")))
    return [part for part in parts if part]


def _choice(field: Field, cell: Any) -> Choice:
    text = cell if isinstance(cell, str) else json.dumps(cell)
    loose = _folded(text).removeprefix("'")  # A sheet of ours puts an apostrophe before text such as 007.
    matches = [choice for choice in field.choices if label(choice) == text]
    matches = matches or [choice for choice in field.choices if loose in _spellings(choice)]
    return matches[0] if matches else field.choices[field.index(cell)]


def _spellings(choice: Choice) -> Iterator[str]:
    yield _folded(label(choice))
    if isinstance(choice, bool | None):
        yield from _OTHER_SPELLINGS[label(choice)]
    elif not isinstance(choice, str):
        for number in (f"{choice}.0", f"{choice}".removesuffix(".0")):
            yield from (number, number.replace(".", ","))


def _folded(text: str) -> str:
    return text.strip().casefold()
