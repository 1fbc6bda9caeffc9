"""One HTTP request's replies, streamed or whole. However it ends, they are cancelled."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from engine.api.bodies import Body, text_of
from engine.api.connection import WRITE_BYTES
from engine.api.json_response import json_parts
from engine.api.preparer import on_disconnect, until_done
from engine.api.record import Record
from engine.api.relay import Relay
from engine.core.service import Service
from engine.errors import ReplyError, log_fault
from engine.text.generation import Generation, Piece, joined

KEEP_ALIVE_SECONDS = 5.0
JOINED_AT_ONCE = 256  # Pieces of a reply that is not streamed. Apart, each takes several times what its tokens do.


class Exchange:
    def __init__(self, service: Service, body: Body, model: str, key: str) -> None:
        """Renders and tokenises, so call it off the event loop. It keeps nothing of the body that it does not need."""
        prompts = body.prompts(service.prompter)
        self._service = service
        self._stream = body.stream
        sampling = body.sampling()
        prediction = text_of(body.prediction.content) if body.prediction else None
        self._generations: list[Generation] = []
        for prompt in prompts:
            self._generations += service.prepare(
                prompt,
                sampling,
                body.speculation,
                choices=body.choices,
                tenant=(key, body.cache_salt),
                prediction=prediction,
                reports_progress=body.reports_progress,
            )
        self._writer = body.writer(model, prompts, service.tokenizer)  # It may rely on the prompts' ids by now.

    async def respond(self, request: Request, record: Record) -> Response:
        """From here on the record is ours to close, unless this raises."""
        await self._await_grammars(request)
        relay = Relay(self._service, self._generations)
        if self._stream:
            keep_alive = _KeepAlive(relay.interrupt)
            events = self._events(relay, record, keep_alive)
            return _EventStream(events, on_end=[relay.cancel, keep_alive.cancel, record.close, self._writer.end])
        replies = await self._collect(relay, request, record)
        writes = _writes(self._whole(replies))
        first = list(itertools.islice(writes, 2))
        record.close()
        if len(first) == 1:
            return Response(first[0], media_type="application/json")
        return StreamingResponse(_in_turns(itertools.chain(first, writes)), media_type="application/json")

    async def _await_grammars(self, request: Request) -> None:
        """Submitting would wait for their checks too, and hold up the event loop."""
        leases = [generation.request.lease for generation in self._generations if generation.request.lease]

        def give_up() -> None:
            for lease in leases:
                lease.close()

        if checks := {lease.checked for lease in leases if not lease.checked.done()}:
            await until_done(request, checks, on_leaving=give_up)

    def _whole(self, replies: Sequence[Piece]) -> Iterator[str]:
        yield from json_parts(self._writer.whole(replies))

    async def _collect(self, relay: Relay, request: Request, record: Record) -> list[Piece]:
        """Each reply as one piece."""
        replies: list[list[Piece]] = [[] for _ in self._generations]
        recent: list[list[Piece]] = [[] for _ in self._generations]
        watcher = asyncio.create_task(on_disconnect(request, lambda: relay.fail(ClientDisconnect())))
        try:
            while not relay.finished:
                for index, piece in await relay.take():
                    record.add(piece)
                    recent[index].append(piece)
                    if piece.finish_reason or len(recent[index]) == JOINED_AT_ONCE:
                        replies[index].append(joined(recent[index]))
                        recent[index] = []
        finally:
            watcher.cancel()
            relay.cancel()
        return [joined(pieces) for pieces in replies]

    async def _events(self, relay: Relay, record: Record, keep_alive: "_KeepAlive") -> AsyncIterator[str]:
        """Each string is one write, which holds an event for each piece that was waiting, or a part of those."""
        try:
            events = self._writer.opening()
            is_last = False
            while True:
                async for text in _in_turns(_writes(events)):
                    yield text
                    keep_alive.note_write()
                if is_last:
                    return
                pieces = await relay.take()
                is_last = relay.finished
                events = self._events_of(pieces, record, is_last)
        except Exception as error:
            record.fail(error)
            yield "".join(self._writer.failure(error))

    def _events_of(self, pieces: Sequence[tuple[int, Piece]], record: Record, last: bool) -> Iterator[str]:
        if not pieces:
            yield from self._writer.idle()
        for index, piece in pieces:
            record.add(piece)
            yield from self._writer.piece(index, piece)
        if last:
            yield from self._writer.closing()


def _writes(texts: Iterator[str]) -> Iterator[str]:
    """Joins a writer's texts into writes. A bug in that writer reaches its client as an error in its protocol."""
    held = []
    size = 0
    try:
        for text in texts:
            held.append(text)
            size += len(text)
            if size >= WRITE_BYTES:
                yield "".join(held)
                held = []
                size = 0
    except Exception as error:
        log_fault("a reply could not be written", error)
        raise ReplyError(f"the reply could not be written ({type(error).__name__})") from error
    if held:
        yield "".join(held)


async def _in_turns(writes: Iterator[str]) -> AsyncIterator[str]:
    for text in writes:
        yield text
        if len(text) >= WRITE_BYTES:
            await asyncio.sleep(0)  # A client that keeps up never makes a write wait, and others need the event loop.


class _KeepAlive:
    """Calls `on_silence` whenever nothing has been written for a while. A write moves no timer, and so costs little."""

    def __init__(self, on_silence: Callable[[], None]) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._on_silence = on_silence
        self._written_at = self._event_loop.time()
        self._timer = self._event_loop.call_later(KEEP_ALIVE_SECONDS, self._check)

    def note_write(self) -> None:
        self._written_at = self._event_loop.time()

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        seconds_left = self._written_at + KEEP_ALIVE_SECONDS - self._event_loop.time()
        if seconds_left <= 0:
            self._on_silence()
            seconds_left = KEEP_ALIVE_SECONDS
        self._timer = self._event_loop.call_later(seconds_left, self._check)


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], on_end: Sequence[Callable[[], None]]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=unbuffered)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Always listens for the client's leaving: a queued request seldom writes anything that could fail."""
        tasks = [
            asyncio.create_task(self.stream_response(send)),
            asyncio.create_task(self.listen_for_disconnect(receive)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(OSError):
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            for action in self._on_end:
                action()
