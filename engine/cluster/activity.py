"""Tells a worker's owner, now and then, what their machine has been doing."""

import logging
import time

log = logging.getLogger(__name__)

REPORT_SECONDS = 60.0


class Activity:
    def __init__(self) -> None:
        self.rows = 0
        self.busy_seconds = 0.0
        self._since = time.monotonic()
        self._was_idle = True

    def log_if_due(self) -> None:
        """A quiet spell gets one line, however long it lasts."""
        seconds = time.monotonic() - self._since
        if seconds < REPORT_SECONDS:
            return
        if self.rows:
            busy = min(self.busy_seconds / seconds, 1)
            log.info(
                "in the last minute this host ran %s tokens, and was busy %.0f%% of it", f"{self.rows:,}", 100 * busy
            )
        elif not self._was_idle:
            log.info("idle, waiting for stage 0's next request")
        self._was_idle = not self.rows
        self.rows = 0
        self.busy_seconds = 0.0
        self._since += seconds
