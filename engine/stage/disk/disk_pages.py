"""A stage's saves and loads. Loads run in order with the windows, and saves on a thread of their own.

A save only notes its page. The writer copies that page from the device later, between two windows, and only if the
disk lacks it. A page that is about to be overwritten before then is copied at once. A recurrent state is a large page.
"""

import collections
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engine.errors import DeviceError, log_fault
from engine.stage.disk.page_file import PageFile
from engine.stage.disk.page_folder import PageFolder
from engine.stage.interface import Followers, Records, Stage
from engine.window import PageTransfer
from models.limits import PAGE_SIZE

# The most bytes of copies that wait to be written. Past it, a page that must make way is not saved.
COPIED_BYTES = 256 << 20
COPIED_BYTES_ON_ACCELERATOR = 32 << 20
MOST_COPIED_STATES = 2  # Besides those bytes.
GATHER_SECONDS = 1.0  # Each waking of the writer disturbs the kernels' threads, so it saves this long's pages at once.
FLUSH_SECONDS = 10.0  # For the saves that are left when an epoch ends.


class Write(NamedTuple):
    file: PageFile
    records: Callable[[], Records] | None  # None deletes the file.
    page: int = 0


class DiskPages:
    """One thread runs the stage's windows, each within `overwriting`, and its transfers."""

    def __init__(self, stage: Stage, folder: PageFolder, model: str, followers: Followers | None = None) -> None:
        self._stage = stage
        self._folder = folder
        self._model = model
        self._followers = followers
        most_bytes = COPIED_BYTES_ON_ACCELERATOR if stage.asynchronous else COPIED_BYTES
        self._most_copies = max(most_bytes // max(sum(stage.record_sizes(0).values()), 1), 1)
        self._first_state = stage.assignment.pages
        self._device = threading.Lock()  # Held by whoever uses the stage's cache, or takes from `_unsaved`.
        self._unsaved: dict[int, PageFile] = {}  # By page, oldest first.
        self._writes: collections.deque[Write] = collections.deque()
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._deadline: float | None = None
        self._writer = threading.Thread(target=self._write_all, name="KV writer", daemon=True)
        self._writer.start()

    def has(self, secret: bytes) -> bool:
        """Whether a load of this page is worth trying."""
        return os.path.exists(self._file(secret).path)

    @contextlib.contextmanager
    def overwriting(self, *slots: Sequence[int] | np.ndarray, states: Iterable[int] = ()) -> Iterator[None]:
        with self._device:
            if self._unsaved:
                self._rescue((np.concatenate(slots).astype(int) // PAGE_SIZE).tolist())
                self._rescue(self._first_state + state for state in states if state >= 0)
            yield

    def transfer(self, transfer: PageTransfer) -> PageTransfer:
        """Returns what the next stage should get. The keys are the pages' secrets."""
        if self._followers:
            transfer = self._followers.transfer(transfer)
        if transfer.action == "load":
            return self._load(transfer)
        files = [self._file(secret) for secret in transfer.keys]
        with self._device:
            if transfer.action == "save":
                self._unsaved.update(zip(transfer.pages, files, strict=True))
            else:
                self._unsaved.clear()  # Any of those may be as bad.
                self._writes.extend(Write(file, None) for file in files)
        self._wake_writer(is_urgent=transfer.action == "discard" or len(self._unsaved) >= self._most_copies)
        return transfer

    def close(self) -> None:
        """Any thread may call it. The writer ends once it has caught up, or after `FLUSH_SECONDS`."""
        self._deadline = self._deadline or time.monotonic() + FLUSH_SECONDS
        self._wake_writer(is_urgent=True)

    def join(self) -> None:
        self.close()
        self._writer.join(2 * FLUSH_SECONDS)  # A disk that hangs must not hold up the next epoch.

    def _file(self, secret: bytes) -> PageFile:
        return self._folder.file(self._model, secret)

    def _load(self, transfer: PageTransfer) -> PageTransfer:
        began = time.perf_counter()
        found = []
        for page, secret in zip(transfer.pages, transfer.keys, strict=True):
            file = self._file(secret)
            if records := file.read(self._stage.record_sizes(page)):
                with self._device:
                    self._rescue([page])
                    self._stage.write_page(page, records)
                file.touch()
                found.append(page)
        return transfer.keeping(found, time.perf_counter() - began)

    def _rescue(self, pages: Iterable[int]) -> None:
        for page in self._unsaved.keys() & set(pages):
            file = self._unsaved.pop(page)
            if self._has_room_for(page):
                self._writes.append(Write(file, self._stage.read_page(page), page))
                self._wake_writer(is_urgent=True)

    def _has_room_for(self, page: int) -> bool:
        if page < self._first_state:
            return len(self._writes) < 2 * self._most_copies
        return sum(write.page >= self._first_state for write in self._writes.copy()) < MOST_COPIED_STATES

    def _wake_writer(self, is_urgent: bool) -> None:
        if is_urgent:
            self._is_urgent.set()
        self._has_work.set()

    # The writer's thread.

    def _write_all(self) -> None:
        while not self._deadline or time.monotonic() < self._deadline:
            self._has_work.clear()
            self._is_urgent.clear()
            is_closing = self._deadline is not None
            try:
                if self._writes:
                    self._write(self._writes.popleft())
                elif self._unsaved:
                    self._copy_unsaved()
                elif is_closing:
                    break
                else:
                    self._has_work.wait()
                    self._is_urgent.wait(GATHER_SECONDS)
            except Exception as error:
                if not isinstance(error, DeviceError):  # The next window will meet that too, and report it.
                    log_fault("a page of KV could not be saved", error)
        with self._device:
            self._unsaved.clear()
        self._writes.clear()

    def _copy_unsaved(self) -> None:
        oldest = list(itertools.islice(self._unsaved.copy().items(), self._most_copies))
        del oldest[next((n for n, (page, _) in enumerate(oldest, 1) if page >= self._first_state), len(oldest)) :]
        is_lacking = [bool(file.missing(self._stage.record_sizes(page))) for page, file in oldest]
        for _, file in oldest:
            file.touch()
        with self._device:
            for (page, file), lacks in zip(oldest, is_lacking, strict=True):
                if self._unsaved.get(page) is file:
                    del self._unsaved[page]
                    if lacks:
                        self._writes.append(Write(file, self._stage.read_page(page), page))

    def _write(self, write: Write) -> None:
        if write.records is None:
            write.file.delete()
        elif missing := write.file.missing(self._stage.record_sizes(write.page)):
            records = write.records()
            self._folder.write(write.file, {name: records[name] for name in missing})
