"""A stage with no weights. Where a real one keeps KV it keeps a small state, so a wrong slot gives a wrong token.

With recurrent layers it also runs the tape on hashes of the text. A row whose two hashes differ gives a wrong token.
"""

from typing import Any, NamedTuple

from bench.simulator.scripts import FIRST_WRONG_TOKEN, Distribution, Script, StandIn
from engine.stage import packed_window as columns
from engine.stage.assignment import Assignment
from engine.stage.outputs import CHOICES
from engine.stage.packer import Packer
from engine.window import NO_RECORD, NO_ROW, PageTransfer, Segment, SegmentOutput, Window
from models.limits import FIRST_TEMPORARY, NO_PLACE, PAGE_SIZE


class TreeNode(NamedTuple):
    origin: int
    distribution: Distribution


class Candidate(NamedTuple):
    path_confidence: float
    origin: int
    before: Any  # The script's state.
    token: int


class Slot(NamedTuple):
    state: Any
    successor: int | None = None  # The token chosen after it, if its row is on the accepted path.
    text: int = 0  # A hash of the tokens up to it.


class FakeStage:
    """The last stage, with a head; or, if it is `guessing`, the draft model."""

    def __init__(self, script: Script, assignment: Assignment, drafter: StandIn, guessing: bool = False) -> None:
        self._script = script
        self._drafter = drafter
        self._guessing = guessing
        self._packer = Packer(assignment, vocabulary=2**31)
        self._slots: dict[int, Slot] = {}
        self._keys: dict[int, int] = {}
        self._pages = assignment.pages
        self._states: dict[int, int] = {}
        self._records: dict[int, int] = {}
        self.disk: dict[bytes, Any] = {}

    def transfer(self, transfer: PageTransfer) -> PageTransfer:
        if transfer.action == "discard":
            for key in transfer.keys:
                self.disk.pop(key, None)
            return transfer
        found = []
        for page, key in zip(transfer.pages, transfer.keys, strict=True):
            slots = range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
            if page >= self._pages and transfer.action == "save":
                self.disk.setdefault(key, self._states[page - self._pages])
            elif page >= self._pages and key in self.disk:
                self._states[page - self._pages] = self.disk[key]
                found.append(page)
            elif transfer.action == "save":
                self.disk.setdefault(key, [self._slots[slot] for slot in slots])
            elif key in self.disk:
                self._slots.update(zip(slots, self.disk[key], strict=True))
                found.append(page)
        return transfer.keeping(found) if transfer.action == "load" else transfer

    def answers(self, window: Window) -> list[SegmentOutput]:
        packed = self._packer.pack(window).packed
        rows = packed.rows.tolist()
        self._run_tape(packed.tape.tolist(), rows)
        for source, target in zip(window.move_sources, window.move_targets, strict=True):
            self._slots[target] = self._slots.get(source, Slot(state=None))
        answers = []
        start = 0
        for segment in window.segments:
            if segment.settings:
                self._keys[segment.lane] = segment.settings.key
            own = rows[start : start + len(segment.tokens)]
            start += len(own)
            answers.append(self._guess(own) if self._guessing else self._verify(segment, own))
        return answers

    def _run_tape(self, tape: list[list[int]], rows: list[list[int]]) -> None:
        """It adds each row's hash to the row."""
        states = self._states
        for row, record, source, target in tape:
            token = self._records.get(record, -1) if row == NO_ROW else rows[row][columns.TOKEN]
            text = hash((0 if source == NO_PLACE else states.get(source, -1), token))
            if row != NO_ROW:
                rows[row].append(text)
            if record != NO_RECORD:
                self._records[record] = token
            states[target] = text
        self._states = {place: text for place, text in states.items() if place > FIRST_TEMPORARY}

    def _guess(self, rows: list[list[int]]) -> SegmentOutput:
        guesses = []
        for row in rows:
            state, text = self._state_after(row)
            assert row[columns.ROW_COLUMNS :] in ([], [text]), "none of the draft model's rows is stale"
            self._slots[row[columns.SLOT]] = Slot(state, text=text)
            if row[columns.SAMPLED]:
                guesses.append(self._drafter.distribution(self._script, state, depth=0))
        return SegmentOutput(
            tokens=[guess.tokens[0] for guess in guesses],
            logprobs=[0.0] * len(guesses),
            confidences=[guess.confidences[0] for guess in guesses],
            alternatives=[token for guess in guesses for token in guess.tokens[1:]],
            alternative_confidences=[share for guess in guesses for share in guess.confidences[1:]],
        )

    def _verify(self, segment: Segment, rows: list[list[int]]) -> SegmentOutput:
        tokens = []
        path_end = None
        for row in rows:
            state, text = self._state_after(row)
            successor = None
            if row[columns.SAMPLED]:
                is_sound = row[columns.ROW_COLUMNS :] in ([], [text])
                tokens.append(self._script.choose(state) if is_sound else FIRST_WRONG_TOKEN)
                if row[columns.COMMITTED] or self._slots[row[columns.PARENT_SLOT]].successor == row[columns.TOKEN]:
                    successor = tokens[-1]
                    path_end = row
            self._slots[row[columns.SLOT]] = Slot(state, successor, text)
        tree = self._tree(path_end, segment) if path_end else []
        drafts = [node.distribution for node in tree]
        return SegmentOutput(
            tokens=tokens,
            logprobs=[0.0] * len(tokens),
            drafts=[draft.tokens[0] for draft in drafts],
            draft_origins=[node.origin for node in tree],
            draft_confidences=[draft.confidences[0] for draft in drafts],
            draft_alternatives=[token for draft in drafts for token in draft.tokens[1:]],
            draft_alternative_confidences=[share for draft in drafts for share in draft.confidences[1:]],
            pruned=segment.pruned,
            slots=segment.slots[len(rows) - segment.sampled :],
        )

    def _state_after(self, row: list[int]) -> tuple[Any, int]:
        """The script's state, and the hash of the text."""
        if row[columns.POSITION]:
            before = self._slots[row[columns.PARENT_SLOT]]
        else:
            before = Slot(self._script.start(self._keys[row[columns.LANE]]))
        return self._script.step(before.state, row[columns.TOKEN]), hash((before.text, row[columns.TOKEN]))

    def _tree(self, path_end: list[int], segment: Segment) -> list[TreeNode]:
        """By the rules of `engine/stage/drafters/tree.py`."""
        state, token, _ = self._slots[path_end[columns.SLOT]]
        assert token is not None
        tree: list[TreeNode] = []
        level = [Candidate(path_confidence=1.0, origin=0, before=state, token=token)]
        for depth in range(min(path_end[columns.DRAFT_DEPTH], self._drafter.max_depth)):
            candidates = []
            for path_confidence, origin, before, token in level:
                state = self._script.step(before, token)
                distribution = self._drafter.distribution(self._script, state, depth)
                for rank, (choice, confidence) in enumerate(zip(*distribution, strict=True)):
                    candidates.append(
                        Candidate(path_confidence * confidence, len(tree) * CHOICES + rank, state, choice)
                    )
                tree.append(TreeNode(origin, distribution))
            candidates.sort(key=lambda candidate: -candidate.path_confidence)
            level = [each for each in candidates[: segment.draft_width] if each.path_confidence >= segment.draft_floor]
            if sum(each.path_confidence - segment.draft_floor for each in level) < segment.draft_level_floor:
                break
        return tree
