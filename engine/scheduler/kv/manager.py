"""Owns every lane, page and slot, and the moves between slots. The stages only do as their windows say.

Position p of a sequence has a *home* slot in its pages. Guesses that share a position cannot share it, so the first
takes it, and its siblings and their descendants take *scratch* slots. When one of those wins, it is moved home.

Whatever is freed can be given out at once: stale rows that still name it were sent earlier, so every stage runs them
before the new owner's. For the same reason, a page can be shared as soon as its rows have been sent.

A model with recurrent layers also has a `StateManager`.
"""

import collections
from collections import abc

from engine.scheduler.kv.allocation import DRAFT_MODEL, TARGET, Allocation, Move, StateSizes
from engine.scheduler.kv.disk_cache import DiskCache
from engine.scheduler.kv.page_pool import PagePool
from engine.scheduler.kv.prefixes import PrefixCache
from engine.scheduler.kv.states import MAX_REPLAY, StateManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import UNSENT, Node, with_descendants
from engine.speculation.guesses import SOURCES
from engine.speculation.library import Guess
from engine.window import TapeEntry, Window, home_slot, pages_for
from models.limits import MAX_BRANCH, PAGE_SIZE

LONGEST_BRANCH = MAX_BRANCH - 8  # Which leaves a head's drafts some room to follow any row.


