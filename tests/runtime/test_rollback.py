"""Drafting for, and with, models that keep recurrent state."""

import random

import numpy as np
import pytest

import tomlm
from tests.runtime.test_models import compiled_for
from tests.runtime.toy import ask, prompt_of, run
from tests.support import golden, tiny_checkpoint, tiny_compiled
from tests.support_text import open_frontend
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Sampling
from tomlm.runtime.schedule.cache.sizing import PoolSize
from tomlm.runtime.speculation.costs import StepCost
from tomlm.runtime.speculation.drafters import Drafter, Guess

STATE_KINDS = {
    "the_delta_rule": "qwen3_next",
    "a_decay_for_each_channel": "kimi_linear",
    "mamba2": "mamba2",
    "the_selective_scan": "mamba",
    "convolutions_alone": "lfm2",
    "beside_a_ring": "recurrent_gemma",
    "scans": "rwkv",
    "a_scan_that_feeds_a_recurrence": "xlstm",
    "past_of_a_convolution": "zaya",
    "past_token_ids": "qwen4_exp_text",
    "compressed_keys": "deepseek_v4",
}
SEEDED = Sampling(temperature=0.8, top_k=40, seed=1)
REQUESTS = [ask(prompt_of(21, 1, 256), 60, SEEDED, n=2), ask(prompt_of(40, 2, 256), 50), ask([7], 70, SEEDED)]
FEW_TOKENS = {"logit_bias": {5: 9, 7: 9}, "seed": 0, "max_new_tokens": 40, "ignore_eos": True, "temperature": 1}
"""With only two likely tokens, n-grams recur, and are often wrong."""
SMALL = {"dtype": "float32", "max_step_tokens": 8, "max_sequences": 4, "max_context": 128}


class MostlyRight(Drafter):
    """It knows the texts that will come, and spoils one guess in five."""

    def __init__(self, texts):
        self.texts, self.draw = texts, random.Random(0)

    def guess(self, contexts):
        guesses = {}
        for context in contexts:
            known = list(context.tokens)
            text = next(text for text in self.texts if text[: len(known)] == known)
            guesses[context] = Guess(text[len(known) + len(context.draft)] ^ (self.draw.random() < 0.2), 0.99)
        return guesses

    def forget(self, context):
        pass


def engine_for(name, drafter=None, tokens=256, **options):
    """Its pool holds the rings and state of eight sequences, and this many tokens."""
    models = [compiled_for(name, **options), *([drafter] if hasattr(drafter, "manifest") else [])]
    pools = [
        PoolSize(tuple(8 * each.table_width if each.is_bounded else tokens // 16 for each in groups), 0, 128)
        for groups in (model.manifest.cache_groups for model in models)
    ]
    return Engine(models[0], pools=pools, drafter=drafter)


def texts_of(requests, samples):
    prompts = [list(request.prompt_ids) for request in requests for _ in range(request.n)]
    return [prompt + sample.ids for prompt, sample in zip(prompts, samples, strict=True)]


def assert_same_tokens(samples, expected):
    assert [sample.ids for sample in samples] == [sample.ids for sample in expected]
    ours, theirs = ([token.logprob for sample in each for token in sample.tokens] for each in (samples, expected))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, id=kind, marks=() if name == "qwen3_next" else pytest.mark.full)
        for kind, name in STATE_KINDS.items()
    ],
)
def test_drafts_change_no_token_through_forks_preemption_and_snapshots(name):
    plain = engine_for(name)
    expected = run(plain, *REQUESTS)
    drafter = MostlyRight(texts_of(REQUESTS, expected))
    drafting = engine_for(name, drafter, tokens=144, max_rollback=3)
    assert_same_tokens(run(drafting, *REQUESTS), expected)
    assert drafting.stats().preemptions > 0 or not drafting.manifest.kv_bytes_per_token

    # Alone, most steps have a draft, and the last block's end falls inside one.
    (reply,) = run(drafting, REQUESTS[2])
    next_turn = ask([7, *reply.ids, 9], 8)
    expected = run(plain, next_turn)
    drafter.texts += texts_of([next_turn], expected)
    (sample,) = run(drafting, next_turn)
    assert_same_tokens([sample], expected)
    assert sample.last.cached_tokens == 64
    assert drafting.stats().drafted_tokens > drafting.stats().accepted_tokens > 30


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_next", "rwkv"])
def test_a_recurrent_draft_model_recovers_from_wrong_guesses(name, monkeypatch):
    """The draft model is the target itself, so after the right tokens it must guess the right one."""
    request, draw = ask(golden(name).prompt_ids[:20], 100, SEEDED), random.Random(0)
    expected = run(engine_for(name), request)
    (text,) = texts_of([request], expected)
    drafting = engine_for(name, compiled_for(name, max_rollback=15), max_rollback=3)
    drafter = drafting._loop.speculator.drafter
    drafter.cost, honest_guess = StepCost(0, 0), drafter.guess

    def spoiled_guess(contexts):
        guesses = honest_guess(contexts)
        for context, guess in guesses.items():
            known = [*context.tokens, *context.draft]
            assert known != text[: len(known)] or guess.token == text[len(known)]
        return {context: Guess(guess.token ^ (draw.random() < 0.2), 0.99) for context, guess in guesses.items()}

    monkeypatch.setattr(drafter, "guess", spoiled_guess)
    assert_same_tokens(run(drafting, request), expected)
    assert drafting.stats().drafted_tokens > drafting.stats().accepted_tokens > 30


