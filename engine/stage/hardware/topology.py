"""Which of the machine's CPUs are worth a thread. A step's jobs are short, and each waits for its slowest task."""

import os
import subprocess
import sys
from pathlib import Path

DEVICES = Path("/sys/devices")
FEWEST_THREADS = 2  # Two hyperthreads of one core beat one, and a small cloud machine has no more.
FEWEST_FAST_CORES = 4  # With fewer, the efficiency cores are most of the machine.
FAST_SHARE = 0.7  # Of the fastest core's capacity, by which Linux tells Arm's kinds of core apart.


def allowed_cpus() -> set[int]:
    """Within this process's affinity, which a cpuset narrows too."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def fast_cores() -> int:
    """Physical cores that this process may use, without the efficiency cores if there are enough others."""
    cpus = allowed_cpus()
    if sys.platform == "darwin":
        fast, every = _sysctl("hw.perflevel0.physicalcpu"), _sysctl("hw.physicalcpu")
    else:
        fast, every = _cores_of(_fast_cpus(cpus)), _cores_of(cpus)
    return max(fast if fast >= FEWEST_FAST_CORES else every, min(len(cpus), FEWEST_THREADS))


def _cores_of(cpus: set[int]) -> int:
    return len({_read(f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def _fast_cpus(cpus: set[int]) -> set[int]:
    if listed := _read("cpu_core/cpus"):  # Intel's hybrids have it.
        ranges = [[int(end) for end in part.split("-")] for part in listed.split(",")]
        return {cpu for cpu in cpus if any(ends[0] <= cpu <= ends[-1] for ends in ranges)}
    capacities = {cpu: int(_read(f"system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    least = FAST_SHARE * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= least}


def _read(name: str) -> str:
    try:
        return (DEVICES / name).read_text().strip()
    except OSError:
        return ""


def _sysctl(name: str) -> int:
    """0 if this Mac has no such value."""
    return int(subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip() or 0)
