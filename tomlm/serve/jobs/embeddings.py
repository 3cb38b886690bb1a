"""A text on each input line, and its vector on an output line, in the same order."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from tomlm.core.errors import TomlmError
from tomlm.frontend.pooling import PoolingFrontend, PoolResult
from tomlm.frontend.pooling_inputs import InputTooLongError
from tomlm.options.pooling import EmbedOptions
from tomlm.serve.jobs.reader import Line
from tomlm.serve.jobs.runner import Record, error_of

LINES_IN_FLIGHT = 1024


def embed_lines(lines: Iterator[Line], embedder: PoolingFrontend, options: EmbedOptions) -> Iterator[Record]:
    running: deque[tuple[Line, Future[PoolResult]]] = deque()
    try:
        for line in lines:
            running.append((line, _start(line, embedder, options)))
            while running and (len(running) >= LINES_IN_FLIGHT or running[0][1].done()):
                yield _record(*running.popleft())
        while running:
            yield _record(*running.popleft())
    finally:
        for _, future in running:
            future.cancel()


def _start(line: Line, embedder: PoolingFrontend, options: EmbedOptions) -> Future[PoolResult]:
    """Start to embed a line. A line that is refused gets a future that has failed, and so keeps its place."""
    refused = Future[PoolResult]()
    if isinstance(text := line.text("text"), TomlmError):
        refused.set_exception(text)
    else:
        try:
            return embedder.embed([text], options)
        except InputTooLongError as error:
            too_long = f"The text is longer than the model's {error.limit:,} tokens. Split it, or add --crop-prompt."
            refused.set_exception(TomlmError(too_long))
        except TomlmError as error:
            refused.set_exception(error)
    return refused


def _record(line: Line, future: Future[PoolResult]) -> Record:
    record = {"id": line.get("id"), "line": line.number}
    try:
        return record | {"embedding": future.result().values[0].tolist(), "error": None}
    except TomlmError as error:  # Any other fault stops the job, so that the line is tried again on resuming.
        return record | {"embedding": None, "error": error_of(error)}