class KVCacheManager:
    def __init__(
        self,
        lanes: int,
        pages: int,
        has_page: abc.Callable[[bytes], bool] | None,
        recurrent: abc.Sequence[StateSizes] = (),
        last_id: int = 0,
    ) -> None:
        """With `has_page`, which is as `DiskCache` takes it, the stages keep pages on their disks.

        `recurrent` is by reader.
        """
        self.states = {reader: StateManager(*sizes) for reader, sizes in enumerate(recurrent) if sizes.states}
        self._last_moves: list[Move] = []  # Of sequences that have left folds, whose states need their pages whole.
        self.lanes = lanes
        self.free_lanes = list(reversed(range(lanes)))
        self.pool = PagePool(pages)
        self.disk = DiskCache(has_page, pages) if has_page else None
        self.prefixes = PrefixCache(self.pool, self.states, self.disk)
        self.last_id = last_id  # Of the last window or load that was sent.

    @property
    def next_id(self) -> int:
        return self.last_id + 1

    def issue_id(self) -> int:
        self.last_id += 1
        return self.last_id

    # A sequence's pages.

    def can_allocate(self, sequence: Sequence, spare_pages: int) -> bool:
        lacking = pages_for(len(sequence.tokens)) + spare_pages - self.pool.free
        if not self.free_lanes:
            return False
        # A cached page that another sequence holds takes nothing from the free ones.
        return lacking <= 0 or lacking <= self.prefixes.held_pages(sequence)

    def allocate(self, sequence: Sequence) -> None:
        sequence.kv.lane = self.free_lanes.pop()
        self.prefixes.match(sequence)
        self._grow(sequence.kv, len(sequence.tokens))
        self.prefixes.plan_loads(sequence)

    def try_to_grow(self, sequence: Sequence) -> bool:
        """Finds a home slot for every committed token, if there are pages enough."""
        kv = sequence.kv
        length = len(sequence.tokens)
        if length <= len(kv.pages) * PAGE_SIZE:
            return True
        if self._capacity(kv) < length:
            self._spend_scratch_page(kv)
        if self._capacity(kv) < length:
            return False
        self._grow(kv, length)
        return True

    def free(self, sequence: Sequence, *, is_sound: bool, may_fold: bool) -> None:
        """Its shared pages stay in the prefix cache. No stage need be told: later rows overwrite the others.

        The pages of a sequence that is not sound may not hold what it believes, and no more of them are shared.
        `may_fold` promises that any window of its last folds is sent before a page is next given out and written.
        """
        kv = sequence.kv
        keys = sequence.page_keys
        window = self._free_states(sequence, is_sound, may_fold)
        self.prefixes.keep_pages(sequence, window, is_sound=is_sound)
        self.free_lanes.append(kv.lane)
        for page in reversed(kv.pages + kv.scratch_pages):
            self.pool.release(page)
        # A prefix is evicted from its end, even where some of its pages were another sequence's.
        for index in reversed(range(kv.shared_pages)):
            self.pool.touch(keys[index])
        sequence.computed_before = max(sequence.computed_before, sequence.sent)
        sequence.kv = Allocation()

    def unused_page(self) -> int:
        """One that a row may write without harm, while nothing is running."""
        page = self.pool.take()
        self.pool.release(page)
        return page

    def interrupt(self, answered: int) -> None:
        """Nothing is running, and the windows after this one are lost."""
        self.pool.forget_after(answered)
        self._last_moves.clear()
        if states := self.states.get(TARGET):
            states.forget_after(answered)
            states.folds.clear()
        if self.disk:
            self.disk.interrupt()

    # Cursors.

    def advance(self, sequence: Sequence, reader: int, rows: int) -> None:
        """A segment has been built that gives the reader so many more committed tokens, and all of the block table."""
        cursor = sequence.kv.cursors[reader]
        cursor.sent += rows
        cursor.pages_sent = len(sequence.kv.pages)

    def take_moves(self, sequences: abc.Iterable[Sequence], reader: int) -> tuple[list[int], list[int]]:
        """The sources and targets for a reader's window that has a segment from each of these sequences."""
        sources = []
        targets = []
        for sequence in sequences:
            moves = sequence.kv.cursors[reader].moves
            for move in moves:
                sources.append(move.source)
                targets.append(move.target)
            moves.clear()
        return sources, targets

    # Recurrent layers.

    def tape(self, sequence: Sequence, reader: int, committed: int, nodes: abc.Sequence[Node]) -> list[TapeEntry]:
        if not (states := self.states.get(reader)):
            return []
        return states.tape(sequence, sequence.kv.cursors[reader].recurrent, committed, nodes, self.next_id)

    def take_folds(self) -> Window | None:
        """A window with no rows, for the accepted drafts that requests had not folded in when they ended."""
        states = self.states.get(TARGET)
        if not states or not states.folds:
            return None
        moves = self._last_moves
        window = Window(
            self.issue_id(), [], [move.source for move in moves], [move.target for move in moves], folds=states.folds
        )
        states.folds = []
        self._last_moves = []
        return window

    def save_states(self) -> None:
        """Between windows, once those that are to be saved have been sent all their entries."""
        if states := self.states.get(TARGET):
            while states.saves:
                state, key = states.saves.popitem()
                if self.disk:
                    self.disk.save_state(state, key, self.last_id)

    # Slots for guesses.

    def allocate_guesses(
        self, sequence: Sequence, guesses: abc.Iterable[Guess], spare_pages: int, reader: int = TARGET
    ) -> list[Node]:
        """Their nodes, as far as free pages and the reader's records go: no one is pre-empted for a guess."""
        kv = sequence.kv
        tree = sequence.tree
        states = self.states.get(reader)
        nodes = []
        for node_id, parent_id, token, source in guesses:
            if states and not states.free_records:
                break
            if states and (parent := tree.by_id.get(parent_id)) and parent.position - tree.root.position >= MAX_REPLAY:
                continue
            node = tree.by_id.get(node_id)
            if node is None:
                parent = tree.by_id.get(parent_id)
                if parent is None:
                    continue
                if parent.grammar and not (parent.grammar.is_ready() and parent.grammar.after(token).is_ready()):
                    continue
                position = parent.position + 1
                if position >= len(kv.pages) * PAGE_SIZE:  # Even a branch needs a home to be moved to.
                    if not self.pool.free:
                        continue
                    kv.pages.append(self.pool.take())
                if not parent.scratch_depth and not parent.children:
                    node = tree.add(parent, node_id, token, home_slot(kv.pages, position), 0)
                elif parent.scratch_depth < LONGEST_BRANCH and (kv.free_scratch or self._add_scratch(kv, spare_pages)):
                    node = tree.add(parent, node_id, token, kv.free_scratch.pop(), parent.scratch_depth + 1)
                else:
                    continue
            if node.state is UNSENT:
                node.source = SOURCES[source]
            if states:
                kv.cursors[reader].recurrent.records[node] = states.free_records.pop()
            nodes.append(node)
        return nodes

    def commit(self, sequence: Sequence, losers: abc.Sequence[Node]) -> None:
        """After the tree has a new root."""
        kv = sequence.kv
        root = sequence.tree.root
        if losers:
            kv.free_scratch += [node.slot for node in losers if node.scratch_depth and node.slot is not None]
        if root.scratch_depth:
            self._move_home(kv, root)
        if root.state is not UNSENT:
            kv.cursors[TARGET].sent += 1
        if root.in_draft_cache:
            kv.cursors[DRAFT_MODEL].sent += 1
        for reader, states in self.states.items():
            states.commit(kv.cursors[reader].recurrent, root, losers)

    def move_best_branch_home(self, sequence: Sequence) -> None:
        """Once a branch has won, its likeliest guesses take the home slots that the losers left."""
        node = sequence.tree.root
        while node.children:
            node = next(iter(node.children.values()))  # The first to get a slot, and so the one at home if any is.
            if node.scratch_depth:
                self._move_home(sequence.kv, node)

    def check_invariants(self, running: abc.Sequence[Sequence]) -> None:
        lanes = [*self.free_lanes, *(sequence.kv.lane for sequence in running)]
        assert sorted(lanes) == list(range(self.lanes)), "a lane is free, or is one sequence's"
        held = [page for sequence in running for page in (*sequence.kv.pages, *sequence.kv.scratch_pages)]
        self.pool.check_invariants(collections.Counter(held))
        for reader, states in self.states.items():
            states.check_invariants([sequence.kv.cursors[reader].recurrent for sequence in running])
        for sequence in running:
            kv = sequence.kv
            nodes = with_descendants([sequence.tree.root])
            writable = (*kv.pages[kv.shared_pages :], *kv.scratch_pages)
            assert all(held.count(page) == 1 and not self.pool.is_shared(page) for page in writable)
            assert kv.shared_pages * PAGE_SIZE <= sequence.sent <= len(sequence.tokens)
            assert all(place * PAGE_SIZE >= sequence.sent for place in (*kv.loaded, *kv.to_load))

            scratch = [slot for page in kv.scratch_pages for slot in _slots_of(page)]
            in_use = [node.slot for node in nodes if node.scratch_depth]
            assert collections.Counter([*kv.free_scratch, *in_use]) == collections.Counter(scratch)
            at_home = [node for node in nodes[1:] if not node.scratch_depth]
            assert len({node.position for node in at_home}) == len(at_home), "a home slot holds one guess"
            assert all(node.slot == home_slot(kv.pages, node.position) for node in at_home)
            assert all(node.scratch_depth == len(node.ancestor_slots()) for node in nodes)

            for reader in self.states:
                lane = kv.cursors[reader].recurrent
                assert lane.folded + len(lane.unfolded) == kv.cursors[reader].sent
                read = [node for node in nodes[1:] if (node.in_draft_cache if reader else node.state is not UNSENT)]
                assert lane.records.keys() == set(read), "a draft has a record for as long as it may be accepted"

    def _free_states(self, sequence: Sequence, is_sound: bool, may_fold: bool) -> int:
        """Returns the window after which its pages are whole."""
        window = self.last_id
        cursor = sequence.kv.cursors[TARGET]
        if (
            is_sound
            and TARGET in self.states
            and self.states[TARGET].close(sequence, cursor.recurrent, self.next_id, may_fold)
        ):
            self._last_moves += cursor.moves
            cursor.moves.clear()
            window = self.next_id
        for reader, states in self.states.items():
            states.free(sequence, sequence.kv.cursors[reader].recurrent)
        return window

    def _capacity(self, kv: Allocation) -> int:
        """The positions that it could hold with every free page."""
        return (len(kv.pages) + self.pool.free) * PAGE_SIZE

    def _grow(self, kv: Allocation, positions: int) -> None:
        while len(kv.pages) < pages_for(positions):
            kv.pages.append(self.pool.take())

    def _add_scratch(self, kv: Allocation, spare_pages: int) -> bool:
        if self.pool.free <= spare_pages:
            return False
        page = self.pool.take()
        kv.scratch_pages.append(page)
        kv.free_scratch += _slots_of(page)
        return True

    def _spend_scratch_page(self, kv: Allocation) -> None:
        """Makes it a page of text, if no guess is there. Moves out of it still run before any row is written to it."""
        if kv.scratch_pages and len(kv.free_scratch) == PAGE_SIZE * len(kv.scratch_pages):
            page = kv.scratch_pages.pop()
            kv.pages.append(page)
            kv.free_scratch = [slot for slot in kv.free_scratch if slot // PAGE_SIZE != page]

    def _move_home(self, kv: Allocation, node: Node) -> None:
        assert node.slot is not None
        move = Move(node.slot, home_slot(kv.pages, node.position), node.position)
        if node.state is not UNSENT:
            kv.cursors[TARGET].moves.append(move)
        if node.in_draft_cache:
            kv.cursors[DRAFT_MODEL].moves.append(move)
        kv.free_scratch.append(move.source)
        node.slot = move.target
        for descendant in with_descendants([node]):
            descendant.scratch_depth -= 1


def _slots_of(page: int) -> range:
    return range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
