"""One reply as its reader sees it: pieces of reasoning, text and tool calls, and why and how fast it ended."""

import codecs
import collections
import dataclasses
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Literal

from engine.chat.parsers.parser import ReplyParser
from engine.chat.parsers.reply_parts import ReplyPart
from engine.config.sampling import Sampling
from engine.errors import ReplyError, RequestError, StageError
from engine.scheduler.request import Request, Update
from engine.scheduler.time_spent import TimeSpent
from engine.text.stream import TextStream
from engine.window import Source, Token

FinishReason = Literal["stop", "length", "tool_calls"]
ALTERNATIVE = struct.Struct("if")  # A token and its logprob, which the sampler gave as a float32.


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
    cache_n: int = 0  # Of the prompt's tokens, those that the prefix cache held.
    reasoning_n: int = 0  # Of the reply's.
    cache_disk_n: int = 0  # Of `cache_n`, those that came from disk.
    queue_ms: float = 0.0  # Before `prompt_ms` began.
    # The parts of `prompt_ms`, and then of `predicted_ms`. The rest of either is time with no window in flight.
    cache_disk_ms: float = 0.0
    prompt_compute_ms: float = 0.0
    prompt_link_ms: float = 0.0
    predicted_compute_ms: float = 0.0
    predicted_link_ms: float = 0.0


