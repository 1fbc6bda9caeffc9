"""A window as one array of 32-bit words. Stage 0 packs it once, and every other stage passes the same bytes on.

A header gives the size of each section, and each section is a table. Rows are resolved: each names all the slots that
it needs, so no later stage walks a tree.
"""

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from models.kernels.sampling import SETTINGS
from models.limits import MAX_BRANCH

# The columns of a row.
TOKEN = 0
POSITION = 1
LANE = 2
SLOT = 3
PARENT_DISTANCE = 4  # How many rows back its parent is; 0 if an earlier window had it.
PARENT_SLOT = 5  # At position 0, its own.
BRANCH_LENGTH = 6  # Of its list of ancestor slots, which ends with its own slot. 0 for a row that is at home.
SAMPLED = 7
COMMITTED = 8  # It is sampled, and its token is no draft.
MASK = 9  # Its place in the table of masks; 0 for none.
WANTS_STATES = 10
STREAMED = 11  # A stage that streams its experts from RAM does so for this row.
DRAFT_DEPTH = 12  # Of the head's tree, if the accepted path ends here. `Segment` explains these four.
DRAFT_WIDTH = 13
DRAFT_FLOOR = 14  # The bits of a float32,
DRAFT_LEVEL_FLOOR = 15  # as is this.
ROW_COLUMNS = 16

# The columns of the tape, which are `TapeEntry`'s fields. Here a row counts from the window's first.
TAPE_ROW, TAPE_RECORD, TAPE_SOURCE, TAPE_TARGET = range(4)
TAPE_COLUMNS = 4

LANE_SETTINGS = np.dtype([("lane", "i4"), ("sampler", SETTINGS)])
BIAS = np.dtype([("token", "i4"), ("value", "f4")])
WORD = np.dtype("i4")


class MalformedWindowError(ValueError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"malformed window: {fault}")


def require(holds: object, fault: str) -> None:
    if not holds:
        raise MalformedWindowError(fault)


class Sections(NamedTuple):
    rows: bytes
    ancestors: bytes  # For each row, padded to the window's longest branch.
    moves: bytes  # Pairs of a source and a target.
    page_writes: bytes  # Pairs of an entry of the block tables, counted through all lanes, and its new page.
    settings: bytes  # LANE_SETTINGS of the lanes that change hands.
    biases: bytes  # BIAS entries of those lanes in turn.
    mask_places: bytes
    tape: bytes = b""

    def joined(self, window_id: int, top_logprobs: int) -> bytes:
        sizes = [len(section) for section in self]
        return HEADER.pack(window_id, top_logprobs, *sizes) + b"".join(self)


HEADER = struct.Struct(f"<QI{len(Sections._fields)}I")  # The id, the most top logprobs of any lane, and the sizes.
PAIR_BYTES = 8
# The bytes of one line of each section.
LINE_BYTES = (4 * ROW_COLUMNS, 4, PAIR_BYTES, PAIR_BYTES, LANE_SETTINGS.itemsize, BIAS.itemsize, 4, 4 * TAPE_COLUMNS)
NO_PAIRS = np.empty((0, 2), WORD)


class PackedWindow:
    """Read-only views of `data`, whose shape it checks. `WindowChecker` checks the numbers."""

    def __init__(self, data: bytes, masks: Sequence[bytes] = ()) -> None:
        """`masks` are the deflated entries for `mask_places`."""
        require(len(data) >= HEADER.size, "it has no header")
        window_id, top_logprobs, *sizes = HEADER.unpack_from(data)
        require(HEADER.size + sum(sizes) == len(data), "its size is not what its header says")
        parts = []
        start = HEADER.size
        for size, line in zip(sizes, LINE_BYTES, strict=True):
            if size % line:
                raise MalformedWindowError("its columns differ")
            parts.append(data[start : start + size])
            start += size
        self.data = data
        self.masks = masks
        self.id: int = window_id
        self.top_logprobs: int = top_logprobs
        self.sections = Sections._make(parts)
        self.rows = np.frombuffer(self.sections.rows, WORD).reshape(-1, ROW_COLUMNS)
        self.count = len(self.rows)
        self.sampled = self.rows[:, SAMPLED].nonzero()[0]  # The rows' indices.
        self.longest_branch = len(self.sections.ancestors) // (4 * max(self.count, 1))
        require(len(self.sections.ancestors) == 4 * self.count * self.longest_branch, "its columns differ")
        require(self.longest_branch <= MAX_BRANCH, "a branch is too long")
        self.moves = _pairs(self.sections.moves)
        self.page_writes = _pairs(self.sections.page_writes)

    @property
    def ancestors(self) -> np.ndarray:
        return np.frombuffer(self.sections.ancestors, WORD).reshape(self.count, self.longest_branch)

    @property
    def settings(self) -> np.ndarray:
        return np.frombuffer(self.sections.settings, LANE_SETTINGS)

    @property
    def biases(self) -> np.ndarray:
        return np.frombuffer(self.sections.biases, BIAS)

    @property
    def mask_places(self) -> np.ndarray:
        return np.frombuffer(self.sections.mask_places, WORD)

    @property
    def tape(self) -> np.ndarray:
        return np.frombuffer(self.sections.tape, WORD).reshape(-1, TAPE_COLUMNS)

    def without(self, slots: Collection[int]) -> tuple["PackedWindow", np.ndarray]:
        """A checked window less its rows in these slots, and the indices of those kept. All else goes through."""
        keep = np.array([slot not in slots for slot in self.rows[:, SLOT].tolist()], bool)
        keep |= self.rows[:, WANTS_STATES] != 0  # Stage 0 counts on a state for each of these.
        kept = keep.nonzero()[0]
        rows = self.rows[kept]
        parents = kept - rows[:, PARENT_DISTANCE]
        require(keep[parents].all(), "a row's parent is cancelled, and the row is not")
        places = keep.cumsum()
        rows[:, PARENT_DISTANCE] = places[kept] - places[parents]
        sections = self.sections._replace(rows=rows.tobytes(), ancestors=self.ancestors[kept].tobytes())
        if sections.tape:
            tape = self.tape[np.append(keep, True)[self.tape[:, TAPE_ROW]]]  # An entry with no row has -1 there.
            tape[:, TAPE_ROW] = np.append(places, 0)[tape[:, TAPE_ROW]] - 1
            sections = sections._replace(tape=tape.tobytes())
        return PackedWindow(sections.joined(self.id, self.top_logprobs), self.masks), kept


def _pairs(section: bytes) -> np.ndarray:
    if not section:
        return NO_PAIRS
    return np.frombuffer(section, WORD).reshape(-1, 2)
