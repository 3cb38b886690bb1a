"""Run some work over each line of a file, so that every line gets exactly one record, however often the job is cut."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.serve.jobs.journal import Journal
from tomlm.serve.jobs.reader import InputFile, JobInput, Line
from tomlm.serve.protocol.errors import RequestError

Record = dict[str, Any]
"""An output line. Its `line` is the input line's number, and its `error` is None unless that line failed."""

Work = Callable[[Iterator[Line]], Iterator[Record]]
"""A function that yields one record for each line, in any order, and holds a bounded number of lines at once."""


@dataclasses.dataclass
class Tally:
    """How far a job has got."""

    total: int
    results: int = 0
    errors: int = 0
    resumed: int = 0
    """How many of the results and errors are from earlier runs."""

    @property
    def done(self) -> int:
        return self.results + self.errors

    def count(self, record: Record) -> None:
        if record.get("error"):
            self.errors += 1
        else:
            self.results += 1


@dataclasses.dataclass(frozen=True)
class Job:
    """An input file, and the output that answers it."""

    input: JobInput
    journal: Journal

    def run(self, identity: Mapping[str, Any], work: Work, progress: Callable[[Tally], None]) -> Tally:
        """Do the work on each line that has no record yet.

        `identity` names all else that results depend on. A job resumes only if that and the input are unchanged.
        """
        self.journal.begin({name: _digest(value) for name, value in identity.items()} | {"input": self.input.digest})
        tally = Tally(self.input.size)
        for record in self.journal.records():
            tally.count(record)
        tally.resumed = tally.done
        progress(tally)
        for record in work(_unfinished(self.input, (record["line"] for record in self.journal.records()))):
            self.journal.append(record)
            tally.count(record)
            progress(tally)
        return tally

    def in_order(self) -> Iterator[tuple[Line, Record]]:
        """Yield each line of a finished job with its record. Only records that finished early are held."""
        records, ahead = self.journal.records(), {}
        for line in self.input:
            while line.number not in ahead:
                record = next(records)
                ahead[record["line"]] = record
            yield line, ahead.pop(line.number)


@contextlib.contextmanager
def open_job(source: JobInput | Path, output_path: Path) -> Iterator[Job]:
    """Open a job on an input, or on any JSONL file. This checks both paths, so call it before loading a model."""
    source = InputFile(source) if isinstance(source, Path) else source
    with contextlib.closing(Journal(output_path, source.path)) as journal:
        yield Job(source, journal)


def error_of(error: TomlmError) -> dict[str, str]:
    code = error.code if isinstance(error, RequestError) else None
    return {"code": code or "invalid_request", "message": str(error)}


def _unfinished(lines: Iterable[Line], finished: Iterator[int]) -> Iterator[Line]:
    """Yield the lines that have no record. Records are nearly in order, so only those past a gap are held."""
    ahead: set[int] = set()
    for line in lines:
        while line.number not in ahead and (number := next(finished, None)) is not None:
            ahead.add(number)
        if line.number in ahead:
            ahead.remove(line.number)
        else:
            yield line


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
