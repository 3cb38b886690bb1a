"""A batch as it is asked for, and as it is shown and stored."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tomlm.serve.batches.files import Expiry
from tomlm.serve.batches.folder import Entry
from tomlm.serve.protocol.bodies import Body

Ending = Literal["completed", "failed", "cancelled"]
Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class BatchBody(Body):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    """Batches never expire, however long they take."""
    metadata: Metadata | None = Field(None, max_length=16)
    output_expires_after: Expiry | None = None
    model: None = None  # Each line names its own.


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchFault(BaseModel):
    code: str
    message: str


class BatchFaults(BaseModel):
    """Why a batch failed as a whole."""

    object: Literal["list"] = "list"
    data: list[BatchFault]


class StoredBatch(Entry):
    object: Literal["batch"] = "batch"
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None
    status: Literal["in_progress", "cancelling"] | Ending = "in_progress"
    request_counts: RequestCounts = Field(default_factory=RequestCounts)
    errors: BatchFaults | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelled_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("in_progress", "cancelling")
