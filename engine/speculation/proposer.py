"""One sequence's drafts: its n-gram matches and a model's guesses, merged into one chain.

Both are scored against every committed token, sent or not, so their chances stay calibrated even
while the controller is sending nothing.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from engine.speculation.odds import Odds
from engine.speculation.policy import Policy
from engine.speculation.suffixes import Continuation, Match, SuffixIndex

Source = Literal["ngram", "mtp", "draft"]
Conflicts = collections.Counter[
    tuple[int, str]
]  # By the match's length, rounded down to a power of two, and who was right.

CONTRADICTING = 0.7  # What is left, at first, of a model's chance when a match says otherwise.


class Guess(NamedTuple):
    """A token in the line that a model has followed past the committed ones."""

    token: int
    confidence: float | None  # None if the model was given the token.
    chained: bool = False  # An MTP head guessed it from its own state, and not from the trunk's.


class Draft(NamedTuple):
    token: int
    chance: float  # Of being right if all before it are.
    source: Source
    depth: int  # How far past the committed tokens it was when proposed, from 1.
    match: Match  # The n-gram match that ends with it.
    informed: bool  # A model has had its say at this position.


class Proposer:
    def __init__(self, policy: Policy, conflicts: Conflicts) -> None:
        self._policy, self._conflicts = policy, conflicts
        self._index = SuffixIndex(policy.ngram_size)
        self._odds = Odds()
        self._model: Source = "mtp" if policy.uses_mtp else "draft"
        self.line: collections.deque[Guess] = collections.deque()

    @property
    def model_chance(self) -> float:
        """That the model's next guess, not yet made, will be right."""
        return self._odds.chance("model", 0.5)

    def outguesses_model(self, after: Draft) -> bool:
        """Whether a match is likelier than a model to be right about the token that follows this draft."""
        found = self._index.continuation(after.match)
        return bool(
            found and found.length >= self._policy.ngram_min_match and self._ngram_chance(found) > self.model_chance
        )

    def read(self, tokens: Sequence[int], end: int) -> None:
        """Catches up with the prompt, as far as `end`."""
        if self._policy.uses_ngrams:
            for token in tokens[self._index.size : end]:
                self._index.add(token)

    def commit(self, token: int) -> None:
        found = None
        if self._policy.uses_ngrams:
            if found := self._index.continuation(self._index.match):
                self._odds.record(_ngram_kind(found), found.token == token)
            self._index.add(token)
        if self.line:
            guess = self.line.popleft()
            if guess.confidence is not None:
                self._odds.record(_model_kind(guess.confidence, guess.chained), guess.token == token)
                if not guess.chained:
                    self._odds.record("model", guess.token == token)
                if found and found.token != guess.token and not guess.chained:
                    self._odds.record("contradicting", guess.token == token)
                    right = {found.token: "ngram", guess.token: self._model}.get(token, "neither")
                    self._conflicts[1 << (found.length.bit_length() - 1), right] += 1
            if guess.token != token:
                self.line.clear()

    def hear(self, tokens: Iterable[int], confidences: Iterable[float]) -> None:
        """Takes an MTP chain that starts right after the committed tokens."""
        pairs = enumerate(zip(tokens, confidences, strict=True))
        self.line = collections.deque(Guess(token, confidence, depth > 0) for depth, (token, confidence) in pairs)

    def shared(self, drafts: Iterable[Draft]) -> int:
        """How many of these drafts, which follow the committed tokens, the model's line agrees with."""
        count = 0
        for guess, draft in zip(self.line, drafts, strict=False):
            if guess.token != draft.token:
                break
            count += 1
        return count

    def propose(self, ahead: Sequence[Draft]) -> Iterator[Draft]:
        """The chain that continues the drafts in flight, for as long as anything has a guess."""
        match, depth = ahead[-1].match if ahead else self._index.match, len(ahead)
        on_line = self.shared(ahead) == depth
        while True:
            guess = self.line[depth] if on_line and depth < len(self.line) else None
            if (choice := self._choose(self._index.continuation(match), guess)) is None:
                return
            token, chance, source = choice
            match, depth = self._index.advance(match, token), depth + 1
            yield Draft(token, chance, source, depth, match, informed=guess is not None)
            on_line = guess is not None and guess.token == token

    def _ngram_chance(self, found: Continuation) -> float:
        return self._odds.chance(_ngram_kind(found), _ngram_prior(found))

    def _choose(self, found: Continuation | None, guess: Guess | None) -> tuple[int, float, Source] | None:
        options: list[tuple[int, float, Source]] = []
        if guess and guess.confidence is not None:
            kind = _model_kind(guess.confidence, guess.chained)
            options.append((guess.token, self._odds.chance(kind, min(guess.confidence, 0.97)), self._model))
        if found and found.length >= self._policy.ngram_min_match:
            options.append((found.token, self._ngram_chance(found), "ngram"))
        if len(options) < 2:
            return options[0] if options else None
        (guessed, model, _), (matched, ngram, _) = options
        if guessed == matched:
            # The two often err alike, so the weaker counts for half of an independent witness.
            return guessed, 1 - (1 - max(model, ngram)) * (1 - min(model, ngram) / 2), self._model
        # At most one is right, and the likelier goes.
        # A model is surest of the usual word just where a match knows better, so it must earn the right to overrule.
        model = min(model, self._odds.chance("contradicting", CONTRADICTING * model))
        token, chance, source = (matched, ngram, options[1][2]) if ngram > model else (guessed, model, self._model)
        return token, (chance - model * ngram) / (1 - model * ngram), source


def _ngram_kind(found: Continuation) -> tuple[int, bool]:
    return found.length if found.length < 4 else found.length.bit_length() + 1, found.unanimous


def _ngram_prior(found: Continuation) -> float:
    return found.length / (found.length + 2.0) if found.unanimous else found.length / (2 * found.length + 4.0)


def _model_kind(confidence: float, chained: bool) -> tuple[str, int, bool]:
    return "model", int(confidence * 4.999), chained
