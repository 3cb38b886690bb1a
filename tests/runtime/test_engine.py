import concurrent.futures
import dataclasses
import gc
import queue
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.runtime.toy import CONTEXT, PAGE, ROWS, VOCAB, Toy, ask, generate, prompt_of, run, toy_adapter
from tomlm.core.errors import TomlmError
from tomlm.core.kernels import graphs
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.runner import ModelRunner
from tomlm.runtime.request import Adapter, Continuation, Probe, Sampling

HYBRID = ("paged", "ring", "state")
PAGE_BYTES = 4 * PAGE


def settle(engine):
    """The stats once the loop has ended."""
    engine.close()
    return engine.stats()


def test_prompt_logprobs_are_whole_on_a_warm_cache_and_with_no_new_tokens():
    toy, prompt = Toy(), prompt_of(100)
    engine = Engine(toy.compiled)
    generate(engine, prompt, 1)
    samples = run(engine, *(ask(prompt, count, n=2, prompt_logprobs=True, top_logprobs=1) for count in (0, 3)))
    expected = [toy.logprobs(prompt[:stop]) for stop in range(1, 100)]
    assert [len(sample.ids) for sample in samples] == [0, 0, 3, 3]
    for first, *later in (sample.updates for sample in samples):
        assert [token.id for token in first.prompt] == prompt[1:]
        assert [token.top[0][0] for token in first.prompt] == [row.argmax() for row in expected]
        logprobs = [row[token] for row, token in zip(expected, prompt[1:], strict=True)]
        assert [token.logprob for token in first.prompt] == pytest.approx(logprobs, abs=1e-5)
        assert all(update.prompt is None for update in later)


def test_a_stop_id_is_delivered_last_and_outranks_the_length():
    toy, prompt = Toy(), prompt_of(5)
    expected = toy.greedy(prompt, 4)
    samples = run(Engine(toy.compiled), *(ask(prompt, count, stop_ids=frozenset(expected[3:])) for count in (9, 4, 3)))
    ends = [(sample.ids, sample.last.finish_reason) for sample in samples]
    assert ends == [(expected, "stop"), (expected, "stop"), (expected[:3], "length")]


@pytest.mark.parametrize("layouts", [("paged",), HYBRID], ids="+".join)
def test_a_lone_sequence_decodes_in_bursts_and_a_stop_leaves_the_prefix_cache_right(layouts):
    toy = Toy(layouts)
    engine = Engine(toy.compiled)
    (sample,) = run(engine, ask([1], 100))
    assert [update.tokens[0].id for update in sample.updates] == toy.greedy([1], 100)
    assert engine.stats().steps < 20
    for length in range(1, PAGE):  # The stop is the last token of a page, at every place in a burst.
        prompt = prompt_of(length, length)
        expected = toy.greedy(prompt, PAGE - length)
        stops = frozenset({expected[-1], prompt[-1]})
        ids = generate(engine, prompt, 40, stop_ids=stops)
        assert ids == expected[: 1 + min(index for index, token in enumerate(expected) if token in stops)]
        assert generate(engine, [*prompt, *ids, 1], 3) == toy.greedy([*prompt, *ids, 1], 3)


def test_a_prefix_is_reused_only_under_the_same_adapter_content():
    toy, prompt = Toy(slots=2), prompt_of(50)
    engine = Engine(toy.compiled)
    for reused in (0, 48):
        for shift in (0, 1, 2, 3):
            (sample,) = run(engine, ask(prompt, 5, adapter=toy_adapter(shift) if shift else None))
            assert (sample.ids, sample.last.cached_tokens) == (toy.greedy(prompt, 5, shift), reused)


def test_more_adapters_than_slots_share_batches():
    toy, prompt = Toy(slots=2), prompt_of(9)
    shifts = [1, 0, 2, 3, 1, 4, 0, 2]
    samples = run(Engine(toy.compiled), *(ask(prompt, 9, adapter=toy_adapter(s) if s else None) for s in shifts))
    assert [sample.ids for sample in samples] == [toy.greedy(prompt, 9, shift) for shift in shifts]


