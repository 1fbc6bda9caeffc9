"""The limits that Linux's control groups put on this process: a container's, systemd's or Slurm's.

A limit may be set on any group above the process's own, in version 1 or 2, and a host may mount both versions.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
MEMBERSHIP = re.compile(r"^\d+:([^:]*):(.*)$", re.MULTILINE)  # The controllers, none in version 2, and the group.
MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)  # Root, place, type, options.


def memory_limit() -> float:
    """In bytes, or infinity. Above `memory.high` a process is throttled, and its weights are paged out."""
    limits = [math.inf]
    for group in _groups("memory"):
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += _numbers(group / name)
        # Version 1 also gives the least limit of the groups above, which a container cannot see.
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)", _text(group / "memory.stat"), re.MULTILINE))
    return min(limits)


def cpu_limit() -> float:
    """In cores' worth of time, or infinity. A set of cores is not counted here: it shows in the affinity."""
    limits = [math.inf]
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            match [number for name in names for number in _numbers(group / name)]:
                case [quota, period] if quota and period:
                    limits.append(quota / period)
    return min(limits)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of each visible one above it."""
    own = {}  # By the type of file system.
    for controllers, path in MEMBERSHIP.findall(_text(PROCESS / "cgroup")):
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for root, mount, kind, options in MOUNT.findall(_text(PROCESS / "mountinfo")):
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            with contextlib.suppress(ValueError):  # This mount shows another part of the tree.
                inside = own[kind].relative_to(_unescaped(root))
                yield from (Path(_unescaped(mount), above) for above in (inside, *inside.parents))


def _unescaped(path: str) -> str:
    """`mountinfo` writes a space or a backslash as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _numbers(path: Path) -> list[int]:
    """No limit is written `max` or `-1`, and neither is among them."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
