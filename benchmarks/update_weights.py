"""The time from new weights to a first token: by `update_weights`, and by a fresh load.

The fresh load finds its programs in the compilation cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import tomlm
from tomlm.options import DEFAULT_MODEL

REPEATS = 3


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    name = parser.parse_args().model
    os.environ["TOMLM_WARM_START"] = "0"  # New weights never have one.
    model, (_, params) = tomlm.load(name), tomlm.as_function(name)
    model.generate("Hello", max_new_tokens=2)

    def update() -> None:
        model.update_weights(params)
        model.generate("Hello", max_new_tokens=2)

    def load_here() -> None:
        with tomlm.load(name) as fresh:
            fresh.generate("Hello", max_new_tokens=2)

    def load_in_a_new_process() -> None:
        script = "import sys, tomlm; tomlm.load(sys.argv[1]).generate('Hello', max_new_tokens=2)"
        subprocess.run([sys.executable, "-c", script, name], check=True)

    for work in (update, load_here, load_in_a_new_process):
        print(f"{work.__name__.replace('_', ' ')}: {median_seconds(work):.2f} s")


if __name__ == "__main__":
    main()
