"""Tokens a second. The engines take turns, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.cpu.checkpoints import has_weights
from benchmarks.cpu.engines import GGUF_PEERS, Tomlm, Transformers, Workload, gguf_readers
from benchmarks.cpu.gguf_files import gguf_file
from benchmarks.cpu.machine import Memory

WORKLOADS = {
    "decode": Workload(sequences=1, prompt=128, steps=32),
    "prefill": Workload(sequences=1, prompt=512),
    "decode_16": Workload(sequences=16, prompt=32, steps=12),
    "decode_4096": Workload(sequences=1, prompt=4096, steps=24),
}
SHORTER = {"decode": Workload(sequences=1, prompt=8, steps=16), "decode_16": Workload(sequences=16, prompt=4, steps=6)}
"""These stand in on the 1B shape, where the prompts would take far longer than the steps that are timed."""


def compare(
    checkpoint: Path, format: str, workloads: list[str], rounds: int, peers: list[str], work: Path
) -> dict[str, Any]:
    is_shape = not has_weights(checkpoint)
    sizes = WORKLOADS | SHORTER if is_shape else WORKLOADS
    engines: dict[str, Any] = {"tomlm": Tomlm(checkpoint, format, random_weights=is_shape)}
    engines |= {name: GGUF_PEERS[name](gguf_file(checkpoint, format, work)) for name in gguf_readers(format, peers)}
    if "transformers" in peers and format == "bf16" and not is_shape:
        engines["transformers"] = Transformers(checkpoint)
    results: dict[str, Any] = {"weight_bytes": {name: engine.weight_bytes for name, engine in engines.items()}}
    for workload in workloads:
        racers = {name: engines[name] for name in engines if (name, workload) != ("transformers", "decode_4096")}
        if workload == "decode":
            racers["memory"] = Memory(work)
        results[workload] = race(racers, sizes[workload], rounds)
    for engine in engines.values():
        engine.close()
    return results


def race(engines: dict[str, Any], workload: Workload, rounds: int) -> dict[str, Any]:
    rates: dict[str, list[float]] = {name: [] for name in engines}
    # Decode runs are short and vary most. The first round is a warm-up.
    for _ in range(1 + rounds * (2 if workload.sequences == 1 and workload.steps else 1)):
        for name, engine in engines.items():
            time.sleep(0.05)  # For the last engine's threads to stop spinning.
            rates[name].append(round(engine.rate(workload), 1))
    return {name: {"median": statistics.median(runs[1:]), "runs": runs[1:]} for name, runs in rates.items()}
