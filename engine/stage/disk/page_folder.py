"""`kv-v1` in `--cache-dir`: the pages of every model, within one bound, the least recently used going first.

Processes that share the folder keep one count of its bytes. The count rises before a write and is made exact at each
eviction, so a crash can only leave it too high.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from engine.stage.disk.page_file import PageFile, stored_bytes
from engine.stage.interface import Records

log = logging.getLogger(__name__)

FOLDER = "kv-v1"
DEFAULT_SHARE = 0.25  # Of the disk that is free, or that pages already take.
DEFAULT_MOST = 100 << 30
RESERVE_SHARE = 0.05  # Of the disk, which pages leave free whatever their bound,
MOST_RESERVE = 4 << 30  # though no more than this.
AFTER_EVICTION = 0.9  # Of the bound. Finding the oldest files reads the whole folder, so many go at once.
COUNT_DIGITS = 20


class StoredPage(NamedTuple):
    used_at: int
    size: int
    path: str


class PageFolder:
    def __init__(self, cache_dir: Path, most_gib: float | None) -> None:
        """Without `most_gib`, the bound follows the free disk."""
        self._root = cache_dir / FOLDER
        self._most = None if most_gib is None else int(most_gib * 2**30)
        self._has_warned = False

    def file(self, model: str, secret: bytes) -> PageFile:
        return PageFile(self._root / model, secret)

    def write(self, file: PageFile, records: Records) -> None:
        """A page that cannot be written is only a miss."""
        try:
            if self._make_room(stored_bytes(records)):
                file.append(records)
        except OSError as error:
            self._warn(str(error.strerror))

    def _make_room(self, size: int) -> bool:
        self._root.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(self._root / "bytes", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as count:
            fcntl.flock(count, fcntl.LOCK_EX)
            written = count.read(COUNT_DIGITS).strip()
            used = int(written) if written.isdigit() else sum(page.size for page in stored_pages(self._root))
            fits = used + size <= self._bound(used)
            if not fits:
                used = self._evict(size)
                fits = used + size <= self._bound(used)
            # In place and at a fixed width, so that no crash leaves it short.
            os.pwrite(count.fileno(), b"%*d" % (COUNT_DIGITS, used + size * fits), 0)
        if not fits:
            self._warn("the disk has no room to spare, or --kv-disk-gib is less than one page")
        return fits

    def _bound(self, used: int) -> float:
        disk = shutil.disk_usage(self._root)
        within_reach = used + disk.free
        wanted = min(DEFAULT_SHARE * within_reach, DEFAULT_MOST) if self._most is None else self._most
        return min(wanted, within_reach - min(RESERVE_SHARE * disk.total, MOST_RESERVE))

    def _evict(self, size: int) -> int:
        """Makes room for so many bytes, and returns the bytes that are left."""
        pages = sorted(stored_pages(self._root))
        used = sum(page.size for page in pages)
        target = AFTER_EVICTION * self._bound(used) - size
        for page in pages:
            if used <= target:
                break
            Path(page.path).unlink(missing_ok=True)
            used -= page.size
        return used

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("KV is not being kept in %s: %s", self._root, cause)
        self._has_warned = True


def stored_pages(root: Path) -> Iterator[StoredPage]:
    for folder in root.glob("*/??"):
        for entry in os.scandir(folder):
            try:
                status = entry.stat()
            except FileNotFoundError:
                continue
            yield StoredPage(status.st_mtime_ns, status.st_size, entry.path)
