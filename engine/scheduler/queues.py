"""Who runs and who waits."""

import collections

from engine.scheduler.kv_cache_manager import KVCacheManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.stats import Stats
from engine.window import pages_for


class Queues:
    def __init__(self, kv: KVCacheManager, stats: Stats) -> None:
        self.kv = kv
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.admitting = True
        self._stats = stats
        self._ahead: dict[Sequence, set[Sequence]] = {}  # For one that has been passed, those that ran before that.

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def admit(self) -> None:
        """Starts waiting sequences in order, leaving each running one a page to grow into.

        While the first does not fit, shorter ones pass it, but only as long as it would be waiting anyway.
        """
        while self.waiting and self.admitting and self.kv.can_allocate(self.waiting[0], len(self.running)):
            self._start(self.waiting[0])
        if len(self.waiting) > 1 and self.admitting and self.kv.free_lanes:
            self._let_others_pass()

    def _let_others_pass(self) -> None:
        first, *others = self.waiting
        if first not in self._ahead:
            self._ahead[first] = set(self.running)
        if self._ahead[first].isdisjoint(self.running):
            return  # Only those that passed it are in its way. No more may, so its wait has an end.
        for sequence in others:
            if not self.kv.free_lanes:
                return
            is_shorter = len(sequence.tokens) < len(first.tokens)
            fits = pages_for(len(sequence.tokens)) + len(self.running) <= self.kv.pool.free
            if is_shorter and fits:
                self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        self._ahead.pop(sequence, None)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.kv.allocate(sequence)

    def make_room(self) -> None:
        """Finds a slot for every committed token, by pre-empting the youngest sequences."""
        place = 0
        while place < len(self.running):
            if self.kv.try_to_grow(self.running[place]):
                place += 1
            else:
                self.preempt()
                self._stats.preemptions += 1

    def preempt(self) -> None:
        """The youngest keeps its tokens, and will find in the prefix cache whatever of its KV is still there."""
        youngest = self.running[-1]
        self.remove(youngest)
        self.waiting.appendleft(youngest)

    def remove(self, sequence: Sequence, *, is_sound: bool = True) -> None:
        """The pages of one that is not sound may not hold what it believes, and are not shared."""
        if sequence not in self.running:
            self._ahead.pop(sequence, None)
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if is_sound:
            self.kv.share_pages(sequence, self._stats.windows + 1)
        self.kv.free(sequence)
        sequence.forget_guesses()
