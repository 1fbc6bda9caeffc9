"""Cores and NUMA nodes, in a copy of the kernel's files."""

import mmap
from pathlib import Path

import numpy as np
import pytest

from engine.stage.hardware import topology
from models.checkpoint import loader, numa


def write(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def siblings(cores):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": core for core in cores for cpu in core}


SERVER = siblings([(cpu, cpu + 32) for cpu in range(32)])
HYBRID = siblings([*((cpu, cpu + 1) for cpu in range(0, 16, 2)), *((cpu,) for cpu in range(16, 32))])
ARM = {f"system/cpu/cpu{cpu}/cpu_capacity": size for cpu, size in enumerate([400] * 4 + [870] * 3 + [1024])}


@pytest.mark.parametrize(
    ("files", "cpus", "count"),
    [
        (SERVER, range(64), 32),
        (SERVER, [*range(4), *range(32, 36)], 4),
        (SERVER, range(8), 8),
        (SERVER, [0, 32], 2),
        (SERVER, [5], 1),
        (HYBRID | {"cpu_core/cpus": "0-15"}, range(32), 8),
        (HYBRID | {"cpu_core/cpus": "0-15"}, range(12, 24), 10),
        (ARM, range(8), 4),
        ({}, range(6), 6),
    ],
)
def test_a_thread_for_each_fast_physical_core_in_the_cpuset(tmp_path, monkeypatch, files, cpus, count):
    write(tmp_path, files)
    monkeypatch.setattr(topology, "DEVICES", tmp_path)
    monkeypatch.setattr(topology, "allowed_cpus", lambda: set(cpus))
    assert topology.fast_cores() == count


@pytest.mark.parametrize(("cpus", "asked"), [({0, 1}, []), ({1, 2}, [[0, 3]])])
def test_weights_are_spread_over_the_nodes_that_the_process_runs_on(tmp_path, monkeypatch, cpus, asked):
    write(tmp_path, dict.fromkeys(["node0/cpu0", "node0/cpu1", "node3/cpu2", "node4/cpu3", "online"], ""))
    monkeypatch.setattr(numa, "NODES", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: cpus, raising=False)
    calls = []
    monkeypatch.setattr(numa, "interleave", lambda address, size, nodes: calls.append(nodes))
    loader.Arena().empty((8,), np.dtype(np.uint8))
    assert calls == asked


def test_the_kernel_takes_the_policy_or_nothing_is_harmed():
    block = np.frombuffer(mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE), np.uint8)
    is_taken = numa.interleave(block.ctypes.data, len(block), numa.own_nodes())
    block[:] = 1
    maps = Path("/proc/self/numa_maps")
    assert is_taken == (maps.exists() and f"{block.ctypes.data:x} interleave:" in maps.read_text())
