"""MiniMax-M3's values: an object is its members' elements, an array is elements named `item`, and all else is bare.

Templates escape nothing, so a string may hold tags. Only those of its own element's name could end it.
"""

from collections.abc import Container

import regex

from engine.chat.dialects import END, GAP, ITEM, M3_INVOKE, M3_PREFIX, PREFIX
from engine.chat.parsers.arguments import as_json, quoted
from engine.chat.parsers.boundaries import GuessError
from engine.chat.tools import Shape

MOST_DEPTH = 64
TAG = rf"{PREFIX}<(?P<tag>[^<>{END}]{{0,257}})>"  # The `tag` of a closing one begins with its slash.
_TAG = regex.compile(TAG)
_INVOKE = regex.compile(M3_INVOKE)
# Models are known to drop the name after the prefix. The closing tag still gives it.
_MEMBER = regex.compile(rf"{GAP}(?:{TAG}|{PREFIX}(?=(?!<)(?:(?!{PREFIX})(?s:.))++{PREFIX}</(?P<tag>[^<>]{{1,256}})>))")
_LIKE_ELEMENTS = regex.compile(rf"\A{GAP}{PREFIX}|{TAG}{GAP}\Z")
_BLANK = regex.compile(rf"{GAP}\Z")


class Pairing:
    """The tags of an element's own name, from the start of its value on."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.closer = f"{M3_PREFIX}</{key}>"
        self._depth = 0
        self._unpaired = list[int]()  # Where closing tags stand that pair with none in the value,
        self._paired = list[int]()  # and where the others do.

    def could_end(self, tag: str) -> bool:
        return tag == f"/{self.key}" and not self._depth

    def add(self, tag: str, at: int) -> None:
        if tag == self.key:
            self._depth += 1
        elif self.could_end(tag):
            self._unpaired.append(at)
        elif tag == f"/{self.key}":
            self._depth -= 1
            self._paired.append(at)

    def last_unpaired(self, text: str, following: regex.Pattern[str]) -> int | None:
        return next((at for at in reversed(self._unpaired) if following.match(text, at + len(self.closer))), None)

    def only_end(self, text: str, start: int, following: regex.Pattern[str]) -> int | None:
        """Of a value that no closing tag ended for certain. None if it has none. Raises GuessError."""
        unpaired = self.last_unpaired(text, following)
        paired = [at for at in self._paired if following.match(text, at + len(self.closer))]
        if unpaired is None and not paired:
            return None
        end = paired[0] if unpaired is None else unpaired
        rival = next((at for at in paired if at > end), None)
        if rival is not None and not _INVOKE.search(text, end, rival):
            raise GuessError
        if unpaired is None and _INVOKE.search(text, start, end):  # The tag may be another call's.
            raise GuessError
        return end


def element_json(text: str, shape: Shape, depth: int = 0) -> str:
    """From all that stands between an element's tags. Raises GuessError."""
    may_be_string = "string" in shape.types
    if not text.strip() and not may_be_string and shape.types & {"array", "object"}:
        return "[]" if "array" in shape.types else _object([], shape, depth)
    if M3_PREFIX not in text or (may_be_string and not shape.types & {"array", "object"}):
        return as_json(text, shape)
    try:
        if depth == MOST_DEPTH:
            raise GuessError
        return _container(_members(text), shape, depth + 1)
    except GuessError:
        if not may_be_string or _LIKE_ELEMENTS.search(text):
            raise
    return quoted(text)


def _container(members: list[tuple[str, str]], shape: Shape, depth: int) -> str:
    keys = [key for key, _ in members]
    is_member = keys == [ITEM] and "object" in shape.types and ("array" not in shape.types or ITEM in shape.declared)
    if set(keys) == {ITEM} and not is_member:
        items = (element_json(text, shape.item(index), depth) for index, (_, text) in enumerate(members))
        return f"[{', '.join(items)}]"
    if len(set(keys)) < len(keys) or (ITEM in keys and "object" not in shape.types):
        raise GuessError
    if "object" not in shape.types and "array" in shape.types and "object" in shape.item(0).types:
        return f"[{_container(members, shape.item(0), depth)}]"
    return _object(members, shape, depth)


def _object(members: list[tuple[str, str]], shape: Shape, depth: int) -> str:
    pairs = [f"{quoted(key)}: {element_json(text, shape.member(key), depth)}" for key, text in members]
    return "{" + ", ".join(pairs + omitted_nulls(shape, dict(members))) + "}"


def omitted_nulls(shape: Shape, written: Container[str]) -> list[str]:
    """A member that is null has no element. Where the schema requires it, its absence can mean nothing else."""
    return [f"{quoted(key)}: null" for key in shape.required_nulls if key not in written]


def _members(text: str) -> list[tuple[str, str]]:
    """The name and the text of each element. Nothing but space may stand between them."""
    members = []
    at = 0
    while not _BLANK.match(text, at):
        opening = _MEMBER.match(text, at)
        if not opening:
            raise GuessError
        pairing = Pairing(opening["tag"])
        end = _paired_closer(text, opening.end(), pairing)
        members.append((pairing.key, text[opening.end() : end]))
        at = end + len(pairing.closer)
    return members


def _paired_closer(text: str, start: int, pairing: Pairing) -> int:
    """Among siblings, a tag with no pair cannot be told from one whose pair was lost, so every one must pair up."""
    for tag in _TAG.finditer(text, start):
        if pairing.could_end(tag["tag"]):
            return tag.start()
        pairing.add(tag["tag"], tag.start())
    raise GuessError
