"""A job's output file, which is also the record of how far it got. Beside it lies a note of what the job was."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json

FORMAT = 2
_MAX_NOTE_BYTES = 2**20
_KEYS_IN_WORDS = {
    "dtypes": "dtype or quantisation",
    "options": "set of options",
    "chat_format": "--chat-format",
    "chat_template": "chat template",
    "chat_template_flag": "chat template",
    "plan": "model config",
    "names": "--name or set of adapters",
    "command": "command, --text-column or --encoding",
    "defaults": "generation config",
}
_NOT_IN_FORMAT_1 = ("chat_template", "plan", "tokenizer", "defaults")
"""What the first format did not note, so that its jobs resume without it."""


class ChangedJobError(TomlmError):
    """A job cannot resume, since something that its results depend on has changed."""

    def __init__(self, message: str, changed: str) -> None:
        super().__init__(message)
        self.changed = changed


def as_line(record: Mapping[str, Any]) -> bytes:
    return (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


class Journal:
    """Appends each record whole, as one line. A kill can tear only the last, and that one is done again."""

    def __init__(self, path: Path, input_path: Path) -> None:
        self.path = path
        self._note = path.with_name(f"{path.name}.job") if path.name else path
        with self._writing():
            if any(own.exists() and own.samefile(input_path) for own in (path, self._note)):
                raise TomlmError(f"Writing {path} would overwrite the input. Choose another output path.")
            if path.exists() and not path.is_file():
                raise TomlmError(f"{path} is not a regular file, so a job could not resume from it. Name a file.")
            self._file = path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise TomlmError(f"Another job is writing {path}. Wait for it, or choose another output path.") from None

    def close(self) -> None:
        self._file.close()

    def begin(self, identity: Mapping[str, str]) -> None:
        """Note what this job is, or check that the records already here are from the same one."""
        with self._writing():
            if not self.path.stat().st_size:
                with self._note.open("w") as file:
                    json.dump({"format": FORMAT, **identity}, file, indent=2)
                    file.flush()
                    os.fsync(file.fileno())
                return
        repair = "Choose another output path, or delete this one to start again."
        if not self._note.exists():
            raise TomlmError(f"{self.path} exists, and has no {self._note.name} to resume from. {repair}")
        noted = read_json(self._note, _MAX_NOTE_BYTES)
        if noted.get("format") not in (1, FORMAT):
            raise TomlmError(f"{self._note} is in format {noted.get('format')}, and this is format {FORMAT}. {repair}")
        for name, value in identity.items():
            if noted["format"] == 1 and name in _NOT_IN_FORMAT_1 and name not in noted:
                continue
            if noted.get(name) != value:
                changed = _KEYS_IN_WORDS.get(name, name)
                message = f"Cannot resume {self.path}: it was begun with a different {changed}. {repair}"
                raise ChangedJobError(message, changed)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield what earlier runs wrote. Reading to the end also cuts off a torn last line."""
        with self._writing(), self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):
                    self._file.truncate(file.tell() - len(text))
                    return
                try:
                    record = json.loads(text)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict) or type(record.get("line")) is not int:
                    raise TomlmError(f"{self.path}, line {number}: this is not a result. Delete the line to resume.")
                yield record

    def append(self, record: Mapping[str, Any]) -> None:
        data = as_line(record)
        with self._writing():
            while data:
                data = data[self._file.write(data) :]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TomlmError(f"Cannot write {self.path}: {error.strerror}. Put that right, and run again.") from None
