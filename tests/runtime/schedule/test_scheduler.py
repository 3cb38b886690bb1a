"""The scheduler against a pretend device, which checks that every page it reads holds what the sequence put there."""

import dataclasses
import random

import pytest

from tests.runtime.toy import CHUNK, GREEDY, PAGE, ROWS, WINDOW, toy_adapter, toy_manifest
from tomlm.runtime.schedule.cache.pool import PagePool
from tomlm.runtime.schedule.sampler_state import Rules
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.sequence import Sequence

LAYOUTS = [("paged",), ("contiguous",), ("ring",), ("state",), ("paged", "ring"), ("contiguous", "ring", "state")]


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def sequence(prompt, count, adapter=None):
    return Sequence(list(prompt), len(prompt) + count, Rules(GREEDY, len(prompt), 0), adapter)


class Rig:
    """Runs one step behind the scheduler, as the engine does."""

    def __init__(self, layouts, pages, threshold=None, may_burst=False):
        self.may_burst = may_burst
        self.manifest = toy_manifest(layouts, slots=2, threshold=threshold)
        self.scheduler = Scheduler(self.manifest, pages)
        self.memory = [[{} for _ in range(count)] for count in pages]
        self.slots, self.texts, self.sampled, self.flight = {-1: None}, {}, [], None
        self.live, self.finished, self.steps = set(), [], []

    def add(self, *samples):
        samples[0].followers, samples[0].fork_at = list(samples[1:]), len(samples[0].tokens) - 1
        self.scheduler.add(samples[0])
        self.live |= set(samples)

    def cancel(self, samples):
        for sample in samples:
            self.scheduler.remove(sample)
            self.live.discard(sample)

    def turn(self):
        if self.flight and self.flight[0].needs_host:
            self.land()
        step = self.scheduler.plan(self.may_burst)
        flight = step and (step, self.execute(step))
        self.land()
        self.flight = flight
        self.scheduler.check()

    def drain(self):
        for _ in range(5000):
            if not self.live and not self.flight:
                return
            self.turn()
        pytest.fail("The scheduler makes no progress.")

    def land(self):
        step, results = self.flight or (None, [])
        self.flight = None
        for chunk, tokens in zip(step.chunks if step else [], results, strict=True):
            if tokens and chunk.sequence in self.live:
                agreed = next((i for i, guess in enumerate(chunk.draft) if guess != tokens[i]), len(chunk.draft))
                for arrival in [[token] for token in tokens] if step.burst > 1 else [tokens[: agreed + 1]]:
                    self.scheduler.accept(chunk, arrival)
                if len(chunk.sequence.tokens) == chunk.sequence.limit:
                    self.cancel([chunk.sequence])
                    self.finished.append(chunk.sequence)
            elif chunk.sequence.rules is None and chunk.stop == chunk.sequence.limit:
                self.cancel([chunk.sequence])

    def execute(self, step):
        self.steps.append(step)
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= step.bucket.tokens
        assert sum(max(chunk.rows, 1) for chunk in step.chunks) <= step.bucket.sequences
        self.slots |= step.loads
        for group, source, target in step.copies:
            self.memory[group][target] = dict(self.memory[group][source])
        results = [self.run_chunk(chunk) for chunk in step.chunks]
        first = step.chunks[0]
        for ahead in range(1, step.burst):
            again = dataclasses.replace(
                first, start=first.start + ahead, tokens=results[0][-1:], horizon=first.horizon + ahead
            )
            results[0] += self.run_chunk(again)
        self.sampled = [token for tokens in results for token in tokens]
        return results

    def run_chunk(self, chunk):
        owner, threshold = chunk.sequence, self.manifest.prefill_again_past
        known = max(owner.tokens, self.texts.get(owner, []), key=len)
        tokens = known[: chunk.start] + [self.sampled[~t] if t < 0 else t for t in chunk.tokens]
        self.texts[owner] = tokens[: chunk.stop - len(chunk.draft)]
        digest = owner.adapter and owner.adapter.digest
        assert digest == (self.slots[owner.slot] and self.slots[owner.slot].digest)
        marks = [hash((digest, threshold and chunk.horizon > threshold))]
        for token in tokens:
            marks.append(hash((marks[-1], token)))
        for layout, memory, held in zip(self.manifest.cache_groups, self.memory, owner.lease.holdings, strict=True):
            if layout.layout == "state":
                assert chunk.start == 0 or memory[held.pages[0]]["state"] == marks[chunk.start]
                memory[held.pages[0]]["state"] = marks[chunk.stop]
                continue
            if layout.layout == "contiguous":
                assert held.pages == list(range(held.pages[0], held.pages[-1] + 1))
            first = max(chunk.start - WINDOW + 1, 0) if layout.layout == "ring" else 0
            assert held.first <= first // PAGE
            for position in range(first, chunk.stop):
                page = memory[held.pages[position // PAGE - held.first]]
                if position >= chunk.start:
                    page[position % PAGE] = marks[position + 1]
                assert page[position % PAGE] == marks[position + 1]
        return [next_token(tokens[:stop]) for stop in range(chunk.stop - chunk.rows + 1, chunk.stop + 1)]


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
@pytest.mark.parametrize("seed", [0, 1, 2, 3, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 60))])
def test_admit_step_cancel_and_preempt_never_leak_or_double_book_a_page(layouts, seed):
    draw = random.Random(seed)
    least = [group.pages_for(128) for group in toy_manifest(layouts).cache_groups]
    rig = Rig(layouts, tuple(pages + seed % 4 * 3 for pages in least), 50 if seed % 2 else None, may_burst=True)
    stems = [[draw.randrange(3) for _ in range(90)] for _ in range(2)]
    adapters, requests = [None, None, *map(toy_adapter, range(3))], []
    for _ in range(600):
        action = draw.random()
        if action < 0.06:
            prompt = draw.choice(stems)[: draw.randrange(90)] + [draw.randrange(3) for _ in range(draw.randint(1, 4))]
            count, adapter = draw.randint(1, 34), draw.choice(adapters)
            requests.append([sequence(prompt, count, adapter) for _ in range(draw.choice([1, 1, 3, ROWS + 2]))])
            rig.add(*requests[-1])
        elif action > 0.97:
            context, adapter = draw.choice(stems)[: draw.randrange(90)], draw.choice(adapters)
            requests.append([Sequence([*context, end], len(context) + 1, adapter=adapter) for end in range(3)])
            rig.add(*requests[-1])
        elif action < 0.08 and requests:
            rig.cancel(draw.choice(requests[-6:]))
        elif action < 0.2 and "state" not in layouts and rig.manifest.prefill_again_past is None:
            rig.land()
            for running in rig.scheduler.running:
                while (
                    running.wanted == 1
                    and running.length + len(running.draft) + 1 < running.limit
                    and draw.random() < 0.8
                ):
                    running.draft.append(next_token(running.tokens + running.draft) + (draw.random() < 0.2))
        rig.turn()
    rig.drain()

    assert all(group.pool.held == 0 for group in rig.scheduler.ledger.groups)
    assert rig.scheduler.preemptions > 0 or seed >= 4  # A few seeds of the sweep never run short.
    assert rig.finished
    for done in rig.finished:
        start = done.rules.prompt_length
        assert done.tokens[start:] == [next_token(done.tokens[:stop]) for stop in range(start, done.limit)]


