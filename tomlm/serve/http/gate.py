"""What every request passes first: its origin, the API key, the length of the queue, and the size of its body."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from typing import Any, TypeVar

import pydantic_core
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tomlm.serve.http.metrics import Metrics
from tomlm.serve.http.origins import check_origin
from tomlm.serve.http.responses import error_response
from tomlm.serve.protocol.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 48 * 2**20
"""The limit for a model that takes images. In base64, it holds one of the largest."""
BODY_SECONDS = 60
LARGE_BODY_BYTES = 2**15
MAX_LARGE_BODIES = 2

_Result = TypeVar("_Result")


class Gate:
    """Admits or refuses each request. It is ASGI middleware, so that a stream keeps its place to its last byte."""

    def __init__(
        self, app: ASGIApp, *, api_key: str | None, origins: Collection[str], max_requests: int, metrics: Metrics
    ) -> None:
        self._app, self._api_key, self._origins, self._max_requests = app, api_key, origins, max_requests
        self._open = 0
        metrics.open_requests.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def noting_reply(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            headers = Headers(scope=scope)
            check_origin(headers, self._origins)
            if scope["path"] != "/health":
                self._check_key(headers)
            with self._place() if scope["method"] == "POST" else contextlib.nullcontext():
                await self._app(scope, receive, noting_reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_replied:  # uvicorn can only drop the connection.
                raise
            await error_response(error, scope["path"])(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in offered):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise RequestError(message, status=401, code="invalid_api_key")

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self._open >= self._max_requests:
            message = f"The server already has its limit of {self._max_requests} open requests. Try again shortly."
            raise RequestError(message, status=429, code="queue_full")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1


class Preparation:
    """Works on bodies off the event loop. Large ones take turns, which bounds their memory and lets small ones by."""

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
