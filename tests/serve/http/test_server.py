"""One process serves all of these, since starting it is most of their cost. The last test ends it."""

import contextlib
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx2
import numpy as np
import openai
import pydantic
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import tomlm
from tests.serve.http.process import KEY, Server, wait_for
from tests.support_text import EOS, open_frontend, tiny_text_checkpoint
from tomlm.cli import app
from tomlm.serve.http.request_bodies import MAX_BODY_BYTES
from tomlm.serve.protocol.bodies import MAX_SAMPLES, MAX_SCHEMA_BYTES
from tomlm.tools.bench.results import BenchRun

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # What the client says of /v1/completions.

CONTEXT, MAX_REQUESTS, MAX_SEQUENCES = 8192, 8, 4
SIZES = {"max_sequences": MAX_SEQUENCES, "max_step_tokens": 16, "kv_memory": "64MiB", "dtype": "float32"}
GREEDY = {"model": "tiny", "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
# A tiny model never tires of white space or of calling again, so these tests lean it towards the end.
BRIEF = {"logit_bias": {str(EOS): 100}}


class Trip(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    by_train: bool


@pytest.fixture(scope="module")
def checkpoint():
    return tiny_text_checkpoint(max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    folder, width = tmp_path_factory.mktemp("adapter"), json.loads((checkpoint / "config.json").read_text())
    draw, module = np.random.default_rng(0).standard_normal, "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {"A": (2, width["intermediate_size"]), "B": (width["hidden_size"], 2)}
    factors = {f"{module}.lora_{name}.weight": draw(shape, np.float32) for name, shape in shapes.items()}
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(checkpoint, adapter):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    flags.append("--allow-origin=HTTP://localhost:3000/")
    server = Server(checkpoint, *flags, f"--adapter=tuned={adapter}", f"--max-requests={MAX_REQUESTS}")
    with contextlib.closing(server):
        yield server


@pytest.fixture(scope="module")
def model(checkpoint, adapter):
    with open_frontend(checkpoint, **SIZES) as frontend:
        frontend.adapter(adapter)  # Its programs are then the server's, and come from the compilation cache.
        yield tomlm.Model(frontend)


def refusal(response, status):
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def test_models_and_adapters_are_served_by_name(server, model, adapter):
    assert [entry.id for entry in server.client.models.list()] == ["tiny", "tuned"]
    assert server.client.models.retrieve("tuned").parent == "tiny"
    scores = {}
    for name, folder in {"tiny": None, "tuned": adapter}.items():
        reply = server.client.completions.create(model=name, prompt="Hello", temperature=0, max_tokens=4, logprobs=0)
        (expected,) = model.generate("Hello", temperature=0, max_new_tokens=4, logprobs=True, adapter=folder)
        scores[name] = reply.choices[0].logprobs.token_logprobs
        assert (reply.model, reply.choices[0].text) == (name, expected.text)
        assert scores[name] == pytest.approx(expected.token_logprobs, abs=1e-5)
    assert scores["tiny"] != pytest.approx(scores["tuned"], abs=1e-3)
    with pytest.raises(openai.NotFoundError, match="Use one of: 'tiny', 'tuned'"):
        server.client.completions.create(model=str(adapter), prompt="Hello")


@pytest.mark.parametrize("prompts", [["ab", "cde"], [[97, 98], [99, 100, 101]]])
def test_lists_of_prompts_whole_and_streamed(server, model, prompts):
    request = GREEDY | {"prompt": prompts, "n": 2, "max_tokens": 6}
    expected = model.generate(prompts, temperature=0, n=2, max_new_tokens=6)
    reply, texts = server.client.completions.create(**request), [""] * 4
    for chunk in server.client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in reply.choices] == [completion.text for completion in expected]
    assert reply.usage.prompt_tokens == 5
    assert reply.usage.completion_tokens == sum(len(completion.token_ids) for completion in expected)


@pytest.mark.parametrize("length", [3, 150])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_on_a_cold_and_a_warm_cache(server, model, length, max_tokens):
    ids = [65 + (index + max_tokens) % 26 for index in range(length)]
    (expected,) = model.generate([ids], temperature=0, max_new_tokens=max_tokens, logprobs=True)
    for _ in range(2):
        reply = server.client.completions.create(**GREEDY, prompt=ids, echo=True, logprobs=1, max_tokens=max_tokens)
        choice, scores = reply.choices[0], reply.choices[0].logprobs
        assert choice.text == bytes(ids).decode() + expected.text
        assert scores.tokens[:length] == list(bytes(ids).decode())
        assert scores.text_offset == list(range(length + max_tokens))
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected.prompt_logprobs + expected.token_logprobs, abs=1e-5)
        _, *scored = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        for token, logprob, top in scored:
            assert top[token] == pytest.approx(logprob, abs=1e-6)


def test_offsets_count_characters(server):
    reply = server.client.completions.create(**GREEDY, prompt="é<s>b", echo=True, logprobs=0, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert scores.tokens == ["bytes:\\xc3", "bytes:\\xa9", "<s>", "b"]
    assert scores.text_offset == [0, 1, 1, 4]


def test_chat_with_samples_and_logprobs(server, model):
    request = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 7, "logprobs": True, "top_logprobs": 2}
    expected = model.generate([HELLO], n=2, seed=7, max_new_tokens=8, logprobs=True, keep_special_tokens=True)
    with server.client.chat.completions.stream(**request, max_tokens=8) as stream:
        streamed = list(stream) and stream.current_completion_snapshot
    for reply in (server.client.chat.completions.create(**request, max_completion_tokens=8), streamed):
        for choice, completion in zip(reply.choices, expected, strict=True):
            assert (choice.message.content, choice.finish_reason) == (completion.text, completion.finish_reason)
            tokens = choice.logprobs.content
            assert [token.logprob for token in tokens] == pytest.approx(completion.token_logprobs, abs=1e-5)
            assert {len(token.top_logprobs) for token in tokens} == {2}


@pytest.mark.parametrize(
    ("path", "body"), [("chat/completions", {"messages": HELLO}), ("completions", {"prompt": "a"})]
)
def test_usage_has_a_chunk_of_its_own_only_if_asked(server, path, body):
    def chunks(**fields):
        response = server.http.post(f"/v1/{path}", json=body | fields | {"max_tokens": 3, "ignore_eos": True})
        *events, done = response.text.removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    *earlier, finish, usage = chunks(stream=True, stream_options={"include_usage": True})
    assert [chunk["choices"][0]["finish_reason"] for chunk in (*earlier, finish)] == [None] * len(earlier) + ["length"]
    assert (finish["usage"], usage["choices"], usage["usage"]["completion_tokens"]) == (None, [], 3)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks(stream=True))


