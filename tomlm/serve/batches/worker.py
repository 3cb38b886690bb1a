"""Runs a server's batches on the job runner, oldest first, as background work."""

import collections
import functools
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, Self

from tomlm.serve.batches.records import BatchFault, StoredBatch
from tomlm.serve.batches.store import BatchStore
from tomlm.serve.jobs.batch import answer_lines, window_for
from tomlm.serve.jobs.journal import ChangedJobError
from tomlm.serve.jobs.runner import Tally, open_job
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.service import Service

logger = logging.getLogger(__name__)

ATTEMPTS = 3
RETRY_SECONDS = 10


class BatchWorker:
    """A thread that works while this is entered. Leaving it stops the running batch, which resumes at the next start.

    `identity` names all that results depend on.
    """

    def __init__(self, store: BatchStore, service: Service, identity: Mapping[str, Any]) -> None:
        self.store, self._service, self._identity = store, service, identity
        self._changed = threading.Condition(store.lock)
        self._claimed: set[str] = set()
        """The batches that some thread is running or ending."""
        self._in_flight: dict[Future[Json], str] = {}
        """Each request that has not finished, with its batch's id."""
        self._setbacks = collections.Counter[str]()
        """How often each batch could not be ended. Such a one goes last, so that it blocks no other."""
        self._is_stopping = False
        self._thread = threading.Thread(target=self._work, name="tomlm-batches", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        for response in self._in_flight.copy():
            response.cancel()
        self._thread.join()

    def create(self, body: Any) -> StoredBatch:
        batch = self.store.create(body)
        with self._changed:
            self._changed.notify()
        return batch

    def cancel(self, id: str) -> StoredBatch:
        with self._changed:
            batch = self.store.begin_cancelling(id)
            is_queued = not batch.has_ended and id not in self._claimed
            if is_queued:
                self._claimed.add(id)
        for response, owner in self._in_flight.copy().items():
            if owner == id:
                response.cancel()
        if is_queued:  # It should not have to wait for its turn in order to end.
            try:
                self.store.end(id)
            finally:
                self._release(id)
        return batch

    def _work(self) -> None:
        while batch := self._claim_next():
            try:
                fault = self._run_with_retries(batch)
                if not self._is_stopping:
                    self.store.end(batch.id, fault)
            except Exception:
                logger.exception("The results of %s could not be stored. It will be tried again.", batch.id)
                self._setbacks[batch.id] += 1
                self._pause()
            self._release(batch.id)

    def _claim_next(self) -> StoredBatch | None:
        with self._changed:
            while not self._is_stopping:
                for batch in sorted(self.store.unfinished(), key=lambda batch: self._setbacks[batch.id]):
                    if batch.id not in self._claimed:
                        self._claimed.add(batch.id)
                        return batch
                self._changed.wait()
        return None

    def _release(self, id: str) -> None:
        with self._changed:
            self._claimed.remove(id)
            self._changed.notify()

    def _run_with_retries(self, batch: StoredBatch) -> BatchFault | None:
        """Return why the batch cannot be finished, or None if it is finished or is no longer wanted."""
        for _ in range(ATTEMPTS):
            try:
                self._run(batch)
                return None
            except ChangedJobError as error:
                message = f"The server was restarted with a different {error.changed}. Send the other requests again."
                return BatchFault(code="model_changed", message=message)
            except Exception:
                if not self._is_wanted(batch):
                    return None
                logger.exception("%s was interrupted by a fault.", batch.id)
                self._pause()
        return BatchFault(code="server_error", message="The batch failed inside the server. The log has the cause.")

    def _run(self, batch: StoredBatch) -> None:
        def require_wanted() -> None:
            if not self._is_wanted(batch):
                raise CancelledError

        def answer(url: str, body: Json) -> Future[Json]:
            if url != batch.endpoint:
                raise RequestError(f"The line's url must be the batch's endpoint, {batch.endpoint}.")
            response = self._service.answer(url, body, is_background=True)
            self._in_flight[response] = batch.id
            response.add_done_callback(self._in_flight.pop)
            if not self._is_wanted(batch):  # This comes last, so that no cancellation can miss the request.
                response.cancel()
            return response

        def note(tally: Tally) -> None:
            batch.request_counts.completed, batch.request_counts.failed = tally.results, tally.errors
            require_wanted()

        require_wanted()
        window = window_for(self._service.frontend.manifest)
        with open_job(self.store.input_path(batch), self.store.journal_path(batch)) as job:
            job.run(self._identity, functools.partial(answer_lines, answer=answer, window=window), note)

    def _is_wanted(self, batch: StoredBatch) -> bool:
        return not self._is_stopping and self.store.batches[batch.id].status != "cancelling"

    def _pause(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopping, RETRY_SECONDS)
