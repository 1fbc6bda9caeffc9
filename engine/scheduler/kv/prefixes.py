"""Moves a sequence's cursors past what is cached, in the pool or on the stages' disks, and offers its own pages.

Attention can skip any page that is cached, even after a gap. Recurrent layers can skip only as far as a kept state, and
need every page before it.
"""

import itertools
from collections import abc
from typing import Literal

from engine.scheduler.kv.allocation import DRAFT_MODEL, TARGET, CacheCursor
from engine.scheduler.kv.disk_cache import DiskCache, LoadInFlight
from engine.scheduler.kv.page_pool import PagePool
from engine.scheduler.kv.states import LEAST_PARTING, SPACING, StateManager, resume_point, state_key
from engine.scheduler.sequence import Sequence
from engine.window import PageTransfer
from models.limits import PAGE_SIZE


class PrefixCache:
    def __init__(self, pool: PagePool, states: abc.Mapping[int, StateManager], disk: DiskCache | None) -> None:
        """`states` is by reader, for those that have recurrent layers."""
        self.pool = pool
        self.states = states
        self.disk = disk

    def held_pages(self, sequence: Sequence) -> int:
        """How many of the pages that it would skip are held by other sequences."""
        return sum(map(self.pool.is_held, self._cached_pages(sequence, self._reach(sequence))))

    def retry_point(self, sequence: Sequence) -> int:
        """From where the same prompt would be computed, if it were sent again."""
        length = sequence.prompt_length
        return resume_point(length) if TARGET in self.states else (length - 1) // PAGE_SIZE * PAGE_SIZE

    def match(self, sequence: Sequence) -> None:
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

    def plan_loads(self, sequence: Sequence) -> None:
        """For a sequence that has just been given its pages."""
        if TARGET in self.states:
            self._plan_resuming(sequence)
        elif self.disk:
            places = range(sequence.sent // PAGE_SIZE, _cacheable_pages(sequence))
            sequence.kv.to_load.extend(place for place in places if self.disk.has_page(sequence.page_keys[place]))

    def next_load(self, sequence: Sequence, load_id: int, now: float) -> PageTransfer | None:
        """Its pages come first. Once it is known how far every stage has those, the furthest state within them does."""
        assert self.disk
        kv = sequence.kv
        self.match(sequence)
        if kv.to_load:
            return self.disk.next_load(sequence, load_id, now)
        lane = kv.cursors[TARGET].recurrent
        if kv.loads_in_flight or not lane.on_disk:
            return None
        if not self.disk.can_load(key := state_key(sequence, lane.on_disk[-1])):
            return None
        lane.on_disk.pop()
        lane.loading = self.states[TARGET].take()
        return self.disk.load_state(sequence, lane.loading, key, load_id, now)

    def on_loaded(self, load: LoadInFlight, loaded: PageTransfer) -> None:
        """For a sequence that is still running."""
        if load.state is not None:
            pool = self.states[TARGET].pool
            if loaded.pages:
                pool.share(load.state, load.transfer.keys[0], window=0)
            pool.release(load.state)
            load.sequence.kv.cursors[TARGET].recurrent.loading = None
        self.match(load.sequence)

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

    def keep_pages(self, sequence: Sequence, window: int, *, is_sound: bool) -> None:
        """Of a sequence that is about to be freed."""
        kv = sequence.kv
        keys = sequence.page_keys
        if is_sound:
            self.share_pages(sequence, window)
        if is_sound and self.disk and not sequence.request.wants_states:
            for index in range(kv.shared_pages):
                self.disk.refresh(kv.pages[index], keys[index], window)
        for index in range(min(kv.shared_pages, _whole_pages(sequence, kv.cursors[DRAFT_MODEL]))):
            if self.pool.find(keys[index]) == kv.pages[index]:
                self.pool.in_draft_cache.add(kv.pages[index])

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
