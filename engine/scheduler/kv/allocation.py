"""What a running sequence holds, and how far each model has read it. Only `engine/scheduler/kv/` changes these."""

import collections
import dataclasses
from typing import Final, NamedTuple

# The readers of a sequence. Each has KV of its own, under the same lanes, pages and slots.
TARGET: Final = 0  # The model that the stages serve, with its draft head.
DRAFT_MODEL: Final = 1
READERS = TARGET, DRAFT_MODEL


class Move(NamedTuple):
    source: int
    target: int
    position: int


@dataclasses.dataclass(slots=True)
class CacheCursor:
    """How far one reader has come with a sequence."""

    sent: int = 0  # The committed positions that have rows, or whose KV was found in a cache.
    pages_sent: int = 0  # The entries of the block table that the reader has been given.
    moves: list[Move] = dataclasses.field(default_factory=list)  # These go with its next segment.
    saved_pages: int = 0  # How many of the first pages have been offered to the reader's disk.
    has_searched_disk: bool = False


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
