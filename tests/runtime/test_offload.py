"""KV offload through the real runner."""

import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest

import tomlm
from tests.runtime.toy import PAGE, Toy, ask, prompt_of, run
from tests.support import tiny_checkpoint, tiny_compiled
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.runtime.engine import Engine
from tomlm.runtime.engine.offload import KVOffload, page_identity


def test_swapped_sequences_give_the_same_tokens_and_their_replies_are_kept():
    toy, prompts = Toy(("paged", "ring", "state")), [prompt_of(10 + 3 * seed, seed) for seed in range(3)]
    engine = Engine(toy.compiled, kv_memory=20 * 4 * PAGE, kv_offload=KVOffload(2**20))
    samples = run(engine, *(ask(prompt, 90) for prompt in prompts))
    assert [sample.ids for sample in samples] == [toy.greedy(prompt, 90) for prompt in prompts]
    assert engine.stats().preemptions > 0
    for prompt, sample in zip(prompts, samples, strict=True):
        (reply,) = run(engine, ask([*prompt, *sample.ids, 1], 2))
        assert (reply.ids, reply.last.cached_tokens) == (toy.greedy([*prompt, *sample.ids, 1], 2), 96)


def test_a_folder_serves_a_later_engine_only_if_every_byte_of_the_weights_is_the_same(tmp_path):
    toy, prompt = Toy(), prompt_of(70)
    tuned = toy.compiled.read_weight("table")
    tuned[50, 30] += 1e-3

    def cached(compiled):
        engine = Engine(compiled, kv_offload=KVOffload(2**20, tmp_path))
        (sample,) = run(engine, ask(prompt, 2))
        engine.close()
        assert sample.ids == toy.greedy(prompt, 2)
        return sample.last.cached_tokens

    other = dataclasses.replace(toy.compiled, read_weight=lambda name: tuned)
    assert [cached(compiled) for compiled in (toy.compiled, other, toy.compiled)] == [0, 0, 64]


def test_no_page_in_the_folder_outlives_its_weights(tmp_path):
    engine, prompt = Engine(Toy().compiled, kv_offload=KVOffload(2**20, tmp_path)), prompt_of(70)
    table, cached = np.array(engine._loop.runner.weights["table"]), []
    for change in (0, 0, 1):
        engine.update_weights({"table": WeightUpdate(functools.partial(np.add, table, change))})
        cached += [sample.last.cached_tokens for sample in run(engine, ask(prompt, 1))]
    engine.close()
    assert cached == [0, 64, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offload_dir": "kv"}, "needs a size"),
        ({"kv_offload": 100}, "one page needs"),
        ({"kv_offload": "900TiB"}, "the host has"),
        ({"kv_offload": "1MiB", "kv_offload_dir": __file__}, "Cannot make the folder"),
    ],
)
def test_an_offload_that_cannot_work_is_refused(options, message):
    with pytest.raises(TomlmError, match=message):
        tomlm.load(tiny_checkpoint(), **options)


@pytest.mark.full
def test_options_that_change_a_page_change_its_identity_and_others_do_not():
    def identity(**options):
        runner = Engine(tiny_compiled(**options), kv_memory=2**20)._loop.runner
        return page_identity(runner.compiled, runner.weights)

    changes = [{}, {"kv_dtype": "int8"}, {"quantize": "int8"}, {"tp": 2}, {"kv_layout": "contiguous"}]
    assert len({identity(**options) for options in changes}) == len(changes)
    assert page_identity(tiny_compiled()) != page_identity(tiny_compiled(quantize="int8"))
    assert identity() == identity(max_context=100, max_sequences=2, max_step_tokens=8, max_adapters=1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", {"tp": 2, "kv_dtype": "int8"}),
        ("qwen3_next", {}),
        ("deepseek_v3", {"kv_layout": "contiguous", "kv_dtype": "bfloat16", "expert_memory": "64KiB"}),
    ],
)
def test_real_pages_come_back_from_a_folder(name, options, tmp_path):
    def answer():
        offload = {"kv_offload": "64MiB", "kv_offload_dir": tmp_path, "kv_memory": "8MiB"}
        with tomlm.load(tiny_checkpoint(name), max_step_tokens=8, **offload, **options) as model:
            return model.generate([prompt_of(70)], max_new_tokens=1, temperature=0, top_logprobs=3)[0]

    cold, warm = answer(), answer()
    assert (cold.timings.cached_tokens, warm.timings.cached_tokens) == (0, 64)
    assert warm.top_logprobs == cold.top_logprobs


@pytest.mark.full
def test_a_program_that_never_closes_its_model_still_stores_its_pages(tmp_path):
    script = (
        "import sys, tomlm\n"
        "model = tomlm.load(sys.argv[1], kv_offload='8MiB', kv_offload_dir=sys.argv[2])\n"
        "model.generate([list(range(32))], max_new_tokens=1)\n"
    )
    ended = subprocess.run([sys.executable, "-c", script, tiny_checkpoint(), tmp_path], capture_output=True, check=True)
    assert b"Traceback" not in ended.stderr
    assert len(list(tmp_path.glob("*.kv"))) == 2
