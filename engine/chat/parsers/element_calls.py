"""MiniMax-M3's calls, whose arguments are elements. A string streams up to the first of the dialect's tags in it.

A closing tag ends its value at once if it pairs with none in that value, and if an expected key or the last of the
call's markup follows it. Any other value waits for the reply's end, which shows whether it has just one reading.
"""

from collections.abc import Callable, Mapping

import regex

from engine.chat.dialects import END, GAP, M3_END, M3_INVOKE, M3_KEY, M3_START, PREFIX
from engine.chat.parsers.arguments import escaped, quoted
from engine.chat.parsers.boundaries import GuessError, Known
from engine.chat.parsers.elements import TAG, Pairing, element_json, omitted_nulls
from engine.chat.parsers.held_call import HeldCall
from engine.chat.parsers.reply_parts import Parts, Unread
from engine.chat.tools import UNKNOWN, Tool, shape_of

_HEADER = rf"{GAP}{PREFIX}<{M3_KEY}>"
_ENDS = rf"{GAP}{M3_END}(?:{GAP}{M3_END})?"
_LAST_MARKUP = rf"{_ENDS}{GAP}(?:{END}|{M3_START})|{GAP}{END}"
_AFTER_VALUE = regex.compile(rf"{GAP}(?:{PREFIX}(?!</)|{M3_END}|{END})")
_AFTER_CUT_VALUE = regex.compile(_HEADER)
_AFTER_LOST_CLOSER = regex.compile(f"{_HEADER}|{_LAST_MARKUP}")
_CALL_MARKUP = regex.compile(rf"(?P<start>{M3_INVOKE})|{PREFIX}</[^<>]{{1,256}}>(?P<then_call>(?={GAP}{M3_START}))?")


