"""The vocabulary: what stage 0 sends through the stages, and what the last stage answers.

A *row* is one token at one position. A *window* is the rows that cross the stages together, and a
*segment* is one sequence's share of it. A running sequence has a *lane*, under which every stage
keeps its page table, and the last stage its sampling settings. A *slot* holds one row's KV, and
position p of a lane is at home in slot `pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE`.

Windows and outputs are built whole and never changed. They are not frozen, which would make each slow to build.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from models.limits import NO_PLACE, PAGE_SIZE

# A window is padded to the first bucket that holds it. Every stage has these:
BUCKETS = (1, 8, 24, 64)
# and where every stage is on accelerators, whose matrix units make rows cheap, these too.
ACCELERATOR_DECODE_BUCKETS = (128, 256)
PREFILL_BUCKETS = (256, 1024, 2048)
CPU_PREFILL_BUCKETS = PREFILL_BUCKETS[:2]  # On a CPU, only for a mixture of experts, each of which gets few rows.
STREAMING_BUCKET = 4096  # Only where experts are streamed from RAM, whose copy costs a wide window no more.

CPU_WINDOW_ROWS = BUCKETS[-1]  # `Assignment.rows`, if any stage is on a CPU and no wider window pays.
CPU_DECODE_ROWS = BUCKETS[-1]  # `Assignment.decode_rows`, if any stage is on a CPU.
ACCELERATOR_DECODE_ROWS = ACCELERATOR_DECODE_BUCKETS[-1]
DRAFT_MODEL_ROWS = BUCKETS[-1]  # Of a draft model's window, on any device.
MAX_WINDOW_DRAFTS = CPU_DECODE_ROWS - 1  # The most that `window` may ask for: with their root, they fit any pipeline.
MAX_DRAFT_DEPTH = 15  # Of a head's tree.
MAX_DRAFT_WIDTH = 8  # The nodes of one level of that tree after which the head is asked.
HEAD_SCRATCH_SLOTS = 64  # For each lane, at most: those of the nodes of its tree.
MAX_LANES = 1024
MAX_LINK_ROW_WIDTH = 7168  # That rows may be padded to. The widest window of them still fits in a frame.
MAX_MASKS = 1024  # That the last stage keeps for grammars.
Source = Literal["ngram", "history", "prediction", "recycled", "mtp", "draft", "grammar"]  # Of a guess.


class Token(NamedTuple):
    """A committed one."""

    id: int
    source: Source | None  # The proposer that had guessed it.
    logprob: float
    top: Sequence[tuple[int, float]]
    rank: int = 0  # Of a prompt's token, among all that could have stood in its place. The likeliest is 1.


@dataclasses.dataclass(frozen=True, slots=True)
class LaneSettings:
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    prompt_length: int = 0
    logprobs: bool = False
    top_logprobs: int = 0
    key: int = 0  # Of the noise: 64 bits made from the seed and the choice's index.
    bias_tokens: Sequence[int] = ()
    bias_values: Sequence[float] = ()


class TapeEntry(NamedTuple):
    """One step of the recurrent layers, as `models/kernels/tape.py` explains."""

    row: int  # In its segment.
    record: int
    source: int
    target: int


NO_ROW = NO_RECORD = -1
LONE_ROW = TapeEntry(0, NO_RECORD, NO_PLACE, NO_PLACE)  # It reads no state, and changes none.


@dataclasses.dataclass(slots=True)
class Segment:
    """A tree of rows. A row outside its home slot is on a branch, and so are its descendants."""

    lane: int
    tokens: Sequence[int]
    positions: Sequence[int]
    parents: Sequence[int]  # An earlier row of this segment, or -1 - k to follow list k of `ancestor_slots`.
    slots: Sequence[int]
    sampled: int  # How many of the last rows want the token after them.
    # The slots of the ancestors that earlier windows left on a branch, oldest first: one list, or several end to end.
    ancestor_slots: Sequence[int] = ()
    ancestor_ends: Sequence[int] = ()  # Where each list ends, if there are several.
    first_page: int = 0
    pages: Sequence[int] = ()  # New entries of the lane's page table, from `first_page` on.
    settings: LaneSettings | None = None  # Sent once, when the lane changes hands.
    masks: Sequence[int] = ()  # Under a grammar, each sampled row's place in the table of masks; 0 for none.
    draft_depth: int = 0  # The most levels of the head's tree.
    draft_width: int = 1  # The most nodes of one level.
    draft_floor: float = 0.0  # The least confidence in the path to a node.
    draft_level_floor: float = 0.0  # The least by which a level's nodes must together exceed that floor.
    settled: Sequence[int] = ()  # Slots after which stage 0 has a better guess than the head would.
    follows: bool = False  # The first row is itself a draft.
    streamed: int = 0  # How many of the first rows have their experts in RAM brought to the card.
    # For recurrent layers. Without it the rows are a chain that advances the state with the lane's number.
    tape: Sequence[TapeEntry] = ()
    wants_states: bool = False  # For training a head.
    wants_alternatives: bool = False  # For the draft model.
    pruned: bool = False  # A stage has taken out stale rows, perhaps all of them.

    @staticmethod
    def chain(lane: int, tokens: Sequence[int], start: int, table: Sequence[int], **fields: Any) -> "Segment":
        """Rows that follow each other from position `start`, each in its home slot."""
        positions = range(start, start + len(tokens))
        slots = [home_slot(table, position) for position in positions]
        return Segment(lane, tokens, positions, range(-1, len(tokens) - 1), slots, **fields)


@dataclasses.dataclass(slots=True)
class Window:
    id: int
    segments: Sequence[Segment]
    # Slots to copy, in order, before any row runs: an accepted branch goes home this way.
    move_sources: Sequence[int] = ()
    move_targets: Sequence[int] = ()
    # New entries of the table of masks. Each is a bit for each token that is allowed, deflated.
    mask_places: Sequence[int] = ()
    masks: Sequence[bytes] = ()
    folds: Sequence[TapeEntry] = ()  # Of sequences that have left. They have no rows, and run first.

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @property
    def entries(self) -> int:
        """Its rows, and the records that it folds or replays."""
        return len(self.folds) + sum(len(segment.tape or segment.tokens) for segment in self.segments)

    @property
    def streams(self) -> bool:
        return any(segment.streamed for segment in self.segments)

    @property
    def context(self) -> int:
        """The positions that all rows attend to, which is what attention costs."""
        return sum(sum(segment.positions) for segment in self.segments)


@dataclasses.dataclass(slots=True)
class SegmentOutput:
    """What the model chose after each sampled row of a segment."""

    tokens: Sequence[int]
    logprobs: Sequence[float]  # Zero unless the lane asks. NaN marks non-finite logits.
    confidences: Sequence[float] = ()  # How clearly each token won, which matters when the model is a drafter.
    top_tokens: Sequence[int] = ()  # The lane's `top_logprobs` for each row in turn.
    top_logprobs: Sequence[float] = ()
    ranks: Sequence[int] = ()  # Of `tokens` among the model's own logits, if the lane has `top_logprobs`.
    # The head's tree, as its first choice after each node. The root is the token that ends the accepted path.
    drafts: Sequence[int] = ()
    draft_origins: Sequence[int] = ()  # Which choice each node is: an earlier node's number times 4, plus a rank.
    draft_confidences: Sequence[float] = ()
    states: bytes = b""  # bfloat16 [rows, hidden], for every row.
    alternatives: Sequence[int] = ()  # The next best tokens after each row in turn, if asked for.
    alternative_confidences: Sequence[float] = ()
    draft_alternatives: Sequence[int] = ()  # The same, for each of `drafts`.
    draft_alternative_confidences: Sequence[float] = ()
    pruned: bool = False
    slots: Sequence[int] = ()  # If pruned, of the rows that are answered.


class HeadCosts(NamedTuple):
    """The seconds that a head takes to start a tree, for each level, and for each node."""

    start: float = 0.0
    level: float = 0.0
    node: float = 0.0

    def seconds(self, levels: int, nodes: int) -> float:
        return self.start + levels * self.level + nodes * self.node


NO_HEAD = HeadCosts()


@dataclasses.dataclass(slots=True)
class WindowOutput:
    id: int
    answers: Sequence[SegmentOutput]
    seconds: Sequence[float]  # Each stage's compute.
    draft_seconds: float = 0.0  # The head's share of the last stage's step, which `seconds` leaves out.
    head_costs: HeadCosts = NO_HEAD


@dataclasses.dataclass(frozen=True, slots=True)
class CancelledRows:
    """From stage 0, ahead of the windows if it can be: rows that have proved wrong, and that any stage may skip."""

    windows: Sequence[int]
    slots: Sequence[int]


@dataclasses.dataclass(frozen=True, slots=True)
class PageTransfer:
    """Pages that every stage is to save to its disk, load from there, or delete there, in order with the windows.

    Each stage passes a load on with only the pages that it has found, and the last returns it to stage 0.
    """

    action: Literal["save", "load", "discard"]
    pages: Sequence[int]  # A discard names none. Recurrent layers' states are numbered on from the pool's pages.
    keys: Sequence[bytes]  # The scheduler gives the prefix cache's keys, and the stages get secrets made from those.
    id: int = 0  # Of a load, from the same count as the windows'.
    seconds: float = 0.0  # That a load took on the slowest stage so far.

    def keeping(self, found: Collection[int], seconds: float = 0.0) -> "PageTransfer":
        """A load as one host passes it on, having found these pages in so many seconds."""
        is_found = list(map(set(found).__contains__, self.pages))
        pages = list(itertools.compress(self.pages, is_found))
        keys = list(itertools.compress(self.keys, is_found))
        return PageTransfer(self.action, pages, keys, self.id, max(self.seconds, seconds))


def home_slot(table: Sequence[int], position: int) -> int:
    return table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def records_for(decode_rows: int) -> int:
    """How many records recurrent layers keep, for the drafts of all lanes together."""
    return max(256, 2 * decode_rows)
