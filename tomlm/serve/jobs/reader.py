"""Read a JSONL file a line at a time, in any encoding and with any line ends. A bad line spoils only itself."""

import abc
import codecs
import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tomlm.core.errors import TomlmError
from tomlm.core.files import refuse_placeholder

MAX_LINE_CHARACTERS = 16 * 2**20
MAX_NESTING = 128
LINES_SAMPLED = 1000
"""A file with no usable line among this many is taken to be the wrong file."""

# No decoder yields a lone surrogate, so one can stand for bytes that could not be decoded.
UNDECODED = "\udcff"
codecs.register_error("tomlm.mark", lambda error: (UNDECODED, error.end))
# Files that were joined keep their byte-order marks, and DOS tools add an end-of-file mark.
_PADDING = " \t\n\f\v\xa0\ufeff\x1a"


@dataclasses.dataclass(frozen=True)
class Line:
    """One line of the input: its object, or why it has none."""

    number: int
    value: dict[str, Any] | TomlmError
    cells: dict[str, str] | None = None
    """A spreadsheet's row, by column."""

    def get(self, key: str) -> Any:
        return None if isinstance(self.value, TomlmError) else self.value.get(key)

    def text(self, key: str) -> str | TomlmError:
        """The string under this key, or the reason why the line has none."""
        if isinstance(self.value, TomlmError):
            return self.value
        text = self.value.get(key)
        return text if isinstance(text, str) else TomlmError(f'The line has no string under "{key}". Add one.')


class JobInput(abc.ABC):
    """A text file that can be iterated over any number of times, and that must not change meanwhile."""

    size: int
    """How many lines it yields."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with self._reading():
            if path.exists() and not path.is_file():
                raise TomlmError(f"{path} is not a regular file, so a job could not resume from it. Save it to one.")
            self._stamp, self.digest = _stamp(path), _digest(path)
            with path.open("rb") as file:
                start = file.read(64)
        refuse_placeholder(path, start)
        is_marked = start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._encoding = encoding if encoding and not is_marked else json.detect_encoding(start)

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Line]: ...

    def _lines(self) -> Iterator[str | None]:
        """Yield each line, or None for one that is too long to hold."""
        with self._reading(), self.path.open(encoding=self._encoding, errors="tomlm.mark") as file:
            for text in _bounded_lines(file):
                self._require_unchanged()
                yield text
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if (stamp := _stamp(self.path)) == self._stamp:
            return
        if _digest(self.path) != self.digest:
            raise TomlmError(
                f"{self.path} changed while the job was reading it. "
                "Put it back and run again to resume, or choose another output path."
            )
        self._stamp = stamp

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TomlmError(
                f"Cannot read {self.path}: {error.strerror}. Check the path and its permissions."
            ) from None
        except (LookupError, UnicodeError):
            raise TomlmError(f"Cannot read {self.path} as '{self._encoding}'. Name an encoding like cp1252.") from None


class InputFile(JobInput):
    """A JSONL file. It is refused as a whole if its lines are not objects, or if none of them has `key`."""

    def __init__(self, path: Path, key: str | None = None, max_lines: int | None = None) -> None:
        super().__init__(path)
        self.size = sum(1 for _ in itertools.islice(self._texts(), max_lines and max_lines + 1))
        if not self.size:
            raise TomlmError(f"{path} has only blank lines. Write one JSON object on each line.")
        if max_lines and self.size > max_lines:
            raise TomlmError(f"{path} has more than the limit of {max_lines:,} lines. Split it.")
        _, first = next(self._texts())
        if first in ("[", "{", "[{"):
            raise TomlmError(f"{path} is JSON spread over many lines, not JSONL. Write one JSON object on each line.")
        self._refuse_wrong_kind(key)

    def __iter__(self) -> Iterator[Line]:
        return itertools.starmap(_line, self._texts())

    def _texts(self) -> Iterator[tuple[int, str | None]]:
        for number, padded in enumerate(self._lines(), 1):
            if (text := padded and padded.strip(_PADDING)) != "":
                yield number, text

    def _refuse_wrong_kind(self, key: str | None) -> None:
        fault = None
        for number, text in itertools.islice(self._texts(), LINES_SAMPLED):
            if text == "null":  # Exporters write this for a missing object, so it says nothing of the file's kind.
                continue
            value = _line(number, text).value
            if isinstance(value, TomlmError):
                fault = fault or f"is not JSONL, which has one JSON object on each line. Line {number}: {value}"
            elif key is None or key in value:
                return
            else:
                fault = fault or f'has no "{key}" on its lines. Line {number} has the keys {list(value)!r:.200}.'
        if fault:
            raise TomlmError(f"{self.path} {fault} Check that it is the right file for this job.")


def _line(number: int, text: str | None) -> Line:
    try:
        return Line(number, _parse(text))
    except TomlmError as error:
        return Line(number, error)


def _stamp(path: Path) -> tuple[int, ...]:
    """Numbers that every write changes."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _bounded_lines(file: TextIO) -> Iterator[str | None]:
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        if len(text) <= MAX_LINE_CHARACTERS or text.endswith("\n"):
            yield text
            continue
        while text and not text.endswith("\n"):
            text = file.readline(MAX_LINE_CHARACTERS)
        yield None


def _parse(text: str | None) -> dict[str, Any]:
    if text is None:
        raise TomlmError(f"The line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Shorten it.")
    if UNDECODED in text:
        raise TomlmError("The line holds bytes that are not text in the file's encoding. Save the file as UTF-8.")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except json.JSONDecodeError as error:
        raise TomlmError(f"The line is not JSON: {error.msg} at column {error.colno}. Correct it.") from None
    except UnicodeEncodeError:
        raise TomlmError("The line escapes half of a surrogate pair, which is not a character. Remove it.") from None
    except ValueError:
        raise TomlmError("The line holds NaN, or a number that is too large. Use a finite number or null.") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise TomlmError(f"The line must be a JSON object ({{...}}), not {text[:40]}.")
    if _depth(value) > MAX_NESTING:
        raise _too_deep()
    return value


def _depth(value: dict[str, Any]) -> int:
    level: list[Any] = [value]
    depth = 0
    while level:
        members = (member for node in level for member in (node.values() if isinstance(node, dict) else node))
        level = [member for member in members if isinstance(member, dict | list)]
        depth += 1
    return depth


def _too_deep() -> TomlmError:
    return TomlmError(f"The line is nested more than {MAX_NESTING} deep. Flatten it.")
