"""The dialect's tags in the rest of a reply: how they nest, and which of them end a call."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator

import regex

from engine.chat.dialects import END, GAP, TaggedArguments
from engine.chat.parsers.reply_parts import compiled

_ONLY_MARKUP = regex.compile(r"(?:\s|</[\w:]+>)*+")
_JSON = json.JSONDecoder(strict=False, parse_int=float)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


@dataclasses.dataclass
class Tag:
    """A value's opening or closing tag, or a call's start."""

    match: regex.Match[str]
    depth: int  # Of values, outside this one's own.
    key: str | None = None  # Of the value that it opens, or that follows it.
    ends_call: bool = False  # It closes a call's last value,
    before_prose: bool = False  # and there is text before the next call.
    closed_later: bool = False  # Later in the call, a closing tag within a value has no opening tag after this one.
    ended_later: bool = False  # The same, in any call, of one that a call's end follows.

    @property
    def closes(self) -> bool:
        return self.match["closer"] is not None

    @property
    def starts_call(self) -> bool:
        return self.match["start"] is not None

    @property
    def after(self) -> int:
        """Where the next value, or the text after the call, would start."""
        return max(self.match.end(), self.match.end("next"))


class Opened:
    """The tags that a value has opened, and not yet closed."""

    def __init__(self) -> None:
        self._in_examples = list[bool]()  # For each, whether it is in a call that the value shows.
        self._next_is_in_example = False

    def __bool__(self) -> bool:
        return bool(self._in_examples)

    @property
    def is_in_example(self) -> bool:
        return bool(self) and self._in_examples[-1]

    def add(self, tag: Tag) -> None:
        if tag.starts_call:
            self._next_is_in_example = True
        elif tag.closes:
            self._next_is_in_example = bool(self) and self._in_examples.pop() and tag.key is not None
        else:
            self._in_examples.append(self._next_is_in_example)


def _matches(text: str, tags: TaggedArguments, is_json: Callable[[str], bool]) -> Iterator[regex.Match[str]]:
    """Of every tag, but for those in the strings of a value that is JSON."""
    key_or_end = f"{GAP}(?:{tags.header}|(?P<alone>{tags.key_alone})|(?P<end>{tags.end}))"
    following = f"{key_or_end}|(?={GAP}(?:{END}|{tags.start}))"
    opener = f"(?:{regex.escape(tags.spelling[2])})?{tags.header}|{tags.opener}"
    pattern = f"(?P<closer>{tags.closer})(?:(?=(?P<next>{following}))|)|(?P<start>{tags.start})|{opener}"
    at = 0
    while match := compiled(pattern).search(text, at):
        yield match
        at = match.end() - match[0].endswith("\n")  # A closing tag may begin with that newline.
        if match["closer"] is None and match["key"] and is_json(match["key"].strip()):
            value, end = json_at(text, match.end())
            if isinstance(value, list | dict) and compiled(GAP + tags.closer).match(text, end):
                at = end


def json_at(text: str, start: int) -> tuple[object, int]:
    """The value, and where it ends. If there is none, an empty string."""
    while text[start : start + 1].isspace():
        start += 1
    for word, constant in _PYTHON_CONSTANTS.items():
        if text.startswith(word, start):
            return constant, start + len(word)
    try:
        return _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return "", start


def tags_in(text: str, tags: TaggedArguments, is_json: Callable[[str], bool]) -> list[Tag]:
    found = list[Tag]()
    depth = 0
    for match in _matches(text, tags, is_json):
        if match["closer"] is not None:
            depth -= 1
        found.append(Tag(match, depth, match["key"]))
        if match["closer"] is None and match["start"] is None:
            depth += 1

    _mark_ends(found)
    _unmark_examples(found, text)
    lowest = math.inf
    for tag in reversed(found):
        if tag.ends_call:
            lowest = math.inf
        tag.closed_later = lowest <= tag.depth
        if tag.closes and tag.key is None and not tag.ends_call:
            lowest = min(lowest, tag.depth)
    return found


def _mark_ends(tags: list[Tag]) -> None:
    """A call may end where no tag follows, or the next call's."""
    lowest = math.inf  # The least depth of a later call's end that is certainly within a value.
    may_end = True
    closer_is_next = False  # Past any calls that have no arguments.
    for tag in reversed(tags):
        tag.ended_later = lowest <= tag.depth
        if tag.closes and tag.key is None and tag.match["next"] is not None:
            tag.ends_call = may_end and not closer_is_next
            if not tag.ends_call and tag.match["end"] is not None:
                lowest = min(lowest, tag.depth)
        may_end = tag.starts_call
        closer_is_next = tag.closes or (tag.starts_call and closer_is_next)


def _unmark_examples(tags: list[Tag], text: str) -> None:
    """A file may show several calls in a row. Or it may quote a call's end, and then show a call: no template has prose
    between calls.
    """
    opened = Opened()
    is_between_calls = False
    for tag, after in itertools.zip_longest(tags, tags[1:]):
        if tag.ends_call and after:
            tag.before_prose = not _ONLY_MARKUP.fullmatch(text, tag.after, after.match.start())
        if tag.ends_call and tag.ended_later and (opened.is_in_example or tag.before_prose):
            tag.ends_call = False
        if tag.ends_call:
            opened = Opened()
            is_between_calls = True
        elif is_between_calls:
            is_between_calls = tag.starts_call
        else:
            opened.add(tag)
