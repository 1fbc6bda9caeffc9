"""A stage after the first. It does what stage 0 assigns, and keeps its weights for the next stage 0."""

import contextlib
import dataclasses
import functools
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from engine.cluster import codec
from engine.cluster.activity import Activity
from engine.cluster.assignment_check import check_address, checked_assignment
from engine.cluster.routes import try_route
from engine.cluster.stage_loader import StageLoader
from engine.cluster.work_frames import EXACT, Encoding, RowFormat, WorkCoder
from engine.errors import DeviceError
from engine.progress import Bars
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.interface import Activations, Stage
from engine.stage.packed_window import MalformedWindowError
from engine.stage.stale import StaleRows
from engine.stage.step_queue import Result, StepQueue
from engine.stage.window_checker import WindowChecker
from engine.window import CancelledRows, PageTransfer
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import read_samples, report_weights
from models.checkpoint.files import Progress
from models.errors import ModelError
from transport import stage_pb2 as pb
from transport.joining import Joiner
from transport.pings import answer_ping
from transport.stream import LinkError, Stream
from transport.streams import GRACE_SECONDS, SILENCE_SECONDS, Listener, dial

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.2
GUEST = "it was invited, and dials only stage 0"
ABANDONED_SECONDS = 30.0  # Of silence from its stage 0, after which it is free for another, or for the same again.
STANDBY_SECONDS = 300.0  # The same, on a stream that holds up nothing. Stage 0 may be planning, or loading.


class Serving(NamedTuple):
    """What runs an epoch's windows."""

    inward: WorkCoder
    onward: WorkCoder
    input_width: int
    pages: int  # With the states.
    checker: WindowChecker
    steps: StepQueue


@dataclasses.dataclass
class Epoch:
    """One joining of the stages, from stage 0's Open until any of its streams ends."""

    opening: pb.Open
    control: Stream
    streams: list[Stream] = dataclasses.field(default_factory=list)
    onward: Stream | None = None  # To the next stage, or to stage 0's relay.
    serving: Serving | None = None
    stale: StaleRows = dataclasses.field(default_factory=StaleRows)
    window: int = 0  # The last that it has run.
    activity: Activity = dataclasses.field(default_factory=Activity)

    def end(self) -> None:
        self.serving = None
        for stream in [self.control, *self.streams]:
            stream.close()


