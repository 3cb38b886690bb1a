"""The life of a batch on the disk: created, perhaps cancelled, and ended with files of results and of errors."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.serve.batches.files import Files, StoredFile
from tomlm.serve.batches.folder import Table, new_id, now
from tomlm.serve.batches.records import BatchBody, BatchFault, BatchFaults, Ending, RequestCounts, StoredBatch
from tomlm.serve.jobs.batch import REQUEST_KEY, describe_repeated_ids
from tomlm.serve.jobs.journal import Journal, as_line
from tomlm.serve.jobs.reader import InputFile
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.service import BATCHABLE

MAX_REQUESTS = 50_000
MAX_UNFINISHED = 1_000
MAX_REMEMBERED = 10_000


class BatchStore:
    """The server's files and batches. Any thread may call it.

    Every change is on the disk before a client can see it, except for the counts of a running batch.
    """

    def __init__(self, folder: Path) -> None:
        self.files = Files(folder / "files")
        self.batches = Table(folder / "batches", StoredBatch, "batch")
        self.lock = threading.RLock()
        self._validating = threading.Lock()
        for batch in self.batches.oldest_first():
            if batch.has_ended:
                self._remove_journal(batch)
            elif self.journal_path(batch).exists():
                with contextlib.suppress(TomlmError), self._journal(batch) as journal:  # Running it reports that.
                    batch.request_counts = _count(batch, journal)

    def unfinished(self) -> list[StoredBatch]:
        return [batch for batch in self.batches.oldest_first() if not batch.has_ended]

    def input_path(self, batch: StoredBatch) -> Path:
        return self.files.content(self.files[batch.input_file_id])

    def journal_path(self, batch: StoredBatch) -> Path:
        return self.batches.path(batch, ".jsonl")

    def live_files(self) -> Files:
        """The files, less those that have expired."""
        with self.lock:
            in_use = {batch.input_file_id for batch in self.unfinished()}
            for file in self.files.oldest_first():
                if file.has_expired and file.id not in in_use:
                    self.files.remove(file)
        return self.files

    def delete_file(self, id: str) -> None:
        with self.lock:
            if readers := [batch.id for batch in self.unfinished() if batch.input_file_id == id]:
                raise RequestError(f"The batch {readers[0]} is reading this file. Wait for it, or cancel it.")
            self.files.remove(self.files[id])

    def create(self, raw_body: Any) -> StoredBatch:
        """Check the input as a whole, and queue the batch. One whose input is unfit is created as failed."""
        body = BatchBody.parse(raw_body)
        if body.endpoint not in BATCHABLE:
            raise RequestError(f"A batch's endpoint must be one of: {', '.join(BATCHABLE)}.", param="endpoint")
        file = self.live_files()[body.input_file_id]
        self.files.require_room()
        batch = StoredBatch(id=new_id("batch_"), **body.model_dump(exclude={"model"}))
        try:
            with self._validating:  # One at a time, which bounds the memory that this takes.
                batch.request_counts.total, batch.in_progress_at = self._count_requests(file), now()
        except TomlmError as error:
            message = str(error).replace(str(self.files.content(file)), file.filename)
            batch.status, batch.failed_at = "failed", now()
            batch.errors = BatchFaults(data=[BatchFault(code="invalid_file", message=message)])
        with self.lock:
            self.files[file.id]  # This raises a 404 if the file was deleted meanwhile.
            if len(self.unfinished()) >= MAX_UNFINISHED:
                message = f"The server already has its limit of {MAX_UNFINISHED:,} unfinished batches. Try again later."
                raise RequestError(message, status=429, code="queue_full")
            for old in [each for each in self.batches.oldest_first() if each.has_ended][:-MAX_REMEMBERED]:
                self.batches.remove(old)
            return self.batches.save(batch)

    def begin_cancelling(self, id: str) -> StoredBatch:
        with self.lock:
            batch = self.batches[id]
            if batch.status in ("completed", "failed"):
                raise RequestError(f"The batch has {batch.status}, so it cannot be cancelled.")
            if batch.status != "in_progress":
                return batch
            return self.batches.save(batch.model_copy(update={"status": "cancelling", "cancelling_at": now()}))

    def end(self, id: str, fault: BatchFault | None = None) -> None:
        """Publish the records that a batch has. After a kill this is done again, and gives the same files."""
        batch = self.batches[id]
        with self._journal(batch) as journal:
            changes: dict[str, Any] = {"request_counts": _count(batch, journal)}
            for kind, has_error in (("output", False), ("error", True)):
                records = (record for record in journal.records() if bool(record["error"]) == has_error)
                changes[f"{kind}_file_id"] = self._publish(batch, kind, map(as_line, records))
        with self.lock:
            batch = self.batches[id]
            ending: Ending = "cancelled" if batch.status == "cancelling" else "failed" if fault else "completed"
            changes |= {"status": ending, f"{ending}_at": now(), "errors": fault and BatchFaults(data=[fault])}
            self.batches.save(batch.model_copy(update=changes))
        self._remove_journal(batch)

    def _count_requests(self, file: StoredFile) -> int:
        lines = InputFile(self.files.content(file), REQUEST_KEY, MAX_REQUESTS)
        if repeats := describe_repeated_ids(lines):
            raise TomlmError(f"{repeats} Give each line its own.")
        return lines.size

    def _publish(self, batch: StoredBatch, kind: str, lines: Iterator[bytes]) -> str | None:
        if (first := next(lines, None)) is None:
            return None
        id = f"file-{batch.id.removeprefix('batch_')}-{kind}"
        file = StoredFile(id=id, filename=f"{batch.id}_{kind}.jsonl", purpose="batch_output")
        return self.files.add(file, itertools.chain([first], lines), batch.output_expires_after).id

    def _journal(self, batch: StoredBatch) -> contextlib.closing[Journal]:
        return contextlib.closing(Journal(self.journal_path(batch), self.batches.path(batch, ".json")))

    def _remove_journal(self, batch: StoredBatch) -> None:
        for suffix in (".jsonl", ".jsonl.job"):
            self.batches.path(batch, suffix).unlink(missing_ok=True)


def _count(batch: StoredBatch, journal: Journal) -> RequestCounts:
    failures = [bool(record["error"]) for record in journal.records()]
    return RequestCounts(total=batch.request_counts.total, completed=failures.count(False), failed=sum(failures))
