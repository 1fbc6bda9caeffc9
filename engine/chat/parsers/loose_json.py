"""Reads JSON as models write it. Well-formed JSON keeps its meaning, and what would take a guess is refused.

It forgives Python's spelling, bare words, comments, bad escapes, quotes that are not escaped, and commas and brackets
that are missing or too many.
"""

import json
from typing import NamedTuple

import regex

from engine.chat.dialects import END

MOST_DEPTH = 200  # Clients' parsers recurse.
CONTAINERS = {"[": "array", "(": "array", "{": "object"}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_STOP = rf"(?:{END}|</?tool_call>|```\s*(?:</|{END}))"  # Outside a string, it closes whatever is open.
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_AT_STOP = regex.compile(_STOP)
# In a string whose quotes were not escaped, either may be the next member, after a slip in the punctuation.
_LIKE_A_KEY = regex.compile(r"""["'][\w$.-]++["']\s*+:""")
_BEFORE_A_KEY = regex.compile(r"""[\s,;]*+(?:#.*+\s*+|/\*.*?\*/\s*+)?["'][\w$.-]++["']""")
_BLANK = regex.compile(rf"(?:\s++|//[^\n{END}]*+)*+")
_BLANK_OR_COMMAS = regex.compile(rf"(?:[\s,]++|//[^\n{END}]*+)*+")
_KEY = regex.compile(rf"""(?:(?P<quoted>{_QUOTED})|(?P<bare>[\w$.-]++)["']?)\s*+:""")
_BARE = regex.compile(rf'(?:(?! //)[^,\[\]{{}}"<\n{END}])++')
_BARE_IN_TUPLE = regex.compile(rf'(?:(?! //)[^,\[\]{{}})"<\n{END}])++')
_ESCAPE = regex.compile(
    r"""\\(?:["'\\/bfnrt]|u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2}|u(?![dD][89a-fA-F])\p{AHex}{4})"""
)
_NEXT_QUOTE = {quote: regex.compile(rf"\\.(*SKIP)(*FAIL)|{quote}", regex.DOTALL) for quote in "\"'"}
# By the container's opener, what follows a quote that may end a string. Any other quote should have been escaped.
_AFTER_STRING = {
    "{": regex.compile(
        rf"[\s\]]*+(?:}}|{_STOP}|,\s*+(?:(?:{_QUOTED}|[\w$.-]++)\s*+:|[\]}}]|//|{_STOP}))|\s++(?:{_QUOTED}\s*+:|//)"
    ),
    "[": regex.compile(rf"""\s*+(?:[,\]}}]|{_STOP})|\s++(?:["']|//)"""),
    "(": regex.compile(rf"\s*+(?:[,)\]}}]|{_STOP})"),
}
# What follows the wrong kind of closer, if it is one too many. Otherwise the right kind was left out before it.
_AFTER_STRAY = {
    "{": regex.compile(rf"\s*+(?:}}|,\s*+{_QUOTED}\s*+:)"),
    "[": regex.compile(r"\s*+(?:\]|,\s*+\{)"),
    "(": regex.compile(r"\s*+\)"),
}


class UnreadableError(ValueError):
    pass


class JsonNode(NamedTuple):
    value: "str | list[JsonNode] | dict[str, JsonNode]"  # A number or a constant is its bare word.
    written: str

    @property
    def is_quoted(self) -> bool:
        return self.written[0] in "\"'"


def is_well_formed(text: str) -> bool:
    try:
        json.loads(text, strict=False, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def read_leading(text: str) -> JsonNode:
    """The array or object with which the text starts. The text ends with `END`."""
    return _Reader(text, enclosed=False).value("")


def read_all(text: str) -> JsonNode:
    """An array or object whose end is known from its tags, so that no closer can end it early and lose the rest."""
    reader = _Reader(text + END, enclosed=True)
    node = reader.value("")
    if reader.at < len(text):
        raise UnreadableError
    return node


class _Reader:
    """`around` has the opener of each container that is open."""

    def __init__(self, text: str, enclosed: bool) -> None:
        self._text = text
        self._enclosed = enclosed
        self.at = 0

    def value(self, around: str) -> JsonNode:
        self._take(_BLANK)
        start = self.at
        letter = self._text[start]
        value: str | list[JsonNode] | dict[str, JsonNode]
        if letter in CONTAINERS:
            if len(around) >= MOST_DEPTH:
                raise UnreadableError
            self.at += 1
            value = self._members(around + letter) if letter == "{" else self._items(around + letter)
        elif letter in "\"'":
            value = self._string(letter, around[-1])
        else:
            value = self._take(_BARE_IN_TUPLE if around[-1] == "(" else _BARE)[0].strip()
            if self._text[self.at] in '"[{':
                raise UnreadableError
        return JsonNode(value, self._text[start : self.at])

    def _items(self, around: str) -> list[JsonNode]:
        items = []
        while not self._closes(around):
            items.append(self.value(around))
        return items

    def _members(self, around: str) -> dict[str, JsonNode]:
        if around == "{" and self._text[self.at] == "{":  # Doubled, as some templates show it.
            self.at += 1
        members = {}
        while not self._closes(around):
            match = self._take(_KEY)
            key = match["bare"] or _unescaped(match["quoted"][1:-1])
            if key in members:
                raise UnreadableError
            members[key] = self.value(around)
        return members

    def _closes(self, around: str) -> bool:
        """Moves on to the innermost container's next entry, or past its end."""
        opener = around[-1]
        while True:
            self._take(_BLANK_OR_COMMAS)
            letter = self._text[self.at]
            if _AT_STOP.match(self._text, self.at):
                return True
            if letter not in "])}":
                return False
            is_own = letter == _CLOSERS[opener]
            closes_outer = any(_CLOSERS[outer] == letter for outer in around)
            if not is_own and closes_outer and not _AFTER_STRAY[opener].match(self._text, self.at + 1):
                return True
            self.at += 1
            if is_own and not (self._enclosed and len(around) == 1):
                return True
            if is_own and not regex.match(rf"\s*+(?:[\])}}{END}]|,\s*+[^\{opener}])", self._text, pos=self.at):
                raise UnreadableError

    def _string(self, quote: str, opener: str) -> str:
        """Quotes that are not escaped come in pairs. Within a pair, one that looks like the end may not be it."""
        text = self._text
        start = self.at + 1
        is_within_pair = has_pairs = False
        for match in _NEXT_QUOTE[quote].finditer(text, start):
            at = match.start()
            if _AFTER_STRING[opener].match(text, at + 1):
                if is_within_pair or (has_pairs and _LIKE_A_KEY.search(text, start, at)):
                    break
                self.at = at + 1
                return _unescaped(text[start:at])
            if quote == "'" and text[at - 1].isalpha() and text[at + 1].isalpha():
                continue
            if not is_within_pair and _BEFORE_A_KEY.match(text, at + 1):
                break
            is_within_pair = not is_within_pair
            has_pairs = True
        raise UnreadableError

    def _take(self, pattern: regex.Pattern[str]) -> regex.Match[str]:
        match = pattern.match(self._text, self.at)
        if not match:
            raise UnreadableError
        self.at = match.end()
        return match


def _unescaped(text: str) -> str:
    """An escape that JSON lacks stays as it was written."""
    return _ESCAPE.sub(lambda match: "'" if match[0] == r"\'" else str(json.loads(f'"{match[0]}"')), text)
