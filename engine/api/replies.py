"""Pieces in OpenAI's shapes, for chat and for text, whole or as the chunks of a stream."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Any

from engine.api.requests import Body, ChatBody
from engine.generation import Logprob, Piece, Timings
from engine.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Writer:
    def __init__(self, body: Body, model: str, tokenizer: Tokenizer) -> None:
        self._body, self._chat, self._tokenizer = body, isinstance(body, ChatBody), tokenizer
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._chat else "text_completion"
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._heading = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._started: set[int] = set()
        self._timings: dict[int, Timings] = {}

    def chunk(self, index: int, piece: Piece) -> Json:
        chunk = self._heading | {"choices": [self._choice(index, piece)]}
        if piece.timings:
            chunk["timings"] = dataclasses.asdict(piece.timings)
        return chunk

    def usage_chunk(self) -> Json:
        return self._heading | {"choices": [], **self._totals()}

    def whole(self, replies: Sequence[Sequence[Piece]]) -> Json:
        choices = [self._choice(index, _joined(pieces)) for index, pieces in enumerate(replies)]
        return self._heading | {"choices": choices, **self._totals()}

    def _choice(self, index: int, piece: Piece) -> Json:
        choice: Json = {"index": index}
        if self._chat:
            role = {} if index in self._started else {"role": "assistant"}
            choice["delta" if self._body.stream else "message"] = role | {"content": piece.text}
        else:
            choice["text"] = piece.text
        logprobs = (
            (self._chat_logprobs if self._chat else self._text_logprobs)(piece.logprobs) if piece.logprobs else None
        )
        choice |= {"logprobs": logprobs, "finish_reason": piece.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        self._started.add(index)
        if piece.timings:
            self._timings[index] = piece.timings
        return choice

    def _totals(self) -> Json:
        """Usage counts every choice, and the timings are the first one's."""
        prompt, output = self._timings[0].prompt_n, sum(timings.predicted_n for timings in self._timings.values())
        usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": 0}},
            "timings": dataclasses.asdict(self._timings[0]),
        }

    def _chat_logprobs(self, entries: Sequence[Logprob]) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {
                "token": self._spelled(token),
                "logprob": logprob,
                "bytes": list(self._tokenizer.token_bytes(token)),
            }

        content = [
            described(e.token_id, e.logprob) | {"top_logprobs": [described(*top) for top in e.top]} for e in entries
        ]
        return {"content": content}

    def _text_logprobs(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self._spelled(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._spelled(token): logprob for token, logprob in entry.top} for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def _spelled(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


def _joined(pieces: Sequence[Piece]) -> Piece:
    return dataclasses.replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs],
    )
