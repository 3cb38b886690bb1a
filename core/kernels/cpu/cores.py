"""How many threads the CPU kernels use."""

import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)


def thread_count(root: Path = Path("/")) -> int:
    """The count is TOMLM_THREADS, or else the physical cores that this process may use, within its CPU quota."""
    asked = os.environ.get("TOMLM_THREADS", "")
    if asked.isdecimal() and 1 <= int(asked) <= 1024:
        return int(asked)
    if asked:
        logger.warning("Ignoring TOMLM_THREADS=%r, which is not a number from 1 to 1024.", asked)
    return max(min([_physical_cores(root), *_quotas(root)]), 1)


def _physical_cores(root: Path) -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    folder = root / "sys/devices/system/cpu"
    # The hardware threads of one core have the same list of siblings.
    cores = {_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in allowed}
    return len(cores)


def _quotas(root: Path) -> list[int]:
    """Whole cores granted by each control group above this process. Threads beyond them would be throttled."""
    mount, limits = root / "sys/fs/cgroup", []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                limits.append(_read(mount / level / "cpu.max").split())
            elif "cpu" in controllers.split(","):  # Version 1 of control groups.
                limits.append([_read(mount / "cpu" / level / f"cpu.cfs_{key}_us") for key in ("quota", "period")])
    # A group with no limit has no such file, or a quota of "max" or -1.
    quotas_and_periods = [limit for limit in limits if limit and limit[0].isdecimal()]
    return [int(quota) // int(period) for quota, period in quotas_and_periods]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
