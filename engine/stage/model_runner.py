"""Compiles every bucket for a run of loaded layers, and runs windows: `submit` starts one, and `collect` ends it."""

import bisect
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import jax
import ml_dtypes
import numpy as np

from engine.errors import DeviceError
from engine.stage import head_timing, outputs
from engine.stage.assignment import Assignment
from engine.stage.caches import CacheArrays
from engine.stage.compiled import Compiled, Launching, compile_all, slower_launchings
from engine.stage.hardware.devices import Devices
from engine.stage.hardware.machine import caching_on_every_host
from engine.stage.input_batch import BatchLayout, buckets_of, updates_for
from engine.stage.interface import Activations, Followers, Provenance, Records, StepResult
from engine.stage.masks import StageMasks
from engine.stage.outputs import PackedOutput
from engine.stage.packed_window import STREAMED, WANTS_STATES, PackedWindow
from engine.stage.packer import Packer
from engine.stage.page_copier import NothingToCopy, PageCopier
from engine.stage.programs import Programs
from engine.stage.step import Model, Results
from engine.window import NO_HEAD, Window, WindowOutput
from models.checkpoint.files import Progress
from models.kernels.interface import Kernels
from models.limits import MAX_TOP_LOGPROBS

log = logging.getLogger(__name__)

TRIAL_RUNS = 3  # XLA runs a program once as it is, and captures its graph in the second run.
# Left free below the pool. XLA's best fit then puts windows and results there, and not where they would shift a step's
# temporaries, which makes XLA record the step's graph again.
GAP_BYTES = 4 << 20
BRIEF_SECONDS = 0.0005  # A step this short is over before it could gain anything from having the cores to itself.
MOST_DRAFT_SHARE = 0.9  # Of a step's time that is put down to drafting.


class Submitted(NamedTuple):
    window: PackedWindow
    layout: BatchLayout
    results: Results | None  # On the device, and perhaps not yet computed. None if the window had no work left.
    earlier_seconds: Sequence[float]  # The compute of the stages before.
    started: float


