"""SmolLM2 from llama.cpp's files, against the same model in our own format of the same width.

The files are written on first use, which needs llama-cpp-python.
"""

import argparse
import contextlib
from pathlib import Path

from benchmarks.cpu.engines import Tomlm
from benchmarks.cpu.gguf_files import gguf_file
from benchmarks.cpu.speed import WORKLOADS, race
from tomlm.loading.locating import locate
from tomlm.options import DEFAULT_MODEL

SAME_WIDTH = {"int8": {"Q8_0": "int8"}, "int4": {"Q4_0": "int4", "Q4_K_M": "Q4_K_M"}}
"""For each of our formats, the types of file that it is compared with, and their names in `gguf_files.KINDS`."""


def compare(checkpoint: Path, own: str, folder: Path, workloads: list[str], rounds: int) -> None:
    files = {kind: gguf_file(checkpoint, format, folder) for kind, format in SAME_WIDTH[own].items()}
    with contextlib.ExitStack() as stack:
        engines = {own: Tomlm(checkpoint, own)} | {kind: Tomlm(path, "bf16") for kind, path in files.items()}
        for engine in engines.values():
            stack.callback(engine.close)
        rates = {workload: race(engines, WORKLOADS[workload], rounds) for workload in workloads}
    for name, engine in engines.items():
        size = f"{engine.weight_bytes / 1e6:.1f} MB"
        if name in files:
            size += f" ({engine.weight_bytes / files[name].stat().st_size:.3f} of the file)"
        speeds = [
            f"{workload} {by[name]['median']:.0f} tok/s ({by[name]['median'] / by[own]['median']:.2f})"
            for workload, by in rates.items()
        ]
        print(f"{name:8}{size}, {', '.join(speeds)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks/135M"), help="For the GGUF files.")
    parser.add_argument("--formats", nargs="+", choices=SAME_WIDTH, default=list(SAME_WIDTH))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for own in arguments.formats:
        compare(locate(DEFAULT_MODEL, weights=True), own, arguments.work, arguments.workloads, arguments.rounds)


if __name__ == "__main__":
    main()
