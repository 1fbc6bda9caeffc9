"""Logs why callers were turned away, without letting them fill the log."""

import logging
import threading
import time

log = logging.getLogger(__name__)

PERIOD_SECONDS = 60.0
MOST_LINES = 20  # In a period.
LONGEST_REASON = 300


class RefusalLog:
    """A caller that is refused again for the same reason is named once in each period."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._period_ends = 0.0
        self._logged: set[tuple[str, str]] = set()

    def note(self, caller: str, reason: str) -> None:
        # A reason may quote what the caller sent.
        reason = "".join(letter if letter.isprintable() else "?" for letter in reason[:LONGEST_REASON])
        with self._lock:
            if time.monotonic() >= self._period_ends:
                self._period_ends = time.monotonic() + PERIOD_SECONDS
                self._logged.clear()
            if (caller, reason) in self._logged or len(self._logged) == MOST_LINES:
                return
            self._logged.add((caller, reason))
            log.warning("turned away %s: %s", caller, reason)
            if len(self._logged) == MOST_LINES:
                log.warning("further callers that are turned away in this minute go unnamed")
