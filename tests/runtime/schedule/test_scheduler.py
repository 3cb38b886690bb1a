"""The scheduler's invariants, under any mix of work."""

import dataclasses
import functools
import random
import types

import pytest

from tests.runtime.schedule.fake_runner import HOST_PAGE_BYTES, FakeRunner, next_token
from tests.runtime.schedule.rig import LAYOUTS, Rig
from tests.runtime.toy import CHUNK, GREEDY, PAGE, ROWS, VOCAB, ask, toy_adapter, toy_manifest
from tomlm.runtime.request import Continuation, Probe, Token
from tomlm.runtime.schedule.cache.offload import MemoryStore
from tomlm.runtime.schedule.cache.pool import PagePool
from tomlm.runtime.schedule.cache.sizing import PoolSize
from tomlm.runtime.schedule.sampler_state import SamplerState
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation import drafters
from tomlm.runtime.speculation.costs import StepCost
from tomlm.runtime.speculation.drafters import Drafter, Guess, ModelDrafter

PENALISED = dataclasses.replace(GREEDY, frequency_penalty=1)
MASKED = dataclasses.replace(GREEDY, no_repeat_ngram_size=2)


class Erratic(Drafter):
    """It often has no guess, and one guess in five is wrong."""

    def __init__(self, draw):
        self.draw = draw

    def guess(self, contexts):
        if self.draw.random() < 0.3:
            return {}
        truths = {context: next_token([*context.tokens, *context.draft]) for context in contexts}
        return {context: Guess(truth + (self.draw.random() < 0.2), 0.99) for context, truth in truths.items()}

    def forget(self, context):
        pass


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
@pytest.mark.parametrize("seed", [0, 1, 2, 3, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 60))])
def test_any_mix_of_work_gets_the_right_pages_counts_and_tokens(layouts, seed):
    draw = random.Random(seed)
    run_any_mix(layouts, seed, draw, Erratic(draw) if seed % 3 != 1 else None)


@pytest.mark.parametrize("layouts", [each for each in LAYOUTS if each[0] in ("paged", "contiguous")], ids="+".join)
@pytest.mark.parametrize("seed", [0, 3, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 24))])
def test_any_mix_of_work_keeps_a_hidden_state_drafters_cache_right(layouts, seed):
    run_any_mix(layouts, seed, random.Random(seed), "block" if seed % 4 < 2 else "sequential")


