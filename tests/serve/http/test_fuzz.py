"""Seeded mutations of good requests, on every route of a real server. Each gets a result or a 4xx, within bounds."""

import collections
import contextlib
import copy
import json
import os
import random
import re
from pathlib import Path

import pytest

from tests.serve.http.process import Server
from tests.support_text import tiny_text_checkpoint
from tomlm.serve.protocol.bodies import BodyPart

CASES = int(os.environ.get("FUZZ_CASES", "3000"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
MAX_SECONDS, MAX_GROWTH_BYTES = 60, 2**29

SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}, "b": {"enum": ["x", "y"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": true}'}}
USER = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
HISTORY = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "1"}]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
]
TURNS = [
    USER,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": True}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
]
MESSAGE = {"messages": TURNS, "system": "s", "tools": [{"name": "f", "input_schema": SCHEMA}]}
DECISION = {
    "examples": [["t", {"a": True, "b": "x"}]],
    "constraints": [{"type": "implies", "when": {"a": True}, "then": {"b": "x"}}],
    "depends_on": {"b": "a"},
}
GOOD = {
    "/v1/completions": [
        {"prompt": ["Hi", "Ho"], "max_tokens": 2, "logprobs": 1, "echo": True, "stop": ["a"], "logit_bias": {"5": 1}},
        {"prompt": [1, 2], "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}, "regex": "a+"},
    ],
    "/v1/chat/completions": [
        {"messages": HISTORY, "tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 2, "n": 2},
        {"messages": [USER], "max_tokens": 2, "logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"a": 1}},
        {
            "messages": [USER],
            "max_tokens": 2,
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        },
    ],
    "/v1/responses": [
        {"input": ITEMS, "tools": [{"type": "function"} | FUNCTION], "max_output_tokens": 2, "metadata": {"a": "b"}},
        {"input": "Hi", "max_output_tokens": 2, "stream": True, "text": {"format": {"type": "json_object"}}},
    ],
    "/v1/messages": [MESSAGE | {"max_tokens": 2}, {"messages": [USER], "max_tokens": 2, "stream": True}],
    "/v1/messages/count_tokens": [MESSAGE],
    "/v1/decide": [{"schema": SCHEMA, "context": "Hi"}, {"schema": SCHEMA, "context": "Hi"} | DECISION],
    "/tokenize": [{"prompt": "Hi", "return_token_strs": True}, {"messages": HISTORY}],
    "/detokenize": [{"tokens": [1, 2]}],
}
ODD = [
    *(None, True, False, 0, 1, 2, -1, 21, 129, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, -0.0, 1e-320, 1e308),
    *("", " ", "a", "\0", "é😀\u2028", "<|im_end|>", "{", "{{ 1 }}", "%s {0}", "../x", "#", "9" * 5000, "a" * 100_000),
    *("system", "assistant", "tool", "auto", "required", "none", "object", "array", "string", "image_url", "any"),
    *(
        [],
        {},
        [[]],
        [{}],
        [None],
        [""],
        [-1],
        [2**63],
        [[1], "a"],
        [0] * 20_000,
        ["a"] * 300,
        {"": None},
        {"-1": 1e308},
    ),
    *(
        {"type": []},
        {"type": "text"},
        {"$ref": "#"},
        json.loads("[" * 150 + "]" * 150),
        json.loads('{"a":' * 150 + "1" + "}" * 150),
    ),
]
SPLICES = [b"", b"\xff", b"\0", b'"', b"\\ud800", b"NaN", b"1e999", b"[" * 5000, b"\r\n", b"--", b";", b"\xef\xbb\xbf"]


def field_names(model=BodyPart):
    own = {field.alias or name for name, field in model.model_fields.items()}
    return own.union(*map(field_names, model.__subclasses__()))


def places(value):
    """Each container inside a JSON value, with each of its keys. Large ones are odd enough as they are."""
    if isinstance(value, dict | list) and len(value) < 100:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(body, chance, names):
    body = json.loads(json.dumps(body))
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        everywhere = list(places(body)) or [(body, "a")]
        parent, key = chance.choice(everywhere)
        donor, donated = chance.choice(everywhere)
        odd = copy.deepcopy(chance.choice(ODD) if chance.random() < 0.85 or not donor else donor[donated])
        match chance.randrange(6):
            case 0 if parent:
                del parent[key]
            case 1 | 2:
                body[chance.choice(names)] = odd
            case 3 if isinstance(parent, dict):
                parent[chance.choice(names)] = odd
            case _:
                parent[key] = odd
    return body


def spliced(data, chance):
    start = chance.randrange(len(data) + 1)
    return data[:start] + chance.choice(SPLICES) + data[start + chance.choice([0, 1, 20]) :]


def form(data):
    fields = {'name="purpose"': b"batch", 'name="file"; filename="a.jsonl"': data}
    parts = (f"--x\r\nContent-Disposition: form-data; {key}\r\n\r\n".encode() + value for key, value in fields.items())
    return b"\r\n".join([*parts, b"--x--\r\n"])


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.mark.full
def test_fuzzed_requests_get_results_or_refusals(tmp_path):
    flags = [f"--data-dir={tmp_path}", "--max-sequences=1", "--max-step-tokens=128", "--kv-memory=4MiB"]
    chance, statuses, faults = random.Random(SEED), collections.defaultdict(collections.Counter), []
    with contextlib.closing(Server(tiny_text_checkpoint(max_position_embeddings=512), *flags)) as server:
        before = peak_bytes(server)
        routes = re.findall(r"(GET|POST|DELETE) (/[\w/{}]+)", server.http.get("/nowhere").text.partition("are:")[2])
        line = json.dumps({"url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 1}}).encode()
        ids = [server.client.files.create(file=("a.jsonl", line), purpose="batch").id]
        batch = {"input_file_id": ids[0], "endpoint": "/v1/completions", "metadata": {"a": "b"}}
        good = GOOD | {"/v1/batches": [batch | {"output_expires_after": {"anchor": "created_at", "seconds": 3600}}]}
        good_elsewhere = [{"input": ["Hi"]}, {"query": "Hi", "documents": ["Ho"]}]
        names = sorted(field_names())
        assert all(server.http.post(route, json=body).is_success for route in good for body in good[route])
        weights = [8 if method == "POST" and path in good else 1 for method, path in routes]

        for method, route in chance.choices(routes, weights, k=CASES):
            id = chance.choice([*ids[1:][-5:], "a", "%00", "..%2F..", "%ff", "a" * 5000])
            path, headers, query = re.sub(r"{\w+}", id, route), {}, {}
            if method != "POST":
                data, query = None, {chance.choice(["limit", "after", "order"]): str(chance.choice(ODD))[:100]}
            elif route == "/v1/files":
                data = spliced(form(line), chance)
                headers = {
                    "content-type": "multipart/form-data"
                    + chance.choice(["; boundary=x"] * 5 + ["", "; boundary=", "; boundary=x; charset=a"])
                }
            else:
                data = json.dumps(mutated(chance.choice(good.get(route, good_elsewhere)), chance, names)).encode()
                data = spliced(data, chance) if chance.random() < 0.05 else data
            reply = server.http.request(method, path, content=data, params=query, headers=headers, timeout=MAX_SECONDS)
            statuses[method, route][reply.status_code // 100] += 1
            if reply.status_code >= 500 or "The log has the cause" in reply.text:
                faults.append((method, path[:80], re.sub(rb"(.{1,6}?)\1{20,}", rb"\1...", data or b"")[:700]))
            elif reply.status_code == 200 and route in ("/v1/files", "/v1/batches") and method == "POST":
                ids.append(reply.json()["id"])

        growth = peak_bytes(server) - before
        print(f"Peak memory grew by {growth >> 20} MiB.", {route: dict(each) for route, each in statuses.items()})
        assert not faults, "\n".join([*map(str, faults), *re.findall(r"(?:.*\n){4}\w[\w.]*Error.*", server.log)])
        assert "Traceback" not in server.log
        assert growth < MAX_GROWTH_BYTES
        assert all(statuses["POST", route].keys() == {2, 4} for route in (*good, "/v1/files"))
        server.wait_until_idle()
