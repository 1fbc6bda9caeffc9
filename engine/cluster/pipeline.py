"""Stage 0's end of the pipeline, for one epoch: runs the first stage, sends windows on, and reads what comes back."""

import collections
import math
import queue
import time
from collections.abc import Sequence

from engine.cluster import codec
from engine.cluster.links import StageLinks
from engine.cluster.page_secrets import OwnDisk
from engine.cluster.stage_loader import StageLoader
from engine.cluster.work_frames import Encoding, RowFormat, WorkCoder
from engine.errors import DeviceError, StageError
from engine.stage.assignment import Assignment
from engine.stage.interface import Activations, Stage
from engine.stage.outputs import MalformedOutputError, PackedOutput, check_values, unpack_output
from engine.stage.packed_window import MalformedWindowError
from engine.stage.packer import Packer, SentWindow
from engine.stage.step_queue import Result, StepQueue
from engine.window import CancelledRows, PageTransfer, Window, WindowOutput
from transport import stage_pb2 as pb
from transport.stream import LinkError


class Pipeline:
    """A `WindowPipeline`. One thread drives it."""

    def __init__(
        self,
        stage: Stage,
        loader: StageLoader,
        links: StageLinks,
        assignments: Sequence[Assignment],
        *,
        encoding: Encoding,
        disk: OwnDisk | None,
        timeout: float,
        streamed_prompt: int,
        has_kept_caches: bool,
    ) -> None:
        """`disk` is None unless every stage keeps pages. `streamed_prompt` is as in `Assignment`."""
        self.streamed_prompt = streamed_prompt
        self.has_kept_caches = has_kept_caches  # Whether every stage still holds the KV of the epoch before.
        self.keeps_pages = disk is not None
        self._loader = loader
        self._links = links
        self._encoding = encoding
        self._disk = disk
        self._timeout = timeout
        self._config = stage.config
        self._coder = WorkCoder(RowFormat.of(stage.assignment, stage.config.residual_size, stage.config.streams))
        self._packer = Packer(stage.assignment, stage.config.vocab_size)
        self._steps = StepQueue(stage, self._step_failed, disk.pages if disk else None)
        self._in_flight: collections.deque[SentWindow | PageTransfer] = collections.deque()
        self._cancelled: dict[int, set[int]] = {}  # The slots of the rows that an output may leave out, by window.
        # Of the states that an output may carry: the final one, and then any that are recorded at boundaries.
        recorded = 0 if assignments[-1].head else len(assignments[-1].boundaries)
        self._state_width = (1 + recorded) * stage.config.hidden_size

    def close(self) -> None:
        """Any thread may call it."""
        self._steps.close()

    def finish(self) -> None:
        """Closes it, and waits until stage 0's device is free for another epoch."""
        self._steps.join()
        self._disk = None

    def send(self, window: Window) -> None:
        """On a CPU it returns once stage 0 has run the window. On an accelerator it waits only for room behind the
        one that is running. Workers check a window as the packer does, so a malformed one is caught here.
        """
        try:
            sent = self._packer.pack(window)
        except MalformedWindowError as error:
            raise StageError(f"stage 0: {error}", permanent=True, lanes=self._packer.faulty_lanes(window)) from None
        self._in_flight.append(sent)
        try:
            self._steps.submit(sent.packed, x=None, seconds=(), deliver=self._pass_on)
        except DeviceError as error:
            raise self._own_error(error) from None

    def transfer(self, transfer: PageTransfer) -> None:
        assert self._disk
        if transfer.action == "load":
            self._in_flight.append(transfer)
        try:
            self._steps.transfer(self._disk.secrets.for_stages(transfer), deliver=self._pass_on)
        except DeviceError as error:
            raise self._own_error(error) from None

    def cancel(self, cancelled: CancelledRows) -> None:
        """Straight to every worker, where it may arrive before the windows that it names."""
        if not self._links.remotes:
            return
        for window, slot in zip(cancelled.windows, cancelled.slots, strict=True):
            self._cancelled.setdefault(window, set()).add(slot)
        frame = pb.Frame(cancelled=pb.CancelledRows(windows=cancelled.windows, slots=cancelled.slots))
        for remote in self._links.remotes:
            remote.control.send(frame)

    def receive(self, timeout: float = 0.0) -> tuple[WindowOutput | PageTransfer, float] | None:
        """The next output and when it came, if it comes in time. One that is malformed counts as a lost stage."""
        if not timeout and self._links.is_quiet():
            return None
        try:
            stage, news, arrived = self._links.take(timeout)
        except queue.Empty:
            return None
        if stage != len(self._links.remotes) or not self._in_flight:
            raise self._links.error(stage, LinkError("it sent an unexpected frame"))
        sent = self._in_flight.popleft()
        try:
            if isinstance(sent, PageTransfer):
                return self._read_loaded(news, sent), arrived
            return self._read_output(news, sent), arrived
        except MalformedOutputError as error:
            raise self._links.error(stage, LinkError(str(error))) from None

    def trip(self, window: Window) -> tuple[WindowOutput, float]:
        """Takes one window through an idle pipeline, and times it."""
        start = time.monotonic()
        self.send(window)
        received = self.receive(self._timeout)
        if not received:
            raise self.silence(window.id)
        output, arrived = received
        assert isinstance(output, WindowOutput)
        return output, arrived - start

    def await_transfers(self, timeout: float) -> None:
        """Of an idle pipeline. A save has no answer, so an empty load follows them round."""
        self.transfer(PageTransfer("load", (), ()))
        self.receive(timeout)

    def silence(self, awaited_id: int) -> StageError:
        """Every stage is there, and one has not run this window or load."""
        seconds = self._timeout
        remotes = self._links.remotes
        if not remotes:
            return StageError(f"stage 0: no reply for {seconds:g} s", silent=seconds)
        behind = (stage for stage, remote in enumerate(remotes, 1) if remote.heartbeat.window < awaited_id)
        return self._links.error(next(behind, len(remotes)), LinkError(f"no reply for {seconds:g} s", silent=seconds))

    def leaving_worker(self) -> StageError | None:
        """If a worker has been told to stop, and waits for the requests that are running."""
        for stage, remote in enumerate(self._links.remotes, 1):
            if remote.heartbeat.leaving:
                return self._links.error(stage, LinkError("it is shutting down"))
        return None

    def has_page(self, key: bytes) -> bool:
        """Whether stage 0's disk has the page with this key of the prefix cache."""
        return self._disk is not None and self._disk.pages.has(self._disk.secrets.of(key))

    def _pass_on(self, result: Result) -> None:
        """On an accelerator, this runs on the collector's thread."""
        if isinstance(result, Activations):
            frame = self._coder.write(result.window, result.x, result.seconds, self._encoding)
            self._links.streams[0].send(frame)
        elif isinstance(result, PageTransfer) and self._links.remotes:
            self._links.streams[0].send(codec.pages_frame(result))
        elif isinstance(result, PackedOutput) or result.action == "load":
            self._links.announce(0, result)

    def _read_output(self, news: object, sent: SentWindow) -> WindowOutput:
        if isinstance(news, PackedOutput):
            return unpack_output(news, sent, self._state_width)
        if not isinstance(news, pb.Output):
            raise MalformedOutputError("it does not answer the window")
        output = unpack_output(codec.read_output(news, sent.packed), sent, self._state_width)
        stages = 1 + len(self._links.remotes)
        cancelled = self._cancelled.pop(output.id, ())
        check_values(output, sent, vocabulary=self._config.vocab_size, stages=stages, cancelled=cancelled)
        return output

    def _read_loaded(self, news: object, sent: PageTransfer) -> PageTransfer:
        if not isinstance(news, PageTransfer | pb.Pages) or news.id != sent.id or not 0 <= news.seconds < math.inf:
            raise MalformedOutputError("it does not answer the load")
        return sent.keeping(news.pages, news.seconds)

    def _step_failed(self, error: Exception) -> None:
        self._loader.drop()  # Even if the epoch ends before anyone receives this.
        self._links.announce(0, error)

    def _own_error(self, error: DeviceError) -> StageError:
        self._loader.drop()  # A failed step may have consumed the donated cache.
        return StageError(f"stage 0: {error}", permanent=True)
