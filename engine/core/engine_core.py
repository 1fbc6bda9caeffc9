"""One turn of the decode loop. It has no JAX, sockets or clock, so the server and the simulator both run it."""

import itertools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol, TypeVar

from engine.errors import StageError, log_fault
from engine.scheduler.drafting import Drafting
from engine.scheduler.request import Request, Update
from engine.scheduler.scheduler import Scheduler
from engine.window import CancelledRows, PageTransfer, Window, WindowOutput

Work = TypeVar("Work", Window, PageTransfer)


class WindowPipeline(Protocol):
    """What the engine core needs of the stages, real or simulated. Any method may raise `StageError`."""

    def send(self, window: Window) -> None:
        """Starts a window on its trip. Outputs come back in the order sent."""

    def cancel(self, notice: CancelledRows) -> None:
        """Tells the stages of rows in flight that they may skip."""

    def transfer(self, transfer: PageTransfer) -> None:
        """Has every stage save, load or discard pages, in order with the windows. Only a load comes back."""

    def receive(self) -> tuple[WindowOutput | PageTransfer, float] | None:
        """The next output and the time at which it arrived, or None if none is waiting. It never blocks."""


class Awaited(NamedTuple):
    id: int  # Of a window or a load.
    since: float  # When it was sent, or when the output before it came if that was later.


class EngineCore:
    """Whoever owns it submits requests to the scheduler, calls `step`, and waits whenever that has nothing to do."""

    def __init__(
        self,
        scheduler: Scheduler,
        pipeline: WindowPipeline,
        on_update: Callable[[Update, float], object],
        drafting: Drafting | None = None,
    ) -> None:
        """`on_update` gets what each output did for each request, and the time at which that output arrived."""
        self._scheduler = scheduler
        self._pipeline = pipeline
        self._on_update = on_update
        self._drafting = drafting
        self._last_output_at = 0.0

    def step(self) -> bool:
        """Commits the outputs that have arrived, and then drafts or sends once.

        False means that nothing more can be done until an output or a request arrives.
        """
        self._commit_outputs()
        cancelled_rows = self._scheduler.cancelled_rows()
        if cancelled_rows:
            self._pipeline.cancel(cancelled_rows)

        drafted = self._drafting.step() if self._drafting else None
        if drafted == "guessed":
            # The draft model took time, in which an output may have arrived that changes what is worth sending.
            return True

        window = self._scheduler.next_window()
        for failure in self._scheduler.take_failures():
            self._on_update(failure, failure.started)
        if window:
            self._save_pages(before_window=window.id)
            self._on_stage_0(self._pipeline.send, window)
        self._save_pages()
        load = self._scheduler.next_load()
        if load:
            self._on_stage_0(self._pipeline.transfer, load)
        return bool(window or load or drafted)

    def awaited(self) -> Awaited | None:
        """The oldest window or load in flight, whose output comes next."""
        disk = self._scheduler.kv.disk
        oldest = [(flight.window.id, flight.sent_at) for flight in itertools.islice(self._scheduler.flights, 1)]
        if disk and disk.loads:
            oldest.append((disk.loads[0].transfer.id, disk.loads[0].sent_at))
        if not oldest:
            return None
        awaited_id, sent_at = min(oldest)
        return Awaited(awaited_id, since=max(sent_at, self._last_output_at))

    def requests_in_flight(self) -> list[Request]:
        """Those with rows in a window that has not been answered."""
        return [share.sequence.request for flight in self._scheduler.flights for share in flight.scheduled]

    def requests_in(self, lanes: Collection[int]) -> list[Request]:
        return [sequence.request for sequence in self._scheduler.queues.running if sequence.kv.lane in lanes]

    def running_requests(self) -> list[Request]:
        return [sequence.request for sequence in self._scheduler.queues.running]

    def set_admitting(self, admitting: bool) -> None:
        """Whether waiting requests may start."""
        self._scheduler.queues.admitting = admitting

    def _save_pages(self, before_window: float = math.inf) -> None:
        if disk := self._scheduler.kv.disk:
            for transfer in disk.take_transfers(before_window):
                self._on_stage_0(self._pipeline.transfer, transfer)

    def _on_stage_0(self, start: Callable[[Work], None], work: Work) -> None:
        try:
            start(work)
        except StageError:
            raise
        except Exception as error:
            # Stage 0 runs on this thread. Its refusal of a window counts as a worker's does: the scheduler is sound.
            log_fault("stage 0 could not run a window", error)
            raise StageError(f"stage 0: it could not run a window ({type(error).__name__})", permanent=True) from error

    def _commit_outputs(self) -> None:
        while received := self._pipeline.receive():
            output, arrived = received
            self._last_output_at = arrived
            if isinstance(output, PageTransfer):
                updates = self._scheduler.on_loaded(output, arrived)
            else:
                updates = self._scheduler.on_output(output, arrived)
            for update in updates:
                self._on_update(update, arrived)
