"""OpenAI's batch format: a request on each input line, and its result on an output line as soon as it finishes."""

import array
import json
import logging
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.serve.jobs.reader import Line
from tomlm.serve.jobs.runner import Record, error_of

logger = logging.getLogger(__name__)

Answer = Callable[[str, dict[str, Any]], Future[dict[str, Any]]]
"""A function that starts on a URL and a request body, and promises the response body."""

REQUEST_KEY = "body"
"""A file whose lines lack this is not a file of requests."""
_KEYS = ("custom_id", "method", "url", "body")


def window_for(manifest: Manifest) -> int:
    """How many requests to keep in flight. With a second batch waiting, the engine never has to run short."""
    return 2 * max(bucket.sequences for bucket in manifest.buckets)


def answer_lines(lines: Iterator[Line], answer: Answer, window: int) -> Iterator[Record]:
    """Yield each line's record as it finishes, with up to `window` requests in flight."""
    running: dict[Future[dict[str, Any]], Line] = {}
    finished: queue.SimpleQueue[Future[dict[str, Any]]] = queue.SimpleQueue()

    def next_record() -> Record:
        future = finished.get()
        line = running.pop(future)
        try:
            return _record(line, future.result())
        except TomlmError as error:  # Any other fault stops the job, so that the line is tried again on resuming.
            return _record(line, error)

    try:
        for line in lines:
            try:
                future = answer(*_read_request(line))
            except TomlmError as error:
                yield _record(line, error)
                continue
            running[future] = line
            future.add_done_callback(finished.put)
            while len(running) >= window or not finished.empty():
                yield next_record()
        while running:
            yield next_record()
    finally:
        for future in running:
            future.cancel()


def _read_request(line: Line) -> tuple[str, dict[str, Any]]:
    if isinstance(line.value, TomlmError):
        raise line.value
    for key in line.value:
        if key not in _KEYS:
            repair = did_you_mean(key, _KEYS) or f" A line has {', '.join(_KEYS)}."
            raise TomlmError(f"The key {key!r:.80} is not part of a batch request.{repair}")
    if line.value.get("method", "POST") != "POST":
        raise TomlmError('The method must be "POST".')
    url, body = line.value.get("url"), line.value.get("body")
    if not isinstance(url, str) or not isinstance(body, dict):
        raise TomlmError('The line needs a "url", such as "/v1/chat/completions", and the request as its "body".')
    return url, body


def warn_of_repeated_ids(lines: Iterable[Line]) -> None:
    if repeats := describe_repeated_ids(lines):
        logger.warning('%s Match results by "line".', repeats)


def describe_repeated_ids(lines: Iterable[Line]) -> str | None:
    """Say which two lines first share a custom_id. Only a hash of each id is held, which is 8 bytes a line."""
    hashes = np.frombuffer(array.array("q", (hash(id) for _, id in _custom_ids(lines))), np.int64)
    hashes.sort()
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    if not repeats.size:
        return None
    sharing = ((number, id) for number, id in _custom_ids(lines) if hash(id) == repeats[0])
    (first, id), (second, _) = next(sharing), next(sharing)
    return f"Lines {first} and {second} have the same custom_id, {id:.80} (repeats in all: {repeats.size})."


def _custom_ids(lines: Iterable[Line]) -> Iterator[tuple[int, str]]:
    return ((line.number, json.dumps(id)) for line in lines if (id := line.get("custom_id")) is not None)


def _record(line: Line, outcome: dict[str, Any] | TomlmError) -> Record:
    record = {"id": f"batch_req_{line.number}", "custom_id": line.get("custom_id"), "line": line.number}
    if isinstance(outcome, TomlmError):
        return record | {"response": None, "error": error_of(outcome)}
    return record | {"response": {"status_code": 200, "request_id": record["id"], "body": outcome}, "error": None}