def test_a_plain_model_gets_slots_and_keeps_its_cache():
    toy, prompt = Toy(), prompt_of(40)
    engine = Engine(toy.compiled)
    generate(engine, prompt, 1)
    with pytest.raises(TomlmError, match="no adapter slots"):
        generate(engine, prompt, 1, adapter=toy_adapter(1))
    engine.replace_functions(Toy(slots=2).compiled)
    base, adapted = run(engine, ask(prompt, 5), ask(prompt, 5, adapter=toy_adapter(1)))
    assert (base.ids, adapted.ids) == (toy.greedy(prompt, 5), toy.greedy(prompt, 5, 1))
    assert base.last.cached_tokens == 32


def test_adapter_slots_that_do_not_fit_leave_the_model_as_it_was(monkeypatch):
    toy, prompt, allocate = Toy(), prompt_of(5), Placement.adapters

    def allocate_none(placement):
        if placement.manifest.adapter_slots:
            raise MemoryError
        return allocate(placement)

    engine = Engine(toy.compiled)
    monkeypatch.setattr(Placement, "adapters", allocate_none)
    with pytest.raises(MemoryError):
        engine.replace_functions(Toy(slots=2).compiled)
    assert generate(engine, prompt, 3) == toy.greedy(prompt, 3)
    monkeypatch.setattr(Placement, "free_bytes", lambda placement: 31)
    with pytest.raises(TomlmError, match="adapter slots take 32 bytes, and 31 are free"):
        engine.replace_functions(Toy(slots=2).compiled)


def test_windowed_and_recurrent_layers_reuse_only_what_they_still_hold():
    toy, prompt = Toy(HYBRID), prompt_of(70)
    engine, reused = Engine(toy.compiled), []
    for each in (prompt, prompt[:20] + [1] * 30, prompt[:20] + [2] * 30, prompt, prompt[:6]):
        (sample,) = run(engine, ask(each, 20))
        assert sample.ids == toy.greedy(each, 20)
        reused.append(sample.last.cached_tokens)
    assert reused == [0, 0, 16, 64, 0]


def test_preemption_changes_neither_tokens_nor_penalties_nor_usage():
    compiled, sampling = Toy().compiled, Sampling(seed=1, frequency_penalty=0.7, repetition_penalty=1.2)
    requests = [ask([1, 2, 3], 20, sampling), ask([4, 5, 6], 20, sampling), ask([7, 8, 9], 20, Sampling(seed=2))]
    tight = Engine(compiled, kv_memory=2 * PAGE_BYTES)
    assert [sample.updates for sample in run(tight, *requests)] == [s.updates for s in run(Engine(compiled), *requests)]
    stats = settle(tight)
    assert stats.preemptions > 0
    assert (stats.prompt_tokens, stats.generated_tokens) == (9, 60)


@pytest.mark.parametrize("pages", [6, 200], ids=["preempted", "roomy"])
def test_penalties_are_right_after_forks_prefix_hits_and_steps_sat_out(pages):
    toy, prompt = Toy(), prompt_of(35)
    engine = Engine(toy.compiled, kv_memory=pages * PAGE_BYTES)
    requests = [
        ask(prompt, 30, Sampling(temperature=0, repetition_penalty=1.5, frequency_penalty=0.3), n=ROWS + 2),
        ask(prompt, 30),
        ask([*prompt, 1], 30, Sampling(temperature=0, presence_penalty=-1.1, frequency_penalty=0.4)),
    ]
    expected = [toy.greedy(each.prompt_ids, 30, sampling=each.sampling) for each in requests for _ in range(each.n)]
    assert expected[0] != toy.greedy(prompt, 30)
    samples = run(engine, *requests)
    assert [sample.ids for sample in samples] == expected
    assert samples[-1].last.cached_tokens == 32
    assert (engine.stats().preemptions > 0) == (pages == 6)


