"""Carries one call's updates from the engine's thread to the event loop, and turns them into pieces there."""

import asyncio
import collections
import contextlib
import enum
import math
from collections.abc import Sequence

from engine.core.request_queue import Delivery
from engine.core.service import Service
from engine.text.generation import Generation, Piece

SLICE_TOKENS = 256  # After so many, the event loop's other work gets a turn.
MOST_UNTAKEN = 2 * SLICE_TOKENS  # Tokens. Past these, the requests wait until the client reads on.
# Waking the event loop and writing to a socket take the GIL from the engine for longer than a small model's step. So
# pieces that come faster than this are gathered into one write. The first and last of a call never wait.
GATHER_SECONDS = 0.008


class NextRead(enum.Enum):
    ON_UPDATE = enum.auto()  # The next update wakes the event loop.
    ON_TIMER = enum.auto()  # Updates are being gathered, and only a reply's last wakes the event loop.
    SOON = enum.auto()  # The event loop has been asked already.


class Relay:
    """Only the event loop may call it.

    Updates are read as they come, whether or not anyone takes the pieces. So a stop string ends its request even while
    the client is not reading, and the engine is told when it has run too far ahead of that client.
    """

    def __init__(self, service: Service, generations: Sequence[Generation]) -> None:
        """Submits them."""
        self._event_loop = asyncio.get_running_loop()
        self._deliveries = collections.deque[Delivery]()
        self._next_read = NextRead.ON_UPDATE
        self._timer: asyncio.TimerHandle | None = None
        self._last_piece_at = -math.inf
        self._pieces: list[tuple[int, Piece]] = []
        self._untaken = 0  # The tokens of those pieces.
        self._is_paused = False
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._replies = service.submit(generations, self._post)

    @property
    def finished(self) -> bool:
        """Whether every reply has ended well, and its last piece has been taken."""
        return self._replies.finished and not self._pieces and self._error is None

    async def take(self) -> list[tuple[int, Piece]]:
        """Waits for pieces, and gives all that there are with their choices. Gives none if `interrupt` came first.

        An error is raised once the pieces before it have been taken.
        """
        if not self._pieces and self._error is None:
            await self._news.wait()
        self._news.clear()
        if self._error is not None and not self._pieces:
            raise self._error
        pieces = self._pieces
        self._pieces = []
        self._untaken = 0
        if self._is_paused:
            self._is_paused = False
            self._replies.resume()
        return pieces

    def interrupt(self) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._replies.cancel()
        self._error = self._error or error
        self._news.set()

    def cancel(self) -> None:
        self._replies.cancel()

    def _post(self, delivery: Delivery) -> None:
        """Runs on the engine's thread."""
        self._deliveries.append(delivery)
        if self._next_read is NextRead.SOON:
            return
        if self._next_read is NextRead.ON_TIMER and not delivery.is_last:
            return
        self._next_read = NextRead.SOON
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._event_loop.call_soon_threadsafe(self._read)

    def _read(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        count = self._read_slice()
        fast = False
        if count:
            self._news.set()
            now = self._event_loop.time()
            fast = count > 1 or now - self._last_piece_at < GATHER_SECONDS
            self._last_piece_at = now

        # The state is set before the queue is looked at, so an update posted meanwhile is seen here or by `_post`.
        self._next_read = NextRead.ON_TIMER if fast else NextRead.ON_UPDATE
        if self._deliveries:
            self._next_read = NextRead.SOON
            self._event_loop.call_soon(self._read)
        elif fast:
            self._timer = self._event_loop.call_later(GATHER_SECONDS, self._read)

    def _read_slice(self) -> int:
        """Returns how many pieces it made."""
        count = 0
        tokens = 0
        while self._deliveries and tokens < SLICE_TOKENS:
            try:
                found = self._replies.read(self._deliveries.popleft())
            except Exception as error:
                self.fail(error)
                break
            if found:
                _, piece = found
                self._pieces.append(found)
                count += 1
                tokens += len(piece.token_ids)
        self._untaken += tokens
        if self._untaken > MOST_UNTAKEN and not self._is_paused:
            self._is_paused = True
            self._replies.pause()
        return count
