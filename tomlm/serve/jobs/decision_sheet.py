"""A finished job of decisions as a CSV file: the input's columns, then each field's value and margin."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tomlm.core.errors import TomlmError
from tomlm.decide.fields import label
from tomlm.serve.jobs.reader import Line
from tomlm.serve.jobs.replacing import replacing
from tomlm.serve.jobs.runner import Job, Record
from tomlm.serve.jobs.spreadsheet import Cell, CsvInput, carried, csv_bytes, distinct, written


def records_path(sheet: Path, input_path: Path) -> Path:
    """Where the job keeps its records, from which it resumes, and from which the sheet is written at its end."""
    records = sheet.with_name(f"{sheet.name}.jsonl")
    if sheet.exists() and input_path.exists() and sheet.samefile(input_path):
        raise TomlmError(f"Writing {sheet} would overwrite the input. Choose another output path.")
    if sheet.exists() and not (records.exists() and records.stat().st_size):
        raise TomlmError(f"{sheet} exists, and has no {records.name} to resume from. Choose another output path.")
    return records


def write_sheet(path: Path, job: Job, fields: Sequence[str], key: str, may_abstain: bool) -> None:
    source = job.input
    header = columns = ["id", key]
    delimiter = ","
    if isinstance(source, CsvInput):
        header, columns, delimiter = source.header, source.columns, ";" if source.delimiter == ";" else ","
    added = [name for field in fields for name in (field, f"{field}_margin")]
    if may_abstain:
        added.append("abstained")
    header = [*header, *distinct([*columns, *added, "error"])[len(columns) :]]
    first_row: list[Cell] = [carried(name) for name in header]
    rows = itertools.chain([first_row], _rows(job, columns, fields, may_abstain))
    chunks = csv_bytes(rows, "\t" if path.suffix.lower() == ".tsv" else delimiter)
    if not path.exists():
        with replacing(path) as file:
            file.writelines(chunks)
        return
    expected = hashlib.sha256()
    for chunk in chunks:
        expected.update(chunk)
    with path.open("rb") as existing:
        if hashlib.file_digest(existing, "sha256").digest() != expected.digest():
            raise TomlmError(f"{path} differs from the results, and may hold your edits. Move it away, and run again.")


def _rows(job: Job, columns: Sequence[str], fields: Sequence[str], may_abstain: bool) -> Iterator[list[Cell]]:
    for line, record in job.in_order():
        row = [_input_cell(line, name) for name in columns]
        for field in fields:
            row += [None, None] if record["error"] else _decided_cells(record, field)
        if may_abstain:
            row.append(written(", ".join(record.get("abstained", ()))))
        yield [*row, record["error"] and written(record["error"]["message"])]


def _input_cell(line: Line, column: str) -> Cell:
    if line.cells is not None:
        return carried(line.cells[column])
    value = line.get(column)
    return written(json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value)


def _decided_cells(record: Record, field: str) -> list[Cell]:
    value = record["value"][field]
    shown = ", ".join(map(label, value)) if isinstance(value, list) else value
    return [written(shown), round(record["fields"][field]["margin"], 4)]