def test_response_format(server):
    reply = server.client.chat.completions.parse(**GREEDY, messages=HELLO, response_format=Trip)
    assert isinstance(reply.choices[0].message.parsed, Trip)


def test_a_tool_loop_of_two_turns(server, model):
    tools = [openai.pydantic_function_tool(Trip)]
    with server.client.chat.completions.stream(
        **GREEDY, **BRIEF, messages=HELLO, tools=tools, tool_choice="required"
    ) as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Trip)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    second = server.client.chat.completions.create(
        **GREEDY, messages=[*HELLO, first.message, result], tools=tools, max_tokens=5, logprobs=True, top_logprobs=1
    )
    function = {"name": "Trip", "arguments": json.loads(call.function.arguments)}
    history = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}, result]
    expected = model.chat(history, tools=tools, temperature=0, max_new_tokens=1, logprobs=True)
    assert second.usage.prompt_tokens == len(expected.prompt_ids)
    assert second.usage.prompt_tokens_details.cached_tokens > 0
    likeliest = second.choices[0].logprobs.content[0].top_logprobs[0]
    assert likeliest.logprob == pytest.approx(expected.token_logprobs[0], abs=1e-5)


def test_the_three_chat_apis_say_the_same_and_go_on_from_the_cache(server):
    text = "Tell me of rivers. " * 8
    messages = [{"role": "user", "content": text}]
    chat = server.client.chat.completions.create(**GREEDY, messages=messages, max_tokens=6)
    response = server.client.responses.create(**GREEDY, input=text, max_output_tokens=6)
    message = server.http.post("/v1/messages", json=GREEDY | {"messages": messages, "max_tokens": 6}).json()
    assert chat.choices[0].message.content == response.output_text == message["content"][0]["text"]
    assert message["usage"]["cache_read_input_tokens"] == response.usage.input_tokens_details.cached_tokens > 0
    assert message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"] == chat.usage.prompt_tokens
    assert server.client.responses.retrieve(response.id) == response


