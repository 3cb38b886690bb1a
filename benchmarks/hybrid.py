"""Time a Qwen3.5-shaped hybrid against the same model with attention in every layer, for each byte of weights.

The two take turns, through the public API, as in against.py.
"""

import argparse
import statistics
import subprocess

from benchmarks.against import HERE, MODELS, take_turns, worker
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions


def weight_bytes(name: str) -> int:
    options = CompileOptions(random_weights=True, quantize=MODELS[name]["quantize"])
    return compile_model(Source(MODELS[name]["config"]), options).manifest.weight_bytes


def compare(hybrid: subprocess.Popen[str], dense: subprocess.Popen[str], workload: str, rounds: int) -> str:
    """One row's cells: both median rates, and the median and quartiles of the rounds' ratios for each byte."""
    size = weight_bytes("hybrid") / weight_bytes("attention")
    ours, theirs = take_turns(hybrid, dense, workload, rounds)
    low, middle, high = statistics.quantiles([size * a / b for a, b in zip(ours, theirs, strict=True)])
    return f"{statistics.median(ours):.0f} | {statistics.median(theirs):.0f} | {middle:.2f} | {low:.2f} to {high:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    print("| Workload | Hybrid, tok/s | Attention, tok/s | Ratio for each byte | Quartiles |\n|---|---|---|---|---|")
    with worker(HERE, "hybrid") as hybrid, worker(HERE, "attention") as dense:
        for workload in ("decode", "prefill"):
            print(f"| {workload} | {compare(hybrid, dense, workload, rounds)} |", flush=True)


if __name__ == "__main__":
    main()
