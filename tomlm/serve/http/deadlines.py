"""End the connection of a client that stalls. uvicorn has no setting for that, and would wait for ever."""

import asyncio
import contextlib
import socket
import weakref
from collections.abc import Iterator
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER_SECONDS = 75  # Longer than clients and load balancers keep an idle connection, so that they close first.
UNREAD_SECONDS = 60
PIECE_BYTES = 2**16


class Deadline:
    """When one connection will be shut down."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float) -> None:
        self.clear()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _expire(self) -> None:
        with contextlib.suppress(OSError):  # It has ended already.
            self._connection.shutdown(socket.SHUT_RDWR)


class ListeningSocket(socket.socket):
    """Gives each connection that it accepts a deadline for its first request's headers."""

    def __init__(self, family: int, kind: int, protocol: int) -> None:
        super().__init__(family, kind, protocol)
        self.deadlines = weakref.WeakValueDictionary[tuple[object, object], Deadline]()
        """By the addresses of client and server. Only its timer or its request keeps a deadline here."""

    def accept(self) -> tuple[socket.socket, Any]:
        connection, client = super().accept()
        deadline = self.deadlines[client[:2], connection.getsockname()[:2]] = Deadline(connection)
        deadline.set(HEADER_SECONDS)
        return connection, client


def with_deadlines(app: ASGIApp, listener: ListeningSocket) -> ASGIApp:
    """ASGI middleware under which a connection has a deadline whenever the server waits for its client."""

    async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
        deadline = listener.deadlines.get((scope["client"], scope["server"]))
        if deadline is None:  # The connection has just ended.
            return
        deadline.clear()

        async def timed_send(message: Message) -> None:
            for piece in _in_pieces(message):
                deadline.set(UNREAD_SECONDS)
                await send(piece)  # It waits while the client is behind.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                deadline.set(HEADER_SECONDS)
            else:
                deadline.clear()

        await app(scope, receive, timed_send)

    return timed_app


def _in_pieces(message: Message) -> Iterator[Message]:
    """Cut up a long body, so that a client that reads slowly can be told from one that has stopped."""
    body = message.get("body", b"")
    if len(body) <= PIECE_BYTES:
        yield message
        return
    for start in range(0, len(body), PIECE_BYTES):
        yield {**message, "body": body[start : start + PIECE_BYTES], "more_body": True}
    yield {**message, "body": b""}
