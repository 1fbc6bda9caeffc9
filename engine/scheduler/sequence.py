"""A request, its state while it runs, and what the scheduler reports of it."""

import collections
import dataclasses
import itertools
import math
from collections import abc
from typing import Literal, NamedTuple

from engine.speculation.policy import Policy
from engine.speculation.proposer import Conflicts, Draft, Proposer, Source
from engine.window import LaneSettings

Finish = Literal["stop", "length", "non-finite"]
HOPELESS = 0.01  # No pipeline makes a draft below this chance pay.


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    prompt: abc.Sequence[int]
    max_tokens: int
    stop_tokens: frozenset[int]
    settings: LaneSettings
    policy: Policy
    wants_states: bool = False


class Token(NamedTuple):
    id: int
    source: Source | None  # The proposer that had guessed it.
    logprob: float
    top: abc.Sequence[tuple[int, float]]


@dataclasses.dataclass(frozen=True)
class Update:
    """What one reply did for one request."""

    request: Request
    tokens: abc.Sequence[Token]
    finish: Finish | None
    started: float  # When its prefill began.
    drafted: int  # So far.
    trips: int
    states: tuple[int, bytes]  # If asked for: the rows' states, after the offset in bytes at which they belong.


class Sequence:
    """Rows have been sent for the first `sent` positions of `tokens` followed by `ahead`."""

    def __init__(self, request: Request, conflicts: Conflicts) -> None:
        self.request, self.policy = request, request.policy
        self.tokens = list(request.prompt)  # Committed.
        self.ahead: collections.deque[Draft] = collections.deque()  # In flight, and not yet judged.
        self.limit = len(request.prompt) + request.max_tokens
        self.proposer = Proposer(request.policy, conflicts)
        self.lane = 0
        self.pages: list[int] = []
        self.sent = self.pages_sent = 0
        self.drafter_sent = self.drafter_pages_sent = 0  # The same, for the draft model's own cache.
        self.generation = 0  # Raising it makes every row in flight stale.
        self.in_flight = 0  # Windows of this generation.
        self.started: float | None = None
        self.drafted = self.trips = 0

    @property
    def unsent(self) -> int:
        """Committed tokens that have no row yet."""
        return max(len(self.tokens) - self.sent, 0)

    @property
    def decoding(self) -> bool:
        """Past its first token, and not rebuilding its KV."""
        return len(self.tokens) > len(self.request.prompt) and self.unsent <= 1

    @property
    def reach(self) -> float:
        """The chance that every draft in flight is right."""
        return math.prod(draft.chance for draft in self.ahead)

    @property
    def room(self) -> int:
        """The most drafts for the next window. The last token allowed needs no row."""
        return max(0, min(self.policy.window, self.limit - 1 - len(self.tokens) - len(self.ahead)))

    def drafts(self) -> list[Draft]:
        """What could be sent next."""
        chain, reach = [], 1.0
        for draft in itertools.islice(self.proposer.propose(self.ahead), self.room):
            reach *= draft.chance
            if reach < HOPELESS and not self.policy.fixed_window:
                break
            chain.append(draft)
        return chain

    def commit(self, token: int) -> Draft | None:
        """Appends the model's token, and returns the draft that had been sent in its place."""
        line = self.proposer.line
        if not line or line[0].token != token:
            self.drafter_sent = min(self.drafter_sent, len(self.tokens))
        self.proposer.commit(token)
        self.tokens.append(token)
        draft = self.ahead.popleft() if self.ahead else None
        if draft and draft.token != token:
            self.rewind(len(self.tokens) - 1)
        return draft

    def rewind(self, position: int) -> None:
        """Gives up the rows from `position` on. No stage is told: later rows overwrite them."""
        self.sent, self.in_flight = position, 0
        self.ahead.clear()
        self.generation += 1
