"""One turn of the decode loop. It has no JAX, sockets or clock, so the server and the simulator both run it."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from engine.errors import StageError, log_fault
from engine.scheduler.drafting import Drafting
from engine.scheduler.request import Request, Update
from engine.scheduler.scheduler import Scheduler
from engine.window import CancelledRows, Reply, Window


class WindowPipeline(Protocol):
    """What the engine core needs of the stages, real or simulated. Any method may raise `StageError`."""

    def send(self, window: Window) -> None:
        """Starts a window on its trip. Replies come back in the order sent."""

    def declare(self, notice: CancelledRows) -> None:
        """Tells the stages of rows in flight that they may skip."""

    def receive(self) -> tuple[Reply, float] | None:
        """The next reply and the time at which it arrived, or None if none is waiting. It never blocks."""


class AwaitedWindow(NamedTuple):
    window: Window
    since: float  # When it was sent, or when the reply before it came if that was later.


class EngineCore:
    """Whoever owns it submits requests to the scheduler, calls `step`, and waits whenever that has nothing to do."""

    def __init__(
        self,
        scheduler: Scheduler,
        pipeline: WindowPipeline,
        on_update: Callable[[Update, float], object],
        drafting: Drafting | None = None,
    ) -> None:
        """`on_update` gets what each reply did for each request, and the time at which that reply arrived."""
        self._scheduler = scheduler
        self._pipeline = pipeline
        self._on_update = on_update
        self._drafting = drafting
        self._last_reply_at = 0.0

    def step(self) -> bool:
        """Commits the replies that have arrived, and then drafts or sends once.

        False means that nothing more can be done until a reply or a request arrives.
        """
        self._commit_replies()
        cancelled_rows = self._scheduler.cancelled_rows()
        if cancelled_rows:
            self._pipeline.declare(cancelled_rows)

        drafted = self._drafting.step() if self._drafting else None
        if drafted == "guessed":
            # The draft model took time, in which a reply may have arrived that changes what is worth sending.
            return True

        window = self._scheduler.next_window()
        for failure in self._scheduler.take_failures():
            self._on_update(failure, failure.started)
        if window is None:
            return drafted is not None
        self._send(window)
        return True

    def awaited_window(self) -> AwaitedWindow | None:
        """The oldest window in flight, whose reply comes next."""
        if not self._scheduler.flights:
            return None
        oldest = self._scheduler.flights[0]
        return AwaitedWindow(oldest.window, since=max(oldest.sent_at, self._last_reply_at))

    def requests_in_flight(self) -> list[Request]:
        """Those with rows in a window that has not been answered."""
        return [share.sequence.request for flight in self._scheduler.flights for share in flight.shares]

    def requests_in(self, lanes: Collection[int]) -> list[Request]:
        return [sequence.request for sequence in self._scheduler.queues.running if sequence.kv.lane in lanes]

    def running_requests(self) -> list[Request]:
        return [sequence.request for sequence in self._scheduler.queues.running]

    def set_admitting(self, admitting: bool) -> None:
        """Whether waiting requests may start."""
        self._scheduler.queues.admitting = admitting

    def _send(self, window: Window) -> None:
        try:
            self._pipeline.send(window)
        except StageError:
            raise
        except Exception as error:
            # Stage 0 runs on this thread. Its refusal of a window counts as a worker's does: the scheduler is sound.
            log_fault("stage 0 could not run a window", error)
            raise StageError(f"stage 0: it could not run a window ({type(error).__name__})", permanent=True) from error

    def _commit_replies(self) -> None:
        while received := self._pipeline.receive():
            reply, arrived = received
            self._last_reply_at = arrived
            for update in self._scheduler.on_reply(reply, arrived):
                self._on_update(update, arrived)