@pytest.mark.parametrize("steps", [0, 1, 3, 6], ids=["queued", "prefill", "forked", "decode"])
def test_cancelling_frees_every_sample(steps):
    engine, ends = Engine(Toy(slots=2).compiled), queue.SimpleQueue()
    ticks = iter(range(1, 1000))

    def clock(update):
        if next(ticks) == steps:
            handle.cancel()
        return ends.empty()

    with engine.together():
        engine.submit(ask([1], 100), clock)
        request = ask(prompt_of(90), 30, n=2, adapter=toy_adapter(1))
        handle = engine.submit(request, lambda update: update.finish_reason is None or ends.put(update) or True)
        if steps == 0:
            handle.cancel()
    assert sorted((end.sample, end.finish_reason) for end in (ends.get(timeout=60), ends.get(timeout=60))) == [
        (0, "cancelled"),
        (1, "cancelled"),
    ]
    stats = settle(engine)
    assert (stats.running, stats.waiting, stats.pages_used, stats.adapters_in_use) == (0, 0, 0, 0)
    assert ends.empty()


def test_a_listener_can_end_its_sample_and_a_broken_one_harms_no_other():
    toy, heard, failed = Toy(), [], []
    engine = Engine(toy.compiled)
    with engine.together():
        engine.submit(ask([1], 20), lambda update: heard.append(update) or len(heard) < 3)
        engine.submit(ask([2], 20), lambda update: failed.append(update.finish_reason) or 1 / 0)
    assert generate(engine, [3], 20) == toy.greedy([3], 20)
    assert (len(heard), failed) == (3, [None, "error"])


def test_a_sequence_that_crosses_the_threshold_is_prefilled_again():
    toy = Toy(HYBRID, threshold=40)
    engine, prompts = Engine(toy.compiled), [prompt_of(35), prompt_of(60), prompt_of(40), prompt_of(35)]
    samples = run(engine, *(ask(prompt, 12, n=2) for prompt in prompts))
    assert [sample.ids for sample in samples] == [toy.greedy(prompt, 12) for prompt in prompts for _ in range(2)]
    assert engine.stats().preemptions == 0


def test_nothing_compiles_after_warm_up():
    engine, compiled = Engine(Toy(slots=2).compiled), []
    engine.warm_up()
    options = Sampling(top_k=3, top_p=0.5, seed=1, presence_penalty=1, no_repeat_ngram_size=2, logit_bias={1: 2})

    def listen(event, seconds, **details):
        if "compile" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        requests = [ask(prompt_of(70), 5, options, n=3, top_logprobs=5, prompt_logprobs=True), ask([1], 9)]
        run(engine, *requests, *(ask([1], 2, adapter=toy_adapter(shift)) for shift in range(4)))
        assert compiled == []
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("layouts", [("paged",), ("contiguous",), HYBRID], ids="+".join)
def test_500_requests_and_probes_finish_in_a_pool_that_holds_8(layouts):
    toy = Toy(layouts)
    engine = Engine(toy.compiled, kv_memory=16 * PAGE_BYTES if len(layouts) == 1 else 38 * PAGE_BYTES)
    assert engine.capacity(32) == 8
    prompts = [prompt_of(10 + seed % 16, seed) for seed in range(500)]
    branches = tuple(Continuation((token, 2), ((1, (5,)),)) for token in range(3))
    futures = [engine.score(Probe(tuple(prompt), branches)) for prompt in prompts[:100]]
    samples = run(engine, *(ask(prompt, 7) for prompt in prompts))
    assert [sample.ids for sample in samples] == [toy.greedy(prompt, 7) for prompt in prompts]
    for prompt, future in zip(prompts, futures, strict=False):
        expected = [[[toy.logprobs([*prompt, token, 2])[5]]] for token in range(3)]
        np.testing.assert_allclose(future.result().logprobs, expected, atol=1e-5)
    assert settle(engine).pages_used == 0


