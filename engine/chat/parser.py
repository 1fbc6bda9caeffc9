"""Splits a reply into reasoning, text and tool calls as it is written. The result does not depend on how it is cut."""

import functools
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import regex

from engine.chat.arguments import BareValue, calls_in
from engine.chat.dialects import END, GAP, JSON_HEAD, JSON_TAIL, THINK, THOUGHT, Dialect, TaggedArguments
from engine.chat.mending import JsonMender, quoted
from engine.chat.tools import UNKNOWN, Tool, shape_of

Kind = Literal["reasoning", "text", "call", "arguments"]
Thinking = Literal["open", "possible", "closed", "never"]  # As the prompt leaves it; or `never`, for this model.

_compile = functools.cache(regex.compile)


class ReplyPart(NamedTuple):
    """A `call` holds a tool's name. The `arguments` that follow it join to a JSON object."""

    kind: Kind
    text: str


class ReplyParser:
    """A state is a method. It takes what it can from the pending text, and returns False to wait for more."""

    def __init__(
        self, thinking: Thinking, dialect: Dialect | None, tools: Mapping[str, Tool], most_calls: int | None = None
    ) -> None:
        self._dialect = dialect if tools else None
        self._tools = tools
        self._most_calls = most_calls
        self._pending = ""
        self._end: Literal["whole", "cut"] | None = None
        self._parts = list[ReplyPart]()
        self._thoughts = list[str]()  # The reasoning that has been sent.
        self._held = list[str]()  # Text that may or may not turn out to be calls.
        self._held_json = list[str]()  # The same, mended.
        self._unmarked = False
        self._arguments = UNKNOWN  # The shape of those of the current call.
        self._value = BareValue(UNKNOWN)
        self._mender = JsonMender(UNKNOWN, enclosed=False)
        self.calls = 0
        self.in_call = False
        self.reasoning = thinking == "open"
        starts = {"open": self._opening, "possible": self._opening, "closed": self._newlines, "never": self._leading}
        self._state: Callable[[], bool] = starts[thinking]

    @property
    def satisfied(self) -> bool:
        """It has as many whole calls as are wanted."""
        return self.calls == self._most_calls and not self.in_call

    def add(self, text: str, end: Literal["whole", "cut"] | None = None) -> list[ReplyPart]:
        """At the `end`, a reply is whole if the model chose to stop. Only then is a call closed on its behalf."""
        self._pending += text
        if end == "whole":
            self._pending += END
        self._end = end
        self._parts = []
        while not self.satisfied and self._state():
            pass
        if end and self._state == self._in_value:
            self._emit("arguments", self._value.abandon())
        return self._parts

    # Reasoning.

    def _opening(self) -> bool:
        """The model may open its reasoning itself, even where the prompt has."""
        match = self._take(GAP + THINK)
        if match and match.partial:
            return False
        self.reasoning |= bool(match)
        self._state = self._newlines if self.reasoning else self._leading
        return True

    def _newlines(self) -> bool:
        self._pending = self._pending.lstrip("\n")
        if self._pending:
            self._state = self._reasoning if self.reasoning else self._leading
        return bool(self._pending)

    def _reasoning(self) -> bool:
        call = f"|{self._dialect.first_call}" if self._dialect else ""
        text, match = self._until(f"{GAP}(?:(?P<closed>{THOUGHT}){call})")
        self._emit("reasoning", text)
        self._thoughts.append(text)
        if match and match["closed"]:
            self._close_reasoning()
        elif match:
            self._pending = match[0] + self._pending
            self._state = self._considering
        elif self._end == "whole":  # It never closed its reasoning, so that was its answer.
            self._emit("text", "".join(self._thoughts))
        return bool(match)

    def _considering(self) -> bool:
        """After the start of a call in the reasoning. It is made only if the reasoning is never closed."""
        text, match = self._until(GAP + THOUGHT)
        self._held.append(text)
        if not match and not self._end:
            return False
        held = self._release()
        if match or self._end == "cut":
            self._emit("reasoning", held)
            self._close_reasoning()
        else:
            self.reasoning = False
            self._pending = held + END
            self._state = self._text
        return True

    def _close_reasoning(self) -> None:
        self.reasoning = False
        self._state = self._newlines

    # Text.

    def _leading(self) -> bool:
        match = self._take(GAP + self._dialect.leading_call) if self._dialect and self._dialect.leading_call else None
        if match and match.partial:
            return False
        self._state = self._text
        if match:
            self._call(match)
        return True

    def _text(self) -> bool:
        dialect = self._dialect
        if not dialect:  # With no tools, nothing can follow the text.
            self._emit("text", self._pending.removesuffix(END))
            self._pending = ""
            return False
        ending = f"{dialect.next_call}|{END}" if self.calls else dialect.first_call
        text, match = self._until(f"{GAP}(?:{ending})")
        self._emit("text", text)
        if match:
            self._call(match)
        return bool(match)

    def _call(self, match: regex.Match[str]) -> None:
        groups = match.groupdict()
        if groups.get("json") is not None:
            self._held = [match[0]]
            self._unmarked = groups.get("unmarked") is not None
            self._state = self._json_head
        elif name := groups.get("name"):
            self._start_call(name)
            self._emit("arguments", "{")
            self._next_argument(match, "")

    def _start_call(self, name: str) -> None:
        self.calls += 1
        self.in_call = True
        self._arguments = shape_of(self._tools, name)
        self._emit("call", name)

    # Arguments between tags.

    @property
    def _tagged(self) -> TaggedArguments:
        assert self._dialect and self._dialect.arguments
        return self._dialect.arguments

    def _next_argument(self, match: regex.Match[str], comma: str) -> None:
        if match["key"] is None:
            self.in_call = False
            self._state = self._text
            self._emit("arguments", "}")
            return
        key = match["key"].strip()
        self._value = BareValue(self._arguments.member(key))
        self._state = self._before_value
        self._emit("arguments", f"{comma}{quoted(key)}: ")

    def _before_value(self) -> bool:
        match = self._take(self._tagged.value_start)
        if match and match.partial:
            return False
        self._state = self._in_value
        return True

    def _in_value(self) -> bool:
        text, match = self._until(self._tagged.value_end)
        self._emit("arguments", self._value.add(text))
        if match and match.groupdict().get("doubtful") and self._arguments.member(match["key"]) is UNKNOWN:
            self._emit("arguments", self._value.add(match[0]))
        elif match:
            self._emit("arguments", self._value.close())
            self._next_argument(match, ", ")
        return bool(match)

    # Calls in JSON.

    def _json_head(self) -> bool:
        match = self._take(JSON_HEAD)
        if match and match.partial:
            return False
        if match and (match["name"] in self._tools or not self._unmarked):
            self._held = []
            self._start_call(match["name"])
            self._mender = JsonMender(self._arguments, enclosed=False)
            self._state = self._json_arguments
            return True
        if match:
            self._pending = match[0] + self._pending
        self._mender = JsonMender(UNKNOWN, enclosed=False)
        self._held_json = []
        self._state = self._odd_json
        return True

    def _json_arguments(self) -> bool:
        self._emit("arguments", self._mend())
        if self._mender.done:
            self.in_call = False
            self._state = self._json_tail
        return self._mender.done

    def _odd_json(self) -> bool:
        """It is held until it is whole. Then it is calls, or else text, just as it was written."""
        self._held.append(self._pending)
        self._held_json.append(self._mend())
        if not self._mender.done and self._is_unfinished:
            return False
        written = self._release().removesuffix(self._pending).removesuffix(END)
        calls = calls_in("".join(self._held_json), self._tools, self._unmarked) if self._mender.done else []
        if not calls:
            self._emit("text", written)
        for name, arguments in calls:
            if not self.satisfied:
                self._start_call(name)
                self._emit("arguments", arguments)
                self.in_call = False
        self._state = self._json_tail if calls else self._text
        return True

    def _json_tail(self) -> bool:
        match = self._take(JSON_TAIL)
        if not match:
            self._state = self._text
        return not (match and match.partial)

    def _mend(self) -> str:
        mended = self._mender.add(self._pending)
        self._pending = self._mender.unread if self._mender.done else ""
        return mended

    # Reading the pending text.

    @property
    def _is_unfinished(self) -> bool:
        """The pending text may be a beginning. Among calls, half a tag is markup even if the reply is cut there."""
        return self._end is None or (self._end == "cut" and self.calls > 0)

    def _take(self, pattern: str) -> regex.Match[str] | None:
        """Takes the pattern if it is next. A partial match takes nothing: it is too soon to say."""
        match = _compile(pattern).match(self._pending, partial=self._is_unfinished)
        if match and not match.partial:
            self._pending = self._pending[match.end() :]
        return match

    def _until(self, pattern: str) -> tuple[str, regex.Match[str] | None]:
        """Takes the text before the pattern and the match; or else all that cannot be the start of one."""
        pending = self._pending
        compiled = _compile(pattern)
        match = compiled.search(pending, partial=self._is_unfinished)
        start = match.start() if match else len(pending)
        whole = match if match and not match.partial else None
        self._pending = pending[whole.end() if whole else start :]
        return pending[:start].removesuffix(END), whole

    def _release(self) -> str:
        held = "".join(self._held)
        self._held = []
        return held

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(ReplyPart(kind, text))
