"""Splits a reply into reasoning, text and tool calls as it is written. The result does not depend on how it is cut."""

from collections.abc import Callable, Mapping
from typing import Literal

import regex

from engine.chat.dialects import END, GAP, THINK, Dialect
from engine.chat.parsers.element_calls import ElementCalls
from engine.chat.parsers.json_calls import JsonCalls
from engine.chat.parsers.reply_parts import Ending, Parts, ReplyPart, Unread
from engine.chat.parsers.tagged_calls import TaggedCalls
from engine.chat.tools import Tool

Thinking = Literal["open", "possible", "closed", "never"]  # As the prompt leaves it; or `never`, for this model.


class ReplyParser:
    """A state is a method. It takes what it can from the unread text, and returns False to wait for more."""

    def __init__(
        self, thinking: Thinking, dialect: Dialect | None, tools: Mapping[str, Tool], most_calls: int | None = None
    ) -> None:
        self._dialect = dialect if tools else None
        self._marks = dialect.marks if dialect else THINK
        self._tools = tools
        self._unread = Unread()
        self._parts = Parts(most_calls)
        self._thoughts = list[str]()  # The reasoning that has been sent.
        self._held = list[str]()  # Reasoning that may or may not turn out to be calls.
        self._said = list[str]()  # The text since the last call.
        self._tagged: TaggedCalls | ElementCalls | None = None
        self._reader: TaggedCalls | ElementCalls | JsonCalls | None = None  # Of the current call.
        self.reasoning = thinking == "open"
        starts = {"open": self._opening, "possible": self._opening, "closed": self._newlines, "never": self._leading}
        self._state: Callable[[], bool] = starts[thinking]

    @property
    def calls(self) -> int:
        return self._parts.calls

    @property
    def in_call(self) -> bool:
        """The last call that has been sent is not whole."""
        return self._parts.in_call

    @property
    def satisfied(self) -> bool:
        return self._parts.satisfied

    def add(self, text: str, ending: Ending | None = None) -> list[ReplyPart]:
        """Only a reply that ends whole has a call closed on its behalf."""
        self._unread.add(text, ending)
        while not self.satisfied and self._state():
            pass
        return self._parts.take_new()

    # Reasoning.

    def _opening(self) -> bool:
        """The model may open its reasoning itself, even where the prompt has. The closer alone says there is none."""
        match = self._unread.take(f"{GAP}(?:(?P<opens>{self._marks.opener})|{self._marks.closer})")
        if match and match.partial:
            return False
        if match:
            self.reasoning = match["opens"] is not None
        self._state = self._newlines if match or self.reasoning else self._leading
        return True

    def _newlines(self) -> bool:
        self._unread.text = self._unread.text.lstrip("\n")
        if self._unread.text:
            self._state = self._reasoning if self.reasoning else self._leading
        return bool(self._unread.text)

    def _reasoning(self) -> bool:
        call = f"|{self._dialect.first_call}" if self._dialect else ""
        text, match = self._unread.take_through(f"{GAP}(?:(?P<closed>{self._marks.closer}){call})")
        self._parts.add("reasoning", text)
        self._thoughts.append(text)
        if match and match["closed"]:
            self._close_reasoning()
        elif match:
            self._unread.text = match[0] + self._unread.text
            self._state = self._considering
        elif self._unread.ending == "whole":  # It never closed its reasoning, so that was its answer.
            self._parts.add("text", "".join(self._thoughts))
        return bool(match)

    def _considering(self) -> bool:
        """After the start of a call in the reasoning. It is made only if the reasoning is never closed."""
        text, match = self._unread.take_through(GAP + self._marks.closer)
        self._held.append(text)
        if not match and not self._unread.ending:
            return False
        held = "".join(self._held)
        self._held = []
        if match or self._unread.ending == "cut":
            self._parts.add("reasoning", held)
            self._close_reasoning()
        else:
            self.reasoning = False
            self._unread.text = held + END
            self._state = self._text
        return True

    def _close_reasoning(self) -> None:
        self.reasoning = False
        self._state = self._newlines

    # Text.

    def _leading(self) -> bool:
        call = self._dialect and self._dialect.leading_call
        match = self._unread.take(GAP + call) if call else None
        if match and match.partial:
            return False
        self._state = self._text
        if match:
            self._call(match)
        return True

    def _text(self) -> bool:
        dialect = self._dialect
        if not dialect:  # With no tools, nothing can follow the text.
            self._parts.add("text", self._unread.take_all().removesuffix(END))
            return False
        self._unread.among_calls = self.calls > 0
        ending = f"{dialect.next_call}|{END}" if self.calls else dialect.first_call
        text, match = self._unread.take_through(f"{GAP}(?:{ending})")
        self._say(text)
        if match:
            self._call(match)
        return bool(match)

    def _say(self, text: str) -> None:
        self._parts.add("text", text)
        self._said.append(text)

    def _is_quoted(self, is_json: bool) -> bool:
        """Whether a call with no markup of its own is an example: JSON after prose, or any within a code fence."""
        said = "".join(self._said)
        self._said = [said]
        return bool(said.strip()) if is_json else said.count("```") % 2 == 1

    # Calls.

    def _call(self, match: regex.Match[str]) -> None:
        groups = match.groupdict()
        name = groups.get("name")
        unmarked = groups.get("unmarked") is not None
        if unmarked and self._is_quoted(is_json=groups.get("json") is not None):
            return self._say(match[0] or self._unread.take_letter())
        if groups.get("json") is not None:
            self._reader = JsonCalls(self._unread, self._parts, self._tools, match[0], unmarked)
        elif name and unmarked and name not in self._tools:
            return self._say(match[0])
        elif name:
            self._tagged = self._tagged or self._reader_of_tags()
            self._tagged.start(name, match[0])
            self._reader = self._tagged
        else:
            return
        self._said = []
        self._unread.among_calls = True
        self._state = self._in_call

    def _reader_of_tags(self) -> TaggedCalls | ElementCalls:
        assert self._dialect
        if self._dialect.arguments:
            return TaggedCalls(self._unread, self._parts, self._tools, self._dialect.arguments)
        return ElementCalls(self._unread, self._parts, self._tools)

    def _in_call(self) -> bool:
        assert self._reader
        is_over = self._reader.read()
        if is_over:
            self._state = self._text
        return is_over
