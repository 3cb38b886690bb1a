"""Run each stage in a process of its own, so that a hang or an abort costs that stage and no other."""

import contextlib
import dataclasses
import faulthandler
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tomlm.core.kernels.cuda import driver

ROOT = Path(__file__).parents[2]
FALLBACK_LOGGERS = ("tomlm.core.kernels.backends", "tomlm.core.kernels.choice", "tomlm.core.kernels.graphs")
"""These log nothing but fallbacks."""
MAX_JOBS = 8
BYTES_PER_JOB = 5 * 2**30
"""An estimate of what a stage takes of the card: a cut model, its pool and scratch, and two processes' contexts."""

Result = dict[str, Any]
"""One finding. It has a `text` for people, `failed` if it is bad news, and a `status` if its stage did not finish."""


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """A generator of results, as "module:name"."""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float = 120
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    is_required: bool = True
    """Whether its failure fails the run."""


class StageRunner:
    """Appends each result to `out`/results.jsonl as it comes, and each stage's output to `out`/log.txt."""

    def __init__(self, out: Path, variables: dict[str, str]) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._out, self._variables = out.resolve(), variables
        self.deadline = float("inf")
        self.jobs = 1
        """How many stages `run_together` runs at once."""
        self.failures = 0

    def run(self, stage: Stage) -> list[Result]:
        """Whatever results the stage gave before it ended."""
        seconds = min(stage.seconds, self.deadline - time.monotonic())
        with tempfile.TemporaryDirectory() as folder:
            own_results = Path(folder, "results")
            own_results.touch()
            status = self._spawn(stage, seconds, own_results) if seconds > 1 else "no time left"
            results = [json.loads(line) for line in own_results.read_text().splitlines()]
        self.failures += sum(bool(result.get("failed")) for result in results)
        if status != "done":
            self.note({"stage": stage.name, "text": status, "status": status, "failed": stage.is_required})
        return results

    def run_together(self, stages: Sequence[Stage]) -> list[list[Result]]:
        """For stages that time nothing. Each takes only the GPU memory that it needs."""
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        stages = [dataclasses.replace(stage, variables=stage.variables | shared) for stage in stages]
        with ThreadPoolExecutor(self.jobs) as pool:
            return list(pool.map(self.run, stages))

    def note(self, result: Result) -> None:
        """Publish a result of the parent's own."""
        self.failures += bool(result.get("failed"))
        _publish(result, [self._out / "results.jsonl"], sys.stdout.fileno())

    def _spawn(self, stage: Stage, seconds: float, own_results: Path) -> str:
        # Results go straight to the terminal, and all other output to the log.
        terminal = os.dup(sys.stdout.fileno())
        files = [str(own_results), str(self._out / "results.jsonl")]
        job = json.dumps([dataclasses.asdict(stage), seconds, files, terminal])
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | self._variables | stage.variables | {"PYTHONPATH": paths}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            command = [sys.executable, "-P", "-m", __name__, job]
            child = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, pass_fds=[terminal], process_group=0
            )
            os.close(terminal)
            try:
                status = "done" if child.wait(seconds) == 0 else f"ended with status {child.returncode}; see log.txt"
            except subprocess.TimeoutExpired:
                status = f"stopped after {seconds:.0f} s; log.txt shows where"
            finally:
                # The group holds the stage's own children too. One stuck in the driver may never be reaped.
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait(10)
            log.seek(0)
            with (self._out / "log.txt").open("a") as whole_log:
                whole_log.write(f"=== {stage.name}: {status}\n{log.read()[-20_000:]}\n")
        return status


def jobs_that_fit(usable_bytes: int, cores: int) -> int:
    return max(min(usable_bytes // BYTES_PER_JOB, cores // 2, MAX_JOBS), 1)


def hang() -> Iterator[Result]:
    """A stage for rehearsals."""
    yield {"text": "about to hang"}
    time.sleep(3600)


def _publish(result: Result, files: Sequence[Path], terminal: int) -> None:
    for path in files:
        with path.open("a") as file:
            file.write(json.dumps(result) + "\n")
    label = f"  [FALLBACK: {' '.join(result['fallbacks'])}]" if result.get("fallbacks") else ""
    line = f"{_mark(result):7} {result['stage']}: {result['text']}{label}\n"
    os.write(terminal, line.encode())


def _mark(result: Result) -> str:
    if result.get("failed"):
        return "FAILED"
    return "skipped" if "status" in result else "ok"


class _Fallbacks(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[str, None] = {}
        for logger in map(logging.getLogger, FALLBACK_LOGGERS):
            logger.setLevel(logging.INFO)
            logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages[record.getMessage()] = None


def _child(fields: dict[str, Any], seconds: float, files: list[str], terminal: int) -> None:
    stage, fallbacks = Stage(**fields), _Fallbacks()
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * seconds)  # Shortly before the parent gives up.
    signal.alarm(int(seconds) + 30)  # In case the parent is gone by then.
    driver.configure_jax()
    for result in pkgutil.resolve_name(stage.function)(**stage.arguments):
        labelled = {"stage": stage.name, **result, "fallbacks": list(fallbacks.messages)}
        _publish(labelled, [Path(name) for name in files], terminal)


if __name__ == "__main__":
    _child(*json.loads(sys.argv[1]))
