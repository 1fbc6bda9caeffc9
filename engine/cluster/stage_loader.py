"""The stage that a host runs, and one that it has loaded ahead to take that one's place."""

import threading

from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.interface import Stage
from models.checkpoint.files import Progress


class StageLoader:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._current: Stage | None = None
        self._ahead: Stage | None = None
        self._loading = threading.Lock()

    def load(self, assignment: Assignment, progress: Progress) -> Stage:
        """Nothing may be running on the current stage."""
        current = self._current
        if current and current.assignment == assignment:
            return current
        del current
        with self._loading:
            self._current = self._ahead  # Frees the old weights first.
            self._ahead = None
            if not self._current or self._current.assignment != assignment:
                self._current = None
                self._current = self._read(assignment, progress)
            return self._current

    def prepare(self, assignment: Assignment, progress: Progress, download_only: bool) -> None:
        """While the current stage goes on running."""
        with self._loading:
            self._ahead = None
            if download_only:
                self._host.download(assignment, progress)
            elif not self._current or self._current.assignment != assignment:
                self._ahead = self._read(assignment, progress)

    def drop_prepared(self) -> None:
        self._ahead = None

    def drop(self) -> None:
        """The next `load` starts afresh."""
        self._current = None

    def _read(self, assignment: Assignment, progress: Progress) -> Stage:
        self._host.checkpoint.reports.clear()  # The files may have changed since those were made.
        return self._host.load(assignment, progress)
