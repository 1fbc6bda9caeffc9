"""Masks that need no grammar: the least length of a reply, and a list of the tokens that it may have."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from engine.scheduler.guide import Allowed, Guide
from models.limits import mask_words


class Masks:
    """Makes masks for one vocabulary."""

    def __init__(self, size: int, stops: Collection[int]) -> None:
        self._bytes = 4 * mask_words(size)
        self.stops = stops
        self.no_stop = self.all_but(stops)

    def only(self, tokens: Iterable[int]) -> bytes:
        mask = bytearray(self._bytes)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def all_but(self, tokens: Iterable[int]) -> bytes:
        mask = bytearray(b"\xff" * self._bytes)
        for token in tokens:
            if token // 8 < self._bytes:  # A checkpoint may name an end token that its model does not have.
                mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)


class Counted(NamedTuple):
    length: int  # Of the reply so far.
    inner: Allowed


class NarrowingGuide:
    """Lays one mask over a reply's first tokens and another over the rest, within what another guide allows."""

    def __init__(self, inner: Guide | None, early_tokens: int, early: bytes, late: bytes) -> None:
        self._inner = inner
        self._early_tokens = early_tokens
        self._early = early
        self._late = late

    def start(self) -> Allowed | None:
        return self._narrowed(0, self._inner.start() if self._inner else Allowed(None))

    def after(self, before: Allowed, token: int) -> Allowed | None:
        length, inner = before.state
        return self._narrowed(length + 1, self._inner.after(inner, token) if self._inner else inner)

    def _narrowed(self, length: int, inner: Allowed | None) -> Allowed | None:
        if inner is None:
            return None
        state = Counted(length, inner)
        # A grammar that is complete has nothing to add, so its reply ends even if it is short.
        for own in (self._early, self._late) if length < self._early_tokens else (self._late,):
            mask = both(own, inner.mask)
            if mask is not None:
                return inner._replace(state=state, mask=mask)
        return Allowed(state, fault="it allows none of allowed_token_ids")


def both(first: bytes, second: bytes) -> bytes | None:
    """The tokens that two masks allow, or None if there are none."""
    if not first or not second:
        return first or second
    common = int.from_bytes(first, "little") & int.from_bytes(second, "little")
    return common.to_bytes(len(first), "little") if common else None
