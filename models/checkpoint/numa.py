"""Spreads weights over the NUMA nodes on which the process runs.

Any thread may multiply any expert, so no placement keeps reads local. But memory that all lay on the node of the thread
which loaded it would have only that node's bandwidth.
"""

import ctypes
import os
import platform
from pathlib import Path

NODES = Path("/sys/devices/system/node")
SYSTEM_CALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}  # Of mbind and get_mempolicy, which glibc does not wrap.
MPOL_DEFAULT = 0
MPOL_INTERLEAVE = 3
MOST_NODES = 1024


def own_nodes() -> list[int]:
    """Those that have one of this process's CPUs."""
    if not NODES.exists():
        return []
    cpus = os.sched_getaffinity(0)
    nodes = NODES.glob("node[0-9]*")
    return sorted(int(node.name[4:]) for node in nodes if any((node / f"cpu{cpu}").exists() for cpu in cpus))


def interleave(address: int, size: int, nodes: list[int]) -> bool:
    """For pages not yet touched. Returns whether it did so: a user's own policy, as from `numactl`, stands."""
    if platform.machine() not in SYSTEM_CALLS:
        return False
    mbind, get_mempolicy = SYSTEM_CALLS[platform.machine()]
    policy = ctypes.c_int()
    if _call(get_mempolicy, ctypes.addressof(policy), 0, 0, 0, 0) or policy.value != MPOL_DEFAULT:
        return False
    mask = ctypes.create_string_buffer(sum(1 << node for node in nodes).to_bytes(MOST_NODES // 8, "little"))
    return _call(mbind, address, size, MPOL_INTERLEAVE, ctypes.addressof(mask), MOST_NODES, 0) == 0


def _call(*arguments: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)))
