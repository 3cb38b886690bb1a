"""Clients that stall, against uvicorn on loopback. A limit is short only in the test that must reach it."""

import asyncio
import contextlib

import pytest
import uvicorn

from tests.serve.http.process import PATIENCE_SECONDS
from tomlm.serve.http import deadlines, process

GET = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"
START = {"type": "http.response.start", "status": 200}


def converse(app, client):
    """Runs `client(reader, writer, connections)` against a server of `app`."""

    async def run(listener):
        server = uvicorn.Server(process.configure(app, listener))
        state = server.server_state
        listener.listen()
        serving = asyncio.create_task(server.serve([listener]))
        async with asyncio.timeout(PATIENCE_SECONDS):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            try:
                return await client(reader, writer, state.connections)
            finally:
                writer.close()
                with contextlib.suppress(ConnectionError):
                    await writer.wait_closed()
                await until_empty(state.connections)
                await until_empty(state.tasks)
                server.should_exit = True
                await serving

    with process.claim("127.0.0.1", 0) as listener:
        return asyncio.run(run(listener))


async def until_empty(collection):
    while collection:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("sent", [b"", GET[:-2]], ids=["nothing", "part"])
def test_headers_that_never_end_close_the_connection(monkeypatch, sent):
    async def client(reader, writer, connections):
        with contextlib.suppress(ConnectionResetError):
            writer.write(sent)
            return await reader.read()

    monkeypatch.setattr(deadlines, "HEADER_SECONDS", 0.05)
    assert not converse(None, client)


def test_a_slow_reply_is_not_cut_and_the_next_headers_are_timed_too(monkeypatch):
    async def app(scope, receive, send):
        monkeypatch.setattr(deadlines, "HEADER_SECONDS", 0.05)
        monkeypatch.setattr(deadlines, "UNREAD_SECONDS", 0.05)
        served.append(scope["path"])
        await asyncio.sleep(0.1)
        await send(START)
        await asyncio.sleep(0.1)
        await send({"type": "http.response.body", "body": b"late"})

    async def client(reader, writer, connections):
        writer.write(GET + GET + GET[:-2])  # The second begins under the short deadline that the first leaves.
        return await reader.read()

    served = []
    assert converse(app, client).count(b"late") == len(served) == 2


def test_a_long_reply_arrives_whole_from_behind_a_proxy():
    body = bytes(range(256)) * 1000

    async def app(scope, receive, send):
        await send(START | {"headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    async def client(reader, writer, connections):
        writer.write(GET.replace(b"Host", b"X-Forwarded-For: 127.0.0.2\r\nConnection: close\r\nHost"))
        return await reader.read()

    assert converse(app, client).partition(b"\r\n\r\n")[2] == body


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stops_is_dropped_and_its_request_ends(monkeypatch, stream):
    async def app(scope, receive, send):
        await send(START)
        await send({"type": "http.response.body", "body": bytes(2**25), "more_body": stream})
        while (message := await receive())["type"] != "http.disconnect":
            pass
        heard.append(message["type"])

    async def client(reader, writer, connections):
        writer.write(GET)
        await reader.readline()
        await until_empty(connections)

    heard = []
    monkeypatch.setattr(deadlines, "UNREAD_SECONDS", 0.05)
    converse(app, client)
    assert heard == ["http.disconnect"]
