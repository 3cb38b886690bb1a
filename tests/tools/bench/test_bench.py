import asyncio
import contextlib

import pytest
from typer.testing import CliRunner

from tests.support_text import tiny_text_checkpoint
from tomlm.cli import app
from tomlm.tools.bench.results import BenchRun, Point
from tomlm.tools.bench.sweep import sweep
from tomlm.tools.bench.targets import BenchTarget, Timed
from tomlm.tools.bench.workload import Workload


def test_lengths_repeat_between_runs_and_prompts_do_not():
    first, second = (Workload(100, 10).requests(300, vocabulary=50) for _ in range(2))
    assert {len(request.prompt_ids) for request in first} == set(range(80, 101))
    assert {request.output_tokens for request in first} == {8, 9, 10}
    for one, other in zip(first, second, strict=True):
        assert (len(one.prompt_ids), one.output_tokens) == (len(other.prompt_ids), other.output_tokens)
        assert one.prompt_ids != other.prompt_ids


def test_a_sweep_keeps_c_requests_open_and_measures_ten_of_every_twelve():
    open_now, open_at_start = [], []

    async def run(request):
        open_now.append(request)
        open_at_start.append(len(open_now))
        await asyncio.sleep(0)
        open_now.remove(request)
        return Timed(len(request.prompt_ids), request.output_tokens, 1.0, 2.0)

    measured = sweep(contextlib.nullcontext(BenchTarget("stub", "model", 1, run)), Workload(20, 5, (3,)), 100)
    assert open_at_start == [1, 2, *[3] * 4, 1, 2, *[3] * 28]
    assert measured.points[0].requests == 30


def test_statistics():
    point = Point.of(2, [Timed(10, 5, 1.0, 3.0), Timed(20, 3, 2.0, 4.0), Timed(30, 2, 3.0, 7.0)], seconds=10)
    assert (point.input_tokens_per_second, point.output_tokens_per_second) == (6, 1)
    assert (point.first_token_seconds.median, point.first_token_seconds.p99) == pytest.approx((2, 2.98))
    assert (point.output_token_seconds.median, point.latency_seconds.median) == (1, 4)


def test_a_model_is_measured_saved_and_drawn_beside_another_run(tmp_path):
    saved, chart = tmp_path / "run.json", tmp_path / "chart.svg"
    sizes = ["--max-sequences=2", "--max-step-tokens=16", "--kv-memory=4MiB", "--preset=12/4", "--concurrency=1,2"]
    result = CliRunner().invoke(app, ["bench", str(tiny_text_checkpoint()), *sizes, "--label=first", f"-o{saved}"])
    assert result.exit_code == 0, result.output
    assert [(point.concurrency, point.requests) for point in BenchRun.read(saved).points] == [(1, 10), (2, 20)]

    result = CliRunner().invoke(app, ["bench", str(saved), "--label=second", f"--compare={saved}", f"--chart={chart}"])
    for label in ("first", "second"):
        assert label in result.stdout
        assert f"<!-- {label} -->" in chart.read_text()

    result = CliRunner().invoke(app, ["bench", str(saved), "--concurrency=1"])
    assert (result.exit_code, "only shown again" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset=huge"], "no preset"),
        (["--preset=8/1"], "no preset"),
        (["--concurrency=1,0"], "--concurrency"),
        (["--chart=chart.txt"], ".png"),
        (["--output=no/such/folder.json"], "Cannot write"),
        (["--devices=2"], "describe a server"),
        (["--compare=missing.json"], "Cannot read"),
    ],
)
def test_bad_flags_are_found_before_the_model_loads(tmp_path, flags, message):
    result = CliRunner().invoke(app, ["bench", str(tmp_path), *flags])
    assert (result.exit_code, message in result.stderr) == (2, True)
