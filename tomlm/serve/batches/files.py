"""Uploaded files, and the files of results that batches leave."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import Field

from tomlm.serve.batches.folder import Entry, Table, now
from tomlm.serve.jobs.replacing import replacing
from tomlm.serve.protocol.bodies import BodyPart
from tomlm.serve.protocol.errors import RequestError

MAX_FILE_BYTES = 200 * 2**20
MAX_STORED_BYTES = 100 * 2**30
MAX_FILES = 10_000
MIN_LIFETIME, MAX_LIFETIME = 3600, 30 * 24 * 3600


class Expiry(BodyPart):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=MIN_LIFETIME, le=MAX_LIFETIME)


class StoredFile(Entry):
    object: Literal["file"] = "file"
    filename: str
    purpose: Literal["batch", "batch_output"]
    bytes: int = 0
    status: Literal["processed"] = "processed"
    expires_at: int | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= now()


class Files(Table[StoredFile]):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, StoredFile, "file")
        for path in folder.glob("*.data"):
            if path.stem not in self:  # A kill came between the bytes and their record.
                path.unlink()

    def content(self, file: StoredFile) -> Path:
        return self.path(file, ".data")

    def add(self, file: StoredFile, chunks: Iterable[bytes], expiry: Expiry | None) -> StoredFile:
        with replacing(self.content(file)) as stored:
            stored.writelines(chunks)
            file.bytes = stored.tell()
        file.expires_at = file.created_at + expiry.seconds if expiry else None
        return self.save(file)

    def remove(self, entry: StoredFile) -> None:
        super().remove(entry)
        self.content(entry).unlink(missing_ok=True)

    def require_room(self, size: int = 0) -> None:
        files = self.oldest_first()
        if len(files) >= MAX_FILES or size + sum(file.bytes for file in files) > MAX_STORED_BYTES:
            message = f"The server keeps at most {MAX_FILES:,} files and {MAX_STORED_BYTES:,} bytes. Delete some files."
            raise RequestError(message, status=413, code="storage_limit_exceeded")
