"""Text that is far too long, and processes or disks that cannot do what is asked."""

import asyncio
import os
import resource
import threading
import zlib

import httpx2
import pytest

from tests.support_text import tiny_frontend, tiny_model, tiny_text_checkpoint
from tomlm.core.errors import TomlmError
from tomlm.loading import caches
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions, RequestOptions
from tomlm.serve.http import request_bodies
from tomlm.serve.http.app import create_app
from tomlm.serve.protocol import Service
from tomlm.serve.protocol.completions import TextChoice
from tomlm.text.tokenizer import Tokenizer

DIGITS = "1234567890" * 400_000


def post(path, *bodies):
    async def send_all():
        app = create_app(Service(tiny_frontend()), api_key=None, max_requests=16)
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost") as client:
            return await asyncio.gather(*(client.post(path, json=body) for body in bodies))

    return asyncio.run(send_all())


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, encode = [], Tokenizer.encode

    def counting(tokenizer, text, add_special_tokens=True):
        lengths.append(len(text))
        return encode(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return lengths


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": DIGITS}),
        ("/tokenize", {"messages": [{"role": "user", "content": DIGITS}]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": ""}] * 20_000}),
    ],
    ids=["prompt", "tokenize", "messages"],
)
def test_a_text_far_past_the_context_is_refused_without_being_tokenised(encoded, path, body):
    (reply,) = post(path, body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(encoded) < len(DIGITS) / 20


def test_cropping_tokenises_only_the_end(encoded):
    prepared = tiny_frontend().prepare(DIGITS + "end", RequestOptions.parse(crop_prompt=True))
    assert bytes(prepared.request.prompt_ids).endswith(b"7890end")
    assert sum(encoded) < len(DIGITS) / 10


def test_large_bodies_are_prepared_a_few_at_a_time(monkeypatch):
    inside, counts, meeting = [], [], threading.Barrier(request_bodies.MAX_LARGE_BODIES, timeout=60)

    def tokenize(service, body):
        inside.append(body)
        meeting.wait()
        counts.append(len(inside))
        meeting.wait()
        inside.pop()
        return {}

    monkeypatch.setattr(Service, "tokenize", tokenize)
    post("/tokenize", *[{"prompt": "a" * 2 * request_bodies.LARGE_BODY_BYTES}] * 4 * request_bodies.MAX_LARGE_BODIES)
    assert max(counts) == request_bodies.MAX_LARGE_BODIES


def test_a_streams_long_log_probs_are_written_off_the_event_loop(monkeypatch):
    threads, whole = [], TextChoice.whole
    monkeypatch.setattr(TextChoice, "whole", lambda *given: threads.append(threading.current_thread()) or whole(*given))
    body = {"prompt": "a" * 40, "stream": True, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert post("/v1/completions", body)[0].text.endswith("[DONE]\n\n")
    assert threads[0] is not threading.current_thread()


def test_a_forked_child_is_told_why_it_cannot_generate(monkeypatch):
    model, parent = tiny_model(), os.getpid()
    monkeypatch.setattr(os, "getpid", lambda: parent + 1)
    with pytest.raises(TomlmError, match="cannot run after a fork"):
        model.generate("Hi")


def test_compiling_under_a_limit_on_file_size_says_so(tmp_path):
    checkpoint, limits = tiny_text_checkpoint(), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_files(stage, done, total):
        if stage == "Writing weights":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))

    with pytest.raises(TomlmError, match="ulimit -f"):  # noqa: PT012
        try:
            save_artifact(checkpoint, tmp_path / "out", LoadOptions.parse(kv_memory="1MiB"), limit_files)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_torn_cache_entry_is_removed_so_that_jax_writes_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "decompress_executable", zlib.decompress)
    whole = zlib.compress(os.urandom(1000))
    caches.remove_torn_programs(tmp_path)
    for name, data in {"whole": whole, "torn": whole[:500], "empty": b""}.items():
        (tmp_path / f"{name}-cache").write_bytes(data)
    caches.remove_torn_programs(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]
