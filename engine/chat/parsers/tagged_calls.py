"""Calls whose arguments are between tags. A string streams for as long as it holds none of the dialect's own tags.

From any other tag on, the text is held until the reply ends, and `boundaries.py` then says where each value stops.
"""

import functools
from collections.abc import Callable, Mapping

import regex

from engine.chat.dialects import END, GAP, TaggedArguments
from engine.chat.parsers.arguments import as_json, escaped, quoted
from engine.chat.parsers.boundaries import Boundaries, GuessError, Known
from engine.chat.parsers.held_call import HeldCall
from engine.chat.parsers.loose_json import is_well_formed
from engine.chat.parsers.reply_parts import Parts, Unread
from engine.chat.tools import UNKNOWN, Tool, shape_of


class TaggedCalls:
    """One reply's. A state is a method, which takes what it can and returns False to wait for more."""

    def __init__(self, unread: Unread, parts: Parts, tools: Mapping[str, Tool], tags: TaggedArguments) -> None:
        self._unread = unread
        self._parts = parts
        self._tools = tools
        self._tags = tags
        self._boundaries: Boundaries | None = None  # Of the rest of the reply, once that is known.
        self._state: Callable[[], bool] | None = None
        self._name = ""
        self._known = Known(UNKNOWN, [], is_loose=False)
        self._earlier = list[str]()  # The call's text before the current value,
        self._value = list[str]()  # and since.
        self._streamed = 0  # Characters of the value that have gone into the arguments.
        self._call = HeldCall(parts, "")

    def start(self, name: str, markup: str) -> None:
        self._name = name
        self._earlier = [markup]
        self._value = []
        self._call = HeldCall(self._parts, name)
        self._state = self._head

    def read(self) -> bool:
        """Whether the call is over."""
        while self._state and self._state():
            pass
        if self._state and self._unread.ending:
            self._abandon()
        return self._state is None

    def _head(self) -> bool:
        """The pattern of a call's start has seen that one of these is next, or else the next call."""
        tags = self._tags
        match = self._unread.take(f"{GAP}(?:{tags.header}|(?:{tags.closer}{GAP})?(?:{tags.end}))")
        match = match or self._unread.take(GAP + tags.key_alone)
        if match and match.partial:
            return False
        key = match["key"] if match else None
        if not match or key is None:
            self._close()
            return True
        is_loose = match[0] != tags.spelt(key)
        self._known = Known(shape_of(self._tools, self._name), [], is_loose)
        self._earlier.append(match[0])
        self._start_value(key)
        return True

    def _in_value(self) -> bool:
        tags = self._tags
        text, match = self._unread.take_before(tags.any_tag)
        self._add(text)
        if match:
            self._state = self._at_tag
        return bool(match)

    def _at_tag(self) -> bool:
        tags = self._tags
        ending = f"(?:{tags.end})(?=(?:{GAP}(?:{tags.end}))?{GAP}(?:{END}|{tags.start}))"
        match = self._unread.peek(f"{tags.closer}{GAP}(?:{tags.header}|{ending})")
        if match and match.partial:
            whole = self._unread.ending and self._unread.take(f"{tags.closer}{GAP}(?:{tags.end})")
            if whole and not whole.partial:  # The reply was cut just after the call.
                self._end_value("".join(self._value))
                self._close()
            return False
        value = "".join(self._value)
        key = match.groupdict().get("key") if match else None
        if not match or not self._is_certain(value, match, key):
            self._state = self._holding
            return True
        self._unread.text = self._unread.text[match.end() :]
        self._end_value(value)
        self._earlier += value, match[0]
        if key is None:
            self._close()
        else:
            self._start_value(key)
        return True

    def _is_certain(self, value: str, match: regex.Match[str], key: str | None) -> bool:
        if not self._is_string and '"' in value and not is_well_formed(value):
            return False  # The tag may be within one of its strings.
        return key is None or (self._known.expects(key) and self._known.is_spelt(match[0], key, self._tags))

    def _holding(self) -> bool:
        self._value.append(self._unread.take_all())
        if not self._unread.ending:
            return False
        text = "".join(self._value)
        self._boundaries = self._boundaries or Boundaries(text, self._tags, functools.cache(self._is_ever_json))
        try:
            reading = self._boundaries.read(len(text), self._known)
        except GuessError:
            self._give_as_text(text)
            return True
        for place, (key, value) in enumerate(reading.values):
            if place:
                self._start_value(key)
            self._value = [value]
            if reading.rest is not None or place + 1 < len(reading.values):
                self._end_value(value)
        if reading.rest is None:
            self._abandon()
        else:
            self._unread.text = reading.rest
            self._close()
        return True

    def _is_ever_json(self, key: str) -> bool:
        return any("string" not in tool.shape.member(key).types for tool in self._tools.values())

    @property
    def _is_string(self) -> bool:
        return self._known.value.types == {"string"}

    def _start_value(self, key: str) -> None:
        comma = ", " if self._known.keys else ""
        self._known.keys.append(key.strip())
        self._value = []
        self._streamed = 0
        self._state = self._in_value
        self._call.write(f"{comma}{quoted(key.strip())}: " + '"' * self._is_string)

    def _add(self, text: str) -> None:
        self._value.append(text)
        if self._is_string:
            self._streamed += len(text)
            self._call.write(escaped(text))

    def _end_value(self, value: str) -> None:
        if self._is_string:
            self._call.write(escaped(value[self._streamed :]) + '"')
        else:
            self._call.write(as_json(value, self._known.value, self._tags.python_constants))

    def _close(self) -> None:
        self._call.close()
        self._state = None

    def _abandon(self) -> None:
        """The reply ended within the call, whose arguments go as far as they came and are left unclosed."""
        rest = "".join(self._value)[self._streamed :]
        self._call.send()
        self._call.write(escaped(rest) if self._is_string else rest.partition("<")[0].rstrip("}"))
        self._unread.take_all()
        self._state = None

    def _give_as_text(self, text: str) -> None:
        """What has been streamed cannot be taken back. It is never closed, so no client can take it for a call."""
        self._parts.add("text", "".join(self._earlier) + text.removesuffix(END))
        self._state = None
