"""Shows how far slow work has come: as bars on a terminal, and as occasional log lines elsewhere."""

import logging
import sys
import threading
import time
from typing import NamedTuple

import rich.progress
from rich.console import Console

from models.checkpoint.files import Progress

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0


class Task(NamedTuple):
    who: str
    activity: str
    done: int
    total: int


class Bars:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._logged: dict[str, float] = {}
        self._latest: dict[str, Task] = {}

    def of(self, who: str) -> Progress:
        return lambda activity, done, total: self._show(who, activity, done, total)

    def unfinished(self) -> list[Task]:
        """Any thread may ask, and never waits for the terminal."""
        return [task for task in sorted(self._latest.copy().values()) if task.done < task.total]

    def close(self) -> None:
        with self._lock:
            if self._display:
                self._display.stop()
            self._display = None
            self._tasks = {}
            self._logged = {}
            self._latest = {}

    def _show(self, who: str, activity: str, done: int, total: int) -> None:
        text = f"{who}: {activity}" + (f" {total / 1e6:,.0f} MB" if total >= 1e6 else "")
        with self._lock:
            self._latest[who] = Task(who, activity, done, total)
            if not sys.stderr.isatty():
                if time.monotonic() - self._logged.setdefault(who, time.monotonic()) > LOG_SECONDS:
                    self._logged[who] = time.monotonic()
                    log.info("%s, %d%%", text, 100 * done // max(total, 1))
                return
            if not self._display:
                label = rich.progress.TextColumn("{task.description}", markup=False)
                columns = label, *rich.progress.Progress.get_default_columns()[1:]
                self._display = rich.progress.Progress(*columns, console=Console(stderr=True), transient=True)
                self._display.start()
            if who not in self._tasks:
                self._tasks[who] = self._display.add_task(text)
            self._display.update(self._tasks[who], description=text, completed=done, total=total)
