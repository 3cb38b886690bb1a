"""Everything that needs a GPU: check kernels and whole models, then time them.

It runs from a checkout that is not installed, with no network. Each stage is a process with a time limit, and each
result is appended to OUT/results.jsonl as it comes.
"""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)  # The checkout, in place of this script's folder.

from benchmarks.card import plans  # noqa: E402
from benchmarks.card.stages import Stage, StageRunner, jobs_that_fit  # noqa: E402

ENGINES = ["tomlm", "vllm", "transformers"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["check", "speed"], help="Run only this part.")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "gpu-results"), help="By default $OUT.")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 128])
    parser.add_argument("--minutes", type=float, default=9.5, help="The time limit of each part.")
    parser.add_argument("--jobs", type=int, help="How many checks run at once. By default, as many as fit the card.")
    parser.add_argument("--toy", action="store_true", help="Rehearse on a CPU, with a tiny model and a hang.")
    options = parser.parse_args()
    if min(options.batches) < 1:
        parser.error("a batch has at least one sequence")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs is at least 1")

    variables = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    if options.toy:
        variables["JAX_PLATFORMS"] = "cpu"
    runner = StageRunner(options.out, variables)
    runner.deadline = time.monotonic() + 60 * options.minutes
    if options.toy:
        runner.run(Stage("a hang", "benchmarks.card.stages:hang", seconds=3, is_required=False))
    found = runner.run(plans.DEVICE)
    if not found or (found[0]["platform"] != "cuda" and not options.toy):
        sys.exit(f"JAX cannot use a GPU here. See {options.out / 'log.txt'}, or rehearse with --toy.")
    runner.jobs = options.jobs or jobs_that_fit(found[0]["usable_bytes"], len(os.sched_getaffinity(0)))
    if options.part != "speed":
        plans.check(runner, found[0]["backends"], options.toy)
        runner.deadline = time.monotonic() + 60 * options.minutes
    if options.part != "check":
        plans.speed(runner, options.engines, options.batches, options.toy)
    print(f"{runner.failures} failed. The results are in {options.out}.")
    return 1 if runner.failures else 0


if __name__ == "__main__":
    sys.exit(main())
