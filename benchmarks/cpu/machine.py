"""What the machine is, and the most that it can do."""

import importlib.metadata
import platform
import subprocess
from pathlib import Path
from typing import Any

from tomlm.core.kernels.cpu.cores import thread_count

PACKAGES = ("jax", "llama-cpp-python", "openvino-genai", "torch", "transformers")


def describe() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # A virtual machine may hide all of the name but the brand.
    cpu = {key: fields[key] for key in ("model name", "cpu family", "model") if key in fields}
    versions = {name: each.version for name in PACKAGES for each in importlib.metadata.distributions(name=name)}
    return {"cpu": cpu or platform.machine(), "threads": thread_count(), "versions": versions}


class Memory:
    """Takes its turn beside the engines, since a shared machine's bandwidth changes from one minute to the next."""

    def __init__(self, work: Path) -> None:
        self._work = work

    def rate(self, workload: object) -> float:
        return measure_limits(self._work)["gb_per_second"]


def measure_limits(work: Path) -> dict[str, float]:
    program, source = work / "limits", Path(__file__).with_name("limits.cc")
    if not program.exists():
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
    read, multiply = map(float, subprocess.check_output([program, str(thread_count())]).split())
    return {"gb_per_second": read, "gflops": multiply}
