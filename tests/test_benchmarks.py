"""The benchmarks still fit the source. Their figures are never tested."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NEED_TORCH = ("embed", "images")
# tests/tools/gpu runs gpu.py, which changes sys.path when it is imported.
PROGRAMS = sorted({path.stem for path in ROOT.glob("benchmarks/*.py")} - {"__init__", "processes", "gpu", *NEED_TORCH})


def output_of(program, *arguments):
    return subprocess.check_output([sys.executable, "-m", f"benchmarks.{program}", *arguments], cwd=ROOT, text=True)


@pytest.mark.parametrize(
    "program",
    [*PROGRAMS, "cpu.__main__", "cpu.from_gguf", *(pytest.param(n, marks=pytest.mark.reference) for n in NEED_TORCH)],
)
def test_each_benchmark_imports_and_explains_itself(program, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [program, "--help"])
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"benchmarks.{program}").main()
    assert capsys.readouterr().out.startswith("usage: ")


def test_the_host_benchmark_measures_a_step():
    case = "128 with a penalty"
    (milliseconds,) = json.loads(output_of("host", "--rounds=1", f"--case={case}"))[case].values()
    assert milliseconds > 0


@pytest.mark.full
def test_the_layer_benchmark_gives_a_row():
    row = output_of("layers", "--kinds=mamba", "--phases=decode", "--rounds=1").splitlines()[-1]
    kind, *figures = row.strip("| ").split(" | ")
    assert kind == "mamba"
    assert [float(figure.replace(",", "")) > 0 for figure in figures] == [True] * 5


@pytest.mark.full
def test_the_batch_benchmark_runs_both_files():
    assert [row.split(" | ")[0] for row in output_of("batch_file", "2").splitlines()[2:]] == ["| 2", "| 20"]
