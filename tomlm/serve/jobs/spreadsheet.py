"""CSV, as spreadsheets save it and as they open it."""

import codecs
import csv
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.serve.jobs.reader import MAX_LINE_CHARACTERS, UNDECODED, InputFile, JobInput, Line

DELIMITERS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 50

Cell = str | int | float | bool | None

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?%?")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_OR_DATE = re.compile(r"0\d+|\d{12,}|\d+([-/.,:eE]\d+)+%?")
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
_NAMED_DATE = re.compile(rf"{_MONTH}[-/ ]?\d{{1,4}}|\d{{1,2}}[-/ ]?{_MONTH}([-/ ]\d{{2,4}})?", re.IGNORECASE)


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def open_texts(path: Path, key: str, encoding: str | None = None) -> JobInput:
    """Open a file of texts: a spreadsheet with them in the column `key`, or JSONL with them under that key."""
    if is_spreadsheet(path):
        return CsvInput(path, key, encoding)
    if encoding:
        raise TomlmError("--encoding is for a .csv or .tsv file. Save a JSONL file as UTF-8.")
    return InputFile(path, key)


class CsvInput(JobInput):
    """A CSV file as a job's input.

    Each row under the header is a line, numbered as a spreadsheet numbers it. Its value has the text under `key`.
    The header is the first row that names the column `key`, in any letter case, and is not a title. That also tells the
    delimiter.
    """

    def __init__(self, path: Path, key: str, encoding: str | None = None) -> None:
        super().__init__(path, encoding)
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._key = key
        self._header_row, self.header, self.delimiter = self._find_header()
        self.columns = distinct(name.strip() for name in self.header)
        """A distinct name for each column."""
        self._text_column = self._only_column(self.header)
        self.size = sum(1 for _ in self)
        if not self.size:
            raise TomlmError(f"{path} has no rows under its header. Add some.")

    def __iter__(self) -> Iterator[Line]:
        width = len(self.columns)
        id_column = next((name for name in self.columns if name.casefold() == "id"), "id")
        for number, row in self._rows(self.delimiter, strict=True):
            repeats_header = width > 1 and row == self.header  # Files that were joined keep their headers.
            if number <= self._header_row or repeats_header or not _has_text(row):
                continue
            cells = dict(zip(self.columns, row + [""] * width, strict=False))
            value: dict[str, str | None] | TomlmError
            if _has_text(row[width:]):
                value = TomlmError(f"The row has more cells than the header. Quote text that holds {self.delimiter!r}.")
            elif not cells[self._text_column].strip():
                value = TomlmError(f"The row has nothing under '{self._text_column}'. Add some text.")
            else:
                value = {"id": cells.get(id_column), self._key: cells[self._text_column]}
            yield Line(number, value, cells)

    def _find_header(self) -> tuple[int, list[str], str]:
        tops = {each: list(itertools.islice(self._rows(each), MAX_ROWS_ABOVE_HEADER + 1)) for each in DELIMITERS}
        found = [
            (number, row, each) for each, top in tops.items() for number, row in top if any(map(self._is_key, row))
        ]
        if not found:
            rows = (row for top in tops.values() for _, row in top[:5])
            names = max(([cell.strip() for cell in row if cell.strip()] for row in rows), key=len, default=[])
            seen = did_you_mean(self._key, names) or f" Its first rows have {names!r:.200}."
            repair = "Rename the column of texts, or give its name to `tomlm decide` with --text-column."
            raise TomlmError(f"{self.path} has no column '{self._key}'.{seen} {repair}")
        # A title may hold the column's name too, but the rows under it do not have its shape.
        cells = {each: [row for _, row in top] for each, top in tops.items()}
        headers = [(number, row, each) for number, row, each in found if _heads_a_table(cells[each], number - 1)]
        number, header, delimiter = min(headers or found, key=lambda each: (each[0], -len(each[1])))
        if len(header) == 1:  # A lone column shows no delimiter, so take one that would not cut its text.
            fits = (each for each in DELIMITERS if all(len(row) <= 1 for _, row in self._rows(each)))
            delimiter = next(fits, delimiter)
        return number, header, delimiter

    def _is_key(self, name: str) -> bool:
        return name.strip().casefold() == self._key.strip().casefold()

    def _only_column(self, header: list[str]) -> str:
        matches = [index for index, name in enumerate(header) if name.strip() == self._key]
        matches = matches or [index for index, name in enumerate(header) if self._is_key(name)]
        if len(matches) > 1:
            raise TomlmError(f"{self.path} has {len(matches)} columns named '{self._key}'. Rename all but one.")
        return self.columns[matches[0]]

    def _rows(self, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        number = 0
        try:
            for number, row in enumerate(csv.reader(self._checked_lines(), delimiter=delimiter, strict=strict), 1):
                yield number, row
        except csv.Error as error:
            raise TomlmError(f"{self.path}, row {number + 1}: {error}. Check its quotation marks.") from None

    def _checked_lines(self) -> Iterator[str]:
        for number, text in enumerate(self._lines(), 1):
            if text is None:
                raise TomlmError(f"{self.path}, line {number}: it has over {MAX_LINE_CHARACTERS:,} characters.")
            if UNDECODED in text or "\0" in text:
                raise TomlmError(
                    f"{self.path}, line {number}: this is not {self._encoding.removesuffix('-sig').upper()} text. "
                    "Save the file as 'CSV UTF-8', or give `tomlm decide` its encoding, as in --encoding cp1252."
                )
            yield text.removeprefix("\ufeff")


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number after each that repeats an earlier one."""
    taken: dict[str, str] = {}
    repeats = defaultdict[str, Iterator[int]](lambda: itertools.count(2))
    for name in names:
        unique = name
        while unique.casefold() in taken:
            unique = f"{name}_{next(repeats[name.casefold()])}"
        taken[unique.casefold()] = unique
    return list(taken.values())


def carried(cell: str) -> str:
    """Copy a cell of the input to the output. It stays as it is, unless a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def written(value: Cell) -> Cell:
    """Make a cell for a result. Text that a spreadsheet would take for a formula, a date or a number is escaped."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and (
        _FORMULA.match(value) or _NUMBER_OR_DATE.fullmatch(value) or _NAMED_DATE.fullmatch(value)
    ):
        return f"'{value}"
    return value


def csv_bytes(rows: Iterable[Iterable[Cell]], delimiter: str) -> Iterator[bytes]:
    yield codecs.BOM_UTF8  # Without it, Excel assumes the system's code page.
    for row in rows:
        if delimiter == ";":  # Spreadsheets use semicolons where the comma is the decimal mark.
            row = [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerow(row)
        yield text.getvalue().encode(errors="backslashreplace")


def _heads_a_table(rows: list[list[str]], at: int) -> bool:
    """Whether the row at this index fills more cells than any above it, and names the columns of most below it."""
    filled = [[index for index, cell in enumerate(row) if cell.strip()] for row in rows[: at + 1]]
    if len(filled[at]) <= max([1, *map(len, filled[:at])]):
        return False
    below = [row for row in rows[at + 1 :] if _has_text(row)]
    fitting = [row for row in below if len(row) > 1 and not _has_text(row[filled[at][-1] + 1 :])]
    return 2 * len(fitting) > len(below)


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
