"""An answer's text as it is safe to send: up to the first stop string, less whatever may yet begin one."""

from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._pending = ""
        self.stop: str | None = None  # The one that was met.
        self.length = 0  # Characters so far, sent or not.
        self.taken = 0

    def add(self, text: str, may_stop: bool) -> None:
        self._pending += text
        self.length += len(text)
        if self._stops and may_stop:
            self._cut_at_stop()

    def take(self, final: bool) -> str:
        """`final` says that nothing will continue the pending text."""
        end = len(self._pending)
        if self._stops and not final and not self.stop:
            end = min(self._could_start(stop) for stop in self._stops)
        text = self._pending[:end]
        self._pending = self._pending[end:]
        self.taken += end
        return text

    def _cut_at_stop(self) -> None:
        """Of stops that one token completes, the one that ends first wins, however the text is cut."""
        matches = []
        for stop in self._stops:
            start = self._pending.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)
            self.stop = self._pending[start:end]
            self._pending = self._pending[:start]

    def _could_start(self, stop: str) -> int:
        """The first place from which the pending text is a beginning of `stop`."""
        start = self._pending.find(stop[0], max(0, len(self._pending) - len(stop) + 1))
        while start >= 0 and not stop.startswith(self._pending[start:]):
            start = self._pending.find(stop[0], start + 1)
        return start if start >= 0 else len(self._pending)
