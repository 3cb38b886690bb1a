"""Rounds with a hidden-state drafter, on the toy: what the drafter is given, and when drafting goes on or stops."""

import dataclasses

import numpy as np
import pytest

from tests.runtime.test_speculation import OddAfterThree
from tests.runtime.toy import GREEDY, PAGE, ROWS, Toy, ask, generate, prompt_of, run, toy_adapter, toy_manifest
from tests.runtime.toy_drafter import TABLE, always_drafting, with_drafter
from tomlm.core.contract.manifest import WeightInfo
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Sampling
from tomlm.runtime.speculation.budget import best_depth, share_out
from tomlm.runtime.speculation.costs import RoundCost, StepCost

TOY = Toy(slots=1)
TOY.table *= 4


@pytest.fixture(scope="module")
def shared_engine():
    return Engine(with_drafter(TOY), kv_memory=2 * 4 * PAGE * 12)


@pytest.fixture
def drafting(shared_engine):
    """Gives the engine, as new but for its programs, with a drafter that has this table."""

    def with_table(table):
        loop = shared_engine._loop
        shared_engine._thread.call(loop.reset_prefix_cache, when_idle=True)
        loop.runner.replace_weights({TABLE: loop.runner._placement.put(table)})
        loop.speculator = type(loop.speculator)(shared_engine.manifest)
        return shared_engine

    return with_table


def test_a_perfect_drafter_is_never_wrong_through_chunks_forks_seeds_penalties_and_preemption(drafting):
    engine = drafting(TOY.table)
    preemptions = engine.stats().preemptions
    edited = Sampling(seed=2, frequency_penalty=3, repetition_penalty=1.5, logit_bias={3: 10})
    run(engine, ask(prompt_of(45), 70), ask(prompt_of(9), 70, Sampling(seed=1), n=2), ask([1], 70, edited))
    stats = engine.stats()
    assert stats.drafted_tokens == stats.accepted_tokens > 100
    assert stats.preemptions > preemptions


def test_a_prefix_hit_gives_the_drafter_no_entry_that_was_made_with_another_token(drafting):
    engine, stem = drafting(TOY.table), prompt_of(2 * PAGE)
    generate(engine, [*stem, 1, 2], 3)
    (same,), (other,) = run(engine, ask([*stem, 1, 3], 20)), run(engine, ask([*stem, 2, 3], 20))
    assert (same.last.cached_tokens, other.last.cached_tokens) == (2 * PAGE, PAGE)
    assert engine.stats().drafted_tokens == engine.stats().accepted_tokens > 20


def test_bursts_keep_the_drafters_cache_up_to_date(drafting):
    engine, prompts = drafting(TOY.table), [prompt_of(5, seed) for seed in range(3)]
    engine._loop.speculator._credit, steps = -100, engine.stats().steps
    replies = run(engine, *(ask(prompt, 40) for prompt in prompts))
    assert engine.stats().steps - steps < 15
    engine._loop.speculator._credit = 1
    for prompt, reply in zip(prompts, replies, strict=True):
        (again,) = run(engine, ask([*prompt, *reply.ids], 20))
        assert again.last.cached_tokens == 2 * PAGE
    assert engine.stats().drafted_tokens == engine.stats().accepted_tokens > 30


def test_an_erring_drafter_changes_no_token_under_penalties_grammars_and_adapters(drafting):
    table = TOY.table.copy()
    table[::7] *= -1
    engine = drafting(table)
    always_drafting(engine._loop.speculator)
    penalised = dataclasses.replace(GREEDY, frequency_penalty=0.5, repetition_penalty=1.2)
    requests = [ask([3, 1], 60, penalised), ask([2], 60, adapter=toy_adapter(1)), ask(prompt_of(20), 60)]
    expected = [TOY.greedy([3, 1], 60, sampling=penalised), TOY.greedy([2], 60, 1), TOY.greedy(prompt_of(20), 60)]
    assert [sample.ids for sample in run(engine, *requests)] == expected
    biased = dataclasses.replace(GREEDY, logit_bias={3: 10})
    ids = generate(engine, [4], 60, biased, new_grammar=OddAfterThree)
    assert all(token % 2 for token in ids[ids.index(3) :])
    assert engine.stats().drafted_tokens > engine.stats().accepted_tokens > 50


def test_a_useless_drafter_is_soon_left_alone_and_a_full_batch_never_drafts(drafting):
    engine = drafting(-TOY.table)
    for seed in range(4):
        generate(engine, prompt_of(3, seed), 100)
    assert 0 < engine.stats().drafted_tokens < 16
    engine = drafting(TOY.table)
    run(engine, ask([0], 12, n=ROWS))
    assert engine.stats().drafted_tokens == 0


def test_a_drafter_that_gives_nans_only_stops_drafting(drafting):
    engine = drafting(np.full_like(TOY.table, np.nan))
    assert generate(engine, [5], 30) == TOY.greedy([5], 30)
    assert engine.stats().drafted_tokens == 0


def test_the_budget_goes_to_the_likeliest_tokens_of_any_request_until_speed_stops_rising():
    chances = {"sure": [0.9] * 5, "falls": [0.95, 0.2, 0.99], "lost": [0.1, 0.99]}
    assert share_out(chances, 3, 99, StepCost(100, 10), 0) == {"sure": 5, "falls": 1}
    assert share_out(chances, 3, 99, StepCost(100, 0.1), 0) == {"sure": 5, "falls": 3, "lost": 2}
    assert share_out(chances, 3, 3, StepCost(100, 10), 0) == {"sure": 2, "falls": 1}
    assert share_out(chances, 3, 99, StepCost(0, 10), 0) == {}


def test_drafts_are_deeper_for_likelier_text_and_shallower_under_load():
    cost = RoundCost(StepCost(100, 3), begin=StepCost(0, 0), per_token=StepCost(8, 0.3), wait=5)
    by_rate = [best_depth(rate, 1, 1, 255, 15, cost) for rate in (0.1, 0.5, 0.9)]
    by_load = [best_depth(0.7, count, count, 256 - count, 15, cost) for count in (128, 16, 1)]
    for depths in (by_rate, by_load):
        assert 0 == depths[0] < depths[1] < depths[2]


def test_a_step_costs_only_the_experts_that_its_rows_read():
    experts = {"experts": WeightInfo(shape=(64, 25, 10), dtype="float32", active_share=1 / 16)}
    cost = StepCost.of(toy_manifest().model_copy(update={"weights": experts}))
    reading = [cost.for_rows(rows) - cost.for_rows(0) - rows * cost.per_row for rows in (1, 2, 1000)]
    assert reading == pytest.approx([4000, 4000 + 4000 * 15 / 16, 64000])
    assert cost.per_row == 1000 * toy_manifest().profile.bytes_per_multiply
