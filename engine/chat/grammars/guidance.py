"""Holds every node of a reply's tree to a grammar. Reasoning, and text before a call, are free."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from engine.chat.grammars.masks import Masks
from engine.chat.grammars.shared import SharedGrammar
from engine.chat.grammars.worker import MaskAnswer, MaskQuestion
from engine.scheduler.guide import Allowed


@dataclasses.dataclass(frozen=True)
class Free:
    """A stretch of the reply that no grammar holds. A marker ends it, and leads to another, or into the grammar."""

    may_stop: bool
    exits: Mapping[bytes, "Free | bytes"]  # For the grammar, the text that it has then already read.


@dataclasses.dataclass(frozen=True, eq=False)
class GrammarSpec:
    """A grammar that has not been compiled, nor even written: both are work for its own process."""

    field: str  # What an error should call it.
    write: Callable[
        [], str
    ]  # It is pickled, so it is a `partial` of a function in `engine.chat.grammars.reply_grammar`.
    free: Free | None = None  # What comes before it.


class Tail(NamedTuple):
    """A place in a free stretch."""

    free: Free
    text: bytes


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Trail:
    """A place in the grammar: the text with which it was entered, and the tokens since."""

    opening: bytes
    before: "Trail | None" = None
    token: int = 0
    length: int = 0


class GrammarPlace(NamedTuple):
    trail: Trail
    forced: Sequence[int]  # The tokens that the grammar spells out from here.


class AwaitedMask(NamedTuple):
    trail: Trail
    answer: Future[MaskAnswer]


class GrammarGuide:
    """One choice's way through a grammar, and its `Lease` on that grammar's process."""

    def __init__(self, grammar: SharedGrammar, masks: Masks, spell: Callable[[int], bytes], free: Free | None) -> None:
        self._grammar = grammar
        self.checked = grammar.checked
        self._choice = grammar.open_choice()
        self._masks = masks
        self._spell = spell
        self._free = free
        self._origins: dict[bytes, Trail] = {}
        self._last_asked: dict[bytes, Trail] = {}  # For each opening.
        self._awaited: AwaitedMask | None = None

    def start(self) -> Allowed | None:
        return self._enter(self._free or b"")

    def after(self, before: Allowed, token: int) -> Allowed | None:
        state = before.state
        if token in self._masks.stops:
            return Allowed(state, fault="the reply has ended")
        if isinstance(state, GrammarPlace):
            return self._step(state, token)
        text = state.text + self._spell(token)
        for marker, onward in state.free.exits.items():
            if marker in text:
                return self._enter(onward)
        return before._replace(state=Tail(state.free, text[-max(map(len, state.free.exits), default=1) :]))

    def acquire(self) -> bool:
        return self._grammar.acquire(self._choice)

    def release(self) -> None:
        """The next process may be a new one, which must be told the whole way from the grammar's start."""
        self._grammar.release(self._choice)
        self._last_asked.clear()
        self._awaited = None

    def close(self) -> None:
        self._grammar.close_choice(self._choice)

    def _enter(self, onward: Free | bytes) -> Allowed | None:
        if isinstance(onward, Free):
            return Allowed(Tail(onward, b""), b"" if onward.may_stop else self._masks.no_stop)
        return self._ask(self._origins.setdefault(onward, Trail(onward)))

    def _step(self, place: GrammarPlace, token: int) -> Allowed | None:
        before = place.trail
        trail = Trail(before.opening, before, token, before.length + 1)
        if len(place.forced) > 1 and token == place.forced[0]:  # Within a forced run there is nothing to ask.
            rest = place.forced[1:]
            return Allowed(GrammarPlace(trail, rest), self._masks.only([rest[0]]), rest[0])
        return self._ask(trail)

    def _ask(self, trail: Trail) -> Allowed | None:
        if self._grammar.is_busy:
            return None
        awaited = self._awaited
        if awaited and _is_same_place(awaited.trail, trail):
            self._awaited = None
            return _allowed(awaited.trail, awaited.answer.result())
        last = self._last_asked.get(trail.opening, self._origins[trail.opening])
        self._last_asked[trail.opening] = trail
        answer = self._grammar.ask(MaskQuestion(self._choice, trail.opening, *_route(last, trail)))
        if isinstance(answer, Future):
            self._awaited = AwaitedMask(trail, answer)
            return None
        return _allowed(trail, answer)


def _allowed(trail: Trail, answer: MaskAnswer) -> Allowed:
    forced = answer.forced[0] if answer.forced else None
    return Allowed(GrammarPlace(trail, answer.forced), answer.mask, forced, answer.fault)


def _is_same_place(one: Trail, other: Trail) -> bool:
    return one.before is other.before and (one.opening, one.token) == (other.opening, other.token)


def _route(start: Trail, end: Trail) -> tuple[int, Sequence[int]]:
    """How many tokens the two have in common, and which follow those on the way to the end."""
    onward = []
    while start is not end:
        if start.length >= end.length:
            assert start.before
            start = start.before
        else:
            assert end.before
            onward.append(end.token)
            end = end.before
    return end.length, onward[::-1]
