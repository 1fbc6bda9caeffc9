"""The id of a worker that joins. It outlasts a restart, so that the worker gets the layers that it has downloaded."""

import contextlib
import itertools
import re
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock

from transport.address import WORKER_ID


@contextlib.contextmanager
def kept_worker_id(cache_dir: Path) -> Iterator[str]:
    """The first of this folder's ids that no running worker holds, or else a new one."""
    folder = cache_dir / "worker-ids-v1"
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        lock = filelock.FileLock(folder / f"{number}.lock")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            break
    try:
        path = folder / f"{number}.txt"
        worker = path.read_text(errors="replace").strip() if path.exists() else ""
        if not WORKER_ID.fullmatch(worker):
            name = re.sub("[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[:32] or "worker"
            worker = f"{name}-{secrets.token_hex(3)}"
            path.write_text(f"{worker}\n")
        yield worker
    finally:
        lock.release()
