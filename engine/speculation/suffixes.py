"""The longest earlier occurrence of a text's suffix, in amortised constant time per token.

This is a suffix automaton. A state stands for the substrings that end at the same places in the text.
`length` is that of its longest, `link` leads to the state of their next shorter suffixes, and `next`
holds the tokens that have followed them.
"""

from typing import NamedTuple


class Match(NamedTuple):
    """A suffix that occurs in the text. It stays valid as the text grows."""

    state: int = 0
    length: int = 0


class Continuation(NamedTuple):
    token: int
    length: int  # Of the suffix that it followed.
    unanimous: bool  # No other token has followed that suffix.


class SuffixIndex:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._length, self._link = [0], [-1]
        self._next: list[dict[int, int]] = [{}]  # The most recently confirmed token is each one's last.
        self._whole = 0  # The state of the whole text.
        self.size = 0
        self.match = Match()  # Of the text's own end.

    def add(self, token: int) -> None:
        followers = self._next[self._followed(self.match).state]
        if token in followers:
            followers[token] = followers.pop(token)
        self._extend(token)
        self.match = self.advance(self.match, token)
        self.size += 1

    def advance(self, match: Match, token: int) -> Match:
        """The match once `token` follows, whether or not it is added to the text."""
        state, length = self._settled(match)
        while state and token not in self._next[state]:
            state = self._link[state]
            length = self._length[state]
        if token not in self._next[state]:
            return Match()
        return Match(self._next[state][token], min(length + 1, self._longest))

    def continuation(self, match: Match) -> Continuation | None:
        """What most recently followed the longest suffix that anything has followed."""
        state, length = self._followed(match)
        if not length:
            return None
        followers = self._next[state]
        return Continuation(next(reversed(followers)), length, len(followers) == 1)

    def _settled(self, match: Match) -> Match:
        """Finds the match's state again: it may have been split, or the match cut to the longest allowed."""
        state, length = match
        while state and self._length[self._link[state]] >= length:
            state = self._link[state]
        return Match(state, length)

    def _followed(self, match: Match) -> Match:
        state, length = self._settled(match)
        while state and not self._next[state]:
            state = self._link[state]
            length = self._length[state]
        return Match(state, length)

    def _extend(self, token: int) -> None:
        state, self._whole = self._whole, self._new_state(self._length[self._whole] + 1, 0, {})
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = self._whole
            state = self._link[state]
        if state < 0:
            return
        seen = self._next[state][token]
        if self._length[seen] == self._length[state] + 1:
            self._link[self._whole] = seen
            return
        # Only the shorter substrings of `seen` end here too, so they get a state of their own.
        shorter = self._new_state(self._length[state] + 1, self._link[seen], dict(self._next[seen]))
        self._link[seen] = self._link[self._whole] = shorter
        while state >= 0 and self._next[state][token] == seen:
            self._next[state][token] = shorter
            state = self._link[state]

    def _new_state(self, length: int, link: int, followers: dict[int, int]) -> int:
        self._length.append(length)
        self._link.append(link)
        self._next.append(followers)
        return len(self._next) - 1
