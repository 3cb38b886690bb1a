"""A batch job on several hosts. The first holds the files, and hands each group of requests to the others."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.loading.hosts import from_first_host
from tomlm.runtime.engine import Engine
from tomlm.serve.jobs.batch import Answer, answer_lines, read_request
from tomlm.serve.jobs.reader import Line
from tomlm.serve.jobs.runner import Record
from tomlm.serve.protocol.service import DECIDE

Response = concurrent.futures.Future[dict[str, Any]]


def lead(lines: Iterator[Line], answer: Answer, engine: Engine, window: int) -> Iterator[Record]:
    """The first host's part: hand out the lines a window at a time, and yield their records."""
    while group := list(itertools.islice(lines, window)):
        requests = []
        for line in group:
            with contextlib.suppress(TomlmError):  # `answer_lines` meets it again, and records it.
                requests.append(read_request(line))
        responses = _start(_hand_out(requests, engine), answer, engine)
        yield from answer_lines(iter(group), _in_turn(responses), window)
    _hand_out(None, engine)


def follow(answer: Answer, engine: Engine) -> None:
    """Every other host's part: run what the first hands out, until that is nothing."""
    while (requests := _hand_out(None, engine)) is not None:
        concurrent.futures.wait(_start(requests, answer, engine))


def _in_turn(responses: list[Response]) -> Answer:
    """Answer each request with the next of these responses, which have been started already."""
    remaining = iter(responses)
    return lambda url, body: next(remaining)


def _hand_out(requests: Any, engine: Engine) -> Any:
    engine.wait_until_idle()  # Or one host might start this collective before a last step's, and another after.
    return from_first_host(requests)


def _start(requests: list[tuple[str, dict[str, Any]]], answer: Answer, engine: Engine) -> list[Response]:
    def start(url: str, body: dict[str, Any]) -> Response:
        try:
            if url == DECIDE:
                raise TomlmError("Decisions cannot run on several hosts. Run this line on one.")
            return answer(url, body)
        except TomlmError as error:
            refused = Response()
            refused.set_exception(error)
            return refused

    with engine.together():
        return [start(*request) for request in requests]
