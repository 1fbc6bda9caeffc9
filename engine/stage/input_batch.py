"""From a packed window to the fixed shapes that a stage's programs are compiled for."""

import dataclasses
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from engine.stage.assignment import Assignment
from engine.stage.packed_window import PAIR_BYTES, ROW_COLUMNS, TAPE_COLUMNS, WORD, PackedWindow
from engine.window import ACCELERATOR_DECODE_BUCKETS, BUCKETS, PREFILL_BUCKETS, STREAMING_BUCKET
from models.kernels.sampling import SETTINGS
from models.limits import MAX_BIASES, MAX_BRANCH, PAGE_SIZE

# A step makes a few moves and page writes itself. Any more go ahead of it, in updates.
MOVES_IN_STEP = 16
MOVES_IN_UPDATE = 64
SPARE_PAGE_WRITES_IN_STEP = 8  # Besides those that a prompt's chunk needs.
PAGE_WRITES_IN_UPDATE = 1024

NOWHERE = 2**30  # Past the end of every table, where a write is dropped.

# A batch's counts of the lines that are not padding.
LIVE_ROWS = 0
LIVE_SAMPLED = 1
LIVE_MOVES = 2
LIVE_PAGE_WRITES = 3
LIVE_ENTRIES = 4
COUNTS = struct.Struct("<5i")


def buckets_of(assignment: Assignment) -> list[int]:
    decode_rows = min(assignment.decode_rows, assignment.rows)
    decode = [bucket for bucket in ACCELERATOR_DECODE_BUCKETS if bucket <= decode_rows]
    prefill = [bucket for bucket in (*PREFILL_BUCKETS, STREAMING_BUCKET) if bucket <= assignment.rows]
    return sorted({*BUCKETS, *decode, *prefill})


class Batch(NamedTuple):
    """The parts of a step's one array of integers."""

    counts: Any
    moves: Any  # [moves, 2]
    page_writes: Any  # [writes, 2]
    sampled: Any  # The indices of the rows to sample.
    rows: Any  # [rows, ROW_COLUMNS]
    ancestors: Any  # [rows, MAX_BRANCH]
    tape: Any  # [entries, TAPE_COLUMNS]


