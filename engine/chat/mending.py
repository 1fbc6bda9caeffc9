"""From values as models write them to JSON that parses, and that has the types which a schema asks for."""

import dataclasses
import decimal
import json
import math
from typing import Literal

import regex

from engine.chat.dialects import END
from engine.chat.tools import ANY, TYPES, UNKNOWN, Shape

MOST_DEPTH = 200  # Deeper brackets are dropped, since clients' parsers recurse.
CONTAINERS = {"[": "array", "(": "array", "{": "object"}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = regex.compile(r"[+-]?(?:[0-9]{1,400}\.?[0-9]{0,400}|\.[0-9]{1,400})(?:[eE][+-]?[0-9]{1,3})?")
_JSON_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_SPACE = regex.compile(r"\s+")
_COMMENT = regex.compile(rf"//[^\n{END}]*[\n{END}]")
_PLAIN = regex.compile(rf"""[^"'\\{END}]+""")
_ESCAPE = regex.compile(
    r"""\\(?:["'\\/bfnrt]|u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2}|u(?![dD][89a-fA-F])\p{AHex}{4})"""
)
_BARE_KEY = regex.compile(rf"[^,:\[\]{{}}<\n{END}]+")
_BARE_VALUE = regex.compile(rf'[^,\[\]{{}}"<\n{END}]+')
_BARE_IN_TUPLE = regex.compile(rf'[^,\[\]{{}})"<\n{END}]+')
_QUOTED_KEY = rf"""["'][^"'{END}]{{0,256}}["']\s*:"""
_NEXT_KEY = rf"""["'\]}}<{END}]|//|[\w$.-]{{1,64}}\s*:"""
# By the container's opener, what follows a quote that ends a string. Any other quote is one that should be escaped.
_AFTER_STRING = {
    "{": regex.compile(rf"[\s\]]*(?:}}|,\s*(?:{_NEXT_KEY})|{END})|\s+(?:{_QUOTED_KEY}|</?\w*tool_call>|//)|</tool_"),
    "[": regex.compile(rf"""\s*[,\]}}{END}]|\s+(?:["']|</?\w*tool_call>|//)"""),
    "(": regex.compile(rf"\s*[,)\]}}{END}]"),
}
# What follows the wrong kind of closer, if it is one too many. Otherwise the right kind was left out before it.
_AFTER_STRAY = {
    "{": regex.compile(rf"\s*(?:}}|,\s*{_QUOTED_KEY})"),
    "[": regex.compile(r"\s*(?:\]|,\s*\{)"),
    "(": regex.compile(r"\s*\)"),
}


@dataclasses.dataclass
class _Container:
    opener: str
    shape: Shape
    closer: str  # As we will write it.
    count: int = 0
    key: str | None = None  # That is waiting for its value.

    @property
    def wants_key(self) -> bool:
        return self.opener == "{" and self.key is None


@dataclasses.dataclass
class _String:
    quote: str
    use: Literal["key", "streamed", "retyped"]
    shape: Shape
    held: list[str] = dataclasses.field(default_factory=list)


