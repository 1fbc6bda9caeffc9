"""Holds every node of a reply's tree to a grammar, with llguidance. Reasoning, and text before a call, are free."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import llguidance
import numpy as np

from engine.chat.schemas import SchemaError, explain
from engine.scheduler.guide import Allowed
from engine.text.tokenizer import Tokenizer
from models.limits import mask_words

# Sets of tokens that a mask can take whole. The last is for bare string arguments, which only a tag can end.
SLICES = [r'[^<"\\\x00-\x1F\x7F]{1,10}', r'[^<"\\\x00-\x1F\x7F]+', "[^<]+"]
LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # A verbose error quotes the reply.


class GrammarVocabulary:
    """A tokenizer as llguidance wants it. `spell` gives a token's text, which is empty for a control token."""

    def __init__(self, tokenizer: Tokenizer, size: int, stops: Collection[int], spell: Callable[[int], bytes]) -> None:
        if not stops:
            raise SchemaError("the model has no end token, with which to end a grammar")
        self._tokenizer = tokenizer
        self.spell = spell
        self.stops = stops
        self.mask_bytes = 4 * mask_words(size)
        self.eos_token_id = min(stops)
        self.bos_token_id = None
        self.tokens = [spell(token) or b"<%d>" % token for token in range(size)]
        self.special_token_ids = [token for token in range(size) if not spell(token)]
        self._by_byte = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), None, sorted(stops), SLICES)
        going_on = np.ones(8 * self.mask_bytes, bool)
        going_on[list(stops)] = False
        self.no_stop = np.packbits(going_on, bitorder="little").tobytes()

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that a grammar forces: the tokenizer's own, unless it adds to it or sees markup in it."""
        tokens = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        if b"".join(map(self.spell, tokens)) == data:
            return tokens
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]


@dataclasses.dataclass(frozen=True)
class Free:
    """A stretch of the reply that no grammar holds. A marker ends it, and leads to another, or into the grammar."""

    may_stop: bool
    exits: Mapping[bytes, "Free | bytes"]  # For the grammar, the text that it has then already read.


class Tail(NamedTuple):
    """A place in a free stretch."""

    free: Free
    text: bytes


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Trail:
    """A place in the grammar: the tokens that lead there."""

    before: "Trail | None" = None
    token: int = 0
    length: int = 0


class GrammarGuide:
    """One matcher serves a whole tree: it is rolled back to where two paths part. A copy would cost far more."""

    def __init__(self, vocabulary: GrammarVocabulary, pristine: llguidance.LLMatcher, free: Free | None) -> None:
        self._vocabulary = vocabulary
        self._pristine = pristine
        self._free = free
        self._matcher = pristine.deep_copy()
        self._origin = Trail()
        self._at = self._origin

    def start(self) -> Allowed:
        return self._enter(self._free or b"")

    def after(self, before: Allowed, token: int) -> Allowed:
        state = before.state
        if token in self._vocabulary.stops:
            return Allowed(state, fault="the reply has ended")
        if isinstance(state, Trail):
            return self._allowed(Trail(state, token, state.length + 1))
        text = state.text + self._vocabulary.spell(token)
        for marker, onward in state.free.exits.items():
            if marker in text:
                return self._enter(onward)
        return before._replace(state=Tail(state.free, text[-max(map(len, state.free.exits)) :]))

    def close(self) -> None:
        """It holds nothing but memory."""

    def _enter(self, onward: Free | bytes) -> Allowed:
        if isinstance(onward, Free):
            return Allowed(Tail(onward, b""), b"" if onward.may_stop else self._vocabulary.no_stop)
        trail = self._origin
        for token in self._vocabulary(onward):
            trail = Trail(trail, token, trail.length + 1)
        return self._allowed(trail)

    def _allowed(self, trail: Trail) -> Allowed:
        back, onward = _route(self._at, trail)
        matcher = self._matcher
        self._at = trail
        if back:
            matcher.rollback(back)
        matcher.consume_tokens(list(onward))
        mask = matcher.compute_bitmask()[: self._vocabulary.mask_bytes]
        forced = matcher.compute_ff_tokens()
        if matcher.is_error():  # It is one for good, and the fault may lie only on a wrong guess's path.
            self._matcher = self._pristine.deep_copy()
            self._at = self._origin
            return Allowed(trail, fault=explain(matcher.get_error()))
        return Allowed(trail, mask, forced[0] if forced else None)


def compile_grammar(vocabulary: GrammarVocabulary, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(vocabulary.compiled, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise SchemaError(explain(matcher.get_error()))
    return matcher


def _route(start: Trail, end: Trail) -> tuple[int, Sequence[int]]:
    """How many tokens to take back, and which to read then."""
    back = 0
    onward = []
    while start is not end:
        if start.length >= end.length:
            assert start.before
            back += 1
            start = start.before
        else:
            assert end.before
            onward.append(end.token)
            end = end.before
    return back, onward[::-1]