def test_a_probe_runs_its_context_once_and_its_branches_in_one_pass():
    toy, context = Toy(), prompt_of(21)
    engine, many = Engine(toy.compiled), tuple(range(VOCAB)) * 5
    branches = (
        Continuation((1, 2, 3), ((2, (4, 5)), (0, many))),
        Continuation((6,), ()),
        Continuation((7, 8), ((1, (9,)), (1, ()))),
    )
    result = engine.score(Probe(tuple(context), branches)).result()
    assert engine.stats().steps == 2
    for branch, reads in zip(branches, result.logprobs, strict=True):
        for (index, candidates), logprobs in zip(branch.reads, reads, strict=True):
            expected = toy.logprobs([*context, *branch.ids[: index + 1]])[list(candidates)]
            assert logprobs == pytest.approx(tuple(expected), abs=1e-5)
    assert (result.cached_tokens, engine.score(Probe(tuple(context), branches)).result().cached_tokens) == (0, 16)


@pytest.mark.parametrize(
    ("layouts", "reused"), [(("paged",), 27), (("paged", "ring"), 27), (("contiguous",), 16)], ids=str
)
def test_a_probe_reuses_the_start_of_a_page_and_leaves_the_page_as_it_was(layouts, reused):
    toy = Toy(layouts)
    engine, first = Engine(toy.compiled), prompt_of(40)
    branches = tuple(Continuation((token,), ((0, (5,)),)) for token in range(2))
    for context, cached in [(first, 0), (first[:27] + prompt_of(9, 1), reused), (first[:27], reused), (first, 32)]:
        result = engine.score(Probe(tuple(context), branches)).result()
        assert result.cached_tokens == cached
        expected = [[[toy.logprobs([*context, token])[5]]] for token in range(2)]
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-5)
    assert settle(engine).pages_used == 0


def test_a_cancel_that_overtakes_its_request_leaks_nothing():
    engine = Engine(Toy().compiled)
    with engine.together():
        canceller = threading.Thread(target=engine.submit(ask([1, 2], 5), lambda update: True).cancel)
        canceller.start()
        canceller.join()
    stats = settle(engine)
    assert (stats.running, stats.pages_used, stats.steps) == (0, 0, 0)


def test_a_cancelled_probe_runs_nothing():
    engine = Engine(Toy().compiled)
    with engine.together():
        engine.score(Probe((1, 2), (Continuation((3,), ((0, (4,)),)),))).cancel()
    assert settle(engine).steps == 0


def test_threads_may_share_an_engine():
    toy, prompts = Toy(), [prompt_of(20, seed) for seed in range(24)]
    engine = Engine(toy.compiled)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        outputs = list(threads.map(lambda prompt: generate(engine, prompt, 6), prompts))
    assert outputs == [toy.greedy(prompt, 6) for prompt in prompts]


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on():
    toy, failures = Toy(), [OSError("no room")]

    def progress(stage, done, total):
        if "decode" in stage and failures:
            raise failures.pop()

    engine, prompt = Engine(toy.compiled, progress=progress), prompt_of(20)
    with pytest.raises(OSError, match="no room"):
        generate(engine, prompt, 5)
    assert generate(engine, prompt, 5) == toy.greedy(prompt, 5)


def test_a_recovery_that_fails_leaves_no_caller_waiting(monkeypatch):
    toy, prompt = Toy(), prompt_of(20)
    engine = Engine(toy.compiled)

    def fail(*arguments, **keywords):
        raise OSError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "launch", fail)
        patch.setattr(ModelRunner, "reset", fail)
        for _ in range(2):
            with pytest.raises(OSError, match="no room"):
                generate(engine, prompt, 5)
    assert generate(engine, prompt, 5) == toy.greedy(prompt, 5)


