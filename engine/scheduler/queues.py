"""Who runs and who waits."""

import collections

from engine.scheduler.kv.manager import KVCacheManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.stats import Stats
from engine.window import pages_for

BRIEF_TOKENS = 256  # A prompt and the most that its reply may have, together.


class Queues:
    def __init__(self, kv: KVCacheManager, stats: Stats) -> None:
        self.kv = kv
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.admitting = True
        self.most_running = 0  # At once, so far.
        self._stats = stats
        self._ahead: dict[Sequence, set[Sequence]] = {}  # For one that has been passed, those that ran before that.
        # Those added since the last `admit`. Each may still have the process that checked its grammar.
        self._arrivals: list[Sequence] = []
        self._is_shortests_turn = False

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._arrivals.append(sequence)

    def admit(self) -> list[Sequence]:
        """Starts waiting sequences in order, leaving each running one a page to grow into. Returns those started.

        While the first does not fit, shorter ones pass it, but only as long as it would be waiting anyway.
        """
        started: list[Sequence] = []
        if self.waiting and self.admitting and self.kv.free_lanes:
            count = len(self.running)
            self._fill_lanes()
            started = self.running[count:]
            self.most_running = max(self.most_running, len(self.running))
            self._is_shortests_turn ^= bool(started)
        while self._arrivals:
            sequence = self._arrivals.pop()
            if self._displaces(sequence):
                started = [each for each in (*started, sequence) if each in self.running]
            elif sequence.request.lease and sequence not in self.running:
                sequence.request.lease.release()
        return started

    def _fill_lanes(self) -> None:
        ready = self._in_order_of_admission()
        while ready and self.kv.can_allocate(ready[0], len(self.running)):
            self._try_to_start(ready.popleft())
        if len(ready) > 1 and self.kv.free_lanes:
            self._let_others_pass(*ready)

    def _displaces(self, arrival: Sequence) -> bool:
        """A brief request that finds no lane takes the youngest one's, unless one as brief is running already."""
        if self.kv.free_lanes or not self.admitting or arrival.is_paused or arrival not in self.waiting:
            return False
        if arrival.limit > BRIEF_TOKENS or any(sequence.limit <= arrival.limit for sequence in self.running):
            return False
        lease = arrival.request.lease
        if pages_for(arrival.limit) + len(self.running) > self.kv.pool.free or (lease and not lease.acquire()):
            return False
        self.preempt(self.running[-1])
        self._stats.preemptions += 1
        self._start(arrival)
        return True

    def _in_order_of_admission(self) -> collections.deque[Sequence]:
        """When lanes are scarce, the oldest and the shortest take turns, so no short request waits out a crowd."""
        ready = collections.deque(sequence for sequence in self.waiting if not sequence.is_paused)
        lanes = len(self.kv.free_lanes)
        if len(ready) <= lanes or (lanes == 1 and not self._is_shortests_turn):
            return ready
        if self.kv.can_allocate(ready[0], len(self.running)):
            shortest = min(ready, key=lambda sequence: (sequence.limit, len(sequence.tokens)))
            if self.kv.can_allocate(shortest, len(self.running)):
                ready.remove(shortest)
                ready.appendleft(shortest)
        return ready

    def _let_others_pass(self, first: Sequence, *others: Sequence) -> None:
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
                self._try_to_start(sequence)

    def _try_to_start(self, sequence: Sequence) -> None:
        if not sequence.request.lease or sequence.request.lease.acquire():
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
                self.preempt(self.running[-1])
                self._stats.preemptions += 1

    def preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and will find in the prefix cache whatever of its KV is still there."""
        self.remove(sequence)
        sequence.stop_running(is_over=False)
        self.waiting.appendleft(sequence)

    def remove(self, sequence: Sequence, *, is_sound: bool = True, may_fold: bool = False) -> None:
        if sequence not in self.running:
            self._ahead.pop(sequence, None)
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.kv.free(sequence, is_sound=is_sound, may_fold=may_fold)
        sequence.tree.clear()
