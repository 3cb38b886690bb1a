import json

import pytest
from fastapi.testclient import TestClient

from tests.protocol.scripted import scripted
from tomlm.server.app import create_app


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_fault_of_the_engine_fails_one_request_and_is_only_logged(caplog, stream, status):
    service = scripted("ab")
    client = TestClient(create_app(service, api_key=None, max_requests=1))
    service.model.engine.error = RuntimeError("secret")
    response = client.post("/v1/completions", json={"prompt": "a", "stream": stream})
    body = json.loads(response.text.removeprefix("data: ").removesuffix("\n\ndata: [DONE]\n\n"))
    assert (response.status_code, body["error"]["type"]) == (status, "server_error")
    assert "secret" not in response.text
    assert "secret" in caplog.text

    service.model.engine.error = None
    assert client.post("/v1/completions", json={"prompt": "a"}).json()["choices"][0]["text"] == "ab"
