"""What the scheduler asks of a proposer. A proposer serves one sequence, and puts what it finds in that one's tree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from engine.speculation.cost_model import CostModel, Load
from engine.window import Answer


class Draft(Protocol):
    id: int  # In the sequence's `GuessTree`.
    slot: int | None


class Outgoing(NamedTuple):
    """A sequence's sampled rows, about to be sent."""

    drafts: Sequence[Draft]
    position: int  # Of the next token to commit.
    trips: int  # That the sequence has made.
    load: Load  # Of the window.
    crowd: int  # Running sequences.
    costs: CostModel


class Proposer(Protocol):
    def ask(self, outgoing: Outgoing) -> Mapping[str, Any]:
        """The fields of the sequence's `Segment` by which it asks something of the last stage."""
        return {}

    def hear(self, answer: Answer, rows: Sequence[int], text: Sequence[int], advanced: bool) -> None:
        """After the answer to rows with these tokens, which has `advanced` the committed text if it added to it."""
        return None

    def leave(self, text: Sequence[int], is_over: bool) -> None:
        """The sequence has ended, or has gone back to the queue. If it runs again, it gets new proposers."""
        return None
