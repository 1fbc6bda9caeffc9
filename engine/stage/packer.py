"""Stage 0 turns a window's trees into packed rows. It checks their structure here, and their numbers afterwards."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.stage.assignment import Assignment
from engine.stage.packed_window import (
    BIAS,
    LANE_SETTINGS,
    ROW_COLUMNS,
    MalformedWindowError,
    PackedWindow,
    Sections,
    require,
)
from engine.stage.window_checker import WindowChecker
from engine.window import (
    MAX_DRAFT_DEPTH,
    NO_RECORD,
    NO_ROW,
    LaneSettings,
    Segment,
    TapeEntry,
    Window,
    home_slot,
    pages_for,
)
from models.limits import MAX_BIASES, MAX_TOP_LOGPROBS, NO_PLACE

ROW = struct.Struct(f"<{ROW_COLUMNS - 2}i2f")


class SentWindow(NamedTuple):
    """A window in both forms, with what else it takes to read its output."""

    window: Window
    packed: PackedWindow
    top_logprobs: Sequence[int]  # Of each segment. Its lane may have changed hands by the time of the output.


class Packer:
    """It keeps a copy of each lane's page table, to tell the rows that are at home from those on a branch."""

    def __init__(self, assignment: Assignment, vocabulary: int) -> None:
        self._checker = WindowChecker(assignment, vocabulary)
        self._is_recurrent = assignment.states > 0
        self._max_context = assignment.max_context
        self._lane_pages = pages_for(assignment.max_context)
        self._tables = [[0] * self._lane_pages for _ in range(assignment.lanes)]
        self._top_logprobs = [0] * assignment.lanes

    def pack(self, window: Window) -> SentWindow:
        segments = window.segments
        require(segments or window.folds, "it has no segment")
        require(len({segment.lane for segment in segments}) == len(segments), "a lane appears twice")
        require(len(window.move_sources) == len(window.move_targets), "its moves are not pairs")
        try:
            sections = self._sections(window)
        except (struct.error, OverflowError):
            raise MalformedWindowError("a number is out of range") from None
        top_logprobs = [self._top_logprobs[segment.lane] for segment in segments]
        packed = PackedWindow(sections.joined(window.id, max(top_logprobs, default=0)), window.masks)
        self._checker.check(packed)
        return SentWindow(window, packed, top_logprobs)

    def faulty_lanes(self, window: Window) -> list[int]:
        """Of a window that it has refused, those whose segments it would refuse alone."""
        lanes = []
        for segment in window.segments:
            try:
                self.pack(Window(window.id, [segment]))
            except MalformedWindowError:
                lanes.append(segment.lane)
        return lanes

    def _sections(self, window: Window) -> Sections:
        rows: list[bytes] = []
        branches: list[Sequence[int]] = []
        page_writes: list[int] = []
        settings = b""
        biases = b""
        tape = list(itertools.chain.from_iterable(window.folds))
        for segment in window.segments:
            self._check(segment)
            if segment.pages:
                page_writes += self._write_pages(segment)
            if segment.settings:
                settings += _packed_settings(segment.lane, segment.settings)
                biases += _packed_biases(segment.settings)
                self._top_logprobs[segment.lane] = segment.settings.top_logprobs
            if self._is_recurrent:
                for row, *rest in segment.tape or _chain_tape(segment):
                    tape += row if row == NO_ROW else len(rows) + row, *rest
            own_rows, own_branches = self._rows(segment)
            rows += own_rows
            branches += own_branches
        moves = [slot for pair in zip(window.move_sources, window.move_targets, strict=True) for slot in pair]
        return Sections(
            rows=b"".join(rows),
            ancestors=_padded(branches),
            moves=_words(moves),
            page_writes=_words(page_writes),
            settings=settings,
            biases=biases,
            mask_places=_words(window.mask_places),
            tape=_words(tape),
        )

    def _check(self, segment: Segment) -> None:
        count = len(segment.tokens)
        require(count > 0 or segment.pruned, "a segment has no rows")
        require(count == len(segment.positions) == len(segment.parents) == len(segment.slots), "its columns differ")
        require(0 <= segment.lane < len(self._tables), "no such lane")
        require(0 <= segment.sampled <= count, "more rows are sampled than there are")
        require(0 <= segment.draft_depth <= MAX_DRAFT_DEPTH, "too many drafts are asked for")
        require(len(segment.masks) in (0, segment.sampled), "it has masks for only some sampled rows")
        require(0 <= segment.first_page <= self._lane_pages - len(segment.pages), "a page table is too long")
        if segment.ancestor_ends:
            require(list(segment.ancestor_ends) == sorted(segment.ancestor_ends), "its ancestors are out of order")

    def _write_pages(self, segment: Segment) -> list[int]:
        end = segment.first_page + len(segment.pages)
        self._tables[segment.lane][segment.first_page : end] = segment.pages
        first_entry = segment.lane * self._lane_pages + segment.first_page
        return list(itertools.chain.from_iterable(enumerate(segment.pages, first_entry)))

    def _rows(self, segment: Segment) -> tuple[list[bytes], list[Sequence[int]]]:
        """Each row's columns, and its ancestor slots."""
        table = self._tables[segment.lane]
        first_sampled = len(segment.tokens) - segment.sampled
        rows = []
        branches: list[Sequence[int]] = []
        columns = zip(segment.tokens, segment.positions, segment.parents, segment.slots, strict=True)
        for index, (token, position, parent, slot) in enumerate(columns):
            require(0 <= position < self._max_context, "a position is outside the context")
            require(parent < index, "a row comes before its parent")
            if parent >= 0:
                parent_distance = index - parent
                branch = branches[parent]
            else:
                parent_distance = 0
                branch = _earlier_ancestors(segment, -1 - parent)
            parent_slot = branch[-1] if branch else home_slot(table, max(position - 1, 0))
            if branch or slot != home_slot(table, position):
                branch = [*branch, slot]
            sampled = index >= first_sampled
            committed = index == first_sampled and not segment.follows
            mask = 0
            if sampled and segment.masks:
                mask = segment.masks[index - first_sampled]
            draft_depth = 0 if slot in segment.settled else segment.draft_depth
            row = ROW.pack(
                token,
                position,
                segment.lane,
                slot,
                parent_distance,
                parent_slot,
                len(branch),
                sampled,
                committed,
                mask,
                segment.wants_states,
                index < segment.streamed,
                draft_depth,
                segment.draft_width,
                segment.draft_floor,
                segment.draft_level_floor,
            )
            rows.append(row)
            branches.append(branch)
        return rows, branches


