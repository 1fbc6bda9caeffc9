"""This machine's cores and memory, and how stages that share the cores take turns.

A step is bound by memory bandwidth and its threads spin, so two stages on the same cores are far
faster one after the other than at once.
"""

import concurrent.futures
import contextlib
import fcntl
import hashlib
import math
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from engine.stage.hardware.cgroups import cpu_limit, memory_limit
from engine.stage.hardware.topology import allowed_cpus, fast_cores

TURN_TIMEOUT = 5.0  # Seconds to wait for a turn. Whoever holds it may have been suspended.


def usable_cores() -> int:
    """Within the quotas of this process's control groups."""
    return math.ceil(min(fast_cores(), cpu_limit()))


def usable_memory() -> int:
    return int(min(psutil.virtual_memory().total, memory_limit()))


def free_memory() -> int:
    """Of that, what other programs leave."""
    return min(usable_memory(), int(psutil.virtual_memory().available))


class Turns:
    """A fair lock across the processes that share a cache folder and a set of cores."""

    def __init__(self, cache_dir: Path) -> None:
        self.name = hashlib.sha256(repr((socket.gethostname(), sorted(allowed_cpus()))).encode()).hexdigest()[:16]
        folder = cache_dir / "turns"
        folder.mkdir(parents=True, exist_ok=True)
        self._door = (folder / f"{self.name}.door").open("wb")
        self._room = (folder / f"{self.name}.room").open("wb")
        self._waiter = concurrent.futures.ThreadPoolExecutor(1)
        self._late: concurrent.futures.Future[None] | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        held = self._acquire()
        try:
            yield
        finally:
            if held:
                self._leave()

    def close(self) -> None:
        self._waiter.shutdown(wait=False)
        self._door.close()
        self._room.close()

    def _acquire(self) -> bool:
        if self._late and not self._late.done():
            return False
        with contextlib.suppress(BlockingIOError):
            self._enter(fcntl.LOCK_NB)
            return True
        entering = self._waiter.submit(self._enter, 0)
        try:
            entering.result(TURN_TIMEOUT)
        except TimeoutError:
            self._late = self._waiter.submit(self._leave)
            return False
        return True

    def _enter(self, flags: int) -> None:
        # Whoever waits holds the door, so the one who leaves the room cannot walk straight back in.
        fcntl.flock(self._door, fcntl.LOCK_EX | flags)
        try:
            fcntl.flock(self._room, fcntl.LOCK_EX | flags)
        finally:
            fcntl.flock(self._door, fcntl.LOCK_UN)

    def _leave(self) -> None:
        fcntl.flock(self._room, fcntl.LOCK_UN)
