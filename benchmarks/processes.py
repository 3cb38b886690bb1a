"""Run a command in a new process, and measure its time and its peak memory."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TOMLM = (sys.executable, "-P", "-m", "tomlm")
# A child's peak memory starts at its parent's, so a small process stands between this one and the measured one.
WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak)
sys.exit(status)
"""


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: float
    peak_megabytes: float
    log: str


def run(command: Sequence[str | Path], checkout: Path = ROOT, **variables: str) -> Run:
    """Run the command with the tomlm of `checkout`, and with these environment variables added."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())} | variables
    done = subprocess.run([sys.executable, "-c", WATCHER, *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak_bytes = map(float, done.stdout.split())
    return Run(seconds, peak_bytes / 1e6, done.stderr)


def run_batch(model: Path, bodies: Iterable[dict[str, Any]], *flags: str) -> tuple[Run, list[str]]:
    """Run `tomlm batch` on completion requests, and return their texts. The seconds leave out loading the model."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        with source.open("w") as file:
            for number, body in enumerate(bodies):
                print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=file)
        # A warm start would keep a second copy of the weights on disk.
        job = run([*TOMLM, "batch", model, "-i", source, "-o", output, *flags], TOMLM_WARM_START="0")
        if not (summary := re.search(r" 0 errors.*took\s+([\d.]+)", job.log, re.DOTALL)):
            sys.exit(job.log)
        records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda record: record["line"])
    texts = [record["response"]["body"]["choices"][0]["text"] for record in records]
    return dataclasses.replace(job, seconds=float(summary[1])), texts
