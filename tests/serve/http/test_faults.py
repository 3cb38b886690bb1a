import asyncio
import json

import httpx2
import pytest
from fastapi.testclient import TestClient

from tests.serve.protocol.scripted import scripted
from tomlm.runtime.request import Token
from tomlm.serve.http.app import create_app


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_fault_of_the_engine_fails_one_request_and_is_only_logged(caplog, stream, status):
    service = scripted("ab")
    client = TestClient(create_app(service, api_key=None, max_requests=1))
    service.frontend.engine.error = RuntimeError("secret")
    response = client.post("/v1/completions", json={"prompt": "a", "stream": stream})
    body = json.loads(response.text.removeprefix("data: ").removesuffix("\n\ndata: [DONE]\n\n"))
    assert (response.status_code, body["error"]["type"]) == (status, "server_error")
    assert "secret" not in response.text
    assert "secret" in caplog.text

    service.frontend.engine.error = None
    assert client.post("/v1/completions", json={"prompt": "a"}).json()["choices"][0]["text"] == "ab"


def test_a_body_that_stalls_gets_a_408_and_gives_up_its_place(monkeypatch):
    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    async def statuses():
        transport = httpx2.ASGITransport(create_app(scripted("a"), api_key=None, max_requests=1))
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as client:
            with monkeypatch.context() as patch:
                patch.setattr("tomlm.serve.http.request_bodies.BODY_SECONDS", 0.01)
                stalled = await client.post("/v1/completions", content=stalling())
            assert "did not arrive" in stalled.json()["error"]["message"]
            return stalled.status_code, (await client.post("/v1/completions", json={"prompt": "a"})).status_code

    assert asyncio.run(statuses()) == (408, 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_log_prob_that_is_not_a_number_is_still_json(monkeypatch, stream):
    monkeypatch.setattr("tests.serve.protocol.scripted.Token", lambda id, _: Token(id, float("nan")))
    client = TestClient(create_app(scripted(""), api_key=None, max_requests=1))
    response = client.post("/v1/completions", json={"prompt": "a", "logprobs": 0, "stream": stream})
    assert '"token_logprobs":[null]' in response.text
