"""`/v1/embeddings` and `/v1/rerank`, over HTTP and in files."""

import contextlib
import json

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

import tomlm
from tests.serve.http.loopback import serving
from tests.support_pooling import tiny_embedder, tiny_reranker
from tomlm.cli import app, batch, embed
from tomlm.serve.protocol.service import Service

TEXTS = ["a cat sat", "on the mat", "and a hat"]


@contextlib.contextmanager
def client_of(frontend):
    with (
        serving(Service(frontend, name="tiny")) as url,
        openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        ) as client,
    ):
        yield client


def refusal(ask, **arguments):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(**arguments)
    return caught.value.body


def test_the_openai_client_embeds():
    model, ids = tomlm.Model(tiny_embedder()), [[2, *range(5, 15), 3]]
    with client_of(tiny_embedder()) as client:
        create = client.embeddings.create
        for given, options in ((TEXTS, {}), (TEXTS, {"dimensions": 8}), (ids, {})):
            for encoding in ({}, {"encoding_format": "float"}):  # By default the client asks for base64.
                response = create(model="tiny", input=given, **options, **encoding)
                np.testing.assert_array_equal([each.embedding for each in response.data], model.embed(given, **options))
        assert (response.model, response.usage.prompt_tokens, response.data[0].index) == ("tiny", 12, 0)
        assert len(create(model="tiny", input="a " * 99, extra_body={"crop_prompt": True}).data) == 1

        assert refusal(create, model="tiny", input="a " * 99)["code"] == "context_length_exceeded"
        assert refusal(create, model="tiny", input=[])["param"] == "input"
        assert "2,048" in refusal(create, model="tiny", input=["a"] * 2049)["message"]
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
        assert "It can embed texts" in refusal(client.chat.completions.create, **chat)["message"]
        completion = {"path": "/completions", "body": {"prompt": "a"}, "cast_to": object}
        assert "It can embed texts" in refusal(client.post, **completion)["message"]
        assert [each.max_model_len for each in client.models.list()] == [32]
        assert "prompt_tokens" in client.get(str(client.base_url.join("/metrics")), cast_to=str)


def test_reranking_gives_the_best_documents_first():
    scores = tomlm.Model(tiny_reranker()).rerank("a cat", TEXTS)
    body = {"query": "a cat", "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2}
    with client_of(tiny_reranker()) as client:
        results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert results == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(-scores)[:2]
    ]


@pytest.fixture
def run_over(tmp_path, monkeypatch):
    """Runs a command over some lines on the shared embedder, and returns its result and records."""

    def run_over(command, lines, *flags):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        paths = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]
        result = CliRunner().invoke(app, [command, "tiny", *paths, *flags], catch_exceptions=False)
        records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        return result, sorted(records, key=lambda record: record["line"])

    for module in (batch, embed):
        monkeypatch.setattr(module, "open_frontend", lambda *_: contextlib.nullcontext(tiny_embedder()))
    return run_over


def test_the_embed_command_keeps_going_past_bad_lines_and_resumes_only_its_own_job(run_over):
    lines = [{"id": "x", "text": TEXTS[0]}, {"text": "a " * 99}, {"words": 1}, {"text": TEXTS[1]}]
    _, (first, overlong, textless, last) = run_over("embed", lines, "--dimensions", "8")
    expected = tomlm.Model(tiny_embedder()).embed(TEXTS[:2], dimensions=8)
    np.testing.assert_allclose([first["embedding"], last["embedding"]], expected, atol=1e-6)
    assert (first["id"], overlong["embedding"]) == ("x", None)
    assert "--crop-prompt" in overlong["error"]["message"]
    assert '"text"' in textless["error"]["message"]
    assert run_over("embed", lines, "--dimensions", "8")[0].exit_code == 0
    assert run_over("embed", lines, "--dimensions", "9")[0].exit_code == 2


def test_a_batch_file_embeds(run_over):
    bodies = {"/v1/embeddings": {"input": TEXTS}, "/v1/rerank": {"query": "a", "documents": TEXTS}}
    _, (embedded, reranked) = run_over("batch", [{"url": url, "body": body} for url, body in bodies.items()])
    vectors = [each["embedding"] for each in embedded["response"]["body"]["data"]]
    np.testing.assert_array_equal(vectors, tomlm.Model(tiny_embedder()).embed(TEXTS))
    assert "cannot rerank" in reranked["error"]["message"]
