"""SmolLM2 from llama.cpp's files, against the same model in our own format of the same width.

    python -m benchmarks.cpu.from_gguf FOLDER

The files are written into FOLDER on first use, which needs llama-quantize on the PATH.
"""

import argparse
import contextlib
import subprocess
from pathlib import Path

from benchmarks.cpu.engines import Tomlm
from benchmarks.cpu.gguf_files import gguf_file
from benchmarks.cpu.speed import WORKLOADS, race
from tomlm.loading.locating import locate
from tomlm.options import DEFAULT_MODEL

SAME_WIDTH = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}


def quantized_file(checkpoint: Path, kind: str, folder: Path) -> Path:
    path, partial = folder / f"{kind}.gguf", folder / f"{kind}.partial"
    if not path.exists():
        source = gguf_file(checkpoint, "bf16", folder)
        subprocess.run(["llama-quantize", source, partial, kind], check=True, capture_output=True)
        partial.rename(path)
    return path


def compare(checkpoint: Path, own: str, folder: Path, workloads: list[str], rounds: int) -> None:
    files = {kind: quantized_file(checkpoint, kind, folder) for kind in SAME_WIDTH[own]}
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--formats", nargs="+", choices=SAME_WIDTH, default=list(SAME_WIDTH))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for own in arguments.formats:
        compare(locate(DEFAULT_MODEL, weights=True), own, arguments.folder, arguments.workloads, arguments.rounds)


if __name__ == "__main__":
    main()
