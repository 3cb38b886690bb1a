"""Ways to wait for a request from Python: piece by piece, and without blocking an event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from typing import Any

from tomlm.completion import Completion, CompletionDelta
from tomlm.frontend.frontend import Frontend
from tomlm.frontend.request import PreparedRequest


class Stream(Iterator[str]):
    """An iterator over pieces of text. The request starts when the first piece is asked for."""

    def __init__(self, deltas: Generator[CompletionDelta, None, None]) -> None:
        self._deltas = deltas
        self.completion: Completion | None = None
        """The whole result, once the stream has run to its end."""

    def __next__(self) -> str:
        for delta in self._deltas:
            self.completion = delta.completion
            if delta.text:
                return delta.text
        raise StopIteration

    def close(self) -> None:
        """Cancel the request."""
        self._deltas.close()


class AsyncStream(AsyncIterator[str]):
    """A `Stream` for `async for`. Cancelling the task that reads it cancels the request."""

    def __init__(self, frontend: Frontend, prepare: Callable[[], PreparedRequest]) -> None:
        self._deltas = _deltas(frontend, prepare)
        self.completion: Completion | None = None
        """The whole result, once the stream has run to its end."""

    async def __anext__(self) -> str:
        async for delta in self._deltas:
            self.completion = delta.completion
            if delta.text:
                return delta.text
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the request."""
        await self._deltas.aclose()


async def complete(frontend: Frontend, requests: Sequence[PreparedRequest]) -> list[Completion]:
    """`Frontend.complete`, as a coroutine."""
    with frontend.running(requests) as started:
        # One at a time, so that no failure is left unread for asyncio to complain of.
        results = [await asyncio.wrap_future(running.future) for running in started]
    return [completion for samples in results for completion in samples]


async def _deltas(frontend: Frontend, prepare: Callable[[], PreparedRequest]) -> AsyncGenerator[CompletionDelta, None]:
    loop, reader = asyncio.get_running_loop(), asyncio.current_task()
    assert reader is not None
    arrived: asyncio.Queue[CompletionDelta] = asyncio.Queue()
    prepared = await asyncio.to_thread(prepare)
    running = frontend.submit(prepared, lambda delta: loop.call_soon_threadsafe(arrived.put_nowait, delta))

    def cancel_with(task: asyncio.Task[Any]) -> None:
        """The reader may be cancelled between two pieces, while it waits for something else."""
        if task.cancelled():
            running.cancel()

    reader.add_done_callback(cancel_with)
    try:
        while True:
            delta = await arrived.get()
            yield delta
            if delta.completion is not None:
                break
        await asyncio.wrap_future(running.future)
    finally:
        reader.remove_done_callback(cancel_with)
        running.cancel()
