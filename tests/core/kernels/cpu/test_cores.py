import os

import pytest

from tomlm.core.kernels.cpu.cores import thread_count

SIBLINGS = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 6}" for cpu in range(12)}
VERSION_1 = {
    "proc/self/cgroup": "3:memory:/\n2:cpu,cpuacct:/box",
    "sys/fs/cgroup/cpu/box/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu/box/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "asked", "expected"),
    [
        ({}, "", 8),
        (SIBLINGS, "", 6),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100",
                "sys/fs/cgroup/a/cpu.max": "250 100",
            },
            "",
            2,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50 100"}, "", 1),
        (VERSION_1, "", 3),
        (VERSION_1, "5", 5),
        ({}, "many", 8),
    ],
)
def test_threads_follow_affinity_physical_cores_and_quotas(tmp_path, monkeypatch, caplog, files, asked, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("TOMLM_THREADS", asked)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert thread_count(tmp_path) == expected
    assert ("TOMLM_THREADS" in caplog.text) == (asked == "many")
