"""The engine's thread: joins the stages, then takes turns between replies, the draft model and new windows."""

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable

from engine.cluster.local import LocalStages
from engine.cluster.pipeline import Pipeline
from engine.cluster.plan import Planner, storage_dtype
from engine.errors import BusyError, SettingsError, StageError
from engine.generation import Generation
from engine.progress import Bars
from engine.scheduler.drafting import Drafting
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Request
from engine.scheduler.tally import Tally
from engine.settings import Settings
from engine.speculation.costs import Costs, measure
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.stage import Stage
from engine.window import MAX_ROWS, Reply, Window
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.errors import ModelError

log = logging.getLogger(__name__)

MAX_WAITING = 256  # Requests beyond those that can run.
RETRY_SECONDS = 0.5


class Loop:
    """Other threads call `submit`, `cancel` and `close`, and read the attributes."""

    def __init__(
        self, host: Host, settings: Settings, local: LocalStages, planner: Planner, draft_model: Checkpoint | None
    ) -> None:
        self._host, self._settings, self._local = host, settings, local
        self._planner, self._draft_model = planner, draft_model
        self._woken, self._bars = threading.Event(), Bars()
        self.pipeline = Pipeline(host, settings, self._bars, self._woken.set)
        self._drafter: Stage | None = None
        self._commands: queue.SimpleQueue[tuple[Callable[[Scheduler, Request], None], Request]] = queue.SimpleQueue()
        self._generations: dict[Request, Generation] = {}
        self.changed = threading.Condition()  # Guards `_generations`, and announces the attributes below.
        self.trouble: str | None = "the model is loading"  # Why no token can cross the stages.
        self.unreachable_since: float | None = None
        self.fatal: Exception | None = None
        self.scheduler: Scheduler | None = None
        self.draft_costs: Costs | None = None
        self.downloaded = False  # With --download-only.
        self.tally = Tally()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, generations: list[Generation]) -> None:
        with self.changed:
            if self.trouble:
                raise StageError(self.trouble)
            if len(self._generations) + len(generations) > self._settings.max_batch + MAX_WAITING:
                raise BusyError(f"the queue is full, with {MAX_WAITING} requests waiting")
            for generation in generations:
                self._generations[generation.request] = generation
                self._commands.put((Scheduler.submit, generation.request))
        self._woken.set()

    def cancel(self, generation: Generation) -> None:
        with self.changed:
            if self._generations.pop(generation.request, None):
                self._commands.put((Scheduler.cancel, generation.request))
        self._woken.set()

    def close(self) -> None:
        self._closed.set()
        self._fail("the engine is closed")
        self.pipeline.leave()
        self._woken.set()
        self._local.close()
        self._thread.join(timeout=30)

    def _run(self) -> None:
        try:
            peers = self._settings.peers or self._local.addresses()
            while not self._closed.is_set():
                try:
                    if self._settings.download_only:
                        return self._download(list(peers))
                    self._serve(*self._join(list(peers)))
                except StageError as error:
                    self._recover(error)
        except Exception as error:
            if not self._closed.is_set():
                if not isinstance(error, StageError | ModelError | SettingsError):
                    log.exception("the engine failed")
                self.fatal = error
                self._fail(str(error))
        finally:
            self._bars.close()
            self.pipeline.leave()

    def _recover(self, error: StageError) -> None:
        """Before the first ready, a refusal means a wrong setting. After it, the right worker may yet return."""
        self.pipeline.leave()
        self._bars.close()
        if self._closed.is_set() or (error.permanent and not self.scheduler):
            raise error
        if str(error) != self.trouble:
            log.warning("%s; trying again", error)
        self.unreachable_since = self.unreachable_since or time.monotonic()
        self._fail(str(error))
        self._closed.wait(RETRY_SECONDS)
        self._local.check()

    def _download(self, peers: list[str]) -> None:
        self.pipeline.join(peers, self._planner, self._progress("stage 0"), download_only=True)
        if self._draft_model:
            self._host.download(self._whole(self._draft_model), self._progress("draft model"), self._draft_model)
        self.downloaded = True
        self._fail("the engine was started only to download")

    def _whole(self, model: Checkpoint) -> Assignment:
        """A draft model's assignment. It uses the pipeline's lanes and pages."""
        layers, dtype = range(model.config.num_hidden_layers), storage_dtype(model.config, self._settings)
        return dataclasses.replace(
            self.pipeline.assignments[0], layers=layers, dtype=dtype, mtp="", devices=1, rows=MAX_ROWS
        )

    def _join(self, peers: list[str]) -> tuple[Scheduler, Drafting | None]:
        config, draft_model = self._host.checkpoint.config, self._draft_model
        self.pipeline.join(peers, self._planner, self._progress("stage 0"))
        own = self.pipeline.assignments[0]
        if draft_model and (not self._drafter or self._drafter.assignment != self._whole(draft_model)):
            self._drafter = None
            self._drafter = self._host.load(self._whole(draft_model), self._progress("draft model"), draft_model)
        self._bars.close()
        costs = measure(self.pipeline.trip, self.pipeline.machines, config.vocab_size, own.max_context)
        scheduler, drafting = Scheduler(own.lanes, own.pages, costs, time.monotonic, self.tally, own.rows), None
        if self._drafter:
            self.draft_costs = measure(
                lambda window: (self._draft(window), 0.0), ["stage 0"], config.vocab_size, own.max_context
            )
            drafting = Drafting(scheduler, self.draft_costs, self._draft)
        with self.changed:
            if self.scheduler:
                log.info("every stage is back")
            self._commands = queue.SimpleQueue()
            self.scheduler, self.unreachable_since = scheduler, None
            self.trouble = self.trouble if self._closed.is_set() else None
            self.changed.notify_all()
        return scheduler, drafting

    def _serve(self, scheduler: Scheduler, drafting: Drafting | None) -> None:
        heard = 0.0
        while not self._closed.is_set():
            self._woken.clear()
            while received := self.pipeline.receive():
                heard = received[1]
                self._deliver(scheduler, *received)
            with contextlib.suppress(queue.Empty):
                while True:
                    command, request = self._commands.get_nowait()
                    command(scheduler, request)
            if notice := scheduler.notice():
                self.pipeline.declare(notice)
            if (drafted := drafting and drafting.step()) == "guessed":
                continue
            if window := scheduler.next_window():
                self.pipeline.send(window)
            elif drafted:
                continue
            elif not scheduler.flights:
                self._woken.wait()
            elif (
                left := max(heard, scheduler.flights[0].sent_at) + self._settings.stage_timeout - time.monotonic()
            ) > 0:
                self._woken.wait(left)
            else:
                raise self.pipeline.silence()

    def _deliver(self, scheduler: Scheduler, reply: Reply, arrived: float) -> None:
        for update in scheduler.on_reply(reply, arrived):
            if (generation := self._generations.get(update.request)) and generation.advance(update, arrived):
                self.cancel(generation)

    def _draft(self, window: Window) -> Reply:
        assert self._drafter
        return self._drafter.reply(window, None)

    def _fail(self, reason: str) -> None:
        with self.changed:
            self.trouble, failed, self._generations = reason, self._generations, {}
            self.changed.notify_all()
        for generation in failed.values():
            generation.deliver(StageError(reason))

    def _progress(self, who: str) -> Progress:
        def report(activity: str, done: int, total: int) -> None:
            if self._closed.is_set():
                raise StageError("the engine is closed")
            self.unreachable_since = None
            self._bars.of(who)(activity, done, total)

        return report
