"""The real engine core, scheduler and proposers in virtual time, against modelled stages and links."""

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.simulator.fake_stage import FakeStage
from bench.simulator.scripts import Calibrated, Script, StandIn
from engine.config.settings import HostSettings
from engine.core.engine_core import EngineCore
from engine.errors import SettingsError
from engine.scheduler.drafting import Drafting
from engine.scheduler.flights import ScheduledSegment
from engine.scheduler.kv.allocation import READERS, StateSizes
from engine.scheduler.request import Update
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.stats import Stats
from engine.speculation.build import speculation_library
from engine.speculation.cost_model import DENSE, Selectivity, WindowLoad
from engine.speculation.memory import Memories
from engine.speculation.probes import measure
from engine.stage.assignment import Assignment
from engine.stage.outputs import CHOICES
from engine.stage.stale import StaleRows
from engine.window import (
    CPU_DECODE_ROWS,
    CPU_WINDOW_ROWS,
    DRAFT_MODEL_ROWS,
    NO_HEAD,
    CancelledRows,
    HeadCosts,
    PageTransfer,
    SegmentOutput,
    Window,
    WindowOutput,
)
from models.limits import PAGE_SIZE
from transport.emulator import Link, Wire

Seconds = Callable[[Window], float]

TYPICAL_STAND_IN = Calibrated(acceptance_rate=0.65)
TRANSFER_PAGE_BYTES = 36  # Its number and its secret.


@dataclasses.dataclass(frozen=True)
class Hosts:
    stages: Sequence[Seconds]
    link: Link
    row_bytes: int
    shared: bool = False  # All stages take turns at one machine.
    handling: float = 0.0003  # Seconds that each hop takes besides its link's.
    drafter: Seconds = lambda window: 0.0
    head: HeadCosts = NO_HEAD
    stand_in: StandIn = TYPICAL_STAND_IN  # For the draft model or the head.
    scheduler: Seconds = lambda window: 0.0  # Stage 0's own work.
    decode_rows: int = CPU_DECODE_ROWS
    selectivity: Selectivity = DENSE
    page_seconds: float | None = None  # For each stage to load a page from its disk. None if they keep none.
    states: int = 0  # Of recurrent layers, in the model and in its draft model.


class _TimedScheduler(Scheduler):
    """Its work takes no virtual time, so a window's whole share of that is charged when the window is built."""

    spend: Callable[[Window], None]

    def build_window(self, now: float) -> tuple[Window, list[ScheduledSegment], WindowLoad] | None:
        built = super().build_window(now)
        if built:
            self.spend(built[0])
        return built


