"""What the scheduler asks of a proposer. A proposer serves one sequence, and puts what it finds in that one's tree."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from engine.speculation.cost_model import CostModel, WindowLoad
from engine.window import SegmentOutput


class Draft(Protocol):
    id: int  # In the sequence's `GuessTree`.
    slot: int | None


class Outgoing(NamedTuple):
    """A sequence's sampled rows, about to be sent."""

    drafts: Sequence[Draft]
    position: int  # Of the next token to commit.
    trips: int  # That the sequence has made.
    load: WindowLoad  # Of the window.
    concurrency: int  # Running sequences.
    costs: CostModel


class DraftRequest(NamedTuple):
    """What a sequence asks of the last stage besides tokens. `Segment` explains the fields."""

    depth: int = 0
    width: int = 1
    floor: float = 0.0
    level_floor: float = 0.0
    settled: Sequence[int] = ()
    wants_alternatives: bool = False

    def with_that_of(self, other: "DraftRequest") -> "DraftRequest":
        """Only one proposer asks for a head's tree."""
        tree = other if other.depth else self
        wants_alternatives = self.wants_alternatives or other.wants_alternatives
        return tree if tree.wants_alternatives == wants_alternatives else tree._replace(wants_alternatives=True)


NO_DRAFTS = DraftRequest()


class Proposer(Protocol):
    def ask(self, outgoing: Outgoing) -> DraftRequest:
        return NO_DRAFTS

    def on_output(self, answer: SegmentOutput, rows: Sequence[int], text: Sequence[int], advanced: bool) -> None:
        """After the answer to rows with these tokens, which has `advanced` the committed text if it added to it."""
        return None

    def leave(self, text: Sequence[int], is_over: bool) -> None:
        """The sequence has ended, or has gone back to the queue. If it runs again, it gets new proposers."""
        return None
