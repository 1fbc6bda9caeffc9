"""Owns every lane, page and slot, and the moves between slots. The stages only do as their windows say.

Position p of a sequence has a *home* slot in its pages. Guesses that share a position cannot share it, so the first
takes it, and its siblings and their descendants take *scratch* slots. When one of those wins, it is moved home.

Whatever is freed can be given out at once: stale rows that still name it were sent earlier, so every stage runs them
before the new owner's. For the same reason, a page can be shared as soon as its rows have been sent.

A model with recurrent layers also has a `StateManager`, and can skip a prefix only as far as a state that was kept.
"""

import collections
import itertools
from collections import abc
from typing import Literal

from engine.scheduler.kv.allocation import DRAFT_MODEL, TARGET, Allocation, CacheCursor, Move, StateSizes
from engine.scheduler.kv.disk_cache import DiskCache, LoadInFlight
from engine.scheduler.kv.page_pool import PagePool
from engine.scheduler.kv.states import LEAST_PARTING, MAX_REPLAY, SPACING, StateManager, state_key
from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import UNSENT, Node, with_descendants
from engine.speculation.guesses import SOURCES
from engine.speculation.library import Guess
from engine.window import PageTransfer, TapeEntry, Window, home_slot, pages_for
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
        return lacking <= 0 or lacking <= sum(
            map(self.pool.is_held, self._cached_pages(sequence, self._reach(sequence)))
        )

    def allocate(self, sequence: Sequence) -> None:
        sequence.kv.lane = self.free_lanes.pop()
        self.match_prefix(sequence)
        self._grow(sequence.kv, len(sequence.tokens))
        if TARGET in self.states:
            self._plan_resuming(sequence)
        elif self.disk:
            places = range(sequence.sent // PAGE_SIZE, _cacheable_pages(sequence))
            sequence.kv.to_load.extend(place for place in places if self.disk.has_page(sequence.page_keys[place]))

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
        if is_sound:
            self.share_pages(sequence, window)
        if is_sound and self.disk and not sequence.request.wants_states:
            for index in range(kv.shared_pages):
                self.disk.refresh(kv.pages[index], keys[index], window)
        for index in range(min(kv.shared_pages, _whole_pages(sequence, kv.cursors[DRAFT_MODEL]))):
            if self.pool.find(keys[index]) == kv.pages[index]:
                self.pool.in_draft_cache.add(kv.pages[index])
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

    # The prefix cache.

    def match_prefix(self, sequence: Sequence) -> None:
        """Skips as much of what is left of its prompt as the pool holds, or as has been loaded from disk."""
        kv = sequence.kv
        start = sequence.sent
        end = self._reach(sequence)
        self._skip_cached(sequence, end)
        while kv.loaded and kv.loaded[0] < end and not sequence.rows_to_next_hit:
            self._skip_loaded(sequence)
            self._skip_cached(sequence, end)
        if not (states := self.states.get(TARGET)):
            return
        lane = kv.cursors[TARGET].recurrent
        if sequence.sent > start:
            states.resume(sequence, lane, sequence.sent)
        if not kv.to_load and not kv.loads_in_flight:
            if lane.on_disk:
                paged = self._paged_end(sequence) * PAGE_SIZE
                lane.on_disk = [position for position in lane.on_disk if sequence.sent < position <= paged]
            if not lane.on_disk:
                kv.loaded.clear()  # No state is past those pages, so they are computed again.

    def next_load(self, sequence: Sequence, now: float) -> PageTransfer | None:
        """Its pages come first. Once it is known how far every stage has those, the furthest state within them does."""
        assert self.disk
        kv = sequence.kv
        self.match_prefix(sequence)
        if kv.to_load:
            return self.disk.next_load(sequence, self.next_id, now)
        lane = kv.cursors[TARGET].recurrent
        if (
            kv.loads_in_flight
            or not lane.on_disk
            or not self.disk.can_load(key := state_key(sequence, lane.on_disk[-1]))
        ):
            return None
        lane.on_disk.pop()
        lane.loading = self.states[TARGET].take()
        return self.disk.load_state(sequence, lane.loading, key, self.next_id, now)

    def on_loaded(self, load: LoadInFlight, loaded: PageTransfer) -> None:
        """For a sequence that is still running."""
        if load.state is not None:
            pool = self.states[TARGET].pool
            if loaded.pages:
                pool.share(load.state, load.transfer.keys[0], window=0)
            pool.release(load.state)
            load.sequence.kv.cursors[TARGET].recurrent.loading = None
        self.match_prefix(load.sequence)

    def interrupt(self, answered: int) -> None:
        """Nothing is running, and the windows after this one are lost."""
        self.pool.forget_after(answered)
        self._last_moves.clear()
        if states := self.states.get(TARGET):
            states.forget_after(answered)
            states.folds.clear()
        if self.disk:
            self.disk.interrupt()

    def share_pages(self, sequence: Sequence, window: int) -> None:
        """Offers the prefix cache, and the disks, those of its pages that are whole once `window` has run."""
        kv = sequence.kv
        cursor = kv.cursors[TARGET]
        if cursor.sent < (kv.shared_pages + 1) * PAGE_SIZE:
            return
        whole = _whole_pages(sequence, cursor)
        for index in range(kv.shared_pages, whole):
            self.pool.share(kv.pages[index], sequence.page_keys[index], window)
            if self.disk and not sequence.request.wants_states:  # A head's training reads no text twice.
                self.disk.save(kv.pages[index], sequence.page_keys[index], window)
        kv.shared_pages = max(kv.shared_pages, whole)

    def forget_damaged(self, sequence: Sequence) -> None:
        """A sequence that has been freed met non-finite logits. The fault may have been in passing, in any page."""
        self.pool.forget_after(-1)
        for states in self.states.values():
            states.forget_after(-1)
        if self.disk and TARGET in self.states:
            self.disk.discard(state_key(sequence, at) for at in range(SPACING, len(sequence.tokens), SPACING))
        if self.disk:
            self.disk.discard(sequence.page_keys[index] for index in range(len(sequence.tokens) // PAGE_SIZE))

    # The draft model's pages on stage 0's disk. It runs on the engine's thread, so nothing of its is ever in flight.

    def load_draft_pages(
        self, sequence: Sequence, load: abc.Callable[[PageTransfer], PageTransfer], most_pages: int
    ) -> None:
        """The draft model reads on from the first page that its disk lacks. A recurrent one keeps nothing there."""
        cursor = sequence.kv.cursors[DRAFT_MODEL]
        places = range(cursor.sent // PAGE_SIZE, _cacheable_pages(sequence))[
            : 0 if DRAFT_MODEL in self.states else most_pages
        ]
        wanted = _transfer("load", sequence, places)
        found = set(load(wanted).pages) if places else set()
        count = len(list(itertools.takewhile(found.__contains__, wanted.pages)))
        if count:
            cursor.sent = (places.start + count) * PAGE_SIZE
        cursor.has_searched_disk = count < most_pages

    def take_draft_saves(self, sequence: Sequence) -> PageTransfer | None:
        cursor = sequence.kv.cursors[DRAFT_MODEL]
        places = range(cursor.saved_pages, _whole_pages(sequence, cursor))
        if not places or DRAFT_MODEL in self.states:
            return None
        cursor.saved_pages = places.stop
        return _transfer("save", sequence, places)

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

    def _plan_resuming(self, sequence: Sequence) -> None:
        """Finds what stage 0's disk has past the cursor, and where the prompt parts from all that is cached."""
        kv = sequence.kv
        keys = sequence.page_keys
        lane = kv.cursors[TARGET].recurrent
        has_page = self.disk.has_page if self.disk else lambda _: False
        first = sequence.sent // PAGE_SIZE
        places = range(first, _cacheable_pages(sequence))
        end = next((at for at in places if self.pool.find(keys[at]) is None and not has_page(keys[at])), places.stop)
        positions = range(sequence.sent + SPACING, end * PAGE_SIZE + 1, SPACING)
        resumed = self.states[TARGET].nearest(sequence, sequence.sent, end * PAGE_SIZE)
        lane.on_disk = [at for at in positions if has_page(state_key(sequence, at))]
        resumed = max([resumed, *lane.on_disk])
        kv.to_load.extend(at for at in range(first, resumed // PAGE_SIZE) if self.pool.find(keys[at]) is None)
        if positions and positions[-1] - resumed >= LEAST_PARTING:
            lane.parting = positions[-1]

    def _reach(self, sequence: Sequence) -> int:
        """The most pages that its cursor may now be moved past."""
        if not (states := self.states.get(TARGET)):
            return _cacheable_pages(sequence)
        return states.nearest(sequence, sequence.sent, self._paged_end(sequence) * PAGE_SIZE) // PAGE_SIZE

    def _paged_end(self, sequence: Sequence) -> int:
        """Where the pages that the pool has, or that it has loaded, first fail to continue a sequence."""
        loaded = set(sequence.kv.loaded)
        places = range(sequence.sent // PAGE_SIZE, _cacheable_pages(sequence))
        missing = (at for at in places if at not in loaded and self.pool.find(sequence.page_keys[at]) is None)
        return next(missing, places.stop)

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

    def _cached_pages(self, sequence: Sequence, end: int) -> abc.Iterator[int]:
        """The pool's pages that continue a sequence from its cursor."""
        for index in range(sequence.sent // PAGE_SIZE, end):
            page = self.pool.find(sequence.page_keys[index])
            if page is None:
                return
            yield page

    def _skip_cached(self, sequence: Sequence, reach: int) -> None:
        kv = sequence.kv
        found = list(self._cached_pages(sequence, reach))
        if not found:
            return
        target, draft = kv.cursors
        first = target.sent // PAGE_SIZE
        end = first + len(found)
        for page in found:
            self.pool.hold(page)
        for page in kv.pages[first:end]:
            self.pool.release(page)
        kv.pages[first:end] = found
        target.pages_sent = min(target.pages_sent, first)
        if draft.sent == first * PAGE_SIZE:
            read = draft.sent + PAGE_SIZE * len(list(itertools.takewhile(self.pool.in_draft_cache.__contains__, found)))
            states = self.states.get(DRAFT_MODEL)
            if states and (read := states.nearest(sequence, draft.sent, read)) > draft.sent:
                states.resume(sequence, draft.recurrent, read)
            draft.sent = read
        _skip_to(sequence, end)

    def _skip_loaded(self, sequence: Sequence) -> None:
        place = sequence.kv.loaded[0]
        self.pool.share(sequence.kv.pages[place], sequence.page_keys[place], window=0)
        sequence.cached_on_disk += _skip_to(sequence, place + 1)


def _cacheable_pages(sequence: Sequence) -> int:
    """How many of its first pages may come from a cache. The last token always needs a row, for the token after it."""
    if sequence.unscored:  # The cache keeps no logprobs.
        return sequence.unscored.start // PAGE_SIZE
    return 0 if sequence.request.wants_states else (len(sequence.tokens) - 1) // PAGE_SIZE


def _skip_to(sequence: Sequence, end_page: int) -> int:
    """Moves the target's cursor past pages that are shared. Returns the prompt tokens that this has spared."""
    kv = sequence.kv
    spared = 0
    if len(sequence.tokens) == sequence.prompt_length:  # What it computed before a pre-emption is no hit.
        spared = max(end_page * PAGE_SIZE - max(sequence.sent, sequence.computed_before), 0)
    sequence.cached += spared
    kv.shared_pages = end_page
    kv.cursors[TARGET].sent = end_page * PAGE_SIZE
    for places in kv.to_load, kv.loaded:
        while places and places[0] < end_page:
            places.popleft()
    return spared


def _transfer(action: Literal["save", "load"], sequence: Sequence, places: range) -> PageTransfer:
    pages = sequence.kv.pages[places.start : places.stop]
    return PageTransfer(action, pages, [sequence.page_keys[place] for place in places])


def _whole_pages(sequence: Sequence, cursor: CacheCursor) -> int:
    """How many of its pages that cache will hold whole, whatever becomes of the sequence.

    The root's row may yet be declared stale, and a move that has not been sent may never be.
    """
    return min(cursor.sent, len(sequence.tokens) - 1, *(move.position for move in cursor.moves)) // PAGE_SIZE


def _slots_of(page: int) -> range:
    return range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
