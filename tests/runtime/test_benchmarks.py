import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_host_benchmark_measures_a_step():
    command = [sys.executable, ROOT / "benchmarks/host.py", "--rounds=1", "--case=128 with a penalty"]
    (milliseconds,) = json.loads(subprocess.check_output(command))["128 with a penalty"].values()
    assert milliseconds > 0