def run_any_mix(layouts, seed, draw, drafter):
    least = [group.pages_for(128) for group in toy_manifest(layouts).cache_groups]
    stored_pages = [None, 200, None, 6, 200][seed % 5]
    store = stored_pages and MemoryStore(stored_pages * HOST_PAGE_BYTES, (HOST_PAGE_BYTES,) * len(layouts))
    rig = Rig(layouts, tuple(pages + seed % 4 * 3 for pages in least), 50 if seed % 2 else None, drafter, store)
    stems = [[draw.randrange(3) for _ in range(90)] for _ in range(2)]
    adapters = [None, None, *map(toy_adapter, range(3))]
    for _ in range(600):
        action, stem, adapter = draw.random(), draw.choice(stems)[: draw.randrange(90)], draw.choice(adapters)
        if action < 0.06:
            prompt = stem + [draw.randrange(3) for _ in range(draw.randint(1, 4))]
            sampling, n = draw.choice([GREEDY, GREEDY, PENALISED, PENALISED, MASKED]), draw.choice([1, 1, 3, ROWS + 2])
            options = {"prompt_logprobs": draw.random() < 0.1, "is_background": draw.random() < 0.3}
            rig.request(ask(prompt, draw.randint(1, 34), sampling, n=n, adapter=adapter, **options))
        elif action < 0.08 and rig.tasks:
            rig.loop.abort(draw.choice(rig.tasks[-6:]))
        elif action < 0.09:
            rig.runner.fail_in = draw.choice(["launch", "collect"])
        elif action < 0.092 and not rig.runner.fail_in:
            rig.loop.reset_prefix_cache()
        elif action > 0.97:
            rig.probe(Probe(tuple(stem), tuple(Continuation((end,), ((0, (0,)),)) for end in range(3)), adapter))
        rig.turn()
    rig.drain()

    assert rig.loop.scheduler.usage() == (0, 0, 0, 0)
    assert rig.loop.scheduler.preemptions > 0 or seed >= 4  # A few seeds of the sweep never run short.
    if drafter:
        assert rig.loop.speculator.drafted > rig.loop.speculator.accepted > 0
    assert {sample.last.finish_reason for _, sample in rig.samples} - {"cancelled"} == {"length"}
    assert store is None or store.used <= store.size
    rig.check_samples()
    for request, sample in rig.samples:
        text, start = [*request.prompt_ids, *sample.ids], len(request.prompt_ids)
        if sample.ids and request.prompt_logprobs:
            answers = [token.logprob for token in sample.updates[0].prompt]
            assert answers == [next_token(text[:stop]) for stop in range(1, start)]
    for probe, future in rig.probes:
        expected = tuple(((next_token([*probe.context_ids, end]),),) for end in range(3))
        assert future.cancelled() or future.result(timeout=0).logprobs == expected


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_a_draft_model_in_a_tight_pool_gets_the_right_pages_and_counts_and_frees_them(layouts, monkeypatch):
    draw = random.Random(0)

    class SometimesWrong(FakeRunner):
        def collect(self, pending):
            return [
                (chunk, tuple(Token(token.id + (draw.random() < 0.15), 0.0) for token in tokens))
                for chunk, tokens in super().collect(pending)
            ]

    manifest = toy_manifest(layouts, threshold=40, rollback=15)
    pool = PoolSize(tuple(group.pages_for(64) + 1 for group in manifest.cache_groups), bytes=0, max_context=64)
    runner = SometimesWrong(manifest, pool.pages)
    monkeypatch.setattr(drafters, "ModelRunner", lambda *arguments: runner)
    drafter = ModelDrafter(types.SimpleNamespace(manifest=manifest), manifest, pool, VOCAB, progress=None)
    drafter.cost = StepCost(fixed=0, per_row=0)
    rig = Rig(("paged",), (32,), drafter=drafter)
    for _ in range(300):
        action = draw.random()
        if action < 0.1:
            prompt = [draw.randrange(3) for _ in range(draw.randint(1, 60))]
            rig.request(ask(prompt, draw.randint(1, 34), draw.choice([GREEDY, PENALISED]), n=draw.choice([1, 3])))
        elif action < 0.11:
            runner.fail_in = draw.choice(["launch", "collect"])
        rig.turn()
        drafter._scheduler.check()
    rig.drain()

    assert drafter._scheduler.usage() == (0, 0, 0, 0)
    assert rig.loop.speculator.drafted > rig.loop.speculator.accepted > 0
    for request, sample in rig.samples:
        text, start = [*request.prompt_ids, *sample.ids], len(request.prompt_ids)
        assert sample.ids == [next_token(text[: start + count]) for count in range(request.max_new_tokens)]


def test_a_long_prompt_is_chunked_beside_running_decodes():
    rig = Rig(("paged",), (64,))
    rig.request(ask([1, 2], 20))
    rig.turn()
    rig.request(ask([0] * 100, 1))
    rig.drain()
    mixed = [[len(chunk.tokens) for chunk in step.chunks] for step in rig.runner.steps[1:5]]
    assert mixed == [[1, CHUNK - 1]] * 3 + [[1, 100 - 3 * (CHUNK - 1)]]
    assert {step.bucket.phase for step in rig.runner.steps[5:]} == {"decode"}


@pytest.mark.parametrize("sampling", [GREEDY, PENALISED, MASKED], ids=["plain", "penalised", "masked"])
def test_decode_takes_its_token_from_the_step_before_unless_a_mask_needs_it(sampling):
    rig = Rig(("paged",), (64,))
    (sample,) = rig.request(ask([1, 2], 3, sampling))
    rig.request(ask([2, 1], 3))
    rig.drain()
    expected = sample.ids[:2] if sampling is MASKED else [~0] * 2
    assert [step.chunks[0].tokens for step in rig.runner.steps[1:]] == [(token,) for token in expected]


