"""The one decode loop: build a window, and commit what its reply confirms.

Prefill, plain decoding and speculation differ only in which rows a sequence adds to a window.
"""

import collections
import math
from collections import abc
from typing import NamedTuple

from engine.scheduler.roster import Roster
from engine.scheduler.sequence import Finish, Request, Sequence, Token, Update
from engine.scheduler.tally import Tally
from engine.speculation import controller
from engine.speculation.controller import Load
from engine.speculation.costs import Costs
from engine.speculation.proposer import Draft
from engine.window import MAX_DRAFT_DEPTH, MAX_ROWS, PREFILL_BUCKETS, Answer, Reply, Segment, Window

MTP_RETRY = 8  # A head that does not pay is still asked once in this many trips.


class Share(NamedTuple):
    """One sequence's rows in a window in flight."""

    sequence: Sequence
    generation: int
    trips: int  # The length of the chain of decode windows that this one ends.
    segment: Segment


class Flight(NamedTuple):
    window: Window
    shares: list[Share]
    sent_at: float
    alone: bool  # The pipeline was empty.
    rows: int
    context: int


class Scheduler:
    def __init__(
        self, lanes: int, pages: int, costs: Costs, clock: abc.Callable[[], float], tally: Tally, rows: int = MAX_ROWS
    ) -> None:
        """`rows` is the widest window that a prompt may fill."""
        self._rows = rows
        self.roster, self.costs, self.clock = Roster(lanes, pages), costs, clock
        self.flights: collections.deque[Flight] = collections.deque()
        self._tally = tally
        self._sequences: dict[Request, Sequence] = {}

    def submit(self, request: Request) -> None:
        self._sequences[request] = Sequence(request, self._tally.conflicts)
        self.roster.waiting.append(self._sequences[request])

    def cancel(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self.roster.remove(sequence)

    @property
    def slack(self) -> float:
        """Seconds of work that the pipeline could take before the next window would have to queue."""
        if not self.flights:
            return math.inf
        busy = sum(self.costs.occupancy(flight.rows, flight.context) for flight in self.flights)
        return self.costs.latency(self.flights[0].rows, self.flights[0].context) - busy

    def next_window(self) -> Window | None:
        """The window to send now, if there is one."""
        self.roster.make_room()
        self.roster.admit()
        slack = self.slack
        decoding = [sequence for sequence in self.roster.running if sequence.decoding]
        # A full pipeline holds rows back, so that they share the next window instead of queueing apart.
        shares = self._lead(decoding) if slack > 0 else []
        free = MAX_ROWS - sum(len(share.segment.tokens) for share in shares)
        # Rows past MAX_ROWS are for prompts alone, and few while others wait for their next token.
        wider = (min(self._rows, PREFILL_BUCKETS[0]) if decoding else self._rows) - MAX_ROWS
        leaders = {share.sequence for share in shares}
        for sequence in self.roster.running:
            if sequence in leaders:
                continue
            if sequence.decoding:
                share = None if sequence.unsent else self._follow(sequence, free, slack, len(decoding))
            else:
                extra = min(wider, sequence.unsent - 1) if free and slack > 0 and sequence.unsent else 0
                share = self._take(sequence, min(free + extra, sequence.unsent), []) if slack > 0 else None
                free, wider = free + extra, wider - extra
            if share:
                shares.append(share)
                free -= len(share.segment.tokens)
        if not shares:
            return None
        self._tally.windows += 1
        window = Window(self._tally.windows, [share.segment for share in shares])
        self.flights.append(Flight(window, shares, self.clock(), not self.flights, window.rows, window.context))
        return window

    def on_reply(self, reply: Reply, arrived: float) -> list[Update]:
        flight = self.flights.popleft()
        assert reply.id == flight.window.id, "stages run windows in the order sent"
        self.costs.observe(flight.window, reply, arrived - flight.sent_at if flight.alone else None)
        pairs = zip(flight.shares, reply.answers, strict=True)
        return [self._settle(share, answer) for share, answer in pairs if share.generation == share.sequence.generation]

    def _lead(self, decoding: list[Sequence]) -> list[Share]:
        """A row for each sequence's newest token, and the drafts that pay."""
        leaders = [sequence for sequence in decoding if sequence.unsent][:MAX_ROWS]
        load = Load(len(leaders), sum(sequence.sent for sequence in leaders), len(leaders))
        shares = []
        for sequence in leaders:
            drafts = self._housed(sequence, MAX_ROWS - load.rows)
            if sequence.policy.fixed_window:
                fuller = load._replace(rows=load.rows + len(drafts))
            else:
                fuller = controller.lead(self.costs, load, sequence.sent, [draft.chance for draft in drafts])
            shares.append(self._take(sequence, 1, drafts[: fuller.rows - load.rows]))
            load = fuller
        return [share for share in shares if share]

    def _follow(self, sequence: Sequence, free: int, slack: float, crowd: int) -> Share | None:
        """More drafts, behind a window that has not been answered."""
        policy = sequence.policy
        # A fixed window may overfill the pipeline, but not while that keeps another request's rows out.
        forced = policy.fixed_window and not any(other.unsent for other in self.roster.running)
        if sequence.in_flight >= policy.max_in_flight or (slack <= 0 and not forced):
            return None
        drafts = self._housed(sequence, free)
        if not policy.fixed_window:
            chances = [draft.chance for draft in drafts]
            drafts = drafts[: controller.follow(self.costs, sequence.sent, chances, sequence.reach, slack, crowd)]
        return self._take(sequence, 0, drafts)

    def _housed(self, sequence: Sequence, most: int) -> list[Draft]:
        """Its next drafts, as far as free pages go: no one is pre-empted for a guess."""
        drafts, start = sequence.drafts()[:most], len(sequence.tokens) + len(sequence.ahead)
        return drafts[: self.roster.capacity(sequence) - start]

    def _take(self, sequence: Sequence, committed: int, drafts: list[Draft]) -> Share | None:
        """Marks as sent the next `committed` tokens and then these drafts."""
        start, decoding = sequence.sent, sequence.decoding
        if not (tokens := sequence.tokens[start : start + committed] + [draft.token for draft in drafts]):
            return None
        sequence.sent += len(tokens)
        self.roster.grow(sequence, sequence.sent)
        sequence.proposer.read(sequence.tokens, start + committed)
        sampled = len(tokens) if decoding else int(not sequence.unsent)
        depth, floor = self._mtp_order(sequence, drafts) if sampled and sequence.policy.uses_mtp else (0, 0.0)
        segment = Segment.chain(
            sequence.lane,
            tokens,
            start,
            sequence.pages,
            sampled=sampled,
            first_page=sequence.pages_sent,
            pages=sequence.pages[sequence.pages_sent :],
            settings=None if start else sequence.request.settings,
            draft_depth=depth,
            draft_floor=floor,
            draft_on_reject_only=bool(drafts) and sequence.proposer.outguesses_model(drafts[-1]),
            follows=not committed,
            wants_states=sequence.request.wants_states,
        )
        sequence.pages_sent = len(sequence.pages)
        sequence.ahead.extend(drafts)
        sequence.in_flight += 1
        sequence.drafted += len(drafts)
        if sequence.started is None:
            sequence.started = self.clock()
        for draft in drafts:
            self._tally.sent(draft)
        return Share(sequence, sequence.generation, sequence.trips + decoding, segment)

    def _mtp_order(self, sequence: Sequence, drafts: list[Draft]) -> tuple[int, float]:
        """How deep the last stage should draft, and the confidence at which another step stops paying."""
        depth = min(sequence.policy.window, MAX_DRAFT_DEPTH)
        if sequence.policy.fixed_window:
            return depth, 0.0
        crowd = min(len(self.roster.running), MAX_ROWS - 1)
        # Time is dearer while long drafts are landing.
        load = Load(crowd, crowd * sequence.sent, crowd).extended(
            sequence.sent, [d.chance for d in drafts][: MAX_ROWS - crowd]
        )
        needed = controller.break_even(self.costs, load, sequence.sent, self.costs.mtp_step / crowd)
        floor = needed / max(sequence.proposer.model_chance, 1e-3)
        return depth if floor < 1 else int(sequence.trips % MTP_RETRY == 0), min(floor, 1.0)

    def _settle(self, share: Share, answer: Answer) -> Update:
        """Commits the model's tokens for as long as the rows that they follow were right."""
        sequence, request = share.sequence, share.sequence.request
        sequence.in_flight -= 1
        sequence.trips = max(sequence.trips, share.trips)
        tokens: list[Token] = []
        finish: Finish | None = None
        width = len(answer.top_tokens) // max(len(answer.tokens), 1)
        for row, (token, logprob) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
            if math.isnan(logprob):
                finish = "non-finite"
                break
            if draft := sequence.commit(token):
                self._tally.judged(draft, draft.token == token)
            top = slice(row * width, (row + 1) * width)
            source = draft.source if draft and draft.token == token else None
            tokens.append(
                Token(token, source, logprob, [*zip(answer.top_tokens[top], answer.top_logprobs[top], strict=True)])
            )
            finish = (
                "stop" if token in request.stop_tokens else "length" if len(sequence.tokens) >= sequence.limit else None
            )
            if finish or not source:
                break
        if finish:
            self.cancel(request)
        elif answer.drafts:
            sequence.proposer.hear(answer.drafts, answer.draft_confidences)
        assert sequence.started is not None
        states = share.segment.positions[0] * len(answer.states) // len(share.segment.tokens), answer.states
        return Update(request, tokens, finish, sequence.started, sequence.drafted, sequence.trips, states)
