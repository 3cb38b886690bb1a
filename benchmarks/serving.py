"""The Python API, `tomlm serve` and llama.cpp's server on one workload.

It is `tomlm bench` on each, taking turns at each level of concurrency so that a machine's drift hits all alike. Each
point is the round with the median throughput.
"""

import argparse
import contextlib
import dataclasses
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from tomlm.core.kernels.cpu.cores import thread_count
from tomlm.frontend import Frontend
from tomlm.options import LoadOptions
from tomlm.tools.bench.chart import draw
from tomlm.tools.bench.results import BenchRun
from tomlm.tools.bench.sweep import sweep
from tomlm.tools.bench.targets import in_process, over_http
from tomlm.tools.bench.workload import PRESETS, VOCABULARY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USERS, ROUNDS = (1, 4, 8), 3
OURS = {"quantize": "int8", "max_sequences": max(USERS), "max_step_tokens": 512}
# A cache of prompts only costs time when none repeats.
THEIRS = f"--offline --no-ui --parallel {max(USERS)} --ctx-size 2048 --cache-ram 0".split()


@contextlib.contextmanager
def serving(*command: str) -> Iterator[str]:
    """Start a server on a port of its own choice, and give its URL once it is ready."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", "0"], stdout=log, stderr=log) as server,
    ):
        try:
            while not (url := ready_url(output := Path(log.name).read_text(errors="replace"))):
                if server.poll() is not None:
                    sys.exit(f"{command[0]} did not start:\n{output}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def ready_url(log: str) -> str | None:
    if address := re.search(r"http://127\.0\.0\.1:[1-9]\d*(?=\D)", log):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{address[0]}/health"):
            return address[0]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="a native build of llama-server")
    parser.add_argument("gguf", help="the model in Q8_0")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the JSON and the chart")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OURS.items()]
    with (
        serving(sys.executable, "-m", "tomlm", "serve", MODEL, *flags) as ours,
        serving(arguments.llama_server, "--model", arguments.gguf, "--threads", str(thread_count()), *THEIRS) as theirs,
        Frontend.open(MODEL, LoadOptions.parse(**OURS)) as frontend,
    ):
        frontend.engine.warm_up()
        targets = {
            "tomlm, Python API": lambda: in_process(frontend),
            "tomlm serve": lambda: over_http(ours, None, None, 1),
            "llama-server": lambda: over_http(theirs, None, None, 1),
        }
        runs: dict[str, BenchRun] = {}
        for users in USERS:
            workload = dataclasses.replace(PRESETS["cpu"], concurrency=(users,))
            rounds = [[sweep(target(), workload, VOCABULARY) for target in targets.values()] for _ in range(ROUNDS)]
            for label, tries in zip(targets, zip(*rounds, strict=True), strict=True):
                run = sorted(tries, key=lambda each: each.points[0].output_tokens_per_second)[ROUNDS // 2]
                print(label, run.points[0].model_dump_json(), flush=True)
                earlier = runs[label].points if label in runs else ()
                runs[label] = run.model_copy(update={"label": label, "model": MODEL, "points": earlier + run.points})

    for name, run in zip(("api", "served", "llama-server"), runs.values(), strict=True):
        (arguments.out / f"serving-{name}.json").write_text(run.model_dump_json(indent=2) + "\n")
    draw(list(runs.values()), arguments.out / "serving.png")


if __name__ == "__main__":
    main()
