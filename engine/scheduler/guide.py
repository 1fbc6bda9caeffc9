"""What the scheduler needs of a grammar, and the table through which its masks reach the last stage."""

import collections
import functools
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from engine.speculation.guesses import Constraint
from engine.window import MAX_MASKS

NOT_YET = Constraint(is_dead_end=True)  # Nothing is guessed after a node whose mask is still being worked out.


class Allowed(NamedTuple):
    """What may follow one node of a sequence's tree."""

    state: Any  # The guide's own.
    mask: bytes = b""  # A bit for each token, lowest first, set if it may. Empty if all may.
    forced: int | None = None  # The token that the grammar spells out next.
    fault: str = ""  # Why the grammar cannot go on, if it cannot.


class Guide(Protocol):
    """An answer of None means "not yet". The guide then wakes the engine when it is worth asking again."""

    def start(self) -> Allowed | None: ...

    def after(self, before: Allowed, token: int) -> Allowed | None: ...


class Lease(Protocol):
    """What a guide needs only while its request runs: a grammar's process."""

    checked: Future[None]  # It has the error of a grammar that cannot be enforced.

    def acquire(self) -> bool:
        """The request is about to start. If False, it must wait, and the engine is woken when it may try again."""

    def release(self) -> None:
        """The request waits, or is over."""

    def close(self) -> None:
        """Its request is over. Any thread may call this."""


class GrammarState:
    """A place in a request's grammar. It keeps the places after it, so that a mask is worked out once.

    A node gets a row, and children, only once `is_ready` has said so.
    """

    def __init__(self, guide: Guide, find: Callable[[], Allowed | None]) -> None:
        self._guide = guide
        self._find = find
        self._allowed: Allowed | None = None
        self._next: dict[int, GrammarState] = {}

    @staticmethod
    def start(guide: Guide) -> "GrammarState":
        return GrammarState(guide, guide.start)

    def is_ready(self) -> bool:
        """Whether its mask is known. If it is not, this asks for it."""
        if self._allowed is None:
            try:
                self._allowed = self._find()
            except Exception as error:  # It may lie only on a wrong guess's path. If not, it ends this request alone.
                self._allowed = Allowed(None, fault=f"{type(error).__name__}: {error}")
        return self._allowed is not None

    @property
    def mask(self) -> bytes:
        assert self._allowed
        return self._allowed.mask

    @property
    def fault(self) -> str:
        return self._allowed.fault if self._allowed else ""

    @property
    def constraint(self) -> Constraint:
        assert self._allowed
        return Constraint(self._allowed.mask, self._allowed.forced, is_dead_end=bool(self._allowed.fault))

    def after(self, token: int) -> "GrammarState":
        assert self._allowed
        if self._allowed.fault:
            return self
        if token not in self._next:
            self._next[token] = GrammarState(self._guide, functools.partial(self._guide.after, self._allowed, token))
        return self._next[token]


class GrammarPaths:
    """Answers a `GuessTree`, which names a node by the path to it from a committed token."""

    def __init__(self, start: GrammarState, text: Sequence[int]) -> None:
        """`text` is the committed tokens, and grows."""
        self._state = start
        self._text = text
        self._position = len(text) - 1

    def constraint(self, root_position: int, path: Sequence[int]) -> Constraint:
        while self._position < root_position:
            self._position += 1
            self._state = self._state.after(self._text[self._position])
        state = self._state
        for token in path:
            if not state.is_ready():
                return NOT_YET
            state = state.after(token)
        return state.constraint if state.is_ready() else NOT_YET


class MaskTable:
    """Stage 0 owns the last stage's table of masks, as it owns pages. Masks recur, so a row need only name one."""

    def __init__(self) -> None:
        self._places: collections.OrderedDict[bytes, int] = collections.OrderedDict()  # Least recently used first.
        self._news: dict[int, bytes] = {}

    def place(self, mask: bytes) -> int:
        """From 1. Zero stands for no mask."""
        if not mask:
            return 0
        if mask not in self._places:
            place = len(self._places) + 1
            if place > MAX_MASKS:
                _, place = self._places.popitem(last=False)
            self._places[mask] = place
            self._news[place] = zlib.compress(mask, 1)
        self._places.move_to_end(mask)
        return self._places[mask]

    def take_news(self) -> tuple[list[int], list[bytes]]:
        """The places that have changed, and their masks, for the next window."""
        news = self._news
        self._news = {}
        return list(news), list(news.values())
