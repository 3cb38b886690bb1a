"""Run checks on the local GPU once for each card and build, in a child process that may abort or hang."""

import contextlib
import faulthandler
import functools
import hashlib
import json
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp

from tomlm.core.files import cache_folder
from tomlm.core.kernels.backends import installed_version
from tomlm.core.kernels.cuda import driver
from tomlm.core.kernels.interface import Kernels

logger = logging.getLogger(__name__)

SECONDS_PER_CHECK = 180.0
"""A check compiles a few small programs. One that takes longer than this has hung."""
SECONDS_TO_START = 120.0
OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED", re.IGNORECASE)
LIBRARY_FAILED = re.compile(r"BLAS support|cublas handle|NOT_INITIALIZED|Autotuning failed", re.IGNORECASE)
"""How cuBLAS and XLA's tuner fail when they are short of memory. Neither runs a kernel of ours."""
ENDED_FROM_OUTSIDE = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)
"""The statuses of a process that a user or the system ended, perhaps for want of memory."""
READY = "ready"

_known: dict[Path, str | None] = {}
"""This process's results, by the file that holds them. They stand even where that file can't be written."""


class Check(Protocol):
    """Something to try on a device. It must be picklable."""

    def subject(self, kernels: Kernels) -> str:
        """What is tried. A result is remembered under this text."""

    def problem(self, kernels: Kernels) -> str | None:
        """Try it on JAX's default device, and say what was wrong, if anything was."""


C = TypeVar("C", bound=Check)


def failures(kernels: Kernels, checks: Iterable[C]) -> dict[C, str]:
    """What went wrong in each check that fails on this card. Only checks with no remembered result are run."""
    records = {check: record_of(kernels, check) for check in checks}
    pending = [check for check, record in records.items() if not _recall(record)]
    if pending:
        logger.info("Running %d check(s) on this GPU. The results are kept for later starts.", len(pending))
    while pending:
        # A failure can leave the GPU's context unusable, so a child stops at its first, and the next one carries on.
        problems = _run_in_child(kernels, pending)
        for check, problem in zip(pending, problems, strict=False):
            remember(kernels, check, problem)
        if not problems:
            for check in pending:
                _run_here(kernels, check)
            break
        pending = pending[len(problems) :]
    return {check: problem for check, record in records.items() if (problem := _known[record])}


def remember(kernels: Kernels, check: Check, problem: str | None) -> None:
    record = record_of(kernels, check)
    _known[record] = problem
    with contextlib.suppress(OSError):  # The check then runs again at the next start.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"subject": check.subject(kernels), "problem": problem}), encoding="utf-8")


def record_of(kernels: Kernels, check: Check) -> Path:
    """The file that holds a check's result. Deleting it makes the check run again."""
    key = f"{kernels.card} {_build()} {check.subject(kernels)}"
    return cache_folder() / "checks" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@functools.cache
def _build() -> str:
    """Everything but the card that a result depends on: the driver, the compilers, and our kernels' source."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    packages = [installed_version(name) for name in ("jax", "jaxlib", "jax-triton", "triton")]
    return f"{driver.version()} {packages} {hashlib.sha256(sources).hexdigest()}"


def _recall(record: Path) -> bool:
    """Whether a result is known, reading it from its file if need be."""
    if record not in _known:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            _known[record] = json.loads(record.read_bytes())["problem"]
    return record in _known


def _run_in_child(kernels: Kernels, checks: Sequence[Check]) -> list[str | None]:
    """The results of the first few checks. There are none if the child could not use the device."""
    device = jax.local_devices()[0]
    paths = os.pathsep.join(path for path in sys.path if isinstance(path, str))  # Python skips any other entry.
    # This process may hold most of the card's memory, so the child takes only what it needs, as it needs it.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": paths}
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        job = (kernels, checks, device.local_hardware_id, device.device_kind, SECONDS_PER_CHECK, results)
        with log.open("wb") as output:
            try:
                status: int | None = subprocess.run(
                    [sys.executable, "-P", "-m", __name__],
                    input=pickle.dumps(job),
                    stdout=output,
                    stderr=output,
                    env=environment,
                    timeout=SECONDS_TO_START + SECONDS_PER_CHECK * len(checks),
                    check=False,
                ).returncode
            except (OSError, subprocess.TimeoutExpired):
                status = None
        lines, printed = results.read_text().splitlines(), log.read_text(errors="replace")
    if lines[:1] != [READY]:
        logger.debug("The checking process did not start: %s", printed)
        return []
    problems: list[str | None] = [json.loads(line) for line in lines[1:]]
    if len(problems) < len(checks) and not any(problems) and status not in ENDED_FROM_OUTSIDE:
        problems.append(_cause_of_death(status, printed))
    if problems and _is_inconclusive(problems[-1]):
        problems.pop()
    return problems


def _is_inconclusive(problem: str | None) -> bool:
    """Whether it may come from a lack of memory, which says nothing about what was tried."""
    return problem is not None and bool(OUT_OF_MEMORY.search(problem) or LIBRARY_FAILED.search(problem))


def _cause_of_death(status: int | None, printed: str) -> str:
    if status is None or "Timeout (" in printed:  # That is how faulthandler's watchdog begins its report.
        return f"it did not finish in {SECONDS_PER_CHECK:.0f} s"
    return f"it ended its process with status {status}: {printed.strip()[-500:]}"


def _run_here(kernels: Kernels, check: Check) -> None:
    """For a card that has no room for a second process, or admits only one."""
    # If the check takes this process down, the next start finds it failed, and gets past it.
    remember(kernels, check, "an earlier process ended while running it")
    record = record_of(kernels, check)
    try:
        problem = _attempt(kernels, check)
    finally:
        del _known[record]
        with contextlib.suppress(OSError):
            record.unlink()
    if _is_inconclusive(problem):
        _known[record] = problem  # There may be room at the next start.
    else:
        remember(kernels, check, problem)


def _attempt(kernels: Kernels, check: Check) -> str | None:
    try:
        return check.problem(kernels)
    except Exception as error:  # Mosaic, Triton, ptxas and the driver each raise their own.
        return f"{type(error).__name__}: {error}"


def _child() -> None:
    kernels, checks, device_id, device_kind, seconds, results = pickle.load(sys.stdin.buffer)
    jax.config.update("jax_cuda_visible_devices", str(device_id))
    if jax.local_devices()[0].device_kind != device_kind:
        sys.exit(f"The {device_kind} is not visible.")
    jnp.ones(1).block_until_ready()
    with results.open("a", buffering=1) as lines:
        print(READY, file=lines)
        for check in checks:
            faulthandler.dump_traceback_later(seconds, exit=True)
            problem = _attempt(kernels, check)
            print(json.dumps(problem), file=lines)
            if problem:
                break


if __name__ == "__main__":
    _child()
