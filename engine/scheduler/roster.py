"""Who runs and who waits, and the lanes and pages that the running hold.

A freed page or lane can be given out at once. Stale rows that still name it were sent earlier, so
every stage runs them before the new owner's.
"""

import collections

from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import Node
from engine.window import MAX_DRAFT_DEPTH, home_slot, pages_for
from models.limits import MAX_BRANCH, PAGE_SIZE

LONGEST_BRANCH = MAX_BRANCH - MAX_DRAFT_DEPTH  # Which leaves an MTP chain room to follow any row.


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

    def house(self, sequence: Sequence, node: Node) -> bool:
        """Gives a draft a slot, as far as free pages go: no one is pre-empted for a guess."""
        parent = node.parent
        assert parent
        if node.slot is not None:
            return True
        if (
            (parent.parent and parent.slot is None)
            or parent.away >= LONGEST_BRANCH
            or node.position >= self.capacity(sequence)
        ):
            return False
        self.grow(sequence, node.position + 1)
        if not parent.away and not any(other.slot is not None and not other.away for other in parent.children.values()):
            node.slot = home_slot(sequence.pages, node.position)
            return True
        if not sequence.scratch:
            if len(self.free_pages) <= len(self.running) + len(self.waiting):
                return False
            sequence.scratch_pages.append(page := self.free_pages.pop())
            sequence.scratch += range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
        node.slot, node.away = sequence.scratch.pop(), parent.away + 1
        return True

    def make_room(self) -> None:
        """Finds a slot for every committed token, by sending the youngest sequences back to the queue."""
        for sequence in list(self.running):
            if self.capacity(sequence) < len(sequence.tokens):
                sequence.spend_scratch_page()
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
        self.free_pages.extend(reversed(sequence.pages + sequence.scratch_pages))
        sequence.reset()
