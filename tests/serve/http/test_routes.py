"""The small routes, errors that clients act on, origins and the log, over a scripted model."""

import json
import logging
import re

import pydantic
import pytest
from anthropic.types import ErrorResponse
from fastapi.testclient import TestClient
from openai.types.responses import ResponseStreamEvent

from tests.serve.protocol.scripted import scripted
from tests.support_text import BOS, frontend_over, write_tokenizer
from tomlm.core.errors import TomlmError
from tomlm.serve.http.app import create_app
from tomlm.serve.http.origins import parse_origin
from tomlm.serve.protocol import Service
from tomlm.text.assets import TextAssets

HELLO = [{"role": "user", "content": "Hi"}]
LONG = [{"role": "user", "content": "a" * 5000}]
PAGE = "http://localhost:3000"


def client_of(service=None, **settings):
    return TestClient(create_app(service or scripted("Hello"), **{"api_key": None, "max_requests": 1} | settings))


def named_events(response):
    found = re.findall(r"event: (.*)\ndata: (.*)\n\n", response.text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in found) == response.text
    assert all(json.loads(data)["type"] == name for name, data in found)
    return [json.loads(data) for _, data in found]


def test_tokenize_takes_both_spellings_with_their_own_defaults(tmp_path):
    assets = TextAssets.read(write_tokenizer(tmp_path, add_bos=True))
    client = client_of(Service(frontend_over(scripted().frontend.engine, assets)))

    def tokenize(**body):
        return client.post("/tokenize", json=body).json()

    ids = list("aé".encode())
    assert tokenize(prompt="aé")["tokens"] == tokenize(content="aé", add_special=True)["tokens"] == [BOS, *ids]
    assert tokenize(content="aé")["tokens"] == tokenize(prompt="aé", add_special_tokens=False)["tokens"] == ids
    assert tokenize(prompt="a", return_token_strs=True) == {
        "tokens": [BOS, 97],
        "token_strs": ["<s>", "a"],
        "count": 2,
        "max_model_len": 4096,
    }
    pieces = tokenize(content="aé", with_pieces=True)["tokens"]
    assert pieces == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]
    assert client.post("/detokenize", json={"tokens": [BOS, *ids]}).json() == {"prompt": "<s>aé", "content": "<s>aé"}


def test_a_chat_is_tokenized_and_counted_even_past_the_context():
    client = client_of()
    tokens = client.post("/tokenize", json={"messages": LONG}).json()["tokens"]
    text = client.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == f"<|im_start|>user\n{'a' * 5000}<|im_end|>\n<|im_start|>assistant\n"
    assert client.post("/v1/messages/count_tokens", json={"messages": LONG}).json() == {"input_tokens": len(tokens)}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {}, "exactly one"),
        ("/tokenize", {"prompt": "a", "content": "a"}, "exactly one"),
        ("/tokenize", {"prompt": "a", "tools": []}, "tools needs messages"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/detokenize", {"tokens": [10**6]}, "no token 1000000"),
        ("/detokenize", {"tokens": [-1]}, "tokens.0"),
    ],
)
def test_bad_requests_for_tokens_are_refused(path, body, named):
    response = client_of().post(path, json=body)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


def test_an_unknown_route_lists_the_real_ones():
    client = client_of()
    response = client.post("/chat/completions")
    listed = re.findall(r"(GET|POST|DELETE) (/[^,.]+)", response.json()["error"]["message"].partition(":")[2])
    assert response.status_code == 404
    assert {("POST", "/v1/chat/completions"), ("POST", "/v1/messages"), ("GET", "/v1/models/{name}")} < set(listed)
    assert not any("There is no route" in client.request(method, path).text for method, path in listed)


@pytest.mark.parametrize(
    ("path", "body", "param", "repair"),
    [
        ("/v1/completions", {"prompt": "a" * 4090}, "prompt", "Shorten prompt, or lower max_tokens to 6."),
        ("/v1/chat/completions", {"messages": LONG, "max_tokens": 5}, "messages", "Shorten messages."),
        (
            "/v1/chat/completions",
            {"messages": HELLO, "max_completion_tokens": 5000},
            "messages",
            "max_completion_tokens",
        ),
        ("/v1/responses", {"input": LONG, "stream": True}, "input", "Shorten input."),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 5000}, "input", "lower max_output_tokens"),
    ],
)
def test_a_prompt_past_the_context_is_refused_in_the_requests_own_words(path, body, param, repair):
    response = client_of().post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert repair in error["message"]
    assert "max_new_tokens" not in error["message"]


