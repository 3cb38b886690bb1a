"""Read request bodies within limits on size and time, and work on them off the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

import pydantic_core
from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from tomlm.serve.protocol.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 48 * 2**20
"""The limit for a model that takes images. In base64, it holds one of the largest."""
BODY_SECONDS = 60
LARGE_BODY_BYTES = 2**15
MAX_LARGE_BODIES = 2

_Result = TypeVar("_Result")


class Preparation:
    """Reads a JSON body, and runs a function on it in a thread.

    Large bodies take turns, which bounds the memory that they take and keeps threads free for small ones.
    """

    def __init__(self, takes_images: bool = False) -> None:
        self._max_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        self._turns = asyncio.Semaphore(MAX_LARGE_BODIES)

    async def run(self, work: Callable[[Any], _Result], request: Request) -> _Result:
        data = await _read_body(request, self._max_bytes)
        async with self._turns if len(data) > LARGE_BODY_BYTES else contextlib.nullcontext():
            return await run_in_threadpool(lambda: work(_parse_body(data)))


async def chunks_within(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """Yield a body as it arrives, and refuse it as soon as it is known to have more than `limit` bytes."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        _check_size(size, limit)
        yield chunk


@contextlib.asynccontextmanager
async def arriving_within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {seconds} seconds.", status=408) from None


async def _read_body(request: Request, limit: int) -> bytearray:
    data = bytearray()
    async with arriving_within(BODY_SECONDS):
        async for chunk in chunks_within(request, limit):
            data += chunk
    return data


def _parse_body(data: bytearray) -> Any:
    try:
        # Unlike `json`, this parser bounds nesting and refuses half of a surrogate pair.
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"The body is larger than the limit of {limit:,} bytes. Send less.", status=413)