class Worker:
    def __init__(
        self, host: Host, address: str, bars: Bars | None = None, join_as: str | None = None, is_guest: bool = False
    ) -> None:
        """It listens on `address`; or, given an id to `join_as`, it only dials out, to the stage 0 that is there.

        A guest, which was invited, dials no other host, whatever stage 0 asks.
        """
        self._is_guest = is_guest
        self._host = host
        self._bars = bars
        self._capabilities = host.machine.capabilities
        self._epoch: Epoch | None = None
        self._instance = secrets.randbits(64)
        self._loader = StageLoader(host)
        self._steps: StepQueue | None = None
        self._owner = 0  # Whose KV the stage holds.
        self._leaving = False
        self._closed = False
        self._joining = threading.Lock()
        self._device = threading.Lock()
        self._streams: Listener | Joiner
        if join_as:
            self._streams = Joiner(address, join_as, host.checkpoint.fingerprint, self._serve, host.key, is_guest)
            self.address = join_as
        else:
            self._streams = Listener(address, host.checkpoint.fingerprint, self._serve, key=host.key)
            self.address = self._streams.address

    @property
    def fatal(self) -> LinkError | None:
        """Why it can never join its stage 0."""
        return self._streams.fatal if isinstance(self._streams, Joiner) else None

    def drain(self, seconds: float) -> None:
        """Asks stage 0 to start no more requests, and waits until it has finished the others and left."""
        self._leaving = True
        deadline = time.monotonic() + seconds
        while self._epoch and self._epoch.serving and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self) -> None:
        """A load that is under way is given up at its next step."""
        self._closed = True
        self._streams.close()
        self._free_stage()

    def _free_stage(self) -> None:
        self.finish_steps()
        self._loader.drop()

    def _serve(self, opening: pb.Open, stream: Stream) -> None:
        if opening.purpose == pb.Open.STANDBY:
            return self._stand_by(opening, stream)
        epoch = self._join(opening, stream)
        self._welcome(stream)
        with self._reporting(epoch):
            if stream is epoch.control:
                stream.beat(ABANDONED_SECONDS, lambda: self._heartbeat(epoch))
                self._take_assignment(epoch)
                _serve_control(epoch, self._host.checkpoint)
            if stream is epoch.onward:
                stream.beat(ABANDONED_SECONDS)
                _receive(stream, "to stage 0's relay")
                raise LinkError("it got an unexpected frame from stage 0's relay")
            stream.beat(None)
            while True:
                self._run(epoch, _receive(stream, "from the stage before"))

    def _welcome(self, stream: Stream) -> None:
        frame = codec.welcome_frame(self._capabilities)
        frame.welcome.instance = self._instance
        stream.send(frame)

    def _heartbeat(self, epoch: Epoch) -> pb.Heartbeat:
        epoch.activity.log_if_due()
        onward = epoch.onward or epoch.control
        return pb.Heartbeat(
            window=epoch.window, leaving=self._leaving, onward_seconds=onward.round_trip, onward_bytes=onward.sent_bytes
        )

    def _join(self, opening: pb.Open, stream: Stream) -> Epoch:
        with self._joining:
            current = self._epoch
            if opening.purpose == pb.Open.CONTROL:
                if self._fence(opening):
                    raise LinkError("it is already a stage of this pipeline; name each worker once", permanent=True)
                self._epoch = Epoch(opening, stream)
                return self._epoch
            if opening.purpose == pb.Open.JOIN:
                raise LinkError("that port is a worker's --listen; give --join the port of --accept", permanent=True)
            if opening.purpose not in (pb.Open.ACTIVATIONS, pb.Open.RELAY):
                raise LinkError("Open names no purpose", permanent=True)
            if not current or (current.opening.owner, current.opening.epoch) != (opening.owner, opening.epoch):
                raise LinkError("the stream belongs to no current epoch")
            if opening.purpose == pb.Open.RELAY:
                current.onward = stream
            current.streams.append(stream)
            return current

    def _fence(self, opening: pb.Open) -> Epoch | None:
        """Ends an epoch that is over, or older than this one. Returns the epoch that goes on."""
        current = self._epoch
        # A thread that is loading layers has not yet noticed that its stage 0 left.
        live = current.opening if current and not current.control.closed else None
        if self._leaving:
            raise LinkError("it is shutting down")
        if live and live.owner != opening.owner:
            raise LinkError("it is busy serving another stage 0")
        if live and live.epoch >= opening.epoch:
            return current
        if current:
            current.end()
        self._epoch = None
        return None

    def _stand_by(self, opening: pb.Open, stream: Stream) -> None:
        """Lets a link be timed, or gets ready for a pipeline that may follow. Nothing here disturbs an epoch."""
        with self._joining:
            self._fence(opening)
        self._welcome(stream)
        stream.beat(STANDBY_SECONDS)
        message = self._await_assignment(opening, stream)
        try:
            assignment = checked_assignment(message, self._host.checkpoint.config, self._capabilities)
            with self._reporting_progress(stream, while_open=True) as progress:
                self._prepare(assignment, progress, message.download_only)
            stream.send(self._loaded_frame(assignment, stage=None))
            stream.receive()  # Stage 0 closes the stream once it has switched, or has given that up.
        except Exception as error:
            raise _as_link_error(error) from None
        finally:
            self._loader.drop_prepared()

    def _prepare(self, assignment: Assignment, progress: Progress, download_only: bool) -> None:
        if not self._epoch:
            with self._device:
                if not self._epoch:  # One may have begun while we waited.
                    self.finish_steps()
                    self._loader.load(assignment, progress)
                    return
        if not self._host.followers:  # They can do nothing else while they serve.
            self._loader.prepare(assignment, progress, download_only)

    @contextlib.contextmanager
    def _reporting(self, epoch: Epoch) -> Iterator[None]:
        """Whatever stops the work ends the epoch, and stage 0 is told why."""
        try:
            yield
        except Exception as error:
            self._fail(epoch, error)
        finally:
            self._end(epoch)

    def _fail(self, epoch: Epoch, error: Exception) -> None:
        if not isinstance(error, LinkError | ModelError | MalformedWindowError):
            self._loader.drop()  # A failed step may have consumed the donated cache.
        epoch.control.fail(_as_link_error(error))
        self._end(epoch)

    def _end(self, epoch: Epoch) -> None:
        epoch.end()
        with self._joining:
            if self._epoch is epoch:
                self._epoch = None

    def _await_assignment(self, opening: pb.Open, stream: Stream) -> pb.Assign:
        """Meanwhile it helps stage 0 to time the links."""
        while True:
            frame = stream.receive()
            if frame.HasField("ping"):
                answer_ping(stream, frame.ping)
            elif frame.HasField("reach") and self._is_guest:
                stream.send(pb.Frame(reached=pb.Reached(obstacle=GUEST)))
            elif frame.HasField("reach"):
                check_address(frame.reach.address)
                stream.send(try_route(frame.reach, codec.with_purpose(opening, pb.Open.STANDBY), self._host.key))
            else:
                return frame.assign

    def _take_assignment(self, epoch: Epoch) -> None:
        message = self._await_assignment(epoch.opening, epoch.control)
        assignment = checked_assignment(message, self._host.checkpoint.config, self._capabilities)
        serving = None
        stage = None
        with self._device, self._reporting_progress(epoch.control) as progress:
            self.finish_steps()
            if message.download_only:
                self._host.download(assignment, progress)
            else:
                stage = self._load(assignment, epoch.opening.owner, progress)
                self._steps = StepQueue(stage, functools.partial(self._fail, epoch), self._host.disk_pages(stage))
                checker = WindowChecker(assignment, stage.config.vocab_size)
                rows = RowFormat.of(assignment, stage.config.residual_size, stage.config.streams)
                serving = Serving(
                    WorkCoder(rows),
                    WorkCoder(rows),
                    stage.input_width,
                    assignment.pages + assignment.states,
                    checker,
                    self._steps,
                )
        if self._closed:
            self._free_stage()
            raise LinkError("it is shutting down")
        if message.next_address:
            self._dial_onward(epoch, message)
        epoch.serving = serving
        epoch.control.send(self._loaded_frame(assignment, stage))
        done = "serving" if serving else "downloaded"
        log.info("%s layers %d to %d", done, assignment.layers[0], assignment.layers[-1])

    def _loaded_frame(self, assignment: Assignment, stage: Stage | None) -> pb.Frame:
        loaded = pb.Loaded(samples=report_weights(self._host.checkpoint, assignment.layers))
        if stage:
            loaded.cache = stage.identity
            loaded.streams = stage.streams
            loaded.keeps_pages = self._host.keeps_pages
            loaded.arithmetic, loaded.weights = stage.provenance
        return pb.Frame(loaded=loaded)

    def finish_steps(self) -> None:
        if steps := self._steps:
            steps.join()  # The last epoch's windows may still be on the device.
            self._steps = None

    def _load(self, assignment: Assignment, owner: int, progress: Progress) -> Stage:
        stage = self._loader.load(assignment, progress)
        if self._owner != owner:
            self._owner = owner
            stage.identity = secrets.randbits(64)
        return stage

    def _dial_onward(self, epoch: Epoch, message: pb.Assign) -> None:
        def watch(onward: Stream) -> None:
            with self._reporting(epoch):
                _receive(onward, f"to the next stage at {message.next_address}")

        if self._is_guest:
            raise LinkError(GUEST, permanent=True)
        opening = codec.with_purpose(epoch.opening, pb.Open.ACTIVATIONS)
        try:
            epoch.onward, _ = dial(message.next_address, opening, None, self._host.key)
        except LinkError as error:
            time.sleep(GRACE_SECONDS)
            raise LinkError(f"it cannot reach the next stage at {message.next_address}: {error}") from None
        epoch.streams.append(epoch.onward)
        epoch.onward.beat(message.timeout)  # The next stage may still be loading.
        threading.Thread(target=watch, args=(epoch.onward,), daemon=True).start()

    @contextlib.contextmanager
    def _reporting_progress(self, control: Stream, while_open: bool = False) -> Iterator[Progress]:
        """With `while_open`, the work is given up once the stream has ended."""
        told_at = 0.0
        downloads: set[int] = set()

        def progress(activity: str, done: int, total: int) -> None:
            nonlocal told_at
            if self._closed or (while_open and control.closed):
                raise LinkError("the connection closed")
            if activity == "downloading" and total and total not in downloads:
                downloads.add(total)
                log.info(
                    "downloading %.2f GB of weights for this host's layers, for which the disk has room", total / 1e9
                )
            if self._bars:
                self._bars.of("this stage")(activity, done, total)
            if time.monotonic() - told_at > PROGRESS_SECONDS or done == total:
                told_at = time.monotonic()
                control.send(pb.Frame(progress=pb.Progress(activity=activity, done=done, total=total)))

        try:
            yield progress
        finally:
            if self._bars:
                self._bars.close()

    def _run(self, epoch: Epoch, frame: pb.Frame) -> None:
        with self._device:
            serving = epoch.serving
            if not serving:
                raise LinkError("it got a window outside its epoch")
            if frame.HasField("pages"):
                if not serving.steps.disk:
                    raise LinkError("it was sent pages, and keeps none")
                deliver = functools.partial(_pass_on, epoch, serving.onward, EXACT)
                return serving.steps.transfer(codec.read_pages(frame.pages, serving.pages), deliver)
            work = frame.work
            window, x = serving.inward.read(work, serving.input_width)
            serving.checker.check(window)
            epoch.activity.rows += window.count
            serving.steps.wait_for_room()  # First, since more of its rows may be cancelled meanwhile.
            stale = epoch.stale.take(window.id)
            if stale:
                window, kept = window.without(stale)
                x = x[kept]
            deliver = functools.partial(_pass_on, epoch, serving.onward, Encoding.of(work))
            serving.steps.submit(window, x, work.seconds[:], deliver)


