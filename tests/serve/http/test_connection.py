"""Clients that stall, against uvicorn on loopback. A limit is short only in the test that must reach it."""

import asyncio
import contextlib
import socket

import pytest
import uvicorn

from tests.serve.http.process import PATIENCE_SECONDS
from tomlm.serve.http import connection

GET = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"
START = {"type": "http.response.start", "status": 200}


def converse(app, client):
    """Runs `client(reader, writer, connections)` against a server of `app`."""

    async def run():
        config = uvicorn.Config(app, http=connection.Connection, ws="none", lifespan="off", log_config=None)
        config.load()
        state, loop = uvicorn.Server(config).server_state, asyncio.get_running_loop()
        listening = socket.create_server(("127.0.0.1", 0))
        server = await loop.create_server(lambda: connection.Connection(config, state, {}), sock=listening)
        async with server, asyncio.timeout(PATIENCE_SECONDS):
            reader, writer = await asyncio.open_connection(*listening.getsockname())
            try:
                return await client(reader, writer, state.connections)
            finally:
                writer.close()
                with contextlib.suppress(ConnectionError):
                    await writer.wait_closed()
                await until_empty(state.connections)
                await until_empty(state.tasks)

    return asyncio.run(run())


async def until_empty(collection):
    while collection:
        await asyncio.sleep(0.01)


def test_headers_that_never_end_close_the_connection(monkeypatch):
    async def client(reader, writer, connections):
        with contextlib.suppress(ConnectionResetError):
            writer.write(GET[:-2])
            return await reader.read()

    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.05)
    assert not converse(lambda scope, receive, send: None, client)


def test_a_slow_reply_is_not_cut_and_the_next_headers_are_timed_too(monkeypatch):
    async def app(scope, receive, send):
        monkeypatch.setattr(connection, "HEADER_SECONDS", 0.05)
        for each in served:
            each._expect_headers()
        await asyncio.sleep(0.1)
        await send(START)
        await send({"type": "http.response.body", "body": b"late"})

    async def client(reader, writer, connections):
        nonlocal served
        served = connections
        writer.write(GET + GET[:-2])
        return await reader.read()

    served = ()
    assert b"late" in converse(app, client)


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
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.05)
    converse(app, client)
    assert heard == ["http.disconnect"]
