"""Where other threads meet the engine's: the requests that are open, and whether more are being taken."""

import collections
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from engine.errors import BusyError, ReplyError, StageError, log_fault
from engine.scheduler.request import Request, Update
from engine.scheduler.scheduler import Scheduler

MAX_WAITING = 256  # Requests beyond those that can run.


class Delivery(NamedTuple):
    """What the engine has for a request's reader."""

    request: Request
    news: Update | Exception
    arrived: float = 0.0  # When the output that made this update reached stage 0.

    @property
    def is_last(self) -> bool:
        return isinstance(self.news, Exception) or self.news.finish is not None


Post = Callable[[Delivery], None]  # Runs on the engine's thread, so it must only queue the delivery.


class Command(NamedTuple):
    action: Literal["submit", "cancel", "pause", "resume", "note read"]
    request: Request
    tokens: int = 0  # That its client has read.


class RequestQueue:
    """A request is open from `submit` until its last update, its failure or its cancellation.

    Only the engine's thread touches the scheduler, so other threads leave commands here for `hand_over`.
    """

    def __init__(self, max_batch: int, wake: Callable[[], None]) -> None:
        self._capacity = max_batch + MAX_WAITING
        self._wake = wake
        self._lock = threading.RLock()
        self._commands = collections.deque[Command]()
        self._open: dict[Request, Post] = {}
        self._paused: dict[Request, None] = {}  # Those whose clients are not reading, the longest first.
        self._refusal: str | None = "the model is loading"
        self.final_refusal: str | None = None  # One that `accept` does not lift.

    def __len__(self) -> int:
        return len(self._open)

    def wake(self) -> None:
        """Something that a request was waiting for has come."""
        self._wake()

    def check_room(self, count: int) -> None:
        refusal = self.final_refusal or self._refusal
        if refusal:
            raise StageError(refusal)
        if len(self._open) - len(self._paused) + count > self._capacity:
            raise BusyError(f"the queue is full, with {MAX_WAITING} requests waiting")

    def submit(self, requests: Sequence[Request], post: Post) -> None:
        """Takes all of them or none. In a full queue they take the places of requests that no one is reading."""
        with self._lock:
            self.check_room(len(requests))
            if (lacking := len(self._open) + len(requests) - self._capacity) > 0:
                self.fail(list(self._paused)[:lacking], BusyError("the queue was full, and this reply was not read"))
            for request in requests:
                self._open[request] = post
                self._commands.append(Command("submit", request))
        self._wake()

    def cancel(self, request: Request) -> None:
        with self._lock:
            if self._open.pop(request, None) is None:
                return
            self._paused.pop(request, None)
            self._commands.append(Command("cancel", request))
        self._wake()

    def note_read(self, request: Request, tokens: int) -> None:
        """After `cancel`. See `Scheduler.note_read`."""
        self._commands.append(Command("note read", request, tokens))
        self._wake()

    def pause(self, requests: Iterable[Request]) -> None:
        with self._lock:
            for request in requests:
                if request in self._open:
                    self._paused[request] = None
                    self._commands.append(Command("pause", request))
        self._wake()

    def resume(self, requests: Iterable[Request]) -> None:
        with self._lock:
            for request in requests:
                self._paused.pop(request, None)
                self._commands.append(Command("resume", request))
        self._wake()

    def fail(self, requests: Iterable[Request], error: Exception) -> None:
        with self._lock:
            for request in requests:
                post = self._open.get(request)
                if post:
                    self.cancel(request)
                    post(Delivery(request, error))

    def fail_all(self, error: Exception) -> None:
        with self._lock:
            self.fail(list(self._open), error)

    def accept(self) -> None:
        self._refusal = None

    def refuse(self, reason: str) -> None:
        """Fails every open request, and refuses new ones until `accept`."""
        with self._lock:
            self._refusal = reason
            self.fail_all(StageError(reason))

    def refuse_for_good(self, reason: str) -> None:
        """Open requests go on, and no new one is ever taken."""
        self.final_refusal = reason

    def hand_over(self, scheduler: Scheduler) -> bool:
        """Runs the waiting commands, and says whether there were any. Only the engine's thread calls this."""
        if not self._commands:
            return False
        while self._commands:
            action, request, tokens = self._commands.popleft()
            if action == "cancel":
                scheduler.cancel(request)
                continue
            if action == "note read":
                scheduler.note_read(request, tokens)
                continue
            if action != "submit":
                scheduler.set_paused(request, action == "pause")
                continue
            try:
                scheduler.submit(request)
            except Exception as error:
                log_fault("a request could not be started", error)
                self.fail([request], ReplyError(f"the request could not be started ({type(error).__name__})"))
        return True

    def deliver(self, update: Update, arrived: float) -> None:
        """Only the engine's thread calls this."""
        request = update.request
        is_progress = request.reports_progress and not update.trips
        if not (update.tokens or update.finish or update.scores or request.wants_states or is_progress):
            return  # A chunk of a prompt, or an answer to guesses alone: nothing worth waking the reader for.
        if update.finish:  # The scheduler has already let go of it.
            with self._lock:
                post = self._open.pop(update.request, None)
                self._paused.pop(update.request, None)
        else:
            post = self._open.get(update.request)
        if post:
            post(Delivery(update.request, update, arrived))
