"""The command for a GPU machine, rehearsed at toy size on the CPU."""

import inspect
import json
import os
import pkgutil
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.card import checks, plans
from benchmarks.card.stages import Stage, StageRunner, jobs_that_fit
from tests.ptx import emulated
from tomlm.core.kernels.cuda import targets

SCRIPT = Path(__file__).parents[3] / "benchmarks/gpu.py"


def saved(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def command(folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"OUT": str(folder), "TOMLM_CACHE": str(folder / "cache"), **variables}
    words = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def rehearse(folder, *arguments, **variables):
    done = command(folder, *arguments, "--toy", "--batches", "2", **variables)
    assert done.returncode == 0, done.stdout + done.stderr + (folder / "log.txt").read_text()
    return done.stdout, saved(folder)


@pytest.mark.cuda
@pytest.mark.full
def test_the_checks_carry_on_after_a_hang(tmp_path):
    printed, results = rehearse(tmp_path, "check")
    assert "skipped a hang: stopped after 3 s" in printed
    assert "ok      float32: golden llama" in printed
    assert "ok      float32: products are not cut to TF32" in printed
    (device,) = [result for result in results if result["stage"] == "device"]
    for backend in ("xla", *device["backends"]):
        assert f"ok      toy, {backend} kernels, graphs off: log-probs are off by" in printed


@pytest.mark.cuda
def test_speeds_are_above_zero_and_a_fallback_is_labelled(tmp_path):
    printed, results = rehearse(tmp_path, "speed", "--engines", "tomlm", TOMLM_KERNELS="xla")
    assert "skipped a hang: stopped after 3 s" in printed
    for weights in ("bfloat16", "int4"):
        decode, prefill = [result for result in results if result["stage"] == f"toy tomlm {weights}"]
        assert decode["tokens_per_second"] == pytest.approx(2 / decode["step_seconds"])
        assert min(decode["tokens_per_second"], decode["share_of_bandwidth"], prefill["prefill_seconds"]) > 0
    assert printed.count("[FALLBACK: Using the plain XLA kernels: TOMLM_KERNELS=xla is set.]") == 4


@pytest.mark.reference
def test_transformers_is_timed_in_the_same_way(tmp_path):
    _, results = rehearse(tmp_path, "speed", "--engines", "transformers")
    assert results[-1]["stage"] == "toy transformers bfloat16"
    assert results[-1]["tokens_per_second"] > 0


@pytest.mark.cuda
def test_with_no_gpu_the_real_command_stops_and_does_not_time_the_cpu(tmp_path):
    done = command(tmp_path, "--minutes", "2", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "JAX cannot use a GPU here" in done.stderr
    assert [result["stage"] for result in saved(tmp_path)] == ["device"]


def test_every_stage_of_the_real_plans_fits_its_function(tmp_path):
    stages = []

    class DryRun(StageRunner):
        def run(self, stage):
            inspect.signature(pkgutil.resolve_name(stage.function)).bind(**json.loads(json.dumps(stage.arguments)))
            stages.append(stage)
            logprobs = dict.fromkeys(("prompt", "decoded", "prefilled"), (-1,))
            return [{"stage": stage.name, "bytes_per_second": 1, "fallbacks": [], **logprobs}]

    plans.check(DryRun(tmp_path, {}), ["mosaic", "triton"], toy=False)
    plans.speed(DryRun(tmp_path, {}), ["tomlm"], [1, 128], toy=False)
    assert len(saved(tmp_path)) == 3 * 3 * 3, "each model is compared for each backend in each graph mode"
    assert [stage.arguments["quantize"] for stage in stages[-2:]] == [None, "int4"]


@pytest.mark.cuda
def test_the_kernel_stages_judge_what_is_served_and_name_what_is_not(monkeypatch):
    card = targets.TARGETS["l4"].card
    monkeypatch.setattr(targets, "local_card", lambda: card)
    monkeypatch.setenv("TOMLM_KERNELS", "triton")
    with emulated(card):
        (served,) = checks.matmul([32, 128], "int4", 32)
    assert "int4 matmul is off by" in served["text"]
    assert not served["failed"]
    shape = {"heads": 1, "kv_heads": 1, "key_dim": 64, "value_dim": 64, "scale": 1, "cache_dtype": "float32"}
    assert next(checks.attention(shape))["text"].startswith("decode attention is not served, and goes to xla: ")


@pytest.mark.full
@pytest.mark.parametrize("name", plans.cut_models())
def test_each_cut_model_decodes_as_it_prefills_at_toy_widths(name):
    config, quantize = plans.cut_models()[name]
    (result,) = checks.whole_model(config | plans.TOY | {"num_hidden_layers": 2}, quantize)
    result |= {"stage": name, "fallbacks": []}
    assert not plans.compare(result, result)["failed"]


@pytest.mark.parametrize(("gib", "cores", "jobs"), [(4, 16, 1), (10.5, 16, 2), (73, 64, 8), (73, 4, 2)])
def test_no_more_checks_run_at_once_than_the_card_and_the_host_hold(gib, cores, jobs):
    assert jobs_that_fit(int(gib * 2**30), cores) == jobs


def aborts():
    yield {"text": "first"}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def test_a_stage_that_aborts_keeps_its_results_and_fails_the_run(tmp_path):
    runner = StageRunner(tmp_path, {})
    assert [result["text"] for result in runner.run(Stage("doomed", f"{__name__}:aborts"))] == ["first"]
    runner.deadline = 0
    assert runner.run(Stage("late", f"{__name__}:aborts")) == []
    assert [result["text"] for result in saved(tmp_path)] == [
        "first",
        "ended with status -6; see log.txt",
        "no time left",
    ]
    assert runner.failures == 2
    assert "in aborts" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("changes", "fails"),
    [({}, False), ({"prompt": [-1, -2.2]}, True), ({"decoded": [-3.2]}, True), ({"decoded": [float("nan")]}, True)],
)
def test_a_model_fails_if_its_prefill_or_its_decoding_is_off(changes, fails):
    reference = {"stage": "model", "prompt": [-1, -2], "decoded": [-3], "prefilled": [-3.01], "fallbacks": []}
    assert plans.compare(reference | changes, reference)["failed"] is fails