def _as_link_error(error: Exception) -> LinkError:
    """Logs a fault of this host's, and puts it in words for stage 0."""
    if isinstance(error, LinkError):
        return error
    known = isinstance(error, ModelError | MalformedWindowError | DeviceError)
    reason = str(error) if known else f"{type(error).__name__}: {error}".splitlines()[0]
    log.error("%s", reason, exc_info=not known)
    return LinkError(reason, permanent=True)


def _pass_on(epoch: Epoch, coder: WorkCoder, encoding: Encoding, output: Result) -> None:
    if isinstance(output, PageTransfer):
        if epoch.onward or output.action == "load":
            (epoch.onward or epoch.control).send(codec.pages_frame(output))
        epoch.window = max(epoch.window, output.id)
        return
    epoch.activity.busy_seconds += output.seconds[-1]
    if isinstance(output, Activations):
        assert epoch.onward
        epoch.onward.send(coder.write(output.window, output.x, output.seconds, encoding))
        epoch.onward.silence_timeout = SILENCE_SECONDS
        epoch.window = output.window.id
    else:
        epoch.control.send(codec.output_frame(output))
        epoch.window = output.id


def _serve_control(epoch: Epoch, checkpoint: Checkpoint) -> None:
    """Until the control stream ends."""
    while True:
        frame = epoch.control.receive()
        if frame.HasField("cancelled"):
            epoch.stale.add(CancelledRows(frame.cancelled.windows, frame.cancelled.slots))
        elif frame.HasField("sample"):
            epoch.control.send(pb.Frame(sampled=pb.Sampled(samples=read_samples(checkpoint, frame.sample.keys))))
        else:
            raise LinkError("it got an unexpected frame on its control stream")


def _receive(stream: Stream, whither: str) -> pb.Frame:
    try:
        return stream.receive()
    except LinkError as error:
        time.sleep(GRACE_SECONDS)
        raise LinkError(f"its link {whither} is lost: {error}") from None