def test_the_command_allows_its_origins_and_logs_each_request(server):
    def post(origin):
        return server.http.post("/tokenize", json={"prompt": "a"}, headers={"Origin": origin}).status_code

    assert (post("http://localhost:3000"), post("http://localhost:3001")) == (200, 403)
    wait_for(lambda: re.search(r"POST /tokenize 403 \S+ origin=http://localhost:3001\n", server.log))


def test_decide(server, model):
    body = {"model": "tiny", "schema": Trip.model_json_schema(), "context": "To Rome.", "instructions": "Plan."}
    reply = server.client.post("/decide", body=body, cast_to=object)
    expected = model.decide(body["schema"], "To Rome.", instructions="Plan.").to_dict()
    assert reply["value"] == expected["value"]
    assert reply["fields"]["city"]["probabilities"] == pytest.approx(expected["fields"]["city"]["probabilities"], 1e-4)
    unsure = server.client.post("/decide", body=body | {"debias": True, "min_margin": 1}, cast_to=object)
    debiased = model.decide(body["schema"], "To Rome.", instructions="Plan.", debias=True).fields["city"]
    assert (unsure["value"]["city"], "city" in unsure["abstained"]) == (None, True)
    assert unsure["fields"]["city"]["probabilities"] == pytest.approx(debiased.probabilities, 1e-3)
    assert "'adapter' is not supported" in refusal(server.http.post("/v1/decide", json=body | {"adapter": "."}), 400)
    assert refusal(server.http.post("/v1/decide", json=body | {"schema": {"type": "string"}}), 400)
    too_long = server.http.post("/v1/decide", json=body | {"context": "a" * CONTEXT}).json()["error"]
    assert (too_long["code"], too_long["param"]) == ("context_length_exceeded", "context")


def test_the_key_guards_everything_but_health(server):
    with httpx2.Client(base_url=server.url, trust_env=False) as keyless:
        assert keyless.get("/health").json() == {"status": "ok"}
        for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": b"Bearer \xe9"}):
            for path in ("/v1/models", "/metrics", "/nowhere"):
                assert "API key" in refusal(keyless.get(path, headers=headers), 401)
            assert "API key" in refusal(keyless.post("/v1/completions", json={"prompt": "a"}, headers=headers), 401)


def test_bad_requests_and_limits_are_refused_in_openais_shape(server):
    def post(status, content=None, **fields):
        return refusal(server.http.post("/v1/completions", content=content or json.dumps(fields)), status)

    big_schema = {"type": "json_schema", "json_schema": {"schema": {"description": "a" * MAX_SCHEMA_BYTES}}}
    assert "limit" in post(413, prompt="a" * MAX_BODY_BYTES)
    assert "limit" in post(413, content=iter([b" " * MAX_BODY_BYTES, b"{}"]))
    assert "limit" in post(400, prompt="a", response_format=big_schema)
    assert str(MAX_SAMPLES) in post(400, prompt="a", n=MAX_SAMPLES + 1)
    assert str(MAX_SAMPLES) in post(400, prompt=["a", "b"], n=MAX_SAMPLES)
    assert "context" in post(400, prompt="a", max_tokens=CONTEXT, stream=True)
    assert "256" in post(400, prompt=[[1], [256]], stream=True)
    assert "empty" in post(400, prompt=[])
    assert "'suffix' is not supported" in post(400, prompt="a", suffix="b")
    assert "JSON object" in post(400, content="null")
    for content in ("{", "[" * 10_000, '{"prompt": "\\ud800"}', '{"prompt": "a", "top_p": NaN}', b"\xff"):
        assert "not valid JSON" in post(400, content=content)
    assert "POST /v1/completions" in refusal(server.http.get("/v1/completions"), 405)
    assert refusal(server.http.post("/v1/moderations"), 404)


