"""Time and peak memory of `tomlm batch` on a file, and on one ten times as long.

The model is tiny, so that the job's own costs show.
"""

import argparse

from benchmarks.processes import Run, run_batch
from tests.support_text import tiny_text_checkpoint


def job(lines: int) -> Run:
    bodies = ({"prompt": f"{number:06} is followed by", "max_tokens": 8, "seed": number} for number in range(lines))
    return run_batch(tiny_text_checkpoint(), bodies, "--kv-memory", "16MiB")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=int, nargs="?", default=3000)
    lines = parser.parse_args().lines
    job(min(lines, 1000))  # This fills the compilation cache.
    print("| Lines | Seconds | Peak MB |\n|---|---|---|")
    for count in (lines, 10 * lines):
        done = job(count)
        print(f"| {count:,} | {done.seconds:.1f} | {done.peak_megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
