"""Limits as systemd, Slurm and containers set them, in a copy of the kernel's files."""

import types

import psutil
import pytest

from engine.stage.hardware import cgroups, cores

GIB = 2**30
NONE_IN_V1 = 9223372036854771712
HOSTS = {
    "systemd": (
        "0::/system.slice/farstage.service",
        [("/", "cgroup2", "rw,nsdelegate")],
        {
            "0/system.slice/memory.max": 8 * GIB,
            "0/system.slice/cpu.max": "250000 100000",
            "0/system.slice/farstage.service/memory.max": "max",
            "0/system.slice/farstage.service/cpu.max": "max 100000",
            "0/user.slice/memory.max": GIB,
        },
    ),
    "MemoryHigh": (
        "0::/a/b",
        [("/", "cgroup2", "rw")],
        {"0/a/memory.max": 16 * GIB, "0/a/b/memory.high": 8 * GIB, "0/a/b/cpu.max": "300000 100000"},
    ),
    "container": ("0::/", [("/", "cgroup2", "rw")], {"0/memory.max": 8 * GIB, "0/cpu.max": "150000 50000"}),
    "Slurm on version 1": (
        "5:memory:/slurm/uid_1/job_7/step_0\n3:cpu,cpuacct:/slurm\n2:cpuset:/other\n1:name=systemd:/other\n0::/other",
        [("/", "cgroup", "rw,memory"), ("/", "cgroup", "rw,cpu,cpuacct"), ("/", "cgroup2", "rw")],
        {
            "0/memory.limit_in_bytes": NONE_IN_V1,
            "0/slurm/uid_1/job_7/memory.limit_in_bytes": 8 * GIB,
            "0/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": NONE_IN_V1,
            "1/cpu.cfs_quota_us": -1,
            "1/cpu.cfs_period_us": 100000,
            "1/slurm/cpu.cfs_quota_us": 300000,
            "1/slurm/cpu.cfs_period_us": 100000,
        },
    ),
    "container on version 1": (
        "5:memory:/pods/one\n3:cpu:/pods/one",
        [("/pods/one", "cgroup", "rw,memory"), ("/pods/one", "cgroup", "rw,cpu"), ("/else", "cgroup", "rw,memory")],
        {
            "0/memory.limit_in_bytes": NONE_IN_V1,
            "0/memory.stat": f"cache 1\nhierarchical_memory_limit {8 * GIB}",
            "1/cpu.cfs_quota_us": 300000,
            "1/cpu.cfs_period_us": 100000,
            "2/memory.limit_in_bytes": GIB,
        },
    ),
}


@pytest.fixture(autouse=True)
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(cores, "fast_cores", lambda: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=64 * GIB))


@pytest.mark.parametrize("host", HOSTS)
def test_the_least_limit_above_the_process_counts(tmp_path, host):
    groups, mounts, files = HOSTS[host]
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    lines = [
        f"3{place} 2 0:3{place} {root} {tmp_path}/sys\\040fs/{place} rw shared:9 - {kind} cgroup {options}\n"
        for place, (root, kind, options) in enumerate(mounts)
    ]
    (tmp_path / "mountinfo").write_text("".join(["2 1 8:1 / / rw - ext4 /dev/sda1 rw\n", *lines]))
    for name, value in files.items():
        (path := tmp_path / "sys fs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    assert (cores.usable_memory(), cores.usable_cores()) == (8 * GIB, 3)


def test_a_system_with_no_control_groups_has_the_whole_host():
    assert (cores.usable_memory(), cores.usable_cores()) == (64 * GIB, 16)
