"""The Python API, `tomlm serve` and llama.cpp's server on one workload.

It is `tomlm bench` three times, taking turns at each level of concurrency so that a machine's drift hits all alike.
"""

import argparse
import contextlib
import dataclasses
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import tomlm
from tomlm.bench.chart import draw
from tomlm.bench.results import Run
from tomlm.bench.sweep import sweep
from tomlm.bench.targets import in_process, over_http
from tomlm.bench.workload import PRESETS, VOCABULARY
from tomlm.kernels.cpu.cores import thread_count

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USERS = (1, 4, 8)
OURS = {"quantize": "int8", "max_sequences": max(USERS), "max_step_tokens": 512}
# Flash attention was no faster at these lengths, and a cache of prompts only costs time when none repeats.
THEIRS = f"--offline --no-ui --parallel {max(USERS)} --ctx-size 2048 --flash-attn off --cache-ram 0".split()


@contextlib.contextmanager
def started(*command: str) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            yield server, f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        with contextlib.suppress(OSError), direct.open(f"{url}/health"):
            return
        time.sleep(0.2)
    sys.exit(f"This server did not start: {server.args}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="a native build of llama-server")
    parser.add_argument("gguf", help="the model in Q8_0")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the JSON and the chart")
    arguments = parser.parse_args()

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OURS.items()]
    with (
        started(sys.executable, "-m", "tomlm", "serve", MODEL, *flags) as ours,
        started(arguments.llama_server, "--model", arguments.gguf, "--threads", str(thread_count()), *THEIRS) as theirs,
        tomlm.load(MODEL, **OURS) as model,
    ):
        model.engine.warm_up()
        wait_until_ready(*ours)
        wait_until_ready(*theirs)
        targets = {
            "tomlm, Python API": lambda: in_process(model),
            "tomlm serve": lambda: over_http(ours[1], None, None, 1),
            "llama-server": lambda: over_http(theirs[1], None, None, 1),
        }
        runs: dict[str, Run] = {}
        for users in USERS:
            for label, target in targets.items():
                run = sweep(target(), dataclasses.replace(PRESETS["cpu"], concurrency=(users,)), VOCABULARY)
                print(label, run.points[0].model_dump_json(), flush=True)
                earlier = runs[label].points if label in runs else ()
                runs[label] = run.model_copy(update={"label": label, "model": MODEL, "points": earlier + run.points})

    for name, run in zip(("api", "served", "llama-server"), runs.values(), strict=True):
        (arguments.out / f"serving-{name}.json").write_text(run.model_dump_json(indent=2) + "\n")
    draw(list(runs.values()), arguments.out / "serving.png")


if __name__ == "__main__":
    main()
