"""Logprobs in the shapes of OpenAI's two routes and of vLLM's `prompt_logprobs`.

Their lists are generators, because a long reply's would take hundreds of megabytes. `json_parts` writes them out.
"""

import codecs
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.api.json_response import Json
from engine.text.generation import Logprob
from engine.tokenizer import Tokenizer


class Echo(NamedTuple):
    """A prompt that is repeated before its completion."""

    text: str
    tokens: Sequence[int]
    added: int  # How many of the first tokens, such as a BOS, are not in the text.


class LogprobShapes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of_chat(self, entries: Sequence[Logprob]) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._spelled(token), "logprob": logprob, "bytes": [*self._tokenizer.token_bytes(token)]}

        def with_top(entry: Logprob) -> Json:
            return described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*each) for each in entry.top]}

        return {"content": map(with_top, entries)}

    def of_text(self, entries: Sequence[Logprob], shift: int = 0) -> Json:
        """`shift` is the length of the text that stands before the reply."""
        return {
            "tokens": (self._spelled(entry.token_id) for entry in entries),
            "token_logprobs": (entry.logprob for entry in entries),
            "top_logprobs": (self._by_spelling(entry.top) for entry in entries),
            "text_offset": (shift + entry.offset for entry in entries),
        }

    def with_echo(self, echo: Echo, scores: Sequence[Logprob], entries: Sequence[Logprob], top: int) -> Json:
        """Nothing comes before a prompt's first token, so that has no logprob."""
        own = {
            "tokens": map(self._spelled, echo.tokens),
            "token_logprobs": itertools.chain([None], (score.logprob for score in scores)),
            "top_logprobs": itertools.chain([None], (self._by_spelling(score.top[:top]) for score in scores)),
            "text_offset": self._offsets(echo),
        }
        reply = self.of_text(entries, len(echo.text))
        return {name: itertools.chain(own[name], reply[name]) for name in reply}

    def of_prompt(self, scores: Sequence[Logprob], top: int) -> Iterator[Json | None]:
        """For each token: itself, and the `top` likeliest in its place, by their ids."""
        yield None
        for score in scores:
            ranked = {score.token_id: (score.logprob, score.rank)}
            for rank, (token, logprob) in enumerate(score.top[:top], 1):
                ranked.setdefault(token, (logprob, rank))
            yield {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._spelled(token)}
                for token, (logprob, rank) in ranked.items()
            }

    def _offsets(self, echo: Echo) -> Iterator[int]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        length = 0
        for place, token in enumerate(echo.tokens):
            yield min(length, len(echo.text))
            if place >= echo.added:
                length += len(decoder.decode(self._tokenizer.token_bytes(token)))

    def _by_spelling(self, top: Sequence[tuple[int, float]]) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest stays."""
        spelled: dict[str, float] = {}
        for token, logprob in top:
            spelled.setdefault(self._spelled(token), logprob)
        return spelled

    def _spelled(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")
