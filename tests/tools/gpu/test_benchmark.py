"""The command for a GPU machine, at toy size on the CPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks/gpu.py"


@pytest.mark.parametrize(
    "engine", [pytest.param("tomlm", marks=pytest.mark.cuda), pytest.param("transformers", marks=pytest.mark.reference)]
)
def test_the_gpu_command_checks_then_times(engine):
    command = [sys.executable, SCRIPT, "--toy", "--batches", "2", "--engines", engine]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok     golden llama" in done.stdout
    assert "ok     float32 is not TF32" in done.stdout
    assert re.search(rf"toy +{engine} +batch  2 +-?\d+ tok/s +-?\d+% of bandwidth", done.stdout), done.stdout
