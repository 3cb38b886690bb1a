import asyncio
import collections
import contextlib
import json
import random

import aiohttp
import pytest

from tests.serve.http.process import KEY, Server
from tests.support_text import tiny_text_checkpoint

CLIENTS, REQUESTS, ROUNDS = 64, 2000, 4
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
WORDS = ["the", "café", "is", "open", "late"]  # Few, since new ones would be filling the tokenizer's cache.
JUNK = [-1, 2**70, 1e308, "", "\0", "(", [], [[]], [-1], {}, {"a": None}, [{"role": 1}], True]


def valid_request(chance):
    text = " ".join(chance.choices(WORDS, k=chance.randint(1, 16)))
    shared = {"max_tokens": chance.randint(1, 24), "n": chance.choice([1, 1, 2]), "stream": chance.random() < 0.5}
    chat = shared | {"messages": [{"role": "user", "content": text}]}
    return chance.choice(
        [
            ("completions", shared | {"prompt": text, "stop": "a", "top_p": 0.9, "frequency_penalty": 0.5}),
            ("completions", shared | {"prompt": [text, text[::-1]], "echo": True, "logprobs": 2}),
            ("chat/completions", chat | {"logprobs": True, "seed": 1}),
            ("chat/completions", chat | {"tools": [TOOL], "tool_choice": "required"}),
            (
                "chat/completions",
                chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            ),
            ("decide", {"schema": SCHEMA, "context": text}),
        ]
    )


def malformed(body, chance):
    if chance.random() < 0.3:
        return json.dumps(body)[: chance.randint(0, 20)]
    field = chance.choice(["n", "schema", "messages", "logit_bias", "response_format", "no_such_field"])
    valid = [{}, []] if field == "logit_bias" else [{}]  # llama.cpp's clients send biases as a list.
    return json.dumps(body | {field: chance.choice([junk for junk in JUNK if junk not in valid])})


async def send(session, number):
    chance = random.Random(number)
    path, body = valid_request(chance)
    if number % 10 == 0:
        async with session.post(path, data=malformed(body, chance)) as response:
            return "malformed", response.status, "error" in await response.json()
    if number % 10 == 1:
        endless = {"prompt": [97] * chance.randint(1, 300), "max_tokens": 1500, "ignore_eos": True, "n": 2}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(chance.uniform(0.01, 0.8)),
                session.post("completions", json=endless | {"stream": chance.random() < 0.5}) as response,
            ):
                await response.read()
                return "outstayed", response.status, False
        return "left", None, False
    async with session.post(path, json=body) as response:
        return "valid", response.status, b'{"error":' in await response.read()


async def run_round(url, numbers):
    remaining = iter(numbers)
    async with aiohttp.ClientSession(f"{url}/v1/", headers={"Authorization": f"Bearer {KEY}"}) as session:

        async def client():
            return [await send(session, number) for number in remaining]

        return [outcome for sent in await asyncio.gather(*(client() for _ in range(CLIENTS))) for outcome in sent]


@pytest.mark.full
def test_mixed_load_leaves_no_error_no_page_and_no_growth():
    checkpoint = tiny_text_checkpoint(max_position_embeddings=2048)
    with contextlib.closing(Server(checkpoint, "--kv-memory=2MiB", "--max-step-tokens=64")) as server:
        outcomes, megabytes = collections.Counter(), []
        for first in range(0, REQUESTS, REQUESTS // ROUNDS):
            outcomes.update(asyncio.run(run_round(server.url, range(first, first + REQUESTS // ROUNDS))))
            metrics = server.wait_until_idle()
            megabytes.append(metrics["process_resident_memory_bytes"] / 2**20)
        print(outcomes, megabytes, metrics["tomlm_preemptions_total"])
        assert outcomes == {("valid", 200, False): 1600, ("malformed", 400, True): 200, ("left", None, False): 200}
        assert not [name for name in metrics if name.startswith("tomlm_responses_total") and name.split()[-1] >= "500"]

        assert "Compiling jit" not in server.log.partition("Serving tiny at")[2]
        assert "Traceback" not in server.log
        assert megabytes[-1] < 1.02 * megabytes[0]
