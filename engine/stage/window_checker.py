"""The kernels trust their indices, so each stage checks every number of a window, a whole table at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.stage import packed_window as columns
from engine.stage.assignment import Assignment
from engine.stage.packed_window import MalformedWindowError, PackedWindow, require
from engine.window import MAX_DRAFT_DEPTH, MAX_DRAFT_WIDTH, MAX_MASKS, pages_for
from models.limits import FIRST_TEMPORARY, MAX_BIASES, MAX_BRANCH, MAX_TOP_LOGPROBS, PAGE_SIZE, TEMPORARIES

INFINITY_BITS = 0x7F800000  # Floats that are not negative are in the order of their bits.
LARGEST_SETTING = 100
LEAST_PLACE = FIRST_TEMPORARY + 1 - TEMPORARIES
LEAST_IN_TAPE = np.array([-1, -1, LEAST_PLACE, LEAST_PLACE], np.int32)


class Bound(NamedTuple):
    end: int  # A sound value is at least 0, and below this.
    fault: str


class Bounds:
    """One for each column of a table, or one for all."""

    def __init__(self, bounds: Sequence[Bound]) -> None:
        self._faults = [bound.fault for bound in bounds]
        self._ends = np.array([bound.end for bound in bounds], np.uint32)

    def check(self, table: np.ndarray) -> None:
        outside = table.view(np.uint32) >= self._ends  # Read as unsigned, a negative number is too large.
        first = outside.tobytes().find(True)  # On a small table, far quicker than any of NumPy's reductions.
        if first >= 0:
            raise MalformedWindowError(self._faults[first % len(self._faults)])


class WindowChecker:
    def __init__(self, assignment: Assignment, vocabulary: int) -> None:
        self._assignment = assignment
        slots = assignment.pages * PAGE_SIZE
        slot = Bound(slots, "a slot is outside the pool")
        lane = Bound(assignment.lanes, "no such lane")
        flag = Bound(2, "a flag is neither 0 nor 1")
        floor = Bound(INFINITY_BITS + 1, "a draft's floor is out of range")
        row = {
            columns.TOKEN: Bound(vocabulary, "a token is outside the vocabulary"),
            columns.POSITION: Bound(assignment.max_context, "a position is outside the context"),
            columns.LANE: lane,
            columns.SLOT: slot,
            columns.PARENT_DISTANCE: Bound(assignment.rows, "a row comes before its parent"),
            columns.PARENT_SLOT: slot,
            columns.BRANCH_LENGTH: Bound(MAX_BRANCH + 1, "a branch is too long"),
            columns.SAMPLED: flag,
            columns.COMMITTED: flag,
            columns.MASK: Bound(MAX_MASKS + 1, "a row's mask is unknown"),
            columns.DRAFT_DEPTH: Bound(MAX_DRAFT_DEPTH + 1, "too many drafts are asked for"),
            columns.DRAFT_WIDTH: Bound(MAX_DRAFT_WIDTH + 1, "too many drafts are asked for"),
            columns.DRAFT_FLOOR: floor,
            columns.DRAFT_LEVEL_FLOOR: floor,
            columns.WANTS_STATES: flag,
            columns.STREAMED: flag,
        }
        entry = Bound(assignment.lanes * pages_for(assignment.max_context), "a page table is too long")
        self._rows = Bounds([row[column] for column in range(columns.ROW_COLUMNS)])
        row[columns.PARENT_DISTANCE] = Bound(1, "a row comes before its parent")
        row[columns.BRANCH_LENGTH] = Bound(1, "a branch is too long")
        self._lone_row = Bounds([row[column] for column in range(columns.ROW_COLUMNS)])
        self._ancestors = Bounds([slot])
        self._lanes = Bounds([lane])
        self._moves = Bounds([Bound(slots, "a move is outside the pool")])
        self._page_writes = Bounds([entry, Bound(assignment.pages, "a page is outside the pool")])
        self._bias_tokens = Bounds([Bound(vocabulary, "a bias is outside the vocabulary")])
        place = Bound(assignment.states - LEAST_PLACE, "a state is outside the pool")
        record = Bound(assignment.records + 1, "a record is outside the pool")
        self._tape = Bounds([Bound(assignment.rows + 1, "its tape does not match its rows"), record, place, place])

    def check(self, window: PackedWindow) -> None:
        """The last stage checks the masks as it inflates them."""
        sections = window.sections
        require(window.count <= self._assignment.rows, "it has too many rows")
        require(len(window.sampled) <= self._assignment.decode_rows, "too many rows are sampled")
        require(window.top_logprobs <= MAX_TOP_LOGPROBS, "too many logprobs")
        require(len(sections.mask_places) == 4 * len(window.masks), "its masks and their places are not pairs")
        if window.count <= 1 and not window.longest_branch:
            self._lone_row.check(window.rows)  # Plain decoding, where the bounds say all that there is to check.
        else:
            self._rows.check(window.rows)
            _check_trees(window.rows)
            self._check_branches(window)
        if sections.moves:
            self._moves.check(window.moves)
        if sections.page_writes:
            self._page_writes.check(window.page_writes)
        if sections.settings or sections.biases:
            self._check_settings(window.settings, window.biases)
        if sections.tape or self._assignment.states:
            self._check_tape(window.tape, window.count)

    def _check_tape(self, tape: np.ndarray, count: int) -> None:
        self._tape.check(tape - LEAST_IN_TAPE)
        rows = tape[:, columns.TAPE_ROW].tolist()
        replayed = rows.count(-1)
        require(
            self._assignment.states and sorted(rows)[replayed:] == [*range(count)], "its tape does not match its rows"
        )
        if replayed:
            require(replayed <= self._assignment.records, "its tape is too long")
            require(tape[:, : columns.TAPE_SOURCE].max(axis=1).min() >= 0, "an entry of its tape has no inputs")

    def _check_branches(self, window: PackedWindow) -> None:
        lengths = window.rows[:, columns.BRANCH_LENGTH]
        room = np.minimum(window.rows[:, columns.POSITION] + 1, window.longest_branch)
        require(not np.count_nonzero(lengths > room), "a branch is too long")
        self._ancestors.check(window.ancestors)

    def _check_settings(self, settings: np.ndarray, biases: np.ndarray) -> None:
        sampler = settings["sampler"]
        self._lanes.check(settings["lane"])
        self._bias_tokens.check(biases["token"])
        require(_between(sampler["biases"], 0, MAX_BIASES), "too many biases")
        require(sampler["biases"].sum() == len(biases), "its biases are not those of its lanes")
        for name in "temperature", "top_p", "min_p", "repetition_penalty":
            require(_between(sampler[name], 0, LARGEST_SETTING), "a setting is out of range")
        for penalties in sampler["presence_penalty"], sampler["frequency_penalty"], biases["value"]:
            require(_between(penalties, -LARGEST_SETTING, LARGEST_SETTING), "a setting is out of range")
        for name in "top_k", "prompt_length":
            require((sampler[name] >= 0).all(), "a setting is out of range")
        require(_between(sampler["logprobs"], 0, 1), "a setting is out of range")
        require(sampler["repetition_penalty"].all(), "a setting is out of range")


def _check_trees(rows: np.ndarray) -> None:
    distances = rows[:, columns.PARENT_DISTANCE]
    parents = np.arange(len(rows)) - distances
    require(parents.min() >= 0, "a row comes before its parent")
    positions = rows[:, columns.POSITION]
    lanes = rows[:, columns.LANE]
    # A row with no parent here stands for its own.
    astray = positions - positions[parents] != np.minimum(distances, 1)
    astray |= lanes != lanes[parents]
    require(not np.count_nonzero(astray), "a row does not follow its parent")
    runs = 1 + np.count_nonzero(lanes[1:] != lanes[:-1])
    require(runs == len(set(lanes.tolist())), "a lane appears twice")


def _between(values: np.ndarray, least: float, most: float) -> bool:
    """NaN is between nothing."""
    return bool(((values >= least) & (values <= most)).all())
