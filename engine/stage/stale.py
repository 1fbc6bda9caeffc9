"""The rows that stage 0 has cancelled, which a stage takes out of their windows. All else in them goes through."""

import dataclasses
import threading
from collections.abc import Collection

from engine.window import NO_ROW, CancelledRows, Segment, Window

MOST_WINDOWS = 4096  # Ahead of the last one run, for which cancelled rows are kept.


class StaleRows:
    """One thread hears of cancelled rows while another runs windows."""

    def __init__(self) -> None:
        self._slots: dict[int, set[int]] = {}
        self._passed = 0
        self._lock = threading.Lock()

    def add(self, cancelled: CancelledRows) -> None:
        with self._lock:
            for window, slot in zip(cancelled.windows, cancelled.slots, strict=False):
                if self._passed < window < self._passed + MOST_WINDOWS:
                    self._slots.setdefault(window, set()).add(slot)

    def take(self, window_id: int) -> Collection[int]:
        """The slots of the cancelled rows of a window that is about to run, for `PackedWindow.without`."""
        with self._lock:
            self._passed = window_id
            return self._slots.pop(window_id, ())

    def prune(self, window: Window) -> tuple[Window, list[int] | None]:
        """For a stage whose windows are not packed: the window to run, and the rows that it keeps, or None for all."""
        stale = self.take(window.id)
        if not stale:
            return window, None
        slots = (slot for segment in window.segments for slot in segment.slots)
        kept = [row for row, slot in enumerate(slots) if slot not in stale]
        segments = [_without(segment, stale) for segment in window.segments]
        return dataclasses.replace(window, segments=segments), kept


def _without(segment: Segment, stale: Collection[int]) -> Segment:
    kept = [row for row, slot in enumerate(segment.slots) if slot not in stale]
    if len(kept) == len(segment.slots):
        return segment
    places = {row: place for place, row in enumerate(kept)}
    parents = []
    for row in kept:
        parent = segment.parents[row]
        # A row that has lost its parent names one past the end, which the stage refuses.
        parents.append(parent if parent < 0 else places.get(parent, len(kept)))
    places[NO_ROW] = NO_ROW
    first_mask = len(segment.slots) - len(segment.masks)
    first_sampled = len(segment.slots) - segment.sampled
    return dataclasses.replace(
        segment,
        tokens=[segment.tokens[row] for row in kept],
        positions=[segment.positions[row] for row in kept],
        parents=parents,
        slots=[segment.slots[row] for row in kept],
        masks=[segment.masks[row - first_mask] for row in kept if row >= first_mask],
        sampled=len([row for row in kept if row >= first_sampled]),
        tape=[entry._replace(row=places[entry.row]) for entry in segment.tape if entry.row in places],
        pruned=True,
    )
