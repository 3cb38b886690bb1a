"""Sampling through the engine, on models whose logits the test chooses."""

import collections

import numpy as np
import pytest

from tests.runtime.toy import VOCAB, Toy, ask, generate, prompt_of, run
from tomlm.core.errors import TomlmError
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Sampling


def logits(*values, rest=-np.inf):
    return [*values, *[rest] * (VOCAB - len(values))]


def fixed(*values, rest=-np.inf, **options):
    return Engine(Toy(table=[logits(*values, rest=rest)]).compiled, **options)


def survivors(engine, **options):
    return set(generate(engine, [9], 120, Sampling(seed=0, **options)))


@pytest.mark.parametrize(("rival", "winner"), [(0.99, 0), (1.01, 1)])
def test_a_token_of_the_prompt_gets_only_the_repetition_penalty(rival, winner):
    sampling = Sampling(temperature=0, repetition_penalty=2, presence_penalty=1, frequency_penalty=0.5)
    assert generate(fixed(2, rival), [0, 0], 1, sampling) == [winner]


@pytest.mark.parametrize(("rival", "winner"), [(-1.01, 0), (-0.99, 1)])
def test_a_token_generated_twice_gets_every_penalty(rival, winner):
    sampling = Sampling(temperature=0, repetition_penalty=2, presence_penalty=1, frequency_penalty=0.5)
    assert generate(fixed(2, rival), [9], 3, sampling) == [0, 0, winner]


def test_temperature_comes_before_top_p():
    assert survivors(fixed(3, 2, 1), temperature=0.5, top_p=0.8) == {0}


def test_a_seed_gives_the_same_tokens_in_any_row_and_other_draws_are_independent():
    engine, seeded = fixed(rest=0), ask([1], 20, Sampling(seed=1))
    (alone,) = run(engine, seeded)
    *others, beside = run(
        engine, ask([1], 20, Sampling()), ask([1], 20, Sampling()), ask([2], 20, Sampling(seed=2), n=2), seeded
    )
    assert beside.ids == alone.ids
    assert len({tuple(sample.ids) for sample in (*others, alone)}) == 5


def test_top_p_never_drops_the_best_and_renormalises_after_top_k():
    engine = fixed(*np.log([1 / 2, 1 / 4, 1 / 8, 1 / 8]))
    assert survivors(engine) == {0, 1, 2, 3}
    assert survivors(engine, top_p=1e-8) == survivors(engine, top_p=0) == survivors(engine, top_k=1, top_p=0.8) == {0}
    assert survivors(engine, top_p=0.75) == survivors(engine, top_k=2) == survivors(engine, min_p=0.4) == {0, 1}
    assert survivors(engine, top_k=2, top_p=0.6) == {0}


def test_tiny_temperatures_are_greedy_and_a_nan_fails_only_its_request():
    engine = Engine(Toy(table=[logits(20, 10), logits(20, np.nan)]).compiled)
    cold = [ask([0], 3, Sampling(temperature=value)) for value in (0, 1e-4, 1e-30, 1e-300)]
    broken, scored, *samples = run(
        engine, ask([1], 3, Sampling()), ask([1, 0], 0, prompt_logprobs=True), *cold, may_fail=True
    )
    assert [sample.ids for sample in samples] == [[0, 0, 0]] * 4
    for failed in (broken, scored):
        assert (failed.ids, failed.last.finish_reason) == ([], "error")
        assert "NaN" in str(failed.last.error)


def test_padded_rows_of_the_vocabulary_are_never_sampled():
    engine = fixed(*range(10), 0, 0, 50, rest=0, sampled_vocab=10)
    (sample,) = run(engine, ask([12], 1, top_logprobs=20))
    assert sample.ids == [9]
    assert [token for token, _ in sample.tokens[0].top] == list(range(9, -1, -1))
    assert survivors(engine, temperature=100, repetition_penalty=1.1) == set(range(10))


def test_draws_follow_the_distribution():
    chances = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    samples = run(fixed(*np.log(chances) / 2), ask([9], 100, Sampling(temperature=0.5, top_p=0.9, seed=3), n=40))
    counts = collections.Counter(token for sample in samples for token in sample.ids)
    expected = 4000 * chances[:4] / chances[:4].sum()
    assert set(counts) == {0, 1, 2, 3}
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected)) < 16.3  # p = 0.001


def test_logit_bias_changes_the_choice_and_not_the_log_probs():
    toy, prompt = Toy(), prompt_of(5)
    (sample,) = run(Engine(toy.compiled), ask(prompt, 1, Sampling(logit_bias={7: 100}), top_logprobs=3))
    (token,), expected = sample.tokens, toy.logprobs(prompt)
    assert (token.id, token.logprob) == (7, pytest.approx(expected[7], abs=1e-5))
    assert dict(token.top) == pytest.approx({best: expected[best] for best in np.argsort(-expected)[:3]}, abs=1e-5)


@pytest.mark.parametrize(("size", "expected"), [(1, [1, 2, 3]), (2, [0, 1, 0, 2, 0, 3]), (3, [0, 0, 1, 0, 0, 2])])
def test_no_run_of_tokens_repeats(size, expected):
    sampling = Sampling(temperature=0, no_repeat_ngram_size=size)
    assert generate(fixed(4, 3, 2, 1), [0], len(expected), sampling) == expected


def test_banning_every_token_is_an_error():
    with pytest.raises(TomlmError, match="no token to choose"):
        generate(fixed(1), [0], 1, Sampling(no_repeat_ngram_size=1))
