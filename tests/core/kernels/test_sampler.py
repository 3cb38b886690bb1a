"""Both samplers against the definitions worked out with a sort, and against each other."""

import functools

import jax
import numpy as np
import pytest

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.sampling import FAILED, REAL_SETTINGS, SETTINGS, LogitEdits

ROWS, VOCAB, PADDED, TOP = 1500, 1101, 1110, 5
NEUTRAL = {"temperature": 1, "top_p": 1, "repetition_penalty": 1}


@functools.cache
def sampler(name):
    kernels = Kernels("cpu", "float32") if name == "xla" else Kernels("cpu", "float32", cpu_build=name, only=None)
    if name != "xla" and not (kernels.backends and name in library.runnable_builds()):
        pytest.skip(f"the {name} kernels don't run here")
    chosen = kernels.sampler(VOCAB, TOP)
    return jax.jit(chosen.sample), jax.jit(chosen.score)


def bits(values):
    return np.broadcast_to(np.asarray(values, np.float32), ROWS).copy().view(np.int32)


def sample(name, logits, edits=None, **options):
    options = NEUTRAL | {"position": np.arange(ROWS)} | options
    columns = [
        bits(options.get(key, 0)) if key in REAL_SETTINGS else np.broadcast_to(options.get(key, 0), ROWS)
        for key in SETTINGS
    ]
    blank = LogitEdits(
        np.full((ROWS, 35), 2**32 - 1, np.uint32),
        np.zeros((ROWS, VOCAB), np.uint16),
        np.full((ROWS, 2, 1), VOCAB, np.int32),
    )
    logits = np.broadcast_to(np.asarray(logits, np.float32), (ROWS, PADDED))
    return np.asarray(sampler(name)[0](logits, np.stack(columns, 1).astype(np.int32), edits or blank, ROWS))


def chances(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits[:VOCAB])
    weights = np.exp((logits[order] - logits[order[0]]) / temperature)
    weights[top_k or VOCAB :] = 0
    weights[(np.cumsum(weights) - weights >= top_p * weights.sum()) | (weights < min_p)] = 0
    return (weights / weights.sum())[np.argsort(order)]


every_sampler = pytest.mark.parametrize("name", ["xla", *library.BUILDS])


@every_sampler
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 7}, {"top_p": 0.6}, {"min_p": 0.1}, {"temperature": 3, "top_k": 200, "top_p": 0.3, "min_p": 0.2}],
    ids=str,
)
def test_draws_follow_the_truncated_distribution(name, options):
    logits = 3 * np.random.RandomState(0).randn(PADDED)
    counts, expected = (
        np.bincount(sample(name, logits, **options)[:, 0], minlength=VOCAB),
        ROWS * chances(logits, **options),
    )
    assert not counts[expected == 0].any()
    common = expected >= 5
    misfit = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert misfit < common.sum() + 4 * np.sqrt(2 * common.sum())


@every_sampler
def test_extreme_temperatures_are_greedy_and_a_nan_fails_only_its_row(name):
    logits = np.full((ROWS, PADDED), -np.inf)
    logits[:, :2] = 20, 10
    logits[3, 7], logits[4, 7], logits[5] = np.nan, np.inf, -np.inf
    tokens = sample(name, logits, temperature=np.resize([0, 1e-4, 1e-30, 1], ROWS), top_p=0.5, top_k=3)[:, 0]
    assert tokens.tolist() == [0, 0, 0, FAILED, FAILED, FAILED] + [0] * (ROWS - 6)


@pytest.mark.parametrize("name", library.BUILDS)
def test_the_twins_choose_the_same_tokens_under_every_option(name):
    draw = np.random.RandomState(1)
    logits = 3 * draw.randn(ROWS, PADDED)
    biases = np.stack([draw.randint(VOCAB + 50, size=ROWS).astype(np.int32), bits(8 * draw.randn(ROWS))], 1)[..., None]
    allowed = draw.randint(2**32, size=(ROWS, 35), dtype=np.uint32) | draw.choice([0, 2**32 - 1], (ROWS, 35)).astype(
        np.uint32
    )
    edits = LogitEdits(allowed, draw.choice([0, 0, 1, 2, 5], (ROWS, VOCAB)).astype(np.uint16), biases)
    choices = {
        "temperature": [0, 0.5, 1, 2],
        "top_k": [0, 2, 50, 5000],
        "top_p": [1, 0.9, 0.3, 0],
        "min_p": [0, 0.05],
        "repetition_penalty": [1, 1.3],
        "presence_penalty": [0, -1, 1],
        "frequency_penalty": [0, 0.5],
        "top_logprobs": [1],
        "seed_low": [-5, 7],
        "seed_high": [1, 2**31 - 1],
    }
    options = {key: draw.choice(values, ROWS) for key, values in choices.items()}
    ours, twin = (sample(each, logits, edits, **options) for each in (name, "xla"))
    tokens = [0, *range(2, 2 + TOP)]
    np.testing.assert_array_equal(ours[:, tokens], twin[:, tokens])
    np.testing.assert_allclose(
        *(np.delete(each, tokens, 1).copy().view(np.float32) for each in (ours, twin)), atol=1e-5
    )


@every_sampler
def test_scores_are_log_probs_over_the_whole_row(name):
    logits = 3 * np.random.RandomState(2).randn(3, PADDED).astype(np.float32)
    candidates = np.array([[0, PADDED - 1]] * 3, np.int32)
    results = np.asarray(sampler(name)[1](logits, candidates, True, 3))
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
    top = np.argsort(-logits[:, :VOCAB])[:, :TOP]
    np.testing.assert_array_equal(results[:, 2 : 2 + TOP], top)
    expected = np.take_along_axis(logprobs, np.hstack([candidates, top]), 1)
    np.testing.assert_allclose(np.hstack([results[:, :2], results[:, -TOP:]]).view(np.float32), expected, atol=1e-5)