def test_rollback_is_counted_in_the_cache_and_costs_nothing_unless_asked_for():
    config = golden("qwen3_next").config
    plain, drafting = tiny_compiled("qwen3_next").manifest, tiny_compiled("qwen3_next", max_rollback=3).manifest
    heads, key, value = config["linear_num_value_heads"], config["linear_key_head_dim"], config["linear_value_head_dim"]
    convolved = 2 * config["linear_num_key_heads"] * key + heads * value
    for_a_layer = 4 * (3 * (convolved + heads * (key + value + 2)) + 1)
    added = drafting.state_bytes_per_sequence - plain.state_bytes_per_sequence
    assert added == config["layer_types"].count("linear_attention") * for_a_layer
    assert "settled_lengths" not in plain.programs["decode"].inputs
    assert tiny_compiled("llama", max_rollback=3).manifest == tiny_compiled("llama").manifest


def generate(model, **options):
    with tomlm.load(model, **options) as loaded:
        (completion,) = loaded.generate([[5, 7, 7, 5] * 3], **FEW_TOKENS)
        stats = loaded._frontend.any_engine.stats()
    assert "draft" not in options or stats.drafted_tokens > stats.accepted_tokens > 0
    return completion.token_ids


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_next", "mamba", "xlstm"])
def test_state_rolls_back_on_two_devices(name):
    assert generate(tiny_checkpoint(name), draft="ngram", tp=2, **SMALL) == generate(tiny_checkpoint(name), **SMALL)


@pytest.mark.full
@pytest.mark.parametrize(("max_rollback", "in_effect"), [(0, 15), (3, 3)])
def test_an_artifact_is_lowered_again_only_if_it_lacks_rollback(max_rollback, in_effect, tmp_path, caplog):
    options = LoadOptions.parse(max_rollback=max_rollback, **SMALL)
    save_artifact(tiny_checkpoint("mamba2"), tmp_path / "artifact", options, lambda *progress: None)
    with caplog.at_level("INFO", "tomlm"):
        assert generate(tmp_path / "artifact", draft="ngram") == generate(tiny_checkpoint("mamba2"), **SMALL)
    assert ("lowered again" in caplog.text) == (max_rollback == 0)
    for given, expected in ((None, in_effect), (2, 2)):
        with open_frontend(tmp_path / "artifact", draft="ngram", max_rollback=given) as frontend:
            assert frontend.manifest.max_rollback == expected