def test_a_step_that_fails_for_its_graphs_loops_is_compiled_again_and_fails_no_request(monkeypatch):
    toy, prompt, collect, verdicts = Toy(slots=2), prompt_of(20), ModelRunner.collect, [True]
    sampling, stages = Sampling(temperature=0, frequency_penalty=1), []
    engine = Engine(toy.compiled, progress=lambda stage, done, total: done and stages.append(stage))

    def collect_or_fail(runner, pending):
        if verdicts and engine.stats().steps == 3:
            raise RuntimeError("CUDA graph")
        return collect(runner, pending)

    monkeypatch.setattr(ModelRunner, "collect", collect_or_fail)
    monkeypatch.setattr(graphs, "drop_loops", lambda kernels, error: verdicts.pop())
    assert generate(engine, prompt, 9, sampling, adapter=toy_adapter(1)) == toy.greedy(prompt, 9, 1, sampling)
    assert not verdicts
    assert stages.count("Preparing decode for 1 token") == 2


EXIT_WHILE_FREEING = """
import threading, time
from tests.runtime.toy import Toy, ask
from tomlm.runtime.engine import Engine

dropped, freeing = threading.Event(), threading.Event()

class SlowToFree:
    def __call__(self, *progress):
        dropped.wait()

    def __del__(self):
        freeing.set()
        time.sleep(0.5)
        print("freed on", threading.current_thread().name)

dropped.set()
engine = Engine(Toy().compiled, progress=SlowToFree())
dropped.clear()
engine.submit(ask([1], 1), lambda update: True)
del engine
dropped.set()
freeing.wait(200)
"""


def test_the_interpreter_waits_for_a_thread_that_is_freeing_a_dropped_engine():
    command, root = [sys.executable, "-c", EXIT_WHILE_FREEING], Path(__file__).parents[2]
    assert subprocess.check_output(command, cwd=root, text=True) == "freed on tomlm-engine\n"


def test_closing_cancels_and_an_unclosed_engine_is_collected():
    engine, ends, started = Engine(Toy().compiled), [], threading.Event()

    def listen(update):
        ends.append(update.finish_reason)
        engine.close()
        started.set()
        return True

    engine.submit(ask([1], 100), listen)
    started.wait(60)
    engine.close()
    assert ends[-1] == "cancelled"
    with pytest.raises(TomlmError, match="closed"):
        generate(engine, [1], 1)

    unclosed = Engine(Toy().compiled)
    generate(unclosed, [1], 2)
    reference = weakref.ref(unclosed)
    del unclosed
    while any(thread.name == "tomlm-engine" for thread in threading.enumerate()):
        time.sleep(0.01)
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_ids": ()}, "empty"),
        ({"prompt_ids": (1, VOCAB)}, "token id 64. Use ids from 0 to 63"),
        ({"prompt_ids": (-1,)}, "token id -1"),
        ({"max_new_tokens": CONTEXT}, "make 129, and the context holds 128"),
        ({"max_new_tokens": 64}, "make 65, which need 320 bytes of cache, and the pool holds a context of 64"),
        ({"n": 0}, "n is 0"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"sampling": Sampling(temperature=float("nan"))}, "temperature is nan"),
        ({"sampling": Sampling(logit_bias={VOCAB: 1})}, "logit_bias holds the token id 64"),
        ({"adapter": Adapter("a", {"other": (np.ones((1, 1)), np.ones((1, 1)))})}, "'other' does not fit"),
        ({"adapter": Adapter("a", {"site": (np.ones((3, 1)), np.ones((1, 3)))})}, "rank 3 and the slots hold 2"),
    ],
)
def test_what_can_never_run_is_refused_at_once(change, message):
    engine = Engine(Toy(slots=2).compiled, kv_memory=4 * PAGE_BYTES)
    with pytest.raises(TomlmError, match=message):
        engine.submit(dataclasses.replace(ask([1], 1), **change), print)


def test_the_engine_outlives_a_spell_with_no_memory(monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    toy, prompt = Toy(slots=2), prompt_of(5)
    engine = Engine(toy.compiled)
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "collect", exhausted)
        patch.setattr(Placement, "adapters", exhausted)
        for _ in range(2):
            (sample,) = run(engine, ask(prompt, 3, adapter=toy_adapter(1)), may_fail=True)
            assert isinstance(sample.last.error, MemoryError)
    assert generate(engine, prompt, 3, adapter=toy_adapter(1)) == toy.greedy(prompt, 3, shift=1)
