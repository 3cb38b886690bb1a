import collections
import dataclasses
import itertools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.toy import GREEDY, PAGE, ROWS, STATES, VOCAB, Toy, ask, generate, prompt_of, run
from tests.support_text import tiny_text_checkpoint
from tomlm.core.errors import TomlmError
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Sampling
from tomlm.runtime.schedule.cache.sizing import size_pool
from tomlm.runtime.speculation.costs import StepCost
from tomlm.runtime.speculation.drafters import Drafter, Guess, ModelDrafter

COUNTING = 5 * np.roll(np.eye(VOCAB), 1, axis=1)
"""Logits that favour the next number."""


class Script(Drafter):
    def __init__(self, guess_after):
        self.guess_after = guess_after

    def guess(self, contexts):
        return {context: Guess(self.guess_after([*context.tokens, *context.draft]), 0.99) for context in contexts}

    def forget(self, context):
        pass


def model_drafter(toy, target, budget=2**20):
    pool = size_pool(toy.compiled.manifest, budget)
    drafter = ModelDrafter(toy.compiled, target.compiled.manifest, pool, VOCAB, lambda *progress: None)
    drafter.cost = StepCost(0, 0)
    return drafter


@pytest.mark.parametrize("layouts", [("paged",), ("contiguous",), ("paged", "ring")], ids="+".join)
@pytest.mark.parametrize("pages", [12, 200])
def test_a_draft_model_changes_no_token(layouts, pages):
    target, smaller = Toy(layouts, threshold=40), Toy(layouts, threshold=40)
    target.table *= 4
    smaller.table *= 4
    smaller.table[::5] *= -1
    penalised = Sampling(seed=2, top_p=0.9, frequency_penalty=0.5, no_repeat_ngram_size=2)
    requests = [ask(prompt_of(30), 60), ask(prompt_of(9), 60, Sampling(seed=1), n=2), ask([1], 60, penalised)]
    drafter = model_drafter(smaller, target, 4 * PAGE * pages)
    engine = Engine(target.compiled, kv_memory=4 * PAGE * pages, drafter=drafter)
    expected = [sample.tokens for sample in run(Engine(target.compiled), *requests)]
    assert [sample.tokens for sample in run(engine, *requests)] == expected
    assert [run(engine, request)[0].tokens for request in requests[::2]] == expected[::3]
    engine.close()
    stats = engine.stats()
    assert stats.drafted_tokens > stats.accepted_tokens > 60
    assert stats.pages_used == 0
    assert not drafter._scheduler.running


def test_sampling_keeps_the_targets_distribution_whatever_is_drafted():
    chances = np.array([[0.6, 0.3, 0.1], [0.7, 0.1, 0.2], [0.8, 0.15, 0.05]])
    table = np.pad(np.log(chances), ((0, 0), (0, VOCAB - 3)), constant_values=-np.inf)
    engine, pairs = Engine(Toy(table=table).compiled, drafter=Script(lambda tokens: 0)), collections.Counter()
    for seed in range(30):
        tokens = [0, *generate(engine, [0], 100, Sampling(seed=seed))]
        pairs.update(itertools.pairwise(tokens))
    counts = np.array([[pairs[before, after] for after in range(3)] for before in range(3)])
    expected = counts.sum(1, keepdims=True) * chances
    assert ((counts - expected) ** 2 / expected).sum() < 22.5  # p = 0.001
    assert engine.stats().drafted_tokens > engine.stats().accepted_tokens > 1000


def test_ngrams_copy_from_the_context():
    engine = Engine(Toy(table=COUNTING).compiled, drafter="ngram")
    assert generate(engine, [*range(50), *range(8)], 42) == list(range(8, 50))
    assert engine.stats().steps <= 2 + 42 // ROWS + 1


def test_drafting_fades_when_guesses_fail_and_stops_under_load():
    wrong = Engine(Toy(table=COUNTING).compiled, drafter=Script(lambda tokens: 0))
    wrong._loop.speculator.drafter.cost = StepCost(0.3 * 4 * STATES * VOCAB, 0)
    generate(wrong, [0], 60)
    assert 0 < wrong.stats().drafted_tokens < 30
    busy = Engine(Toy(table=COUNTING).compiled, drafter=Script(lambda tokens: tokens[-1] + 1))
    run(busy, ask([0], 30, n=ROWS))
    assert busy.stats().drafted_tokens == 0


