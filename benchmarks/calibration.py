"""Seconds and peak memory for a new process to quantise a model to int4 and print a token, with each calibration."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.cpu.texts import CALIBRATION
from benchmarks.processes import TOMLM, run
from tomlm.options import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    command = [*TOMLM, "run", parser.parse_args().model, "--prompt=Hello", "--max-new-tokens=1", "--quantize=int4"]
    print("| Calibration | Seconds | Peak MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "calibration.txt")
        file.write_text(CALIBRATION, "utf-8")
        for name, flags in {"None": [], "On a file": ["--calibrate", file], "On its own text": ["--calibrate"]}.items():
            load = run([*command, *flags], TOMLM_WARM_START="0")
            print(f"| {name} | {load.seconds:.0f} | {load.peak_megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