class ElementCalls:
    """One reply's. A state is a method, which takes what it can and returns False to wait for more."""

    def __init__(self, unread: Unread, parts: Parts, tools: Mapping[str, Tool]) -> None:
        self._unread = unread
        self._parts = parts
        self._tools = tools
        self._state: Callable[[], bool] | None = None
        self._call = HeldCall(parts, "")
        self._known = Known(UNKNOWN, [], is_loose=True)
        self._pairing = Pairing("")
        self._earlier = list[str]()  # The call's text before the current value,
        self._value = list[str]()  # and since.
        self._length = 0  # Of `_value`, in characters.
        self._plain = 0  # So many of them come before its first tag.

    def start(self, name: str, markup: str) -> None:
        self._call = HeldCall(self._parts, name)
        self._known = Known(shape_of(self._tools, name), [], is_loose=True)
        self._earlier = [markup]
        self._state = self._between

    def read(self) -> bool:
        """Whether the call is over."""
        while self._state:
            try:
                if not self._state():
                    break
            except GuessError:
                self._state = self._unreadable
        if self._state and self._unread.ending:  # The arguments go as far as they came, and are left unclosed.
            self._call.send()
            self._unread.take_all()
            self._state = None
        return self._state is None

    def _between(self) -> bool:
        """Before an argument, or the call's end."""
        if over := self._unread.take(f"{GAP}{M3_END}|(?={GAP}(?:{M3_START}|{END}))"):
            if not over.partial:
                self._close()
            return False
        opening = self._unread.take(f"{_HEADER}|{GAP}{PREFIX}(?=[^<])")
        if not opening:
            raise GuessError
        if opening.partial:
            return False
        self._earlier.append(opening[0])
        if opening["key"] is None:
            self._state = self._unnamed
        else:
            self._start_value(opening["key"])
        return True

    def _close(self) -> None:
        if nulls := omitted_nulls(self._known.shape, self._known.keys):
            self._call.write(", " * bool(self._known.keys) + ", ".join(nulls))
        self._call.close()
        self._state = None

    def _unnamed(self) -> bool:
        """Models are known to drop the name after the prefix. The closing tag still gives it."""
        text, match = self._unread.take_before(PREFIX)
        self._value.append(text)
        closer = self._unread.peek(rf"(?P<end>{M3_END})|{PREFIX}</{M3_KEY}>") if match else None
        if (closer and closer.partial) or (not match and self._unread.ending != "whole"):
            return False
        if not closer or closer["end"] or not self._known.expects(closer["key"]):
            raise GuessError
        self._unread.text = self._take_value() + self._unread.text
        self._start_value(closer["key"])
        return True

    def _before_tags(self) -> bool:
        text, match = self._unread.take_before(PREFIX)
        self._add(text)
        self._plain = self._length
        if self._is_string:
            self._call.write(escaped(text))
        if match:
            self._state = self._among_tags
        return bool(match)

    def _among_tags(self) -> bool:
        text, tag = self._unread.take_before(TAG)
        self._add(text)
        if not tag:
            return bool(self._unread.ending) and self._settle()
        if self._pairing.could_end(tag["tag"]):
            after = self._unread.peek(f"{TAG}(?:{_HEADER}|{_LAST_MARKUP})")
            if after and after.partial:
                is_cut_after_call = self._unread.ending and regex.match(TAG + _ENDS, self._unread.text)
                if not is_cut_after_call:
                    return False
            if after and (after.partial or after["key"] is None or self._known.expects(after["key"])):
                self._end_value(self._length, len(tag[0]))
                return True
        self._pairing.add(tag["tag"], self._length)
        self._add(tag[0])
        self._unread.text = self._unread.text[len(tag[0]) :]
        return True

    def _settle(self) -> bool:
        """The reply has ended, and no closing tag was certain to be the value's."""
        is_whole = self._unread.ending == "whole"
        self._unread.text += END * is_whole
        text = "".join(self._value) + self._unread.text
        if not is_whole:
            end = self._pairing.last_unpaired(text, _AFTER_CUT_VALUE)
        elif (end := self._pairing.only_end(text, 0, _AFTER_VALUE)) is None:
            self._mend_lost_closer(text)
            return True
        if end is not None:
            self._end_value(end, len(self._pairing.closer))
        return end is not None

    def _mend_lost_closer(self, text: str) -> None:
        """The value ends at its first tag, if that is the call's last markup, or a key that the schema vouches for."""
        after = _AFTER_LOST_CLOSER.match(text, self._plain)
        value = text[: self._plain].strip()
        if not after or not value or value.endswith(f"</{self._pairing.key}>"):  # Or was only its prefix lost?
            raise GuessError
        if key := after["key"]:
            shape = self._known.shape
            is_typed = "string" not in self._known.value.types & shape.member(key).types
            if key not in shape.declared or not (is_typed or shape.requires(key)):
                raise GuessError
        self._end_value(self._plain, 0)

    def _unreadable(self) -> bool:
        """What has been streamed cannot be taken back. It is never closed, so no client can take it for a call."""
        self._value.append(self._unread.take_all().removesuffix(END))
        if self._unread.ending:
            self._parts.add("text", "".join(self._earlier) + self._take_value())
            self._state = None
        return False

    @property
    def _is_string(self) -> bool:
        return self._known.value.types == {"string"}

    def _start_value(self, key: str) -> None:
        if key in self._known.keys:
            raise GuessError
        comma = ", " if self._known.keys else ""
        self._known.keys.append(key)
        self._pairing = Pairing(key)
        self._call.write(f"{comma}{quoted(key)}: " + '"' * self._is_string)
        self._state = self._before_tags

    def _add(self, text: str) -> None:
        self._value.append(text)
        self._length += len(text)

    def _take_value(self) -> str:
        text = "".join(self._value)
        self._value = []
        self._length = 0
        return text

    def _end_value(self, end: int, closer_length: int) -> None:
        """Whatever was read beyond its closing tag is read again."""
        value = "".join(self._value)[:end]
        if _may_span_calls(value):
            raise GuessError
        rest = escaped(value[self._plain :]) + '"' if self._is_string else element_json(value, self._known.value)
        self._call.write(rest)
        text = self._take_value() + self._unread.text
        self._earlier.append(text[: end + closer_length])
        self._unread.text = text[end + closer_length :]
        self._state = self._between


def _may_span_calls(value: str) -> bool:
    """Whether it holds what could be its own call's end and another's start, and not just calls that a file shows."""
    shows_calls = False
    for match in _CALL_MARKUP.finditer(value):
        shows_calls |= match["start"] is not None
        if match["then_call"] is not None and not shows_calls:
            return True
    return False
