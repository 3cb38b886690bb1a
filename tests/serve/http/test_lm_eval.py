import contextlib
import json

import numpy as np
import pytest

from tests.serve.http.process import KEY, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small blue fish"]),
    ("Water freezes at zero degrees", ["Celsius", "Kelvin"]),
    ("Question: what is 7 times 6?\nAnswer:", ["42", "36", "forty-one"]),
    ("Le café est servi dans une", ["tasse", "écharpe ☕"]),
    ("def add(a, b):\n    return", ["a + b", "a - b"]),
    ("One two three four five six seven eight nine ten. " * 8 + "One two three", ["four five", "nine one"]),
]


@pytest.mark.reference
@pytest.mark.full
def test_the_harness_gets_the_same_log_likelihoods_as_from_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"context": context, "endings": endings} for context, endings in QUESTIONS]
    task = {
        "task": "local",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(backend, **arguments):
        manager = TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(backend, arguments, [dict(task)], task_manager=manager, bootstrap_iters=0)
        return np.array([scored for sample in results["samples"]["local"] for scored in sample["filtered_resps"]])

    flags = ["--dtype=float32", "--max-sequences=4", "--max-step-tokens=32", "--kv-memory=128MiB"]
    with contextlib.closing(Server(MODEL, *flags)) as server:
        url = f"{server.url}/v1/completions"
        ours = evaluate("local-completions", model="tiny", tokenizer=MODEL, base_url=url, batch_size=4)
    theirs = evaluate("hf", pretrained=MODEL, dtype="float32", device="cpu", use_kernels=False)
    print(json.dumps({"scored": len(ours), "largest_difference": np.abs(ours - theirs).max()}))
    np.testing.assert_allclose(ours[:, 0], theirs[:, 0], atol=1e-3)
    assert ours[:, 1].tolist() == theirs[:, 1].tolist()
    assert set(ours[:, 1]) == {0, 1}, "Some endings, and not all, should be the greedy ones."