def test_a_costly_drafter_is_left_alone_while_the_target_itself_is_unsure():
    calls = []
    drafter = Script(lambda tokens: calls.append(len(tokens)) or 0)
    drafter.cost = StepCost(0.3 * 4 * STATES * VOCAB, 0)
    generate(Engine(Toy(table=np.zeros((1, VOCAB))).compiled, drafter=drafter), [0], 120, Sampling(seed=0))
    assert max(calls) < 20


@pytest.mark.parametrize("count", [3, 20])
def test_nothing_after_a_stop_in_a_draft_is_streamed_or_counted(count):
    engine = Engine(Toy(table=COUNTING).compiled, drafter=Script(lambda tokens: tokens[-1] + 1))
    (sample,) = run(engine, ask([0], count, stop_ids=frozenset({3})))
    assert [[token.id for token in update.tokens] for update in sample.updates] == [[1], [2, 3]]
    assert sample.last.finish_reason == "stop"
    assert engine.stats().generated_tokens == 3


@pytest.mark.parametrize("penalty", [-2, 2])
def test_each_position_counts_the_draft_before_it(penalty):
    table = np.zeros((STATES, VOCAB))
    table[:, 1], table[:, 2], table[2, 2] = 9, 12, 3
    compiled, prompt = Toy(table=table).compiled, [1, 2] * 10
    sampling = dataclasses.replace(GREEDY, frequency_penalty=penalty, presence_penalty=penalty)
    engine = Engine(compiled, drafter="ngram")
    assert generate(engine, prompt, 40, sampling) == generate(Engine(compiled), prompt, 40, sampling)
    assert engine.stats().accepted_tokens > 3


class OddAfterThree:
    """Anything until token 3, as if that ended the reasoning, and then only odd tokens."""

    def __init__(self):
        self.tokens = []

    def allowed(self):
        return np.full(2, 0xAAAAAAAA if 3 in self.tokens else 0xFFFFFFFF, np.uint32)

    def advance(self, token):
        assert token % 2 or 3 not in self.tokens
        self.tokens.append(token)

    def rewind(self, tokens):
        del self.tokens[-tokens:]


def test_a_grammar_holds_inside_a_draft_and_leaves_its_neighbour_alone():
    table = COUNTING + np.roll(np.eye(VOCAB), 2, axis=1)
    engine = Engine(Toy(table=table).compiled, drafter=Script(lambda tokens: tokens[-1] + 1))
    constrained, plain = run(engine, ask([0], 6, new_grammar=OddAfterThree), ask([0], 6))
    assert [token.id for token in constrained.updates[1].tokens] == [2, 3, 5]
    assert (constrained.ids, plain.ids) == ([1, 2, 3, 5, 7, 9], [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("method", ["allowed", "advance"])
def test_a_grammar_that_fails_ends_only_its_own_request(method):
    def fail(*arguments):
        raise TomlmError("too complex")

    broken = type("Broken", (OddAfterThree,), {method: fail})
    failed, plain = run(
        Engine(Toy(table=COUNTING).compiled), ask([0], 3, new_grammar=broken), ask([0], 3), may_fail=True
    )
    assert (failed.last.finish_reason, str(failed.last.error), plain.ids) == ("error", "too complex", [1, 2, 3])


def test_state_that_cannot_roll_back_and_another_tokenizer_are_refused_by_name():
    plain, recurrent = Toy().compiled, Toy(("state",)).compiled
    identity = plain.manifest.identity.model_copy(update={"tokenizer": "other"})
    foreign = dataclasses.replace(plain, manifest=plain.manifest.model_copy(update={"identity": identity}))
    for target, drafter, cause in [
        (recurrent, "ngram", "recurrent"),
        (plain, recurrent, "recurrent"),
        (plain, foreign, "tokenizer"),
    ]:
        with pytest.raises(TomlmError, match=cause):
            Engine(target, drafter=drafter)


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["speculative.py", str(tiny_text_checkpoint())])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/speculative.py"))
    *_, counts, verdict = capsys.readouterr().out.splitlines()
    assert verdict == "The tokens are the same."
    assert 0 < int(counts.split()[0]) < int(counts.split()[2])
