"""Keeps markup that a conversation only quotes from acting as markup.

Each occurrence gets the tokenizer's `joint` after its first character. The template then does not find it, and the
tokenizer, which takes joints out only after it has looked for control tokens, reads it as ordinary text.
"""

from collections.abc import Mapping
from typing import Any

import regex

from engine.chat.dialects import Marks
from engine.errors import RequestError
from engine.tokenizer import Tokenizer

MAX_QUOTES = 100_000  # In one request. Each makes the text longer.


class Markup:
    def __init__(self, tokenizer: Tokenizer, marks: Marks) -> None:
        self.joint = tokenizer.joint
        self.pattern = regex.compile(r"\L<markup>", markup={*tokenizer.markup, *marks})


class Quoter:
    """For one request."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._count = 0

    def quote(self, value: Any) -> Any:
        """Any JSON, with every string in it quoted."""
        if isinstance(value, str):
            return self._quote_text(value)
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(member) for member in value]
        return value

    def _quote_text(self, text: str) -> str:
        pieces = []
        start = 0
        # Overlapped, as in `]~b]~b]`: breaking one occurrence must not leave the next whole.
        for match in self._markup.pattern.finditer(text, overlapped=True, concurrent=len(text) > 1 << 16):
            self._count += 1
            if self._count > MAX_QUOTES:
                raise RequestError("messages", f"they quote the model's markup over {MAX_QUOTES:,} times")
            pieces.append(text[start : match.start() + 1])
            start = match.start() + 1
        return self._markup.joint.join([*pieces, text[start:]])
