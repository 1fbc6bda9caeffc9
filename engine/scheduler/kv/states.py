"""Owns one model's recurrent states and records, and writes the tapes that use them.

A lane has one state, into which only committed tokens are folded. A draft's row leaves a record, which is folded in if
the draft is accepted, and is otherwise just freed. So nothing is ever undone.

A state is *kept* for the prefix cache as a page is: it gets the key of the tokens that it has read, and is never
written again. The lane's next entry reads it and writes another, so keeping copies nothing, and nor does resuming.
"""

import collections
import hashlib
from collections import abc

from engine.scheduler.kv.allocation import LaneState
from engine.scheduler.kv.page_pool import PagePool
from engine.scheduler.kv.tapes import draft_entries
from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import Node
from engine.window import NO_RECORD, NO_ROW, TapeEntry
from models.limits import NO_PLACE, PAGE_SIZE

SPACING = 2 * PAGE_SIZE  # States are kept at multiples of this.
MARGIN = 16  # A text that continues another may part from it so many tokens before its end.
RECENT_STATES = 2  # A lane's newest. Wherever its text ends, one of them is at `resume_point`.
MOST_RECENT_STATES = (
    8  # Where the pool has room. A reply may run that far past a stop string before its reader sees it.
)
SAVED_SPACING = 4096  # States at multiples of this go to disk too, for a stage that is lost in a long text.
LEAST_PARTING = 64  # Tokens whose pages were cached and had to be read again, for which a state is kept at their end.
MAX_REPLAY = 128  # How far a draft may be from the root, and so the most records that are replayed on the way to it.


def resume_point(length: int) -> int:
    """Where a later text will resume one of this length."""
    return max(length - MARGIN, 0) // SPACING * SPACING


