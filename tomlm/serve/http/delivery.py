"""Carry a running request's output from the engine's thread to its client, and cancel it if the client leaves."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterator

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tomlm.serve.http.access_log import note_usage
from tomlm.serve.http.metrics import Metrics
from tomlm.serve.http.responses import event, json_response, logged_refusal
from tomlm.serve.protocol.exchange import Exchange
from tomlm.serve.protocol.service import AnyExchange

_MAX_ENTRIES_ON_THE_LOOP = 512
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Doorbell:
    """Sets events from another thread. Waking the loop is a system call, so one serves all the requests of a step."""

    def __init__(self) -> None:
        self._rung = collections.deque[asyncio.Event]()
        self._waking = False

    def ringer(self, news: asyncio.Event) -> Callable[[], None]:
        loop = asyncio.get_running_loop()

        def ring() -> None:
            self._rung.append(news)
            if not self._waking:
                self._waking = True
                with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                    loop.call_soon_threadsafe(self._answer)

        return ring

    def _answer(self) -> None:
        self._waking = False
        while self._rung:
            self._rung.popleft().set()


class ClientWatch:
    """Waits for news, or for the client to leave: nothing else would tell a handler that has not yet replied."""

    def __init__(self) -> None:
        self.news = asyncio.Event()
        self._left = False

    @contextlib.contextmanager
    def over(self, receive: Receive) -> Iterator[None]:
        task = asyncio.create_task(self._listen(receive))
        try:
            yield
        finally:
            task.cancel()

    async def wait(self) -> None:
        await self.news.wait()
        self.news.clear()
        if self._left:
            raise ClientDisconnect

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self.news.set()


class Delivery(Response):
    """The response to a request to generate. It also runs the request, so that one `finally` covers every ending."""

    def __init__(self, exchange: AnyExchange, doorbell: Doorbell, metrics: Metrics) -> None:
        super().__init__()
        self._exchange, self._doorbell, self._metrics = exchange, doorbell, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, watch = self._exchange, ClientWatch()
        exchange.start(self._doorbell.ringer(watch.news))
        try:
            with watch.over(receive):
                if exchange.stream:
                    await self._stream(watch, send)
                else:
                    await watch.wait()
                    # The log-probs of long prompts take seconds to write, which would stall every other client.
                    response = await asyncio.to_thread(lambda: json_response(exchange.response()))
                    await response(scope, receive, send)
        finally:
            exchange.cancel()
            self._metrics.observe(exchange.completions.values())
            note_usage(scope, exchange.usage() if exchange.finished else None)

    async def _events(self) -> bytes:
        """Write what has arrived. A step's few tokens take less time than a thread would take to wake."""

        def write() -> bytes:
            return b"".join(map(event, self._exchange.chunks()))

        is_slow = isinstance(self._exchange, Exchange) and self._exchange.backlog > _MAX_ENTRIES_ON_THE_LOOP
        return await asyncio.to_thread(write) if is_slow else write()

    async def _stream(self, watch: ClientWatch, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            await watch.wait()
            try:
                events = await self._events()
            except Exception as error:
                events = b"".join(map(event, self._exchange.failure(logged_refusal(error))))
                break
            if self._exchange.finished:
                break
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
        if isinstance(self._exchange, Exchange):  # The other APIs end with an event of their own.
            events += b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": events})