@dataclasses.dataclass(frozen=True)
class PromptProgress:
    """As llama-server reports it. `processed` counts the tokens of `cache` too."""

    total: int
    cache: int
    processed: int
    time_ms: float


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    logprob: float
    packed_top: bytes = dataclasses.field(repr=False)  # As tuples, twenty alternatives would take over 2 KB.
    offset: int = 0  # Of a reply's token in that reply's text.
    rank: int = 0  # Of a prompt's token, among all that could have stood in its place. The likeliest is 1.

    @staticmethod
    def of(token: Token, alternatives: int, offset: int = 0) -> "Logprob":
        packed = b"".join(itertools.starmap(ALTERNATIVE.pack, token.top[:alternatives]))
        return Logprob(token.id, token.logprob, packed, offset, token.rank)

    @property
    def top(self) -> list[tuple[int, float]]:
        """The likeliest tokens in its place, with their logprobs."""
        return list(ALTERNATIVE.iter_unpack(self.packed_top))


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one trip added to a reply. The last piece has the reason and the timings."""

    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Logprob] = ()
    finish_reason: FinishReason | None = None
    timings: Timings | None = None
    parts: Sequence[ReplyPart] = ()  # Its reasoning, text and calls, in order.
    sources: Sequence[Source | None] = ()  # The proposer that had guessed each token.
    stop: str | None = None  # The stop string that ended the reply.
    prompt_logprobs: Sequence[Logprob] | None = None  # On the first piece, if asked for: from the second token on.
    progress: PromptProgress | None = None  # If asked for. Such a piece has no tokens.

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")


def joined(pieces: Sequence[Piece]) -> Piece:
    return dataclasses.replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs],
        parts=_merged([part for piece in pieces for part in piece.parts]),
        sources=[source for piece in pieces for source in piece.sources],
        prompt_logprobs=pieces[0].prompt_logprobs,
    )


def _merged(parts: list[ReplyPart]) -> list[ReplyPart]:
    """No two calls are neighbours: each has its arguments."""
    if len(parts) < 2:
        return parts
    runs = itertools.groupby(parts, key=lambda part: part.kind)
    return [ReplyPart(kind, "".join(part.text for part in run)) for kind, run in runs]


class Generation:
    """Turns one request's updates into pieces. Its reader calls it, never the engine's thread."""

    def __init__(
        self, request: Request, sampling: Sampling, spell: Callable[[int], bytes], parser: ReplyParser | None = None
    ) -> None:
        self.request = request
        self._spell = spell
        self._alternatives = sampling.logprobs
        self._prompt_alternatives = sampling.prompt_logprobs or 0
        self._prompt_logprobs: list[Logprob] | None = [] if request.scoring else None  # Until the first piece.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0  # Characters of the whole reply, its reasoning and markup included.
        self._answer = TextStream(sampling.stop)
        self._parser = parser or ReplyParser("never", None, {})
        self.token_count = 0
        self._accepted_count = 0
        self._reasoning_count = 0
        self._calls = 0  # That have been sent.
        self._first_at = 0.0
        # Each logprob waits with the length that the answer had before its token.
        self._held_logprobs = collections.deque[tuple[int, Logprob]]()
        self._logprobs: list[Logprob] = []  # For the next piece.
        self.states = bytearray()  # Each position's, if the request wants them.

    def advance(self, update: Update, arrived: float) -> Piece | None:
        """What the update adds, up to any stop string. The reply is over once a piece has a `finish_reason`.

        `arrived` is when the update's output reached stage 0, so a slow reader does not change the timings.
        """
        if update.finish == "non-finite":
            raise StageError("the model produced non-finite logits; its weights may be damaged")
        if update.finish == "grammar":
            raise RequestError(None, f"the schema could not be enforced any further: {update.fault}")
        if update.finish == "error":
            raise ReplyError(f"the request failed in the scheduler ({update.fault})")
        if self.request.wants_states:
            # Rows after a reject, or after pre-emption, replace those that were at their positions.
            offset, states = update.states
            self.states[offset:] = states
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += [Logprob.of(score, self._prompt_alternatives) for score in update.scores]
        if not update.tokens and not update.finish:
            return self._progress(update, arrived)
        if self.token_count == 0:
            self._first_at = arrived

        tokens: list[Token] = []
        parts: list[ReplyPart] = []
        finish: FinishReason | None = update.finish
        for token in update.tokens:
            tokens.append(token)
            parts += self._add(token)
            if self._answer.stop or self._parser.satisfied:
                finish = "stop"
                break
        timings = None
        if finish:
            parts += self._flush(finish)
            finish = self._reported_reason(finish)
            timings = self._timings(update, arrived)
        logprobs, self._logprobs = self._logprobs, []
        prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        return Piece(
            text="".join([part.text for part in parts if part.kind == "text"]),
            token_ids=[token.id for token in tokens],
            logprobs=logprobs,
            finish_reason=finish,
            timings=timings,
            parts=_merged(parts),
            sources=[token.source for token in tokens],
            stop=self._answer.stop,
            prompt_logprobs=prompt_logprobs,
        )

    def _progress(self, update: Update, arrived: float) -> Piece | None:
        if not self.request.reports_progress or self.token_count:
            return None
        milliseconds = 1000 * (arrived - update.started)
        return Piece(
            "", [], progress=PromptProgress(len(self.request.prompt), update.cached, update.processed, milliseconds)
        )

    def _add(self, token: Token) -> list[ReplyPart]:
        if self._alternatives is not None:
            self._held_logprobs.append((self._answer.length, Logprob.of(token, self._alternatives, self._length)))
        self.token_count += 1
        if token.source is not None:
            self._accepted_count += 1
        text = self._decoder.decode(self._spell(token.id))
        self._length += len(text)
        was_reasoning = self._parser.reasoning
        parts = self._up_to_stop(self._parser.add(text))
        if was_reasoning or self._parser.reasoning:
            self._reasoning_count += 1
        if self._held_logprobs:
            self._release_logprobs(every=was_reasoning or any(part.kind != "text" for part in parts))
        return parts

    def _up_to_stop(self, parsed: Sequence[ReplyPart]) -> list[ReplyPart]:
        """Stop strings see the answer alone. They neither end the reasoning nor cut a call."""
        parts = []
        for part in parsed:
            is_answer = part.kind == "text"
            if is_answer:
                self._answer.add(part.text, may_stop=self.token_count > self.request.min_tokens)
            if text := self._answer.take(final=not is_answer):
                parts.append(ReplyPart("text", text))
            if self._answer.stop:
                break
            if not is_answer:
                self._calls += part.kind == "call"
                parts.append(part)
        return parts

    def _flush(self, finish: FinishReason) -> list[ReplyPart]:
        """What was held back in case more followed."""
        if self._answer.stop:
            return []
        rest = self._decoder.decode(b"", final=True)
        parts = self._up_to_stop(self._parser.add(rest, "cut" if finish == "length" else "whole"))
        if text := self._answer.take(final=True):
            parts.append(ReplyPart("text", text))
        self._release_logprobs(every=True)
        return parts

    def _reported_reason(self, finish: FinishReason) -> FinishReason:
        # The parser may have read past a stop string, into a call that is not sent.
        if self._parser.in_call and self._calls == self._parser.calls:
            return "length"  # Whatever ended a reply inside a call, clients must not take that call for whole.
        if self._answer.stop:
            finish = "stop"
        return "tool_calls" if finish == "stop" and self._calls else finish

    def _release_logprobs(self, every: bool) -> None:
        """A logprob spells its token, so it waits for that text, and a stop string's are never sent."""
        held = self._held_logprobs
        while held and (held[0][0] < self._answer.taken or (every and not self._answer.stop)):
            self._logprobs.append(held.popleft()[1])

    def _timings(self, update: Update, last_at: float) -> Timings:
        seconds = last_at - self._first_at
        spent = update.spent or TimeSpent()
        return Timings(
            prompt_n=len(self.request.prompt),
            prompt_ms=1000 * (self._first_at - update.started),
            predicted_n=self.token_count,
            predicted_ms=1000 * seconds,
            predicted_per_second=(self.token_count - 1) / seconds if seconds else 0.0,
            draft_n=update.drafted,
            draft_n_accepted=self._accepted_count,
            round_trips=update.trips,
            cache_n=update.cached,
            reasoning_n=self._reasoning_count,
            cache_disk_n=update.cached_on_disk,
            queue_ms=1000 * spent.queue,
            cache_disk_ms=1000 * spent.disk,
            prompt_compute_ms=1000 * spent.prompt_compute,
            prompt_link_ms=1000 * spent.prompt_link,
            predicted_compute_ms=1000 * spent.reply_compute,
            predicted_link_ms=1000 * spent.reply_link,
        )