def state_key(sequence: Sequence, position: int) -> bytes:
    return hashlib.sha256(b"state" + sequence.page_keys[position // PAGE_SIZE - 1]).digest()


class StateManager:
    def __init__(self, states: int, records: int) -> None:
        """It takes two states for each lane, since a lane that loads one may hold another. With fewer than three,
        lanes evict each other's newest.
        """
        self.pool = PagePool(states)
        self.records = records
        self.free_records = list(range(records))
        self.folds: list[TapeEntry] = []  # Of sequences that have left, for the next window.
        self.saves: dict[int, bytes] = {}  # The states that should go to disk once the next window has run.
        self._passed: collections.OrderedDict[bytes, None] = collections.OrderedDict()  # The first to be evicted.

    def nearest(self, sequence: Sequence, after: int, most: int) -> int:
        """The furthest position past `after`, and at most `most`, with a kept state. If none has, `after`."""
        positions = range(most - most % SPACING, after, -SPACING)
        return next((at for at in positions if self.pool.find(state_key(sequence, at)) is not None), after)

    def resume(self, sequence: Sequence, lane: LaneState, position: int) -> None:
        key = state_key(sequence, position)
        state = self.pool.find(key)
        assert state is not None and not lane.unfolded
        self.pool.hold(state)
        self._passed.pop(key, None)
        self._let_go(lane)
        lane.state = state
        lane.folded = position

    def take(self) -> int:
        while self._passed and self.pool.free == self.pool.idle:
            self.pool.evict(self._passed.popitem(last=False)[0])
        state = self.pool.take()
        self.saves.pop(state, None)  # It will be overwritten in the window that completes it.
        return state

    def commit(self, lane: LaneState, root: Node, losers: abc.Sequence[Node]) -> None:
        self.free_records += [lane.records.pop(node) for node in losers if node in lane.records]
        if root in lane.records:
            lane.unfolded.append(lane.records.pop(root))

    def tape(
        self, sequence: Sequence, lane: LaneState, committed: int, nodes: abc.Sequence[Node], window: int
    ) -> list[TapeEntry]:
        """For a segment with so many committed rows and then these drafts, which have their records."""
        inputs = [(NO_ROW, record) for record in lane.unfolded] + [(row, NO_RECORD) for row in range(committed)]
        entries = self._fold(sequence, lane, inputs, window)
        self.free_records += lane.unfolded
        lane.unfolded.clear()
        if nodes:
            entries += draft_entries(nodes, committed, lane.records, lane.state)
        return entries

    def close(self, sequence: Sequence, lane: LaneState, window: int, may_fold: bool) -> bool:
        """Keeps the state from which its text would be resumed. Returns whether that has added to `folds`."""
        end = resume_point(len(sequence.tokens))
        folds = []
        if lane.folded <= end <= lane.folded + may_fold * len(lane.unfolded):
            folds = self._fold(sequence, lane, [(NO_ROW, each) for each in lane.unfolded[: end - lane.folded]], window)
            self.folds += folds
            self._keep(sequence, lane, window)
        if reached := [position for position in lane.recent if position <= end]:
            lane.recent.remove(reached[-1])
            self._save(sequence, reached[-1])
        return bool(folds)

    def keep_for(self, sequence: Sequence, length: int) -> None:
        """A sequence has left, and its client's text ends sooner than its own."""
        if position := self.nearest(sequence, 0, resume_point(length)):
            self._passed.pop(state_key(sequence, position), None)
            self._save(sequence, position)

    def free(self, sequence: Sequence, lane: LaneState) -> None:
        self._let_go(lane)
        if lane.loading is not None:
            self.pool.release(lane.loading)
        self.free_records += [*lane.unfolded, *lane.records.values()]
        for position in lane.recent:
            self._passed[state_key(sequence, position)] = None

    def forget_after(self, window: int) -> None:
        self.pool.forget_after(window)
        self.saves.clear()

    def check_invariants(self, lanes: abc.Sequence[LaneState]) -> None:
        held = [state for lane in lanes for state in (lane.state, lane.loading) if state not in (None, NO_PLACE)]
        self.pool.check_invariants(collections.Counter(state for state in held if state is not None))
        own = [lane.state for lane in lanes if lane.is_own]
        assert all(held.count(state) == 1 and not self.pool.is_shared(state) for state in own), "a kept one is written"
        in_use = [record for lane in lanes for record in (*lane.unfolded, *lane.records.values())]
        assert sorted([*self.free_records, *in_use]) == list(range(self.records)), "a record is free, or is one row's"

    def _fold(
        self, sequence: Sequence, lane: LaneState, inputs: abc.Sequence[tuple[int, int]], window: int
    ) -> list[TapeEntry]:
        """A state is kept only once the token after it is committed too, so none of its rows can yet be skipped."""
        newest = min(lane.folded + len(inputs) - RECENT_STATES * SPACING, sequence.prompt_length)
        lasting = resume_point(sequence.prompt_length), lane.parting
        entries = []
        for row, record in inputs:
            at = lane.folded
            if not at % SPACING and (at in lasting or at >= newest or not at % SAVED_SPACING):
                self._keep(sequence, lane, window)
            source = lane.state
            if not lane.is_own:
                target = self.take()
                self._let_go(lane)
                lane.state = target
                lane.is_own = True
            entries.append(TapeEntry(row, record, source, lane.state))
            lane.folded += 1
        return entries

    def _keep(self, sequence: Sequence, lane: LaneState, window: int) -> None:
        position = lane.folded
        is_lasting = position in (resume_point(sequence.prompt_length), lane.parting)
        if not position or not (lane.is_own or is_lasting):
            return
        key = state_key(sequence, position)
        if lane.is_own and self.pool.find(key) is None:
            self.pool.share(lane.state, key, window)
            lane.is_own = False
        self._passed.pop(key, None)
        if is_lasting or not position % SAVED_SPACING:
            self._save(sequence, position)
        if not is_lasting:
            lane.recent.append(position)
        for_each_lane = self.pool.count // (self.pool.count - self.pool.free)
        most = 0 if is_lasting else min(max(for_each_lane - 2, RECENT_STATES), MOST_RECENT_STATES)
        while len(lane.recent) > most:
            self._passed[state_key(sequence, lane.recent.pop(0))] = None

    def _save(self, sequence: Sequence, position: int) -> None:
        key = state_key(sequence, position)
        self.pool.touch(key)
        if (state := self.pool.find(key)) is not None and not sequence.request.wants_states:
            self.saves[state] = key

    def _let_go(self, lane: LaneState) -> None:
        if lane.state != NO_PLACE:
            self.pool.release(lane.state)
        lane.is_own = False