def test_every_error_of_the_messages_api_has_anthropics_shape():
    service = Service(scripted("Hello").frontend, name="scripted")
    client, body, key = client_of(service, api_key="key"), {"messages": HELLO, "max_tokens": 9}, {"x-api-key": "key"}

    def error(path="/v1/messages", client=client, headers=key, **fields):
        response = client.post(path, json=body | fields, headers=headers)
        return response.status_code, ErrorResponse.model_validate(response.json(), strict=True).error.type

    assert client.post("/v1/messages?beta=true", json=body, headers=key).is_success
    assert error(headers={"x-api-key": "wrong"}) == error(headers={}) == (401, "authentication_error")
    assert error(headers=key | {"Origin": PAGE}) == (403, "permission_error")
    assert error(model="other") == error("/v1/messages/batches") == (404, "not_found_error")
    assert error(messages=[]) == error("/v1/messages/count_tokens", messages=[]) == (400, "invalid_request_error")
    assert error(client=client_of(max_requests=0)) == (429, "rate_limit_error")
    too_long = client.post("/v1/messages", json=body | {"messages": LONG}, headers=key).json()
    assert re.match(r"prompt is too long: \d+ tokens > 4096 maximum", too_long["error"]["message"])

    service.frontend.engine.error = RuntimeError("secret")
    assert error() == (500, "api_error")
    stream = client.post("/v1/messages", json=body | {"stream": True}, headers=key)
    assert ErrorResponse.model_validate(named_events(stream)[-1], strict=True).error.type == "api_error"
    assert "secret" not in stream.text


def test_a_fault_ends_a_stream_of_responses_with_a_failed_one():
    service = scripted("Hello")
    service.frontend.engine.error = RuntimeError("secret")
    stream = client_of(service).post("/v1/responses", json={"input": "Hi", "stream": True})
    *_, error, failed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(named_events(stream))
    assert (error.code, failed.type, failed.response.status) == ("server_error", "response.failed", "failed")
    assert "secret" not in stream.text


@pytest.mark.parametrize("origins", [(), ("http://localhost:3001",)])
@pytest.mark.parametrize("origin", [PAGE, "null", "http://testserver"])
def test_a_form_post_from_another_origin_starts_no_work(origins, origin):
    service = scripted("Hello")
    client, headers = client_of(service, origins=origins), {"Origin": origin, "Content-Type": "text/plain"}
    response = client.post("/v1/completions", content='{"prompt": "a"}', headers=headers)
    assert (response.status_code, service.frontend.engine.request) == (403, None)
    assert "--allow-origin" in response.json()["error"]["message"]
    preflight = client.options("/v1/completions", headers=headers | {"Access-Control-Request-Method": "POST"})
    assert "access-control-allow-origin" not in {*response.headers, *preflight.headers}


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_an_allowed_page_passes_preflight_without_the_key_and_can_read_errors(allowed):
    client, origin = client_of(api_key="key", origins=[allowed]), {"Origin": PAGE}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    responses = [
        client.options("/v1/completions", headers=origin | asked),
        client.post("/v1/completions", json={"prompt": "a"}, headers=origin),
        client.post("/v1/completions", json={"prompt": "a"}, headers=origin | {"Authorization": "Bearer key"}),
    ]
    assert [response.status_code for response in responses] == [200, 401, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {allowed}


def test_a_page_that_a_proxy_serves_beside_the_api_needs_no_flag():
    headers = {"Origin": PAGE, "Sec-Fetch-Site": "same-origin"}
    assert client_of().post("/v1/completions", json={"prompt": "a"}, headers=headers).is_success


def test_an_origin_is_spelt_as_a_browser_would():
    given = ["HTTP://LocalHost:3000/", "https://app.test:443", "http://[::1]:80", "app://obsidian.md", "*"]
    assert list(map(parse_origin, given)) == [PAGE, "https://app.test", "http://[::1]", "app://obsidian.md", "*"]
    for text in ("localhost:3000", "null", "", f"{PAGE}/chat", "https://*.app.test", "http://a:port", "http://["):
        with pytest.raises(TomlmError, match="--allow-origin takes"):
            parse_origin(text)


def test_each_request_logs_one_line_with_no_prompt_or_key(caplog):
    client = client_of(api_key="secret")
    client.headers["x-api-key"] = "secret"
    with caplog.at_level(logging.INFO, "tomlm.serve"):
        client.post("/v1/completions?secret", json={"prompt": "secret", "stream": True})
        client.post("/v1/completions", json={"prompt": "a", "secret": 1})
        client.get("/a%0Ab%1B")
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("tomlm")]
    assert [re.sub(r"^\S+ | [\d.]+s\b", "", line) for line in lines] == [
        "testclient POST /v1/completions 200 prompt=6 cached=0 generated=6",
        "testclient POST /v1/completions 400",
        r"testclient GET /a\nb\x1b 404",
    ]


def test_a_chats_prompt_ids_come_once_if_asked_for():
    service, body = scripted("Hello"), {"messages": HELLO, "return_token_ids": True}
    reply = client_of(service).post("/v1/chat/completions", json=body).json()
    stream = client_of(service).post("/v1/chat/completions", json=body | {"stream": True}).text
    first = json.loads(stream.partition("\n")[0].removeprefix("data: "))
    assert reply["prompt_token_ids"] == first["prompt_token_ids"] == list(service.frontend.engine.request.prompt_ids)
    assert stream.count("prompt_token_ids") == 1