class Simulator:
    """It is the `WindowPipeline` of a real engine core, and that core's clock."""

    def __init__(
        self,
        hosts: Hosts,
        script: Script,
        lanes: int,
        pages: int,
        rows: int = CPU_WINDOW_ROWS,
        cache_dir: Path | None = None,
    ) -> None:
        library = speculation_library(cache_dir or HostSettings().cache_dir.expanduser())
        if not library:
            raise SettingsError("the simulator needs the draft trees, which could not be built")
        self.now = 0.0
        self.stats = Stats()
        self.hosts = hosts
        count = len(hosts.stages)
        self.on_window: Callable[[Window], object] = lambda _: None
        self.on_update: Callable[[Update], object] = lambda _: None
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._outputs = collections.deque[tuple[WindowOutput | PageTransfer, float]]()
        self._machines = [0 if hosts.shared else stage for stage in range(count)]
        self._free_at = [0.0] * count
        self._working = [False] * count
        self._queues = [collections.deque[tuple[Window | PageTransfer, list[float]]]() for _ in range(count)]
        self._stale = [StaleRows() for _ in range(count)]
        self.set_link(hosts.link)
        # The probes run on stages that answer nothing, and leave nothing behind.
        self._answer: Callable[[Window], list[SegmentOutput]] = lambda window: [SegmentOutput((), ())]
        context = min(pages * PAGE_SIZE, 2**20)
        names = [str(machine) for machine in self._machines]
        assignment = Assignment(
            range(1), "float32", pages, lanes, context, rows=rows, decode_rows=hosts.decode_rows, states=hosts.states
        )
        costs = measure(self._trip, names, 1, context, hosts.decode_rows, hosts.selectivity, assignment.records)
        draft_costs = measure(
            lambda window: (WindowOutput(0, [], [hosts.drafter(window)]), 0.0), ["0"], 1, context, DRAFT_MODEL_ROWS
        )
        self.last_stage = FakeStage(script, assignment, hosts.stand_in)
        self._answer = self.last_stage.answers
        self.drafter = FakeStage(script, assignment, hosts.stand_in, guessing=True)
        self._on_own_disk: set[bytes] = set()
        self.has_page = None if hosts.page_seconds is None else self._on_own_disk.__contains__
        self.scheduler = _TimedScheduler(
            lanes=lanes,
            pages=pages,
            prompt_rows=rows,
            costs=costs,
            clock=lambda: self.now,
            stats=self.stats,
            memories=Memories(library),
            has_page=self.has_page,
            recurrent=[StateSizes(assignment.states, assignment.records) for _ in READERS],
        )
        self.scheduler.spend = lambda window: self.wait(hosts.scheduler(window))
        self._drafting = Drafting(
            self.scheduler, draft_costs, self._draft, self.drafter.transfer if self.has_page else None
        )
        self._core = EngineCore(self.scheduler, self, lambda update, _: self.on_update(update), self._drafting)

    def set_link(self, link: Link) -> None:
        self._link = link
        self._wires = [Wire(link, seed) for seed in range(len(self.hosts.stages))]

    def step(self) -> bool:
        """One step of the engine core, or else a wait for the next output. False once there is nothing left to do."""
        if self._core.step():
            return True
        self._await_output()
        return bool(self._outputs)

    def send(self, window: Window) -> None:
        self.on_window(window)
        self._run_first_stage(window)

    def transfer(self, transfer: PageTransfer) -> None:
        if transfer.action == "save":
            self._on_own_disk.update(transfer.keys)
        self._run_first_stage(transfer)

    def cancel(self, notice: CancelledRows) -> None:
        one_way_seconds = self._link.rtt_ms / 2000
        for stale in self._stale[1:]:
            self._at(self.now + one_way_seconds, functools.partial(stale.add, notice))

    def receive(self) -> tuple[WindowOutput | PageTransfer, float] | None:
        return self._outputs.popleft() if self._outputs else None

    def wait(self, seconds: float) -> None:
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self._next_event()
        self.now = end

    def _trip(self, window: Window) -> tuple[WindowOutput, float]:
        start = self.now
        self._run_first_stage(window)
        self._await_output()
        output = self._outputs.popleft()[0]
        assert isinstance(output, WindowOutput)
        return output, self.now - start

    def _run_first_stage(self, window: Window | PageTransfer) -> None:
        """Stage 0 computes on the engine's own thread."""
        self._arrive(0, window, [])
        while self._working[0]:
            self._next_event()

    def _draft(self, window: Window) -> WindowOutput:
        seconds = self.hosts.drafter(window)
        self.wait(self._reserve(0, seconds) - self.now)
        return WindowOutput(0, self.drafter.answers(window), [seconds])

    def _await_output(self) -> None:
        while self._events and not self._outputs:
            self._next_event()

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def _next_event(self) -> None:
        self.now, _, action = heapq.heappop(self._events)
        action()

    def _reserve(self, stage: int, seconds: float) -> float:
        """When work that starts in its turn will end."""
        machine = self._machines[stage]
        self._free_at[machine] = max(self._free_at[machine], self.now) + seconds
        return self._free_at[machine]

    def _arrive(self, stage: int, window: Window | PageTransfer, seconds: list[float]) -> None:
        self._queues[stage].append((window, seconds))
        self._work(stage)

    def _work(self, stage: int) -> None:
        if self._working[stage] or not self._queues[stage]:
            return
        work, seconds = self._queues[stage].popleft()
        last = stage == len(self._queues) - 1
        if isinstance(work, PageTransfer):
            busy = len(work.pages) * (self.hosts.page_seconds or 0.0) if work.action == "load" else 0.0
            size = TRANSFER_PAGE_BYTES * len(work.keys)
            output: WindowOutput | PageTransfer | None = None
            if last:
                done = self.last_stage.transfer(work)
                output = dataclasses.replace(done, seconds=busy) if work.action == "load" else None
        else:
            work = self._stale[stage].prune(work)[0]
            seconds = [*seconds, self.hosts.stages[stage](work) if work.entries else 0.0]
            answers = self._answer(work) if last else []
            drafting = _head_seconds(answers, self.hosts.head)
            busy = seconds[-1] + drafting
            size = 0 if last else work.rows * self.hosts.row_bytes
            output = WindowOutput(work.id, answers, seconds, drafting, self.hosts.head) if last else None

        def finish() -> None:
            self._working[stage] = False
            arrival = self.now
            if len(self._queues) > 1 and (output or not last):
                arrival = self._wires[stage].arrival(self.now, size) + self.hosts.handling
            if output:
                self._at(arrival, lambda: self._outputs.append((output, arrival)))
            elif not last:
                self._at(arrival, lambda: self._arrive(stage + 1, work, seconds))
            self._work(stage)

        self._working[stage] = True
        self._at(self._reserve(stage, busy), finish)


def _head_seconds(answers: Sequence[SegmentOutput], costs: HeadCosts) -> float:
    levels = 0
    for answer in answers:
        depths: list[int] = []
        for origin in answer.draft_origins:
            depths.append(depths[origin // CHOICES] + 1 if depths else 1)
        levels = max([levels, *depths])
    return costs.seconds(levels, nodes=sum(len(answer.drafts) for answer in answers)) if levels else 0.0
