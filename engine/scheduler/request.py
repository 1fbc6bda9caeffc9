"""What the scheduler is given, and what it reports."""

import dataclasses
from collections import abc
from typing import Literal, NamedTuple

from engine.config.policy import Policy
from engine.scheduler.guide import Guide, Lease
from engine.scheduler.time_spent import TimeSpent
from engine.window import LaneSettings, Token

Finish = Literal["stop", "length", "non-finite", "grammar", "error"]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    prompt: abc.Sequence[int]
    max_tokens: int
    stop_tokens: frozenset[int]
    settings: LaneSettings
    policy: Policy
    wants_states: bool = False
    tenant: abc.Hashable = None  # Nothing that is remembered crosses from one to another.
    prediction: abc.Sequence[int] = ()  # What the client expects the reply to be.
    guide: Guide | None = None
    lease: Lease | None = None
    choices: int = 1  # The requests that have this same `prompt` object.
    # If the prompt's logprobs are wanted: makes the mask that allows only the given tokens.
    scoring: abc.Callable[[abc.Sequence[int]], bytes] | None = None
    reports_progress: bool = False  # Whether its reader wants an update for each part of the prompt.
    min_tokens: int = 0  # For the reader, which heeds no stop string until then. The guide holds back the stop tokens.


class Update(NamedTuple):
    """What one window's output did for one request."""

    request: Request
    tokens: abc.Sequence[Token]
    finish: Finish | None
    started: float  # When its prefill began.
    drafted: int  # So far.
    trips: int
    states: tuple[int, bytes] = (0, b"")  # If asked for, the rows' states, after the byte at which they belong.
    cached: int = 0  # Prompt tokens that the prefix cache spared,
    cached_on_disk: int = 0  # and those of them that came from disk.
    processed: int = 0  # Prompt tokens that every stage has computed, or found.
    spent: TimeSpent | None = None
    fault: str = ""  # With the finish "grammar" or "error", the cause.
    scores: abc.Sequence[Token] = ()  # The prompt's next tokens with their logprobs, from its second on, if asked for.
