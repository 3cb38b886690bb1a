"""The host's time for one decode step of Llama 3.1 8B with a GPU's buckets, with the device replaced by nothing.

Requests go through `Model.generate`, so planning, packing, collecting and the listeners all count. JAX's dispatch and
the copy of a step's inputs do not, and no tokenizer is loaded. Times are the CPU time of the engine's thread.

`--against` measures another checkout too, which may be of the first release. Each checkout has a process of its own,
and they take turns. The result is one JSON object of milliseconds a step, each the median over the rounds of a round's
median step.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CASES: dict[str, tuple[int, dict[str, float]]] = {
    "1": (1, {}),
    "16": (16, {}),
    "128": (128, {}),
    "128 with a penalty": (128, {"repetition_penalty": 1.1}),
    "256": (256, {}),
}
PROMPT_TOKENS, NEW_TOKENS = 256, 100
FIRST_RELEASE_MODULES = {
    "core.options": "compiler.options",
    "runtime.engine.loop": "runtime.loop",
    "runtime.execute.placement": "runtime.placement",
    "text.assets": "runtime.text.assets",
}


def is_first_release() -> bool:
    return not Path("tomlm/core").exists()


def module(name: str) -> Any:
    """Import a part of the checkout in the working directory, by its name today."""
    found = importlib.import_module(f"tomlm.{FIRST_RELEASE_MODULES.get(name, name) if is_first_release() else name}")
    if not Path(str(found.__file__)).resolve().is_relative_to(Path.cwd()):
        sys.exit(f"{Path.cwd()} is not a checkout of tomlm: {name} came from {found.__file__}.")
    return found


def remove_the_device() -> None:
    """Make every program return constant arrays at once, and allocate nothing."""
    import jax
    import numpy as np

    class Ready(np.ndarray):
        def copy_to_host_async(self) -> None:
            """It is there already."""

    def compile_nothing(self: object, shapes: Any) -> Callable[..., Any]:
        outputs = jax.tree.map(lambda leaf: np.broadcast_to(np.array(5, leaf.dtype), leaf.shape).view(Ready), shapes)
        return lambda *arguments: outputs

    placement = module("runtime.execute.placement").Placement
    placement.lower = lambda self, function, *arguments: function.eval_shape(*arguments)
    placement.compile = compile_nothing
    placement.free_bytes = lambda self: 70 << 30
    placement.weights = lambda self, *arguments: {}
    placement.cache = lambda self, pages: ()


def open_model() -> Any:
    config = json.loads((ROOT / "benchmarks/configs/llama-3.1-8b/config.json").read_text()) | {"num_hidden_layers": 1}
    options = module("core.options").CompileOptions(random_weights=True, target="h100")
    compiled = module("compiler.pipeline").compile_model(module("compiler.source").Source(config), options)
    parts = "llama", module("runtime.engine").Engine(compiled), module("text.assets").TextAssets(), None
    if is_first_release():
        return module("model").Model(*parts)
    return module("model").Model(module("frontend").Frontend(module("loading.models").LoadedModel(*parts)))


def serve_measurements() -> None:
    """For each case that is named on standard input, print the median time of the steps that decode its whole batch."""
    remove_the_device()
    loop_type = module("runtime.engine.loop").Loop
    turn, turns = loop_type.turn, []

    def timed_turn(loop: Any) -> None:
        tokens, start = loop.generated_tokens, time.thread_time()
        turn(loop)
        turns.append((time.thread_time() - start, loop.generated_tokens - tokens))

    loop_type.turn = timed_turn
    model = open_model()
    for number, line in enumerate(sys.stdin):
        batch, options = CASES[line.strip()]
        # No two prompts share a prefix, and their lengths differ so that sequences take new pages at different steps.
        prompts = [[number, index, *range(PROMPT_TOKENS + index % 64)] for index in range(batch)]
        turns.clear()
        model.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, **options)
        print(1e3 * statistics.median(seconds for seconds, tokens in turns.copy() if tokens == batch), flush=True)


@contextlib.contextmanager
def measurer(checkout: Path) -> Iterator[Callable[[str], float]]:
    command = [sys.executable, str(Path(__file__).resolve()), "--worker"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_PLATFORMS": "cpu"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=checkout, env=environment, stdin=pipe, stdout=pipe, text=True) as worker:

        def measure(case: str) -> float:
            assert worker.stdout is not None
            print(case, file=worker.stdin, flush=True)
            if answer := worker.stdout.readline():
                return float(answer)
            sys.exit(f"The measurement of {checkout} failed.")

        yield measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="Another checkout to measure in turn.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", choices=CASES, action="append", help="A batch to measure. By default, all.")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        serve_measurements()
        return
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.against and not (arguments.against / "tomlm").is_dir():
        parser.error(f"{arguments.against} is not a checkout of tomlm")

    checkouts = {"this": ROOT} | ({"other": arguments.against.resolve()} if arguments.against else {})
    times: dict[str, dict[str, list[float]]] = {case: {} for case in arguments.case or CASES}
    with contextlib.ExitStack() as stack:
        measurers = {name: stack.enter_context(measurer(checkout)) for name, checkout in checkouts.items()}
        for _ in range(arguments.rounds):
            for case, by_checkout in times.items():
                for name, measure in measurers.items():
                    by_checkout.setdefault(name, []).append(measure(case))
    medians = {
        case: {name: round(statistics.median(rounds), 3) for name, rounds in by_checkout.items()}
        for case, by_checkout in times.items()
    }
    print(json.dumps(medians, indent=1))


if __name__ == "__main__":
    main()