def _chain_tape(segment: Segment) -> list[TapeEntry]:
    require(all(max(parent, -1) == row - 1 for row, parent in enumerate(segment.parents)), "a tree has no tape")
    lane = segment.lane
    return [TapeEntry(row, NO_RECORD, lane if at else NO_PLACE, lane) for row, at in enumerate(segment.positions)]


def _earlier_ancestors(segment: Segment, number: int) -> Sequence[int]:
    """One of the segment's lists of ancestor slots."""
    ends = segment.ancestor_ends or [len(segment.ancestor_slots)]
    require(number < len(ends), "a row follows ancestors that are not listed")
    start = ends[number - 1] if number else 0
    return segment.ancestor_slots[start : ends[number]]


def _padded(branches: Sequence[Sequence[int]]) -> bytes:
    if not any(branches):
        return b""
    longest = max(map(len, branches))
    slots: list[int] = []
    for branch in branches:
        slots += branch
        slots += [0] * (longest - len(branch))
    return _words(slots)


def _words(values: Sequence[int]) -> bytes:
    if not values:
        return b""
    return struct.pack(f"<{len(values)}i", *values)


def _packed_settings(lane: int, settings: LaneSettings) -> bytes:
    require(0 <= settings.top_logprobs <= MAX_TOP_LOGPROBS, "too many logprobs")
    derived = {
        "biases": len(settings.bias_tokens),
        "key_low": settings.key & 0xFFFFFFFF,
        "key_high": settings.key >> 32,
    }
    names = LANE_SETTINGS["sampler"].names or ()
    sampler = tuple(derived[name] if name in derived else getattr(settings, name) for name in names)
    return np.array((lane, sampler), LANE_SETTINGS).tobytes()


def _packed_biases(settings: LaneSettings) -> bytes:
    require(len(settings.bias_tokens) == len(settings.bias_values) <= MAX_BIASES, "too many biases")
    return np.array(list(zip(settings.bias_tokens, settings.bias_values, strict=True)), BIAS).tobytes()