def test_a_full_queue_answers_429_and_recovers(server):
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_REQUESTS):
            stack.enter_context(server.post_and_leave("/v1/completions", {"prompt": "a"}, missing=1))
        wait_for(lambda: server.metrics()["tomlm_open_requests"] == MAX_REQUESTS)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**GREEDY, prompt="a")
        assert server.http.get("/health").is_success
    assert server.wait_until_idle()["tomlm_responses_total /v1/completions 429"] == 1
    assert server.client.completions.create(**GREEDY, prompt="a").choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_disconnect_frees_its_request(server, phase, stream):
    def endless(prompt, n, name):
        body = {"prompt": prompt, "n": n, "max_tokens": CONTEXT - len(prompt), "ignore_eos": True, "stream": stream}
        return server.post_and_leave("/v1/completions", body | {"model": name})

    def grown(name):
        return server.metrics()[f"tomlm_{name}"] - before[f"tomlm_{name}"]

    before = server.wait_until_idle()
    if phase == "queued":
        with contextlib.ExitStack() as others:  # One request with as many samples would have to share its rows.
            for _ in range(MAX_SEQUENCES):
                others.enter_context(endless("a", 1, "tiny"))
            wait_for(lambda: grown("running") == MAX_SEQUENCES)
            with endless("b", 2, "tuned"):
                wait_for(lambda: grown("waiting"))
            wait_for(lambda: not grown("waiting"))
            assert grown("running") == MAX_SEQUENCES
    else:
        # Left to run, even this prompt's two samples would together generate more than a context.
        with endless(f"{stream:d}" * (CONTEXT // 3) if phase == "prefill" else "a", 2, "tuned"):
            wait_for(lambda: grown("pages_used" if phase == "prefill" else "generated_tokens_total"))
    server.wait_until_idle()
    assert grown("generated_tokens_total") < CONTEXT


def test_a_disconnect_frees_a_decision_that_is_being_scored(server):
    body = {"schema": Trip.model_json_schema(), "context": "Far away. " * 700}
    before = server.wait_until_idle()
    with server.post_and_leave("/v1/decide", body):
        wait_for(lambda: server.metrics()["tomlm_pages_used"])
    steps = server.wait_until_idle()["tomlm_steps_total"] - before["tomlm_steps_total"]
    assert steps < len(body["context"]) / SIZES["max_step_tokens"]


def test_a_failing_request_leaves_its_neighbours_alone(server):
    def complete(prompt):
        return server.http.post("/v1/completions", json=GREEDY | {"prompt": prompt, "max_tokens": 20})

    alone = complete("a").json()["choices"]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(complete, ["a", [[97], [256]]] * 3))
    assert [reply.json().get("choices", reply.status_code) for reply in replies] == [alone, 400] * 3
    assert server.wait_until_idle()["tomlm_time_to_first_token_seconds_count"] >= 4


def test_bench_measures_a_url(server, tmp_path):
    arguments = ["bench", server.url, "--preset=10/5", "--concurrency=2", "--vocab-size=256"]
    assert CliRunner().invoke(app, [*arguments, f"--api-key={KEY}", f"--output={tmp_path}/run.json"]).exit_code == 0
    run = BenchRun.read(tmp_path / "run.json")
    assert (run.model, run.points[0].requests) == ("tiny", 20)
    keyless = CliRunner().invoke(app, arguments)
    assert (keyless.exit_code, "401" in keyless.stderr) == (2, True)


def test_nothing_was_compiled_after_the_server_was_ready(server):
    server.client.chat.completions.create(model="tuned", messages=HELLO, n=3, top_p=0.5, max_tokens=4)
    before, _, after = server.log.partition("Serving tiny at")
    assert "Compiling jit" in before
    assert "Compiling jit" not in after
    assert "Traceback" not in after


def test_sigterm_drains(server):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    request = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    # The request's last byte is held back, so that it is surely open when the signal has been heard.
    with server.post_and_leave("/v1/completions", request, missing=1) as connection:
        wait_for(lambda: server.metrics()["tomlm_open_requests"] == 1)
        server.process.send_signal(signal.SIGTERM)
        wait_for(refuses_connections)
        connection.sendall(b" ")
        with connection.makefile("rb") as response:
            assert json.loads(response.read().partition(b"\r\n\r\n")[2])["usage"]["completion_tokens"] == 200
    assert server.process.wait(60) == 0
