"""One request's line in the log, and its share of the metrics. Neither holds a word of a prompt or a reply."""

import logging
import time

from starlette.requests import ClientDisconnect

from engine.api.errors import status_of
from engine.api.metrics import Metrics
from engine.text.generation import Piece, Timings

log = logging.getLogger(__name__)


class Record:
    def __init__(self, route: str, metrics: Metrics) -> None:
        self._route = route
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._first: float | None = None
        self._timings: list[Timings] = []
        self._outcome = "left"
        self._tokens = 0

    def add(self, piece: Piece) -> None:
        self._tokens += len(piece.token_ids)
        if self._first is None and not piece.progress:
            self._first = time.monotonic() - self._arrived
            self._metrics.first_token.observe(self._first)
        if piece.timings and piece.finish_reason:
            self._outcome = piece.finish_reason
            self._timings.append(piece.timings)
            self._metrics.finished(piece.timings)

    def fail(self, error: Exception) -> None:
        """By its status alone: a message may quote the request."""
        self._outcome = "left" if isinstance(error, ClientDisconnect) else str(status_of(error))

    def close(self) -> None:
        facts = [f"{self._route} {self._outcome} in {time.monotonic() - self._arrived:.2f} s"]
        if self._first is not None:
            facts.append(f"{self._tokens} tokens, the first after {self._first:.2f} s")
        for own in self._timings[:1]:
            facts.append(f"{own.predicted_per_second:.1f} tok/s in {own.round_trips} trips")
            on_disk = f", {own.cache_disk_n} of them on disk" if own.cache_disk_n else ""
            facts.append(f"prompt {own.prompt_n} ({own.cache_n} cached{on_disk})")
        self._metrics.requests.labels(self._outcome).inc()
        log.info("%s", "; ".join(facts))
