"""Where values end, in a call whose values hold the dialect's own tags.

Templates escape nothing. So a closing tag ends a value only where the next key or the call's end follows it, and even
there it may be a file's own text. Two things tell those apart: a file's tags pair up, and the schema lists the keys.
"""

import bisect
import collections
import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import regex

from engine.chat.dialects import END, GAP, TaggedArguments
from engine.chat.parsers.loose_json import is_well_formed
from engine.chat.parsers.reply_parts import compiled
from engine.chat.parsers.tag_index import Opened, Tag, json_at, tags_in
from engine.chat.tools import TYPES, Shape


class Known(NamedTuple):
    """Of a call, as far as it has been read."""

    shape: Shape
    keys: list[str]  # The last is that of the current value.
    is_loose: bool  # Its first key was not spaced as the template's are, and so the others need not be.

    @property
    def value(self) -> Shape:
        return self.shape.member(self.keys[-1]) if self.keys else self.shape

    def expects(self, key: str) -> bool:
        return key.strip() not in self.keys and self.shape.allows(key.strip())

    def lacks(self, key: str) -> bool:
        return key not in self.keys and self.shape.requires(key)

    def is_spelt(self, between: str, key: str, tags: TaggedArguments) -> bool:
        """Whether the text between two values is the template's."""
        return self.is_loose or between == tags.spelling[1] + tags.spelt(key)


class Reading(NamedTuple):
    values: list[tuple[str, str]]  # By key, from the current one on.
    rest: str | None  # The reply after the call. None if it ended within the last value.


class Stop(NamedTuple):
    """Of a value."""

    end: int
    after: int  # Where the next value starts, or the text after the call.
    key: str | None  # The next value's.


class GuessError(Exception):
    """The call has more than one reading."""


class Verdict(enum.Enum):
    BOUNDARY = enum.auto()
    TEXT = enum.auto()
    GUESS = enum.auto()


