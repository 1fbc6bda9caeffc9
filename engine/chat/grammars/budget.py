"""Ends a reply's reasoning once it has had so many tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.chat.dialects import Marks
from engine.chat.grammars.masks import Masks, both
from engine.scheduler.guide import Allowed, Guide


class Spent(NamedTuple):
    inner: Allowed
    tokens: int | None  # Of reasoning. None once that is over, or can no longer begin.
    is_open: bool
    tail: bytes = b""  # Enough of the text to find a tag in.


class BudgetGuide:
    """It spells out the `closing` tokens, unless another guide forbids them: the model may be within a call."""

    def __init__(
        self,
        inner: Guide | None,
        budget: int,
        is_open: bool,
        marks: Marks,
        closing: Sequence[int],
        masks: Masks,
        spell: Callable[[int], bytes],
    ) -> None:
        self._inner = inner
        self._budget = budget
        self._is_open = is_open
        self._opener = marks.opener.encode()
        self._closer = marks.closer.encode()
        self._closing = closing
        self._masks = masks
        self._spell = spell

    def start(self) -> Allowed | None:
        inner = self._inner.start() if self._inner else Allowed(None)
        return inner and self._allowed(Spent(inner, 0, self._is_open))

    def after(self, before: Allowed, token: int) -> Allowed | None:
        spent: Spent = before.state
        if spent.tokens is None and not self._inner:
            return before
        inner = self._inner.after(spent.inner, token) if self._inner else spent.inner
        return inner and self._allowed(self._advanced(spent._replace(inner=inner), token))

    def _advanced(self, spent: Spent, token: int) -> Spent:
        if spent.tokens is None:
            return spent
        text = spent.tail + self._spell(token)
        if self._closer in text:
            return spent._replace(tokens=None)
        if spent.is_open:
            return spent._replace(tokens=spent.tokens + 1, tail=text[-len(self._closer) :])
        text = text.lstrip()
        if text.startswith(self._opener):
            return spent._replace(is_open=True, tail=b"")
        return spent._replace(tail=text) if self._opener.startswith(text) else spent._replace(tokens=None)

    def _allowed(self, spent: Spent) -> Allowed:
        allowed = spent.inner._replace(state=spent)
        if spent.tokens is None or not spent.is_open or spent.tokens < self._budget:
            return allowed
        token = self._closing[(spent.tokens - self._budget) % len(self._closing)]
        mask = both(self._masks.only([token]), allowed.mask)
        if mask is None:
            return allowed._replace(state=spent._replace(tokens=None))
        return allowed._replace(mask=mask, forced=token)
