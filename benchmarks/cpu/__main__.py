"""Time tomlm, llama.cpp, OpenVINO GenAI and transformers on this CPU, and compare their quality.

Needs a C++ compiler, and llama-cpp-python built from source, which also writes the files that OpenVINO reads.
OpenVINO needs openvino-genai. transformers, and the part `quality`, need the `reference` extra.
Each option narrows the run. Results are merged into OUT/cpu.json, so a long run can be made in slices.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.cpu import machine, quality, report, speed
from benchmarks.cpu.checkpoints import MODELS, checkpoint_of, has_weights

CHOICES = {
    "parts": ["speed", "quality"],
    "models": MODELS,
    "formats": ["bf16", "int8", "int4"],
    "workloads": list(speed.WORKLOADS),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="*", choices=choices, default=choices)
    parser.add_argument("--peers", nargs="*", choices=[*report.PEERS, "transformers"], default=report.PEERS)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs after the warm-up; twice as many for batch 1")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for cpu.json and cpu.png")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for GGUF files, which are reused")
    args = parser.parse_args()
    for folder in (args.out, args.work):
        folder.mkdir(parents=True, exist_ok=True)

    file = args.out / "cpu.json"
    results = json.loads(file.read_text()) if file.exists() else {}

    def record(*keys: str, value: dict[str, Any]) -> None:
        table = results
        for key in keys:
            table = table.setdefault(key, {})
        table.update(value)
        file.write_text(json.dumps(results, indent=1) + "\n")
        print("Measured", *keys, file=sys.stderr)

    def record_limits() -> None:
        """The best ever seen, since other work on the machine can only lower them."""
        best, now = results.get("limits", {}), machine.measure_limits(args.work)
        record("limits", value={name: max(round(value, 1), best.get(name, 0)) for name, value in now.items()})

    record("machine", value=machine.describe())
    record_limits()
    for model in args.models:
        work = args.work / model
        work.mkdir(exist_ok=True)
        checkpoint = checkpoint_of(model, work / "checkpoint")
        if "speed" in args.parts:
            for format in args.formats:
                rates = speed.compare(checkpoint, format, args.workloads, args.rounds, args.peers, work)
                record("speed", model, format, value=rates)
                record_limits()
        if "quality" in args.parts and has_weights(checkpoint):
            record("quality", model, value=quality.divergences(checkpoint, args.formats, args.peers, work))
    if "speed" in results:
        report.plot(results, args.out / "cpu.png")
    print(report.tables(results))


if __name__ == "__main__":
    main()