class Boundaries:
    """The tags in the rest of a reply, which are found once for all its calls."""

    def __init__(self, text: str, tags: TaggedArguments, is_json: Callable[[str], bool]) -> None:
        """`is_json` says whether some tool's argument of that name is never a string."""
        self._text = text
        self._spelling = tags
        self._is_whole = text.endswith(END)
        self._tags = tags_in(text, tags, is_json)
        self._ends = [place for place, tag in enumerate(self._tags) if tag.ends_call]
        self._by_key: dict[bool, dict[str, list[int]]] = {}  # For loose calls, and for others: the closers before each.

    def read(self, remaining: int, known: Known) -> Reading:
        """From a value that starts so many characters before the end. Raises GuessError."""
        known = known._replace(keys=list(known.keys))
        start = len(self._text) - remaining
        values = []
        while stop := self._after_json(start, known.value) or self._after_text(start, known):
            value = self._text[start : stop.end]
            if "string" not in known.value.types and not is_well_formed(value) and self._has_closer(start, stop.end):
                raise GuessError  # Its key may have been the text of the value before.
            values.append((known.keys[-1], value))
            if stop.key is None:
                return Reading(values, self._text[stop.after :])
            if stop.key.strip() in known.keys:
                raise GuessError
            known.keys.append(stop.key.strip())
            start = stop.after
        return Reading([*values, (known.keys[-1], self._text[start:].removesuffix(END))], None)

    def _has_closer(self, start: int, end: int) -> bool:
        return bool(compiled(self._spelling.closer).search(self._text, start, end))

    def _after_json(self, start: int, shape: Shape) -> Stop | None:
        """JSON shows where it ends, and tags in its strings are text.

        Unless it may be a string, its closer may be lost or doubled.
        """
        value, end = json_at(self._text, start)
        if isinstance(value, str) or TYPES[type(value)] not in shape.types:
            return None
        tags = self._spelling
        closer = f"(?:{GAP}{tags.closer})" + ("" if "string" in shape.types else "{0,2}")
        if "string" in shape.types and not isinstance(value, list | dict):
            return None
        following = f"{closer}{GAP}(?:{tags.header}|{tags.key_alone}|{tags.end}|(?={tags.start}))"
        match = compiled(following).match(self._text, end)
        return Stop(end, match.end(), match["key"]) if match else None

    def _after_text(self, start: int, known: Known) -> Stop | None:
        first = bisect.bisect_right(self._tags, start, key=lambda tag: tag.match.end())
        opened = Opened()
        passed = None  # A whole end of the call that was taken for text, because of a tag in what follows it.
        for index in range(first, len(self._tags)):
            tag = self._tags[index]
            verdict = self._judge_closer(index, known, opened) if tag.closes else self._judge_opener(index, known)
            if verdict is Verdict.TEXT and index == first:
                verdict = self._judge_as_damage(index, known)
            may_be_second_call = passed and opened.is_in_example and verdict is Verdict.BOUNDARY
            if verdict is Verdict.GUESS or may_be_second_call:
                raise GuessError
            if verdict is Verdict.BOUNDARY:
                is_bare = tag.key is None and tag.match["end"] is None
                return passed if passed and is_bare else Stop(tag.match.start(), tag.after, tag.key)
            if not passed and not opened and tag.match["end"] is not None:
                passed = Stop(tag.match.start(), tag.after, None)
            opened.add(tag)
        if passed and self._is_whole:
            return passed
        return self._unclosed(start, has_tags=first < len(self._tags))

    def _judge_closer(self, index: int, known: Known, opened: Opened) -> Verdict:
        tag = self._tags[index]
        is_enclosed = bool(opened) and (tag.closed_later or not self._is_whole)
        is_paired = not opened and not tag.closed_later  # If it ends the value, no tag in any value lacks its pair.
        is_in_example = is_enclosed and opened.is_in_example and tag.ended_later
        if is_enclosed and not self._is_whole:
            return Verdict.TEXT
        if tag.key is None:
            may_end = is_paired or tag.match["end"] is not None
            if tag.ends_call and tag.before_prose and any(map(known.lacks, known.shape.declared)):
                return Verdict.GUESS
            return Verdict.BOUNDARY if tag.ends_call and may_end else Verdict.TEXT

        key = tag.key.strip()
        is_spelt = self._is_spelt(tag, known)
        is_plain = is_paired and tag.match["alone"] is None
        if key in known.keys:
            repeats = is_plain or (is_spelt and not is_enclosed and key == known.keys[-1])
            return Verdict.GUESS if repeats else Verdict.TEXT
        if not known.expects(key):
            return Verdict.BOUNDARY if is_plain else Verdict.TEXT
        if is_spelt and not is_enclosed:
            return Verdict.BOUNDARY
        if self._comes_again(index, key, known):
            return Verdict.TEXT
        if known.lacks(key) or is_plain:
            return Verdict.BOUNDARY
        if is_spelt and self._must_end_before_closed(index, known):
            return Verdict.BOUNDARY
        return Verdict.GUESS if is_spelt and not is_in_example else Verdict.TEXT

    def _judge_opener(self, index: int, known: Known) -> Verdict:
        """A key with no closing tag before it is text, unless the call would then lack an argument that it needs."""
        tag = self._tags[index]
        key = (tag.key or "").strip()
        is_needed = known.lacks(key) and self._is_whole
        is_lost = is_needed and not tag.closed_later and not self._comes_again(index, key, known)
        return Verdict.BOUNDARY if is_lost else Verdict.TEXT

    def _judge_as_damage(self, index: int, known: Known) -> Verdict:
        """A value's first tag is text, unless one lost tag would explain it and all that follows.

        That is so before another call, or before a declared argument. Only a value of that argument's type settles it.
        """
        tag = self._tags[index]
        after = self._tags[index + 1 : index + 3]
        if not self._is_whole or tag.closed_later or not after:
            return Verdict.TEXT
        if tag.starts_call:
            ends = compiled(f"(?r)(?:{self._spelling.end}){GAP}").match(self._text, endpos=tag.match.start())
            has_value = after[0].key and after[-1].closes and after[-1].match.start() > after[0].after
            return Verdict.GUESS if ends and has_value else Verdict.TEXT
        key = (tag.key or "").strip()
        is_alone = tag.match["alone"] is not None
        is_placed = is_alone or tag.match[0] == self._spelling.spelt(key)
        if not is_placed or not after[0].closes or key in known.keys or key not in known.shape.declared:
            return Verdict.TEXT
        if self._comes_again(index, key, known):
            return Verdict.TEXT
        shape = known.shape.member(key)
        return Verdict.BOUNDARY if "string" not in shape.types and self._after_json(tag.after, shape) else Verdict.GUESS

    def _is_spelt(self, tag: Tag, known: Known) -> bool:
        """Whether a key follows this closing tag just as the template would write it."""
        if not tag.closes or tag.key is None or tag.match["alone"] is not None:
            return False
        return known.is_spelt(self._text[tag.match.start() : tag.after], tag.key, self._spelling)

    def _comes_again(self, index: int, key: str, known: Known) -> bool:
        """Whether a later tag of this call might begin that key's value."""
        if known.is_loose not in self._by_key:
            self._by_key[known.is_loose] = places = collections.defaultdict[str, list[int]](list)
            for place, tag in enumerate(self._tags):
                if tag.key and self._is_spelt(tag, known):
                    places[tag.key.strip()].append(place)
        return _next_after(self._by_key[known.is_loose][key], index) < _next_after(self._ends, index)

    def _must_end_before_closed(self, index: int, known: Known) -> bool:
        """Whether the value has to end before the closing tag that seemed to pair with one of its own."""
        for later in range(index + 1, len(self._tags)):
            tag = self._tags[later]
            key = (tag.key or "").strip()
            if self._is_spelt(tag, known):
                if known.lacks(key) and not self._comes_again(later, key, known):
                    return True
            elif tag.closes and tag.depth <= self._tags[index].depth:
                break
        return False

    def _unclosed(self, start: int, has_tags: bool) -> Stop | None:
        """The last value has no closing tag. If the model went on to end the call, only that tag is lost."""
        tags = self._spelling
        space = regex.escape(tags.spelling[2])
        match = compiled(f"(?:{space})?(?:{tags.end})(?:{GAP}(?:{tags.end}))?{GAP}(?={END})").search(self._text, start)
        if not match:
            return None
        if has_tags:
            raise GuessError
        return Stop(match.start(), match.end(), None)


def _next_after(places: list[int], index: int) -> float:
    at = bisect.bisect_right(places, index)
    return places[at] if at < len(places) else math.inf