class JsonMender:
    """Rewrites one array or object a piece at a time. The result does not depend on how the text is cut.

    It forgives Python's spelling, bare words, comments, bad escapes, and quotes, commas and brackets that are missing
    or too many. An `enclosed` value is ended by its tags, so no closer inside them can end it early and lose the rest.
    """

    def __init__(self, shape: Shape, enclosed: bool) -> None:
        self._shape = shape
        self._enclosed = enclosed
        self._text = ""
        self._at = 0
        self._written = list[str]()
        self._stack = list[_Container]()
        self._string: _String | None = None
        self._quoted_from: int | None = None  # The depth from which the JSON goes inside a string, as the schema asks.
        self.done = False

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def add(self, text: str) -> str:
        """The first text starts with an opener. `END` closes whatever is open, unless it cuts a string short."""
        self._text = self.unread + text
        self._at = 0
        self._written = []
        while self._at < len(self._text) and not self.done:
            if not (self._in_string(self._string) if self._string else self._between()):
                break
        return "".join(self._written)

    def _between(self) -> bool:
        """Takes one thing from outside a string. Returns False to wait for more text."""
        letter = self._text[self._at]
        if space := _SPACE.match(self._text, self._at):
            self._at = space.end()
        elif letter in CONTAINERS:
            self._at += 1
            self._open(letter)
        elif letter in "])}":
            return self._closer(letter)
        elif letter == END or (letter == "<" and not self._enclosed):
            self._close(depth=0)
        elif letter in ",:<":
            self._at += 1
            if letter == ",":
                self._fill_in_value()
        elif letter in "\"'":
            self._at += 1
            self._start_string(letter)
        elif comment := _COMMENT.match(self._text, self._at, partial=True):
            if comment.partial:
                return False
            self._at = comment.end() - 1
        else:
            return self._bare_word()
        return True

    def _open(self, opener: str) -> None:
        if len(self._stack) >= MOST_DEPTH or (self._stack and self._stack[-1].wants_key):
            return
        shape = self._start_value()
        kind = CONTAINERS[opener]
        before, after = "{}" if kind == "object" else "[]"
        if kind not in shape.types and "string" in shape.types:
            self._write('"')
            self._quoted_from = len(self._stack)
            shape = UNKNOWN
        elif kind not in shape.types and _wraps(shape, kind):
            before, after = "[{", "}]"
            shape = shape.item(0)
        self._write(before)
        self._stack.append(_Container(opener, shape, after))

    def _closer(self, letter: str) -> bool:
        top = self._stack[-1]
        depths = [depth for depth, container in enumerate(self._stack) if _CLOSERS[container.opener] == letter]
        if depths and _CLOSERS[top.opener] != letter:
            stray = _AFTER_STRAY[top.opener].match(self._text, self._at + 1, partial=True)
            if stray and stray.partial:
                return False
            if stray:
                depths = []
        self._at += 1
        if depths:
            self._close(max(depths[-1], 1) if self._enclosed else depths[-1])
        return True

    def _close(self, depth: int) -> None:
        while len(self._stack) > depth:
            self._fill_in_value()
            self._write(self._stack.pop().closer)
            if self._quoted_from == len(self._stack):
                self._quoted_from = None
                self._write('"')
        self.done = not self._stack

    def _fill_in_value(self) -> None:
        if self._stack[-1].key is not None:
            self._start_value()
            self._write("null")

    def _start_value(self) -> Shape:
        if not self._stack:
            return self._shape
        top = self._stack[-1]
        if top.key is None:
            self._separate(top)
            return top.shape.item(top.count - 1)
        shape = top.shape.member(top.key)
        top.key = None
        return shape

    def _add_key(self, key: str) -> None:
        top = self._stack[-1]
        self._separate(top)
        self._write(f"{quoted(key)}: ")
        top.key = key

    def _separate(self, container: _Container) -> None:
        if container.count:
            self._write(", ")
        container.count += 1

    def _bare_word(self) -> bool:
        top = self._stack[-1]
        pattern = _BARE_KEY if top.wants_key else _BARE_IN_TUPLE if top.opener == "(" else _BARE_VALUE
        match = pattern.match(self._text, self._at)
        assert match
        if match.end() == len(self._text):
            return False
        self._at = match.end()
        word = match[0].partition(" //")[0].strip()
        if top.wants_key:
            self._add_key(word.rstrip("\"'"))
            return True
        shape = self._start_value()
        is_null = word in ("null", "None")
        self._write("null" if is_null else as_json(word, shape))
        return True

    def _start_string(self, quote: str) -> None:
        if self._stack[-1].wants_key:
            self._string = _String(quote, "key", UNKNOWN)
            return
        shape = self._start_value()
        self._string = _String(quote, "streamed" if "string" in shape.types else "retyped", shape)
        if self._string.use == "streamed":
            self._write('"')

    def _in_string(self, string: _String) -> bool:
        letter = self._text[self._at]
        if letter == END:
            if self._enclosed:
                self._end_string(string)
            return self._enclosed
        if letter == string.quote and string.use == "key":
            self._at += 1
            self._end_string(string)
            return True
        if letter == string.quote:
            match = _AFTER_STRING[self._stack[-1].opener].match(self._text, self._at + 1, partial=True)
        else:
            match = (_ESCAPE if letter == "\\" else _PLAIN).match(self._text, self._at, partial=True)
        if match and match.partial:
            return False
        if not match:
            self._at += 1
            self._add_to(string, letter)
        elif letter == string.quote:
            self._at += 1
            self._end_string(string)
        else:
            self._at = match.end()
            self._add_to(string, _unescaped(match[0]) if letter == "\\" else match[0])
        return True

    def _add_to(self, string: _String, text: str) -> None:
        if string.use == "streamed":
            self._write(escaped(text))
        else:
            string.held.append(text)

    def _end_string(self, string: _String) -> None:
        self._string = None
        text = "".join(string.held)
        if string.use == "key":
            self._add_key(text)
        else:
            self._write('"' if string.use == "streamed" else as_json(text, string.shape))

    def _write(self, text: str) -> None:
        self._written.append(text if self._quoted_from is None else escaped(text))


