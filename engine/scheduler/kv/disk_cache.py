"""Which pages the stages should save to their disks, and which they should load from there.

Saves and loads go round the stages in order with the windows. A save has no answer. A load comes back with the pages
that every stage had, and the others are computed like any prompt's.
"""

import collections
import math
from collections import abc
from typing import NamedTuple

from engine.scheduler.sequence import Sequence
from engine.window import PageTransfer

LOADS_IN_FLIGHT = 3
LOAD_SECONDS = 0.08  # A load should take this long on the slowest stage, since other requests' windows wait behind it.
FIRST_LOAD_PAGES = 32
MOST_PAGES = 1024  # In one transfer.


class Save(NamedTuple):
    window: int  # The page is whole on a stage once that has run this window.
    page: int
    key: bytes


class LoadInFlight(NamedTuple):
    transfer: PageTransfer
    sequence: Sequence
    allocation: object  # The sequence's when the load was sent. After a pre-emption it has another.
    places: list[int]  # Of the pages, in the block table.
    sent_at: float
    state: int | None = None  # If it loads a recurrent state, and no pages.


class DiskCache:
    def __init__(self, has_page: abc.Callable[[bytes], bool], pool_pages: int) -> None:
        """`has_page` looks for a key on stage 0's disk, so that a new prompt costs no trip."""
        self.has_page = has_page
        self._first_state = pool_pages
        self.loads: collections.deque[LoadInFlight] = collections.deque()
        self._saves: collections.deque[Save] = collections.deque()
        self._discards: list[bytes] = []
        self._new_pages = 0  # Saved so far. This is the clock by which a page on disk grows old.
        self._saved_at: dict[int, int] = {}  # By page.
        self._refresh_after = pool_pages // 4
        self._load_pages = FIRST_LOAD_PAGES

    def save(self, page: int, key: bytes, window: int) -> None:
        self._new_pages += 1
        self._offer(page, key, window)

    def save_state(self, state: int, key: bytes, window: int) -> None:
        self._saves.append(Save(window, self._first_state + state, key))

    def refresh(self, page: int, key: bytes, window: int) -> None:
        """A page that stays in the pool is never loaded, and would be the disk's first to go though it is in use."""
        if self._new_pages - self._saved_at.get(page, -math.inf) > self._refresh_after:
            self._offer(page, key, window)

    def discard(self, keys: abc.Iterable[bytes]) -> None:
        self._saves.clear()
        self._discards += keys

    def take_transfers(self, before_window: float = math.inf) -> abc.Iterator[PageTransfer]:
        """The saves and discards that must reach the stages before that window can overwrite their pages."""
        due = []
        while self._saves and self._saves[0].window < before_window:
            due.append(self._saves.popleft())
        while self._discards:
            yield PageTransfer("discard", pages=(), keys=self._discards[:MOST_PAGES])
            del self._discards[:MOST_PAGES]
        for start in range(0, len(due), MOST_PAGES):
            _, pages, keys = zip(*due[start : start + MOST_PAGES], strict=True)
            yield PageTransfer("save", pages, keys)

    def can_load(self, key: bytes) -> bool:
        return len(self.loads) < LOADS_IN_FLIGHT and not any(key in load.transfer.keys for load in self.loads)

    def load_state(self, sequence: Sequence, state: int, key: bytes, load_id: int, now: float) -> PageTransfer:
        transfer = PageTransfer("load", [self._first_state + state], [key], load_id)
        sequence.kv.loads_in_flight += 1
        self.loads.append(LoadInFlight(transfer, sequence, sequence.kv, [], now, state))
        return transfer

    def next_load(self, sequence: Sequence, load_id: int, now: float) -> PageTransfer | None:
        """None while another request is loading the same prefix, which this one will then find in the pool."""
        kv = sequence.kv
        if not self.can_load(sequence.page_keys[kv.to_load[0]]):
            return None
        places = [kv.to_load.popleft() for _ in range(min(self._load_pages, len(kv.to_load)))]
        pages = [kv.pages[place] for place in places]
        transfer = PageTransfer("load", pages, [sequence.page_keys[place] for place in places], load_id)
        kv.loads_in_flight += 1
        self.loads.append(LoadInFlight(transfer, sequence, kv, places, now))
        return transfer

    def on_loaded(self, loaded: PageTransfer) -> LoadInFlight:
        load = self.loads.popleft()
        assert loaded.id == load.transfer.id, "stages load pages in the order sent"
        if load.places and loaded.pages and loaded.seconds:
            at_once = int(LOAD_SECONDS * len(loaded.pages) / loaded.seconds)
            self._load_pages = min(max(at_once, 1), 2 * self._load_pages, MOST_PAGES)
        kv = load.sequence.kv
        if kv is load.allocation:
            kv.loads_in_flight -= 1
            found = set(loaded.pages)
            pairs = zip(load.places, load.transfer.pages, strict=False)
            kv.loaded.extend(place for place, page in pairs if page in found and kv.pages[place] == page)
            self._saved_at |= dict.fromkeys(found, self._new_pages)
        return load

    def interrupt(self) -> None:
        """Whatever was in flight is lost, so any page in the pool may be missing from a disk."""
        self.loads.clear()
        self._saves.clear()
        self._saved_at.clear()

    def _offer(self, page: int, key: bytes, window: int) -> None:
        self._saved_at[page] = self._new_pages
        self._saves.append(Save(window, page, key))
