"""Reads each body against a deadline, and the large ones within one budget of memory. It runs on the event loop."""

import asyncio
import bisect
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from engine.errors import BusyError

MAX_BODY = 32 << 20
LARGE_BODY = 64 << 10  # A smaller one needs no room in the budget: the number of connections bounds those.
BUDGET = 2 * MAX_BODY + (8 << 20)
UNDECLARED = 1 << 20  # The room that a body of unknown length waits for. It takes more only if that is free.
MOST_WAITING = 256  # Uploads that wait for room. Uvicorn reads a few hundred KB ahead for each.
SILENCE_SECONDS = 30.0  # How far any upload may fall behind `LEAST_RATE`.
LEAST_RATE = 4 << 10  # Bytes a second.
# While others wait for room, an upload that has some must keep a pace that would bring all of it in `WHOLE_SECONDS`.
WHOLE_SECONDS = 30.0
LAG_SECONDS = 2.0  # How far it may fall behind that pace.
LEAST_CHUNK = 4 << 10  # Shorter ones are joined as they come, since each object takes 40 bytes of its own.
LOOK_SECONDS = 0.25  # Between looks at a silent upload's deadlines.


class Pace:
    """A deadline that arriving bytes put off. No burst earns more than `seconds` of silence."""

    def __init__(self, rate: float, seconds: float) -> None:
        self._rate = rate
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def is_kept_with(self, count: int) -> bool:
        now = time.monotonic()
        self._deadline = min(max(self._deadline, now - self._seconds) + count / self._rate, now + self._seconds)
        return now <= self._deadline


@dataclasses.dataclass(eq=False)
class Claim:
    wanted: int  # Bytes of the budget, before it goes past `LARGE_BODY`.
    granted: asyncio.Future[None]
    room: int = 0  # Those that it has.


class Uploads:
    def __init__(self, on_given_up: Callable[[], object]) -> None:
        """`on_given_up` is called once a large body that never came whole has been freed."""
        self._on_given_up = on_given_up
        self._free = BUDGET
        self._waiting: list[Claim] = []  # The smallest first, so that a crowd of large ones holds up no ordinary one.

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """It counts toward the budget until the block ends, and is emptied then."""
        declared = int(request.headers.get("content-length", 0))
        claim = Claim(declared or UNDECLARED, asyncio.get_running_loop().create_future())
        # Apart until the last has come. A buffer that grew would be copied, and leave as much again idle in the heap.
        chunks: list[bytes] = []
        data = bytearray()
        try:
            await self._read(request, declared, claim, chunks)
            data = data.join(chunks)
            chunks.clear()
            self._set_room(claim, min(claim.room, len(data)))
            yield data
        finally:
            data.clear()
            if chunks and claim.room:
                chunks.clear()
                self._on_given_up()
            if claim in self._waiting:
                self._waiting.remove(claim)
            self._set_room(claim, 0)

    async def _read(self, request: Request, declared: int, claim: Claim, chunks: list[bytes]) -> None:
        least = Pace(LEAST_RATE, SILENCE_SECONDS)
        brisk = None
        received = 0
        is_whole = False
        while True:
            size = max(received, declared)
            if size > MAX_BODY:
                raise HTTPException(413, f"the body is over {MAX_BODY >> 20} MiB")
            if size > LARGE_BODY and not claim.room:
                await self._wait_for_room(claim)
                least = Pace(LEAST_RATE, SILENCE_SECONDS)
                brisk = Pace(claim.room / WHOLE_SECONDS, LAG_SECONDS)
            if claim.room and size > claim.room:
                if size - claim.room > self._free:  # Uploads that waited with room in hand could wait for each other.
                    raise BusyError("too many large bodies are being read")
                self._set_room(claim, size)
            if is_whole:
                return
            chunk, is_whole = await _next_chunk(request)
            received += len(chunk)
            if chunks and len(chunks[-1]) < LEAST_CHUNK:
                chunks[-1] += chunk
            else:
                chunks.append(chunk)
            is_lagging = brisk is not None and not brisk.is_kept_with(len(chunk)) and bool(self._waiting)
            if not is_whole and (is_lagging or not least.is_kept_with(len(chunk))):
                raise HTTPException(408, f"the body came too slowly, and was given up after {received:,} bytes")

    async def _wait_for_room(self, claim: Claim) -> None:
        bisect.insort(self._waiting, claim, key=lambda each: each.wanted)
        self._grant()
        if len(self._waiting) > MOST_WAITING:
            largest = self._waiting.pop()
            largest.granted.set_exception(BusyError(f"{MOST_WAITING} large bodies are waiting to be read"))
        await asyncio.shield(claim.granted)

    def _set_room(self, claim: Claim, room: int) -> None:
        self._free += claim.room - room
        claim.room = room
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self._waiting[0].wanted <= self._free:
            claim = self._waiting.pop(0)
            claim.room = claim.wanted
            self._free -= claim.room
            claim.granted.set_result(None)


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    """What has come, which may be nothing, and whether that is the end."""
    try:
        async with asyncio.timeout(LOOK_SECONDS):
            message = await request.receive()
    except TimeoutError:
        return b"", False
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), not message.get("more_body")
