"""Seconds and peak memory for a new process to print 16 tokens, when its files and programs are already cached."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

PROMPT = "The capital of France is"
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], use_kernels=False)
inputs = tokenizer(sys.argv[2], return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, min_new_tokens=16, max_new_tokens=16, do_sample=False)[0]))
"""
# A child's peak memory starts at its parent's, so a small process stands between this one and the measured one.
WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def second_start(checkpoint: Path, formats: list[str], rounds: int) -> dict[str, Any]:
    ours = [Path(sys.executable).with_name("tomlm"), "run", checkpoint, "--raw", "--prompt", PROMPT]
    ours += ["--max-new-tokens", "16", "--ignore-eos", "--temperature", "0"]
    commands = {f"tomlm {format}": ours + ([] if format == "bf16" else ["--quantize", format]) for format in formats}
    commands["transformers bf16"] = [sys.executable, "-P", "-c", TRANSFORMERS, checkpoint, PROMPT]
    runs = [{name: _run(command) for name, command in commands.items()} for _ in range(1 + rounds)]
    return {
        name: {
            "seconds": round(statistics.median(run[name][0] for run in runs[1:]), 2),
            "peak_bytes": max(run[name][1] for run in runs[1:]),
        }
        for name in commands
    }


def _run(command: list[Any]) -> tuple[float, int]:
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", WATCHER, *command], env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return time.perf_counter() - start, int(peak)
