"""Keeps a stage's device busy: while it runs one window, the host prepares the next and sends the last."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from engine.stage.disk.disk_pages import DiskPages
from engine.stage.interface import Stage, StepResult
from engine.stage.packed_window import SLOT, TAPE_TARGET, PackedWindow
from engine.window import PageTransfer

# One that runs, and one behind it. A longer queue would only hold rows that a reject could have taken out.
WINDOWS_ON_DEVICE = 2

Result = StepResult | PageTransfer
Deliver = Callable[[Result], None]


class StepQueue:
    """One thread submits. On an accelerator a second collects and delivers, and reports its errors to `failed`.

    On a CPU the step uses the host's own cores, so there is nothing to overlap, and `submit` does it all.
    """

    def __init__(self, stage: Stage, failed: Callable[[Exception], None], disk: DiskPages | None) -> None:
        self.disk = disk
        self._stage = stage
        self._failed = failed
        self._submitted: queue.SimpleQueue[tuple[Callable[[], Result], Deliver] | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._on_device = 0
        self._closed = False
        self._collector: threading.Thread | None = None
        if stage.asynchronous:
            self._collector = threading.Thread(target=self._collect, name="collector", daemon=True)
            self._collector.start()

    def wait_for_room(self) -> None:
        """After this, `submit` will not wait."""
        if self._collector:
            with self._room:
                self._room.wait_for(lambda: self._closed or self._on_device < WINDOWS_ON_DEVICE)

    def submit(self, window: PackedWindow, x: np.ndarray | None, seconds: Sequence[float], deliver: Deliver) -> None:
        self.wait_for_room()
        with overwriting(self.disk, window):
            submitted = self._stage.submit(window, x, seconds)
        if not self._collector:
            deliver(self._stage.collect(submitted))
            return
        with self._room:
            self._on_device += 1
        self._submitted.put((functools.partial(self._collect_window, submitted), deliver))

    def transfer(self, transfer: PageTransfer, deliver: Deliver) -> None:
        """It is delivered after the windows that were submitted before it."""
        assert self.disk, "stage 0 sends transfers only if every stage keeps pages"
        done = self.disk.transfer(transfer)
        if self._collector:
            self._submitted.put((lambda: done, deliver))
        else:
            deliver(done)

    def close(self) -> None:
        """Any thread may call it. The collector ends once it has taken what was submitted."""
        self._submitted.put(None)
        with self._room:
            self._closed = True
            self._room.notify()
        if disk := self.disk:
            disk.close()

    def join(self) -> None:
        """Closes it, and waits until it has saved its pages and let go of the device."""
        self.close()
        if self._collector:
            self._collector.join()
        if disk := self.disk:
            disk.join()
        # A traceback or a cycle may keep this queue, and must not keep the weights from making way for others.
        self.disk = None
        vars(self).pop("_stage", None)

    def _collect(self) -> None:
        sound = True
        for collect, deliver in iter(self._submitted.get, None):
            try:
                result = collect()
                if sound:  # Stage 0 must not see an output from after a gap.
                    deliver(result)
            except Exception as error:
                if sound:
                    self._failed(error)
                sound = False

    def _collect_window(self, submitted: Any) -> StepResult:
        try:
            return self._stage.collect(submitted)
        finally:
            with self._room:
                self._on_device -= 1
                self._room.notify()


def overwriting(disk: DiskPages | None, window: PackedWindow) -> AbstractContextManager[None]:
    if not disk:
        return contextlib.nullcontext()
    states = set(window.tape[:, TAPE_TARGET].tolist()) if window.sections.tape else ()
    return disk.overwriting(window.rows[:, SLOT], window.moves[:, 1], states=states)
