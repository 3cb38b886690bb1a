"""Finds out how much memory this process may still take."""

from pathlib import Path

import psutil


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
            top, files = root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        below = Path(group.lstrip("/"))
        for folder in (top / below, *(top / parent for parent in below.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in files[:2])
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such group in this namespace, or its limit is "max".
                continue
            rooms.append(limit - used + int(stats.get(files[2], 0)))
    return rooms