def test_a_long_prompt_is_chunked_beside_running_decodes():
    rig = Rig(("paged",), (64,))
    short, long = sequence([1, 2], 20), sequence([0] * 100, 1)
    rig.add(short)
    rig.turn()
    rig.add(long)
    rig.drain()
    mixed = [[len(chunk.tokens) for chunk in step.chunks] for step in rig.steps[1:5]]
    assert mixed == [[1, CHUNK - 1]] * 3 + [[1, 100 - 3 * (CHUNK - 1)]]
    assert {step.bucket.phase for step in rig.steps[5:]} == {"decode"}


def test_decode_takes_its_token_from_the_step_before_unless_the_host_needs_it():
    rig = Rig(("paged",), (64,))
    rig.add(sequence([1, 2], 4))
    rig.drain()
    assert [step.chunks[0].tokens for step in rig.steps] == [[1, 2], [~0], [~0], [~0]]
    penalised = sequence([1, 2], 4)
    penalised.rules.needs_tokens = True
    rig.add(penalised)
    rig.drain()
    assert [step.chunks[0].tokens for step in rig.steps[5:]] == [[token] for token in penalised.tokens[2:5]]


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_samples_run_their_prompt_once(layouts):
    rig = Rig(layouts, (64,) * len(layouts))
    rig.add(*(sequence(range(41), 1) for _ in range(4)))
    rig.drain()
    assert sum(len(chunk.tokens) for step in rig.steps for chunk in step.chunks) == 40 + 4


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_prompts_that_arrive_together_share_their_prefix(layouts):
    rig = Rig(layouts, (64,) * len(layouts))
    prompts = [sequence([0] * 20 + [index] * 20, 1) for index in range(1, 6)]
    for prompt in prompts:
        rig.add(prompt)
    rig.drain()
    # State is kept where a second prompt shows that prompts part.
    second = 0 if "state" in layouts else PAGE
    assert [prompt.reused for prompt in prompts] == [0, second, PAGE, PAGE, PAGE]


def test_a_preempted_sequence_can_still_take_back_its_tentative_tokens():
    rig, tokens = Rig(("ring",), (64,)), [0] * (2 * PAGE + 1)
    rig.add(sequence(tokens, 1))
    rig.drain()
    shadow = sequence(tokens, 9)
    shadow.tentative = 15
    rig.add(shadow)
    rig.turn()
    rig.land()
    del shadow.tokens[PAGE + 2 :]
    shadow.tentative = 0
    rig.scheduler.truncate(shadow, PAGE + 1)
    rig.drain()
    assert shadow in rig.finished


def test_the_lowest_free_page_goes_first_and_a_prefix_outlives_its_continuation():
    pool = PagePool(4)
    pages = [pool.allocate() for _ in range(3)]
    assert pages == [0, 1, 2]
    pool.name(0, b"first")
    pool.name(1, b"second")
    pool.release(pages)
    assert [pool.allocate() for _ in range(3)] == [2, 3, 1]
    assert pool.named == {b"first": 0}


def test_a_page_outside_the_pool_is_an_error_on_the_host():
    with pytest.raises(IndexError, match="Page 4 is outside a pool of 4"):
        PagePool(4).hold([4])