class BatchLayout:
    """Where one bucket's array has each part. It is one array so that a window costs one transfer."""

    def __init__(self, bucket: int, decode_rows: int, records: int = 0) -> None:
        self.rows = bucket
        self.sampled = min(bucket, decode_rows)
        self.is_for_prompts = bucket > decode_rows
        self.page_writes = SPARE_PAGE_WRITES_IN_STEP + bucket // PAGE_SIZE
        self.size = 0
        self._counts = self._reserve(COUNTS.size // 4)
        self._moves = self._reserve(2 * MOVES_IN_STEP)
        self._page_writes = self._reserve(2 * self.page_writes)
        self._sampled = self._reserve(self.sampled)
        self._rows = self._reserve(bucket * ROW_COLUMNS)
        self._ancestors = self._reserve(bucket * MAX_BRANCH)
        self._tape = self._reserve((bucket + records) * TAPE_COLUMNS if records else 0)

    def holds_changes(self, window: PackedWindow) -> bool:
        """Whether the step has room for all that the window changes besides its rows."""
        if window.sections.settings:
            return False
        return len(window.moves) <= MOVES_IN_STEP and len(window.page_writes) <= self.page_writes

    def fill(self, window: PackedWindow, with_changes: bool) -> np.ndarray:
        """It joins bytes, which for a small window is several times quicker than assigning to slices of an array."""
        sections = window.sections
        moves = sections.moves if with_changes else b""
        page_writes = sections.page_writes if with_changes else b""
        ancestors = b""
        if window.longest_branch:
            table = np.zeros((window.count, MAX_BRANCH), WORD)
            table[:, : window.longest_branch] = window.ancestors
            ancestors = table.tobytes()
        changes = len(moves) // PAIR_BYTES, len(page_writes) // PAIR_BYTES
        parts = [
            COUNTS.pack(window.count, len(window.sampled), *changes, len(sections.tape) // (4 * TAPE_COLUMNS)),
            _padded(moves, self._moves),
            _padded(page_writes, self._page_writes),
            _padded(window.sampled.astype(WORD).tobytes(), self._sampled),
            _padded(sections.rows, self._rows),
            _padded(ancestors, self._ancestors),
            _padded(sections.tape, self._tape),
        ]
        return np.frombuffer(b"".join(parts), WORD)

    def split(self, words: Any) -> Batch:
        return Batch(
            counts=words[self._counts],
            moves=words[self._moves].reshape(-1, 2),
            page_writes=words[self._page_writes].reshape(-1, 2),
            sampled=words[self._sampled],
            rows=words[self._rows].reshape(-1, ROW_COLUMNS),
            ancestors=words[self._ancestors].reshape(-1, MAX_BRANCH),
            tape=words[self._tape].reshape(-1, TAPE_COLUMNS),
        )

    def _reserve(self, words: int) -> slice:
        self.size += words
        return slice(self.size - words, self.size)


class CacheUpdate(NamedTuple):
    """Changes to a stage's state that need no rows: moves, page writes, and the settings of one lane."""

    live_moves: Any
    moves: Any
    live_page_writes: Any
    page_writes: Any
    lane: Any  # NOWHERE, if it has no settings.
    settings: Any
    bias_tokens: Any
    bias_values: Any


@dataclasses.dataclass(frozen=True)
class _LaneChange:
    lane: int
    settings: np.ndarray
    biases: np.ndarray


def updates_for(window: PackedWindow) -> Iterator[CacheUpdate]:
    """As few as hold all of the window's changes."""
    moves = window.moves
    page_writes = window.page_writes
    lanes = _lane_changes(window)
    while len(moves) or len(page_writes) or lanes:
        update = empty_update()
        own_moves = moves[:MOVES_IN_UPDATE]
        moves = moves[MOVES_IN_UPDATE:]
        update.live_moves[()] = len(own_moves)
        update.moves[: len(own_moves)] = own_moves
        own_writes = page_writes[:PAGE_WRITES_IN_UPDATE]
        page_writes = page_writes[PAGE_WRITES_IN_UPDATE:]
        update.live_page_writes[()] = len(own_writes)
        update.page_writes[: len(own_writes)] = own_writes
        if lanes:
            change = lanes.pop(0)
            update.lane[()] = change.lane
            update.settings[:] = change.settings
            update.bias_tokens[: len(change.biases)] = change.biases["token"]
            update.bias_values[: len(change.biases)] = change.biases["value"]
        yield update


def empty_update() -> CacheUpdate:
    return CacheUpdate(
        live_moves=np.zeros((), WORD),
        moves=np.zeros((MOVES_IN_UPDATE, 2), WORD),
        live_page_writes=np.zeros((), WORD),
        page_writes=np.zeros((PAGE_WRITES_IN_UPDATE, 2), WORD),
        lane=np.full((), NOWHERE, WORD),
        settings=np.zeros(SETTINGS.itemsize // 4, np.uint32),
        bias_tokens=np.zeros(MAX_BIASES, WORD),
        bias_values=np.zeros(MAX_BIASES, np.float32),
    )


def _lane_changes(window: PackedWindow) -> list[_LaneChange]:
    changes = []
    biases = window.biases
    for entry in window.settings:
        sampler = entry["sampler"]
        words = np.frombuffer(sampler.tobytes(), np.uint32)
        changes.append(_LaneChange(int(entry["lane"]), words, biases[: sampler["biases"]]))
        biases = biases[sampler["biases"] :]
    return changes


def _padded(data: bytes, part: slice) -> bytes:
    return data.ljust(4 * (part.stop - part.start), b"\0")
