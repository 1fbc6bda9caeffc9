"""One reply as its reader sees it: pieces of text, and why and how fast it ended."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

from engine.errors import StageError
from engine.scheduler.sequence import Request, Token, Update
from engine.text.stream import TextStream
from engine.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Timings:
    prompt_n: int
    prompt_ms: float  # From the start of the prefill to the first token.
    predicted_n: int
    predicted_ms: float  # From the first token to the last.
    predicted_per_second: float  # The first token belongs to the prefill, and is not counted.
    draft_n: int
    draft_n_accepted: int
    round_trips: int


@dataclasses.dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top: Sequence[tuple[int, float]]
    offset: int  # Of the token in the reply's text.


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one trip added to a reply. The last piece has the reason and the timings."""

    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Logprob] = ()
    finish_reason: Literal["stop", "length"] | None = None
    timings: Timings | None = None


class Generation:
    def __init__(
        self, request: Request, stops: Sequence[str], tokenizer: Tokenizer, deliver: Callable[[Piece | Exception], None]
    ) -> None:
        self.request, self.deliver, self._tokenizer = request, deliver, tokenizer
        self._text = TextStream(stops)
        self._count = self._accepted = 0
        self._first_at = 0.0
        self._held: list[Logprob] = []
        self.states = bytearray()  # Each position's, if the request wants them.

    def advance(self, update: Update, now: float) -> bool:
        """Delivers what the update adds, up to any stop string, and says whether the reply is over."""
        if update.finish == "non-finite":
            self.deliver(StageError("the model produced non-finite logits; its weights may be damaged"))
            return True
        # Rows after a reject, or after pre-emption, replace those that were at their positions.
        offset, states = update.states
        self.states[offset:] = states
        if not update.tokens:
            return False
        self._first_at = self._first_at if self._count else now
        ids = []
        for token in update.tokens:
            ids.append(token.id)
            self._add(token)
            if self._text.stopped:
                break
        text = self._text.take(final=self._text.stopped or update.finish is not None)
        finish = "stop" if self._text.stopped else update.finish
        # A logprob spells its token, so it waits for that text, and a stop string's are never sent.
        everything = finish and not self._text.stopped
        logprobs = [entry for entry in self._held if everything or entry.offset < self._text.taken]
        del self._held[: len(logprobs)]
        self.deliver(Piece(text, ids, logprobs, finish, self._timings(update, now) if finish else None))
        return finish is not None

    def _add(self, token: Token) -> None:
        if self.request.settings.logprobs:
            self._held.append(Logprob(token.id, token.logprob, token.top, self._text.length))
        self._count += 1
        self._accepted += token.source is not None
        if token.id not in self.request.stop_tokens and not self._tokenizer.is_special(token.id):
            self._text.add(self._tokenizer.token_bytes(token.id))

    def _timings(self, update: Update, now: float) -> Timings:
        seconds = now - self._first_at
        return Timings(
            prompt_n=len(self.request.prompt),
            prompt_ms=1000 * (self._first_at - update.started),
            predicted_n=self._count,
            predicted_ms=1000 * seconds,
            predicted_per_second=(self._count - 1) / seconds if seconds else 0.0,
            draft_n=update.drafted,
            draft_n_accepted=self._accepted,
            round_trips=update.trips,
        )