def test_a_sequences_counts_are_sent_once_and_a_step_with_no_penalty_updates_none():
    rig = Rig(("paged",), (64,))
    rig.request(ask([1, 2], 5, PENALISED))
    rig.request(ask([2, 1], 6))
    rig.drain()
    *penalised, plain = (step.count_updates for step in rig.runner.steps)
    assert [len(updates.loads) for updates in penalised] == [1, 0, 0, 0]
    assert plain is None


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_samples_run_their_prompt_once(layouts):
    rig = Rig(layouts, (64,) * len(layouts))
    rig.request(ask(range(41), 1, n=4))
    rig.drain()
    assert sum(len(chunk.tokens) for step in rig.runner.steps for chunk in step.chunks) == 40 + 4


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_prompts_that_arrive_together_share_their_prefix(layouts):
    rig = Rig(layouts, (64,) * len(layouts))
    samples = [rig.request(ask([0] * 20 + [index] * 20, 1))[0] for index in range(1, 6)]
    rig.drain()
    # State is kept where a second prompt shows that prompts part.
    second = 0 if "state" in layouts else PAGE
    assert [sample.last.cached_tokens for sample in samples] == [0, second, PAGE, PAGE, PAGE]


def test_a_ring_gives_up_a_long_chunks_pages_as_soon_as_it_decodes():
    rig = Rig(("ring",), (64,))
    rig.request(ask([0] * (CHUNK - 2), 20))
    rig.request(ask([1], 20))
    rig.turn()
    assert rig.loop.scheduler.usage().pages == 2 + 1
    rig.turn()
    assert rig.loop.scheduler.usage().pages == 1 + 1


def test_a_sequence_with_a_prefix_hit_can_still_take_back_its_tentative_tokens():
    manifest, tokens = toy_manifest(("ring",)), [0] * (2 * PAGE + 1)
    scheduler, runner = Scheduler(manifest, (64,)), FakeRunner(manifest, (64,))
    new_item = functools.partial(WorkItem, (0,), 64, SamplerState.of(ask([0], 63), seed=0, sample=0))

    def guess(item, tokens, tentative):
        scheduler.rewrite(item, tokens, tentative)
        while step := scheduler.plan():
            ((chunk, sampled),) = runner.collect(runner.launch(step, {}))
            scheduler.accept(chunk, ())
        return sampled[0].id

    first, second = new_item(), new_item()
    scheduler.add([first])
    guess(first, tokens, 0)
    scheduler.add([second])
    assert guess(second, tokens, 15) == next_token(tokens)
    changed = [*tokens[: PAGE + 2], 1]
    assert guess(second, changed, 0) == next_token(changed)


def test_a_request_that_was_checked_before_the_tower_shrank_the_pool_fails_alone():
    rig = Rig(("paged",), (8,))
    (short,) = rig.request(ask([1], 20))
    rig.loop.load_tower(PoolSize((4,), bytes=0, max_context=4 * PAGE))
    (late,) = rig.request(ask([0] * 100, 2))
    rig.drain()
    assert "room for a context of 64" in str(late.last.error)
    assert short.last.finish_reason == "length"


def test_the_lowest_free_page_goes_first_and_a_prefix_outlives_its_continuation():
    pool = PagePool(4)
    pages = [pool.allocate() for _ in range(3)]
    assert pages == [0, 1, 2]
    pool.set_hash(0, b"first")
    pool.set_hash(1, b"second")
    pool.release(pages)
    assert [pool.allocate() for _ in range(3)] == [2, 3, 1]
    assert pool.by_hash == {b"first": 0}


def test_a_page_outside_the_pool_is_an_error_on_the_host():
    with pytest.raises(IndexError, match="Page 4 is outside a pool of 4"):
        PagePool(4).hold([4])
