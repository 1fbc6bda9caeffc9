"""What a running sequence holds, and how far each model has read it. Only `engine/scheduler/kv/` changes these."""

import collections
import dataclasses
from typing import Final, NamedTuple

from engine.scheduler.tree import Node
from models.limits import NO_PLACE

# The readers of a sequence. Each has KV of its own, under the same lanes, pages and slots.
TARGET: Final = 0  # The model that the stages serve, with its draft head.
DRAFT_MODEL: Final = 1
READERS = TARGET, DRAFT_MODEL


class StateSizes(NamedTuple):
    """How many of each a reader's recurrent layers have. Both are 0 if it has no such layer."""

    states: int = 0
    records: int = 0


class Move(NamedTuple):
    source: int
    target: int
    position: int


@dataclasses.dataclass(slots=True)
class LaneState:
    """What a sequence holds for one reader's recurrent layers."""

    state: int = NO_PLACE
    is_own: bool = False  # Otherwise the prefix cache has that state, and the next entry must write another.
    folded: int = 0  # The committed positions that are in that state.
    unfolded: list[int] = dataclasses.field(default_factory=list)  # The records of the accepted drafts after those.
    records: dict[Node, int] = dataclasses.field(default_factory=dict)  # Of the drafts that may yet be accepted.
    recent: list[int] = dataclasses.field(default_factory=list)  # The positions of the newest states that it has kept.
    parting: int = 0  # Where its prompt parts from a cached text, if no state was near.
    on_disk: list[int] = dataclasses.field(default_factory=list)  # The positions of states that it may load, ascending.
    loading: int | None = None  # The state that a load in flight is filling.


@dataclasses.dataclass(slots=True)
class CacheCursor:
    """How far one reader has come with a sequence."""

    sent: int = 0  # The committed positions that have rows, or whose KV was found in a cache.
    pages_sent: int = 0  # The entries of the block table that the reader has been given.
    moves: list[Move] = dataclasses.field(default_factory=list)  # These go with its next segment.
    saved_pages: int = 0  # How many of the first pages have been offered to the reader's disk.
    has_searched_disk: bool = False
    recurrent: LaneState = dataclasses.field(default_factory=LaneState)


@dataclasses.dataclass(slots=True)
class Allocation:
    lane: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)  # The block table.
    shared_pages: int = 0  # How many of the first pages came from the prefix cache, or have been offered to it.
    scratch_pages: list[int] = dataclasses.field(default_factory=list)  # For branches.
    free_scratch: list[int] = dataclasses.field(default_factory=list)  # The free slots of those pages.
    cursors: list[CacheCursor] = dataclasses.field(default_factory=lambda: [CacheCursor() for _ in READERS])

    # The target's pages on their way back from disk, by their places in the block table.
    to_load: collections.deque[int] = dataclasses.field(default_factory=collections.deque)
    loads_in_flight: int = 0
    loaded: collections.deque[int] = dataclasses.field(default_factory=collections.deque)  # Ahead of the cursor.

    @property
    def wants_load(self) -> bool:
        return bool(self.to_load or self.cursors[TARGET].recurrent.on_disk)
