"""The server's data folder, and the tables of JSON records in it.

tomlm-data.json        the folder's format; a running server holds a lock on it
files/ID.json          a file's record, which is written after its bytes in ID.data
batches/ID.json        a batch's record; until the batch ends, its job's output lies beside it in ID.jsonl
"""

import contextlib
import fcntl
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json
from tomlm.serve.jobs.replacing import PARTIAL, replacing
from tomlm.serve.protocol.errors import RequestError

FORMAT = 1
MARKER = "tomlm-data.json"


@contextlib.contextmanager
def claim_data_folder(folder: Path) -> Iterator[None]:
    """Make the folder or check its format, and keep other servers out of it."""
    marker = folder / MARKER
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not marker.exists() and any((folder / name).exists() for name in ("files", "batches")):
        raise TomlmError(f"{folder} holds a 'files' or 'batches' that tomlm did not make. Choose another --data-dir.")
    with marker.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TomlmError(f"Another server is using {folder}. Choose another --data-dir.") from None
        if not marker.stat().st_size:
            print(json.dumps({"format": FORMAT}), file=file, flush=True)
        if (found := read_json(marker).get("format")) != FORMAT:
            raise TomlmError(
                f"{folder} is in format {found}, and this tomlm reads {FORMAT}. Choose another --data-dir."
            )
        yield


def new_id(prefix: str) -> str:
    """Ids sort in the order in which they were made."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class Entry(BaseModel):
    """A record, which is stored just as the API shows it."""

    id: str = Field(pattern=r"^[\w-]+$")
    created_at: int = Field(default_factory=now)


AnyEntry = TypeVar("AnyEntry", bound=Entry)


class Table(Generic[AnyEntry]):
    """Records by id, in memory and each in a file. A client's id is only ever looked up, and never names a path."""

    def __init__(self, folder: Path, kind: type[AnyEntry], noun: str) -> None:
        self._folder, self._noun = folder, noun
        self._entries: dict[str, AnyEntry] = {}
        folder.mkdir(mode=0o700, exist_ok=True)
        for path in folder.glob("*.json"):
            try:
                entry = kind.model_validate(read_json(path))
            except ValidationError:
                raise TomlmError(f"{path} is not the record of a {noun}. Restore it or delete it.") from None
            self._entries[entry.id] = entry
        for path in folder.glob(f"*{PARTIAL}"):  # A kill leaves these.
            path.unlink()

    def __contains__(self, id: str) -> bool:
        return id in self._entries

    def __getitem__(self, id: str) -> AnyEntry:
        if (entry := self._entries.get(id)) is None:
            raise RequestError(f"There is no {self._noun} {id!r:.80}.", status=404, code="not_found")
        return entry

    def oldest_first(self) -> list[AnyEntry]:
        return sorted(self._entries.copy().values(), key=lambda entry: entry.id)

    def path(self, entry: AnyEntry, suffix: str) -> Path:
        return self._folder / f"{entry.id}{suffix}"

    def save(self, entry: AnyEntry) -> AnyEntry:
        with replacing(self.path(entry, ".json")) as file:
            file.write(entry.model_dump_json(indent=2).encode())
        self._entries[entry.id] = entry
        return entry

    def remove(self, entry: AnyEntry) -> None:
        self.path(entry, ".json").unlink(missing_ok=True)
        self._entries.pop(entry.id, None)


def page(entries: Sequence[Entry], after: str | None, limit: int, newest_first: bool = True) -> dict[str, Any]:
    """One page of a list. `after` need not exist any more, since clients delete entries while they page."""
    ordered = sorted(entries, key=lambda entry: entry.id, reverse=newest_first)
    if after is not None:
        ordered = [entry for entry in ordered if (entry.id < after if newest_first else entry.id > after)]
    shown = ordered[:limit]
    return {
        "object": "list",
        "data": [entry.model_dump() for entry in shown],
        "first_id": shown[0].id if shown else None,
        "last_id": shown[-1].id if shown else None,
        "has_more": len(ordered) > limit,
    }
