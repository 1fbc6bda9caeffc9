"""Takes the model's own likeliest tokens after a row, right or wrong, as guesses for when that row's token recurs."""

from collections.abc import Sequence

from engine.speculation.guesses import DraftDistributions, GuessTree
from engine.speculation.proposers.protocol import DraftRequest, Outgoing, Proposer
from engine.window import SegmentOutput

ASKED = DraftRequest(wants_alternatives=True)


class RecycledProposer(Proposer):
    def __init__(self, guesses: GuessTree) -> None:
        self._guesses = guesses

    def ask(self, outgoing: Outgoing) -> DraftRequest:
        return ASKED

    def on_output(self, answer: SegmentOutput, rows: Sequence[int], text: Sequence[int], advanced: bool) -> None:
        if answer.alternatives:
            self._guesses.recycle(rows, distributions_of_rows(answer))


def distributions_of_rows(answer: SegmentOutput) -> DraftDistributions:
    return DraftDistributions(answer.tokens, answer.confidences, answer.alternatives, answer.alternative_confidences)
