"""Finds out how much memory this process may still take."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    """Rows of memory.stat that count as used, but that the kernel gives back when memory runs short."""


_VERSION_1 = _CgroupFiles(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_VERSION_2 = _CgroupFiles(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


def free_host_bytes() -> int:
    limits = cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([int(psutil.virtual_memory().available), *limits, *_address_headroom()])


def _address_headroom() -> list[int]:
    """What `ulimit -v` leaves, if it is set. A pool counts against it whole, touched or not."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return [] if limit == psutil.RLIM_INFINITY else [max(limit - process.memory_info().vms, 0)]


def cgroup_headroom(membership: Path, root: Path) -> list[int]:
    """The bytes left under each memory limit of this process's control groups and their parents."""
    rooms = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, files = root, _VERSION_2
        elif "memory" in controllers.split(","):
            top, files = root / "memory", _VERSION_1
        else:
            continue
        below = Path(group.lstrip("/"))
        for folder in (top / below, *(top / parent for parent in below.parents)):
            for name in files.limits:
                # The group may not exist in this namespace, and the limit may be "max".
                with contextlib.suppress(OSError, ValueError):
                    rooms.append(max(int((folder / name).read_text()) - _held_bytes(folder, files), 0))
    return rooms


def _held_bytes(folder: Path, files: _CgroupFiles) -> int:
    stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    return int((folder / files.usage).read_text()) - sum(int(stats.get(row, 0)) for row in files.page_cache)
