"""A client's connection, which ends if the client stalls. uvicorn alone would wait on it for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 75  # Longer than clients and load balancers keep an idle connection, so that they close first.
UNREAD_SECONDS = 60


class Connection(H11Protocol):
    """A reader that has stopped would otherwise keep its reply in memory, and a stream its place in the queue."""

    _header_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Writing is then paused exactly while some bytes are unsent.
        self._expect_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_headers()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._unread_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._header_timer)
        _cancel(self._unread_timer)

    def _expect_headers(self) -> None:
        _cancel(self._header_timer)
        self._header_timer = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def _expect_reading(self, unsent: int) -> None:
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self._abort_if_unread, unsent)

    def _abort_if_unread(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._expect_reading(unsent)
        else:
            self.transport.abort()  # Closing would wait for the bytes to be read.


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
