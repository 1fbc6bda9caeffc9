"""Guesses from a draft head on the last stage, of whatever kind. Its tree rides back on each output."""

import logging
from collections.abc import Sequence

from engine.config.policy import Policy
from engine.speculation.cost_model import WindowLoad
from engine.speculation.guesses import DraftDistributions, GuessTree
from engine.speculation.proposers.protocol import NO_DRAFTS, DraftRequest, Outgoing, Proposer
from engine.window import MAX_DRAFT_DEPTH, MAX_DRAFT_WIDTH, SegmentOutput

log = logging.getLogger(__name__)

RETRY_TRIPS = 8  # A head that does not pay is still asked once in this many.
LEAST_FLOOR = 0.03  # After a node less likely than this, no guess could reach `kHopeless` in the C++.
JUDGED_GUESSES = 200
MISREAD_BELOW = 0.15  # Heads that we know of are right twice as often, even after minutes of training.


class HeadRecord:
    """Counts a head's first guesses over all requests. A head that is read wrongly shows nothing but their failure."""

    def __init__(self) -> None:
        self._guesses = 0
        self._hits = 0
        self._has_warned = False

    def count(self, is_right: bool) -> None:
        self._guesses += 1
        self._hits += is_right
        if self._guesses < JUDGED_GUESSES:
            return
        if self._hits < MISREAD_BELOW * self._guesses and not self._has_warned:
            self._has_warned = True
            log.warning(
                "only %d of the draft head's last %d first guesses were right; check that it was made for this model, "
                "and for any kind but MTP try --draft-boundaries one higher or lower",
                self._hits,
                self._guesses,
            )
        self._guesses = 0
        self._hits = 0


class HeadProposer(Proposer):
    def __init__(self, guesses: GuessTree, policy: Policy, record: HeadRecord) -> None:
        self._guesses = guesses
        self._record = record
        self._depth = min(policy.window, MAX_DRAFT_DEPTH)
        self._is_priced = not policy.fixed_window
        self._first_guess: tuple[int, int] | None = None  # Its position and its token.

    def ask(self, outgoing: Outgoing) -> DraftRequest:
        request = self._priced_tree(outgoing) if self._is_priced else DraftRequest(self._depth)
        drafts = outgoing.drafts
        if not request.depth or not drafts:
            return request
        slots = [drafts[place].slot for place in self._guesses.settled([draft.id for draft in drafts])]
        return request._replace(settled=[slot for slot in slots if slot is not None])

    def on_output(self, answer: SegmentOutput, rows: Sequence[int], text: Sequence[int], advanced: bool) -> None:
        if not advanced:
            return
        if self._first_guess:
            position, token = self._first_guess
            self._record.count(is_right=text[position] == token)
            self._first_guess = None
        if answer.drafts:
            self._first_guess = (len(text), answer.drafts[0])
            distributions = DraftDistributions(
                answer.drafts, answer.draft_confidences, answer.draft_alternatives, answer.draft_alternative_confidences
            )
            self._guesses.add_tree(answer.draft_origins, distributions)

    def _priced_tree(self, outgoing: Outgoing) -> DraftRequest:
        """The head stops where its confidence in a path will not repay its own time and the rows that it would add."""
        costs = outgoing.costs
        head = costs.head
        load = outgoing.load if outgoing.load.rows else WindowLoad(rows=1, context=outgoing.position, tokens=1)
        acceptance_rate = max(self._guesses.acceptance_rate, 1e-3)
        node_floor = costs.break_even(load, outgoing.position, seconds=head.node) / acceptance_rate
        # What a second costs, as a confidence. All running sequences share each pass of the head.
        price = costs.rate(load) / acceptance_rate / outgoing.concurrency
        if node_floor + price * (head.start + head.level) >= 1:
            return DraftRequest(depth=1) if outgoing.trips % RETRY_TRIPS == 0 else NO_DRAFTS
        rows_each = costs.decode_rows // outgoing.concurrency
        return DraftRequest(
            depth=self._depth,
            width=min(max(rows_each // 4, 1), MAX_DRAFT_WIDTH),
            floor=max(node_floor, LEAST_FLOOR),
            level_floor=price * head.level,
        )
