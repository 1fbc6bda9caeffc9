"""Who runs and who waits, and the lanes and pages that the running hold.

A freed page or lane can be given out at once. Stale rows that still name it were sent earlier, so
every stage runs them before the new owner's.
"""

import collections

from engine.scheduler.sequence import Sequence
from engine.window import pages_for
from models.limits import PAGE_SIZE


class Roster:
    def __init__(self, lanes: int, pages: int) -> None:
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.free_lanes = list(reversed(range(lanes)))
        self.free_pages = list(reversed(range(pages)))
        self.pages, self.preemptions = pages, 0

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def admit(self) -> None:
        """Starts waiting sequences in order, leaving each running one a page to grow into."""
        while self.waiting and self.free_lanes:
            sequence = self.waiting[0]
            if pages_for(len(sequence.tokens)) + len(self.running) > len(self.free_pages):
                return
            self.running.append(self.waiting.popleft())
            sequence.lane = self.free_lanes.pop()
            self.grow(sequence, len(sequence.tokens))

    def capacity(self, sequence: Sequence) -> int:
        """The positions that it could hold with every free page."""
        return (len(sequence.pages) + len(self.free_pages)) * PAGE_SIZE

    def grow(self, sequence: Sequence, positions: int) -> None:
        while len(sequence.pages) < pages_for(positions):
            sequence.pages.append(self.free_pages.pop())

    def make_room(self) -> None:
        """Finds a slot for every committed token, by sending the youngest sequences back to the queue."""
        for sequence in list(self.running):
            while sequence in self.running and self.capacity(sequence) < len(sequence.tokens):
                youngest = self.running[-1]
                self._release(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
            if sequence in self.running:
                self.grow(sequence, len(sequence.tokens))

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.free_lanes.append(sequence.lane)
        self.free_pages.extend(reversed(sequence.pages))
        sequence.pages = []
        sequence.pages_sent = sequence.drafter_sent = sequence.drafter_pages_sent = 0
        sequence.rewind(0)
