"""Time this checkout against another one, such as the last release, through the public API.

Both need their C++ kernels built in place. Each runs in a process of its own, and they take turns, so that a slow spell
of the machine falls on both. That process runs this file as a script, so it imports no other benchmark.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
MAMBA2 = {
    "model_type": "mamba2",
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_heads": 32,
    "n_groups": 1,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
RANDOM_INT8 = {"model": {}, "random_weights": True, "quantize": "int8"}
MODELS: dict[str, dict[str, Any]] = {
    "bf16": {"model": SMOL},
    "int8": {"model": SMOL, "quantize": "int8"},
    "int4": {"model": SMOL, "quantize": "int4"},
    "hybrid": RANDOM_INT8 | {"config": HYBRID},
    "attention": RANDOM_INT8 | {"config": HYBRID | {"full_attention_interval": 1}},
    "mamba2": RANDOM_INT8 | {"config": MAMBA2},
}
WORKLOADS = {
    "decode": {"sequences": 1, "prompt": 16, "steps": 32},
    "prefill": {"sequences": 1, "prompt": 512, "steps": 0},
    "decode_16": {"sequences": 16, "prompt": 8, "steps": 16},
}


def tokens_per_second(model: Any, sequences: int, prompt: int, steps: int) -> float:
    """The rate of prefill if there are no `steps`, and else of decode."""
    prompts = [random.choices(range(10, 30_000), k=prompt) for _ in range(sequences)]
    done = model.generate(prompts, max_new_tokens=steps + 1, temperature=0, ignore_eos=True)
    first = min(each.timings.first_token_seconds for each in done)
    last = max(each.timings.total_seconds for each in done)
    return float(sequences * steps / (last - first) if steps else sequences * prompt / first)


def serve_workloads(name: str) -> None:
    """Answer each workload that is named on the standard input with its rate."""
    import tomlm

    with tomlm.load(**MODELS[name]) as model:
        for line in sys.stdin:
            print(json.dumps(tokens_per_second(model, **WORKLOADS[line.strip()])), flush=True)


@contextlib.contextmanager
def worker(checkout: Path, name: str) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-P", __file__, str(checkout), "--worker", name]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


def measure(process: subprocess.Popen[str], workload: str) -> float:
    assert process.stdout is not None
    time.sleep(0.05)  # For the other process's threads to stop spinning.
    print(workload, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def take_turns(
    ours: subprocess.Popen[str], theirs: subprocess.Popen[str], workload: str, rounds: int
) -> tuple[list[float], list[float]]:
    rates: dict[subprocess.Popen[str], list[float]] = {ours: [], theirs: []}
    for turn in range(rounds + 1):
        for process in (ours, theirs) if turn % 2 else (theirs, ours):
            rates[process].append(measure(process, workload))
    return rates[ours][1:], rates[theirs][1:]  # The first round compiles.


def compare(ours: subprocess.Popen[str], theirs: subprocess.Popen[str], workload: str, rounds: int) -> str:
    """One row's cells: both median rates, and the median and quartiles of the rounds' ratios."""
    here, there = take_turns(ours, theirs, workload, rounds)
    low, middle, high = statistics.quantiles([a / b for a, b in zip(here, there, strict=True)])
    return f"{statistics.median(here):.0f} | {statistics.median(there):.0f} | {middle:.3f} | {low:.2f} to {high:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        serve_workloads(args.worker)
        return
    print("| Model | Workload | Here, tok/s | Other, tok/s | Ratio | Quartiles |\n|---|---|---|---|---|---|")
    for name in args.models:
        with worker(HERE, name) as ours, worker(args.other, name) as theirs:
            for workload in args.workloads:
                print(f"| {name} | {workload} | {compare(ours, theirs, workload, args.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