class ModelRunner:
    """A `Stage`. One thread submits. Windows are collected in the same order, by that thread or by one other."""

    def __init__(
        self,
        models: Sequence[Model],
        devices: Devices,
        kernels: Kernels,
        assignment: Assignment,
        progress: Progress,
        turn: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
        followers: Followers | None = None,
        streams: bool = False,
        provenance: Provenance | None = None,
    ) -> None:
        """`models` has one for each local device. Within a `turn`, no other stage uses this machine's cores.

        A stage that `streams` can bring its experts from RAM to the device.
        """
        self.model = models[0]
        self.assignment = assignment
        self.kernels = kernels
        self.provenance = provenance or Provenance()
        self.config = self.model.trunk.config
        self.first = self.model.trunk.first
        self.last = self.model.trunk.last
        # Of the rows that it takes and gives: the residual stream, and then any running sum for a draft head.
        self.input_width = self.config.residual_size + self.model.sum_widths[0]
        own_width = self.config.hidden_size if self.last else self.config.residual_size
        self.output_width = own_width + (0 if self.model.drafter else self.model.sum_widths[1])
        self.asynchronous = devices.asynchronous
        self.identity = secrets.randbits(64)  # Of what its cache holds.
        self.step_seconds = 0.0  # Of the last compiled step alone, on a CPU.
        self._devices = devices
        self._turn = turn
        self._followers = followers
        self._packer = Packer(assignment, self.config.vocab_size)
        self._masks = StageMasks(self.config.vocab_size, devices.share)
        self._buckets = buckets_of(assignment)
        self._layouts = [BatchLayout(bucket, assignment.decode_rows, assignment.records) for bucket in self._buckets]
        self._answer_columns = outputs.answer_columns(min(MAX_TOP_LOGPROBS, self.config.vocab_size))
        self._brief_buckets: set[int] = set()  # Those whose last step was brief, which run without a turn.
        self._head_costs = NO_HEAD
        self._models = models
        self.streams = streams
        self._is_tried = not devices.are_cards
        self._drafter_timed = self.model.drafter is None
        self._finished = 0.0  # When the device last finished a window.
        self.cache: CacheArrays
        self._compiled: Compiled
        self._prepare(Launching(kernels), progress)
        with caching_on_every_host():
            head = f"{assignment.head} at {assignment.boundaries}" if assignment.head else ""
            caches = self.model.caches(kernels, assignment)
            self._page_copier, self._state_copier = (
                PageCopier(caches, specs, devices, head) if specs else NothingToCopy()
                for specs in (caches.by_slot, caches.by_state)
            )
        if not self._is_tried and not devices.span_hosts:
            self._try_buckets(progress)

    def submit(self, window: PackedWindow, x: np.ndarray | None, seconds: Sequence[float] = ()) -> Submitted:
        layout = self._layout(window)
        forbidden = self._forbidden(window, layout)
        if self._followers:
            self._followers.submit(window, x)
        try:
            if not self._is_tried:  # Only now is every host of the stage known to have loaded.
                self._try_buckets(lambda *_: None)
            if not self._drafter_timed:
                self._time_drafter()
            if layout.rows in self._brief_buckets:
                return self._dispatch(window, layout, x, forbidden, seconds)
            with self._turn():
                return self._dispatch(window, layout, x, forbidden, seconds)
        except Exception as error:
            self._fail(error)

    def collect(self, submitted: Submitted) -> StepResult:
        try:
            if self.last:
                return self._collect_output(submitted)
            return self._collect_activations(submitted)
        except Exception as error:
            self._fail(error)

    def record_sizes(self, page: int) -> Mapping[str, int]:
        return self._copier_of(page)[0].record_sizes

    def read_page(self, page: int) -> Callable[[], Records]:
        copier, number = self._copier_of(page)
        try:
            return copier.read(self.cache, number)
        except (RuntimeError, ValueError) as error:  # A step that failed has consumed the cache.
            raise DeviceError(f"its device failed: {error}".splitlines()[0]) from None

    def write_page(self, page: int, records: Records) -> None:
        copier, number = self._copier_of(page)
        try:
            self.cache = copier.write(self.cache, number, records)
        except Exception as error:
            self._fail(error)

    def run(self, window: Window, x: np.ndarray | None) -> WindowOutput:
        """Packs, runs and reads one window on a last stage that has no pipeline, such as a draft model."""
        sent = self._packer.pack(window)
        packed = self.collect(self.submit(sent.packed, x))
        assert isinstance(packed, PackedOutput)
        return outputs.unpack_output(packed, sent, self.output_width)

    def faulty_lanes(self, window: Window) -> list[int]:
        """The lanes to blame for a window that `run` has refused."""
        return self._packer.faulty_lanes(window)

    def time_step(self, window: Window, x: np.ndarray | None, layout: BatchLayout | None = None) -> float:
        """The seconds of the compiled step alone, with its inputs already on the device."""
        packed = self._packer.pack(window).packed
        layout = layout or self._layout(packed)
        self._update(packed)
        words = layout.fill(packed, with_changes=False)
        inputs = (*self._devices.share((words, _padded(x, layout.rows))), self._forbidden(packed, layout))
        jax.block_until_ready((inputs, self.cache))
        start = time.perf_counter()
        self.cache, results = self._compiled.steps[layout.rows](self._weights, self.cache, inputs)
        jax.block_until_ready(results)
        return time.perf_counter() - start

    def _copier_of(self, page: int) -> tuple[PageCopier | NothingToCopy, int]:
        pages = self.assignment.pages
        return (self._page_copier, page) if page < pages else (self._state_copier, page - pages)

    def _layout(self, window: PackedWindow) -> BatchLayout:
        rows = window.count
        if self.streams and window.rows[:, STREAMED].any():
            rows = max(rows, self.assignment.decode_rows + 1)  # Only a prompt's buckets can stream.
        return self._layouts[bisect.bisect_left(self._buckets, rows)]

    def _forbidden(self, window: PackedWindow, layout: BatchLayout) -> Any:
        if not self.last:
            return None
        self._masks.read(window)
        return self._masks.forbidden(window, layout.sampled)

    def _dispatch(
        self, window: PackedWindow, layout: BatchLayout, x: np.ndarray | None, forbidden: Any, seconds: Sequence[float]
    ) -> Submitted:
        started = time.perf_counter()
        changes_in_step = window.count > 0 and layout.holds_changes(window)
        if not changes_in_step:
            self._update(window)
        if not window.count and not window.sections.tape:  # Folds go ahead, whatever has become of the rows.
            return Submitted(window, layout, None, seconds, started)
        inputs = (layout.fill(window, with_changes=changes_in_step), _padded(x, layout.rows), forbidden)
        called = time.perf_counter()
        self.cache, results = self._compiled.steps[layout.rows](self._weights, self.cache, inputs)
        wanted = results.words if self.last else results.states
        if self.asynchronous:
            wanted.copy_to_host_async()
        else:
            wanted.block_until_ready()  # The turn must last as long as the step.
        self.step_seconds = time.perf_counter() - called
        if self.step_seconds < BRIEF_SECONDS:
            self._brief_buckets.add(layout.rows)
        else:
            self._brief_buckets.discard(layout.rows)
        return Submitted(window, layout, results, seconds, started)

    def _update(self, window: PackedWindow) -> None:
        for changes in updates_for(window):
            self.cache, _ = self._compiled.updater(None, self.cache, changes)

    def _collect_activations(self, submitted: Submitted) -> Activations:
        window = submitted.window
        if submitted.results is None:
            nothing = np.empty((0, self.output_width), np.float32)
            return Activations(window, nothing, [*submitted.earlier_seconds, 0.0])
        x = np.asarray(submitted.results.states)[: window.count]
        return Activations(window, x, [*submitted.earlier_seconds, self._finish(submitted)])

    def _collect_output(self, submitted: Submitted) -> PackedOutput:
        window = submitted.window
        results = submitted.results
        columns = outputs.answer_columns(window.top_logprobs)
        if results is None:
            nothing = np.empty((0, columns), np.int32)
            return PackedOutput(window.id, nothing, outputs.NO_DRAFTS, b"", [*submitted.earlier_seconds, 0.0])
        words = np.asarray(results.words)
        seconds = self._finish(submitted)
        end = submitted.layout.sampled * self._answer_columns
        answers = words[:end].reshape(-1, self._answer_columns)[: len(window.sampled), :columns]
        drafts = outputs.NO_DRAFTS
        draft_seconds = 0.0
        if self.model.drafter:
            drafts = words[end:].reshape(-1, outputs.DRAFT_COLUMNS)
            drafts = drafts[drafts[:, outputs.LANE] != outputs.NO_LANE]
            draft_seconds = min(head_timing.seconds_for(drafts, self._head_costs), MOST_DRAFT_SHARE * seconds)
        return PackedOutput(
            id=window.id,
            rows=answers,
            drafts=drafts,
            states=_wanted_states(window, results),
            seconds=[*submitted.earlier_seconds, seconds - draft_seconds],
            draft_seconds=draft_seconds,
            head_costs=self._head_costs,
        )

    def _finish(self, submitted: Submitted) -> float:
        """The seconds that the window had the device for, which leaves out its wait behind the one before."""
        started = max(submitted.started, self._finished)
        self._finished = time.perf_counter()
        return self._finished - started

    def _fail(self, error: Exception) -> NoReturn:
        if self._followers:
            self._followers.abandon(error)
        if not isinstance(error, jax.errors.JaxRuntimeError | MemoryError):
            raise error
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            cure = "close other programs that use it, or give a lower --kv-cache-gib"
            raise DeviceError(f"its device ran out of memory; {cure}") from None
        raise DeviceError(f"its device failed: {error}".splitlines()[0]) from None

    def _prepare(self, launching: Launching, progress: Progress) -> None:
        devices = self._devices
        self.kernels = launching.kernels
        with caching_on_every_host(), jax.default_device(devices.local[0][1]):
            programs = Programs(self._models, devices, self.kernels, self.assignment, self.streams)
            self._weights = programs.weights
            self.cache = {}  # The device has no room for two.
            gap = devices.zeros(jax.ShapeDtypeStruct((GAP_BYTES,), np.uint8)) if devices.are_cards else None
            self.cache = devices.zeros(programs.cache_shapes)
            del gap
            self._compiled = compile_all(programs, devices, self._buckets, launching.as_graph, progress)

    def _try_buckets(self, progress: Progress) -> None:
        """A graph that compiles may still fail when it first runs. This writes the empty cache's first slot."""
        slower = slower_launchings(self.kernels)
        while fault := self._first_fault():
            launching = next(slower, None)
            if launching is None:
                raise fault
            log.warning("a step failed (%s); going on without %s", str(fault).splitlines()[0][:200], launching.lacks)
            del fault  # Its traceback holds the cache.
            self._prepare(launching, progress)
        self._is_tried = True

    def _first_fault(self) -> Exception | None:
        window = head_timing.one_row(depth=2)
        ballast = []  # It moves each run's inputs, so that the graph is also updated.
        try:
            for layout in self._layouts:
                for _ in range(TRIAL_RUNS):
                    ballast.append(self._devices.share(np.zeros(layout.rows, np.int32)))
                    self.time_step(window, self._any_row(), layout)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises the second for some errors of a handler.
            return error
        return None

    def _time_drafter(self) -> None:
        """Just before the first window. The cache is still empty then, and every host of the stage is known to have
        loaded: a step would wait for ever for one that had not.
        """
        with self._turn():
            self._head_costs = head_timing.time_head(lambda window: self.time_step(window, self._any_row()))
        self._drafter_timed = True

    def _any_row(self) -> np.ndarray | None:
        return None if self.first else np.ones((1, self.input_width), np.float32)


def _padded(x: np.ndarray | None, rows: int) -> np.ndarray | None:
    if x is None or len(x) == rows:
        return x
    padded = np.zeros((rows, x.shape[1]), np.float32)
    padded[: len(x)] = x
    return padded


def _wanted_states(window: PackedWindow, results: Results) -> bytes:
    wanted = window.rows[:, WANTS_STATES].nonzero()[0]
    if not len(wanted):
        return b""
    return np.asarray(results.states)[wanted].astype(ml_dtypes.bfloat16).tobytes()
