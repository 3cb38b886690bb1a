"""The checks that every request passes first: its origin, its API key, and the number of open requests."""

import contextlib
import hmac
from collections.abc import Collection, Iterator

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tomlm.serve.http.metrics import Metrics
from tomlm.serve.http.origins import check_origin
from tomlm.serve.http.responses import error_response
from tomlm.serve.protocol.errors import RequestError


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