def as_json(text: str, shape: Shape) -> str:
    """A whole value, where strings are bare. What can be read as none of the other types stays a string."""
    bare = text.strip()
    if "string" in shape.types:
        return _as_other_type(bare, shape) or quoted(text)
    if len(bare) > 1 and bare[0] == bare[-1] and bare[0] in "\"'":
        bare = _unquoted(bare).strip()
    if not bare:
        return "null" if "null" in shape.types else quoted(text)
    if bare[0] in CONTAINERS and (bare[-1] in "])}," or CONTAINERS[bare[0]] in shape.types):
        return JsonMender(shape, enclosed=True).add(bare + END)
    scalar = _scalar(bare, shape)
    if scalar != "null" and _wraps(shape, _kind_of(scalar) if scalar else "string"):
        return f"[{as_json(bare, shape.item(0))}]"
    return scalar or quoted(text)


def _as_other_type(bare: str, shape: Shape) -> str | None:
    """Where it may be a string, it has another type only if it is well-formed JSON of that type."""
    try:
        kind = TYPES[type(json.loads(bare, strict=False, parse_constant=int))]  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return {"True": "true", "False": "false"}.get(bare) if "boolean" in shape.types else None
    if kind == "string" or kind not in shape.types:
        return None
    if bare[0] in CONTAINERS:
        return JsonMender(shape, enclosed=True).add(bare + END)
    scalar = _scalar(bare, shape)
    is_fraction = kind == "number" and scalar is not None and not scalar.lstrip("-").isdigit()
    return None if is_fraction and shape.whole_numbers else scalar


def _scalar(bare: str, shape: Shape) -> str | None:
    if bare.lower() in _CONSTANTS:
        return _CONSTANTS[bare.lower()]
    if not _NUMBER.fullmatch(bare) or not math.isfinite(float(bare)):
        return None
    number = decimal.Decimal(bare)
    if "number" not in shape.types and "boolean" in shape.types and number in (0, 1):
        return json.dumps(bool(number))
    if shape.whole_numbers and number == int(number):
        return str(int(number))
    return bare if _JSON_NUMBER.fullmatch(bare) else str(number)


def _kind_of(scalar: str) -> str:
    return TYPES[type(json.loads(scalar))]


def _wraps(shape: Shape, kind: str) -> bool:
    """Whether a value of this kind stands for an array that holds only it."""
    if "array" not in shape.types or kind in shape.types:
        return False
    items = shape.item(0).types
    is_text = kind != "object" and "string" in items
    return items != ANY and "array" not in items and (kind in items or is_text)


def _unquoted(text: str) -> str:
    try:
        value = json.loads(text, strict=False)
        value.encode()  # An escape may be half of a surrogate pair.
    except ValueError:
        return text[1:-1]
    return str(value)


def _unescaped(escape: str) -> str:
    return "'" if escape == r"\'" else str(json.loads(f'"{escape}"'))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]
