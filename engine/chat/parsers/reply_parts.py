"""The two sides of a parser: the text that it has not yet read, and the parts that it has made of the rest."""

import functools
from typing import Literal, NamedTuple

import regex

from engine.chat.dialects import END

Kind = Literal["reasoning", "text", "call", "arguments"]
Ending = Literal["whole", "cut"]  # A reply is whole if the model chose to stop.

compiled = functools.cache(regex.compile)


class ReplyPart(NamedTuple):
    """A `call` holds a tool's name. The `arguments` that follow it join to a JSON object."""

    kind: Kind
    text: str


class Unread:
    def __init__(self) -> None:
        self.text = ""
        self.ending: Ending | None = None
        self.among_calls = False  # There, half a tag is markup even if the reply is cut.

    def add(self, text: str, ending: Ending | None) -> None:
        self.text += text + (END if ending == "whole" else "")
        self.ending = ending

    def peek(self, pattern: str) -> regex.Match[str] | None:
        """A partial match means that it is too soon to say."""
        return compiled(pattern).match(self.text, partial=self._is_unfinished)

    def take(self, pattern: str) -> regex.Match[str] | None:
        """Takes the pattern if it is next. A partial match takes nothing."""
        match = self.peek(pattern)
        if match and not match.partial:
            self.text = self.text[match.end() :]
        return match

    def take_before(self, pattern: str) -> tuple[str, regex.Match[str] | None]:
        """Takes the text before the pattern, or else all that cannot be the start of a match."""
        match = compiled(pattern).search(self.text, partial=self._is_unfinished)
        start = match.start() if match else len(self.text)
        before = self.text[:start]
        self.text = self.text[start:]
        return before.removesuffix(END), match if match and not match.partial else None

    def take_through(self, pattern: str) -> tuple[str, regex.Match[str] | None]:
        before, match = self.take_before(pattern)
        if match:
            self.text = self.text[len(match[0]) :]
        return before, match

    def take_letter(self) -> str:
        letter = self.text[:1]
        self.text = self.text[1:]
        return letter

    def take_all(self) -> str:
        text = self.text
        self.text = ""
        return text

    @property
    def _is_unfinished(self) -> bool:
        return self.ending is None or (self.ending == "cut" and self.among_calls)


class Parts:
    def __init__(self, most_calls: int | None) -> None:
        self._most_calls = most_calls
        self._new = list[ReplyPart]()
        self.calls = 0
        self.in_call = False

    @property
    def satisfied(self) -> bool:
        """There are as many whole calls as are wanted."""
        return self.calls == self._most_calls and not self.in_call

    def add(self, kind: Kind, text: str) -> None:
        if text:
            self._new.append(ReplyPart(kind, text))

    def open_call(self, name: str) -> None:
        self.calls += 1
        self.in_call = True
        self.add("call", name)

    def close_call(self) -> None:
        self.in_call = False

    def take_new(self) -> list[ReplyPart]:
        new = self._new
        self._new = []
        return new
