"""Time and peak memory of `tomlm batch` on a file, and on one ten times as long.

The model is tiny, so the job's own costs show. Usage: python -m benchmarks.batch_file [LINES]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support_text import tiny_text_checkpoint


def run(model: str, lines: int, folder: Path) -> tuple[float, float]:
    """The job's own seconds, which leave out loading, and the process's peak MiB."""
    source, output = folder / f"{lines}.jsonl", folder / f"{lines}.out.jsonl"
    with source.open("w") as file:
        for number in range(lines):
            body = {"prompt": f"{number:06} is followed by", "max_tokens": 8, "seed": number}
            print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=file)
    command = [sys.executable, "-m", "tomlm", "batch", model, "-i", source, "-o", output, "--kv-memory", "16MiB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or not (summary := re.search(r" 0 errors.*took\s+([\d.]+)", log, re.DOTALL)):
        sys.exit(log)
    return float(summary[1]), usage.ru_maxrss / 1024


def main() -> None:
    model, lines = str(tiny_text_checkpoint()), int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as folder:
        run(model, 100, Path(folder))  # Fills the compilation cache.
        for count in (lines, 10 * lines):
            seconds, mebibytes = run(model, count, Path(folder))
            print(f"{count:,} lines: {seconds:.1f} s, peak {mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()
