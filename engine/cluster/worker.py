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

from engine.cli.progress import Bars
from engine.cluster import codec
from engine.errors import DeviceError
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.model_runner import Activations, ModelRunner, Output
from engine.stage.packed_window import MalformedWindowError
from engine.stage.stale import StaleRows
from engine.stage.step_queue import StepQueue
from engine.stage.window_checker import WindowChecker
from engine.window import (
    ACCELERATOR_DECODE_ROWS,
    CPU_DECODE_ROWS,
    CPU_WINDOW_ROWS,
    MAX_LANES,
    PREFILL_BUCKETS,
    CancelledRows,
    pages_for,
)
from models.checkpoint.files import Progress
from models.errors import ModelError
from models.limits import PAGE_SIZE
from models.quant.policy import QUANTISED
from models.sharding import Shard
from transport import stage_pb2 as pb
from transport.address import parse_address
from transport.stream import LinkError, Stream
from transport.streams import GRACE_SECONDS, SILENCE_SECONDS, Listener, dial

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.2
ABANDONED_SECONDS = 30.0  # Of silence from its stage 0, after which it is free for another, or for the same again.


class Serving(NamedTuple):
    """What runs an epoch's windows."""

    rows: codec.RowFormat
    input_width: int
    checker: WindowChecker
    steps: StepQueue


@dataclasses.dataclass
class Epoch:
    """One joining of the stages, from stage 0's Open until any of its streams ends."""

    opening: pb.Open
    control: Stream
    streams: list[Stream] = dataclasses.field(default_factory=list)
    onward: Stream | None = None  # To the next stage.
    serving: Serving | None = None
    stale: StaleRows = dataclasses.field(default_factory=StaleRows)
    window: int = 0  # The last that it has run.

    def end(self) -> None:
        self.serving = None
        for stream in [self.control, *self.streams]:
            stream.close()


class Worker:
    def __init__(self, host: Host, address: str, bars: Bars | None = None) -> None:
        self._host = host
        self._bars = bars
        self._capabilities = host.machine.capabilities
        self._epoch: Epoch | None = None
        self._stage: ModelRunner | None = None
        self._steps: StepQueue | None = None
        self._owner = 0  # Whose KV the stage holds.
        self._leaving = False
        self._joining = threading.Lock()
        self._device = threading.Lock()
        self._listener = Listener(address, host.checkpoint.fingerprint, self._serve, key=host.key)
        self.address = f"{address.rpartition(':')[0]}:{self._listener.port}"

    def drain(self, seconds: float) -> None:
        """Asks stage 0 to start no more requests, and waits until it has finished the others and left."""
        self._leaving = True
        deadline = time.monotonic() + seconds
        while self._epoch and self._epoch.serving and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self) -> None:
        self._listener.close()
        if self._steps:
            self._steps.close()

    def _serve(self, opening: pb.Open, stream: Stream) -> None:
        epoch = self._join(opening, stream)
        stream.send(codec.welcome_frame(self._capabilities))
        with self._reporting(epoch):
            if stream is epoch.control:
                stream.beat(ABANDONED_SECONDS, lambda: self._heartbeat(epoch))
                self._take_assignment(epoch)
                _hear_cancelled_rows(epoch)
            stream.beat(None)
            while True:
                self._run(epoch, _receive(stream, "from the stage before"))

    def _heartbeat(self, epoch: Epoch) -> pb.Heartbeat:
        onward = epoch.onward or epoch.control
        return pb.Heartbeat(
            window=epoch.window, leaving=self._leaving, onward_seconds=onward.round_trip, onward_bytes=onward.sent_bytes
        )

    def _join(self, opening: pb.Open, stream: Stream) -> Epoch:
        with self._joining:
            current = self._epoch
            if opening.purpose == pb.Open.CONTROL:
                # A thread that is loading layers has not yet noticed that its stage 0 left.
                live = current.opening if current and not current.control.closed else None
                if self._leaving:
                    raise LinkError("it is shutting down")
                if live and live.owner != opening.owner:
                    raise LinkError("it is busy serving another stage 0")
                if live and live.epoch >= opening.epoch:
                    raise LinkError("it is already a stage of this pipeline; name each worker once", permanent=True)
                if current:
                    current.end()
                self._epoch = Epoch(opening, stream)
                return self._epoch
            if opening.purpose != pb.Open.ACTIVATIONS:
                raise LinkError("Open names no purpose", permanent=True)
            if not current or (current.opening.owner, current.opening.epoch) != (opening.owner, opening.epoch):
                raise LinkError("the stream belongs to no current epoch")
            current.streams.append(stream)
            return current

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
        if isinstance(error, LinkError):
            failure = error
        elif isinstance(error, ModelError | MalformedWindowError):
            log.error("%s", error)
            failure = LinkError(str(error), permanent=True)
        else:
            known = isinstance(error, DeviceError)
            reason = str(error) if known else f"{type(error).__name__}: {error}".splitlines()[0]
            log.error("%s", reason, exc_info=not known)
            self._stage = None  # A failed step may have consumed the donated cache.
            failure = LinkError(reason, permanent=True)
        epoch.control.fail(failure)
        self._end(epoch)

    def _end(self, epoch: Epoch) -> None:
        epoch.end()
        with self._joining:
            if self._epoch is epoch:
                self._epoch = None

    def _take_assignment(self, epoch: Epoch) -> None:
        frame = epoch.control.receive()
        while frame.HasField("ping"):
            epoch.control.send(frame)
            frame = epoch.control.receive()
        message = frame.assign
        assignment = codec.read_assign(message)
        self._check(assignment, message)
        serving = None
        cache = 0
        with self._device, self._reporting_progress(epoch.control) as progress:
            if self._steps:
                self._steps.join()  # The last epoch's windows may still be on the device.
                self._steps = None
            if message.download_only:
                self._host.download(assignment, progress)
            else:
                stage = self._load(assignment, epoch.opening.owner, progress)
                self._steps = StepQueue(stage, failed=functools.partial(self._fail, epoch))
                checker = WindowChecker(assignment, stage.config.vocab_size)
                rows = codec.RowFormat.of(assignment, stage.config.hidden_size)
                serving = Serving(rows, stage.input_width, checker, self._steps)
                cache = stage.identity
        if message.next_address:
            self._dial_onward(epoch, message)
        epoch.serving = serving
        digest = self._host.checkpoint.layer_digest(assignment.layers[0])
        epoch.control.send(pb.Frame(loaded=pb.Loaded(digest=digest, cache=cache)))
        done = "serving" if serving else "downloaded"
        log.info("%s layers %d to %d", done, assignment.layers[0], assignment.layers[-1])

    def _load(self, assignment: Assignment, owner: int, progress: Progress) -> ModelRunner:
        if not self._stage or self._stage.assignment != assignment:
            self._stage = None  # Frees the old weights first.
            self._stage = self._host.load(assignment, progress)
        if self._owner != owner:
            self._owner = owner
            self._stage.identity = secrets.randbits(64)
        return self._stage

    def _dial_onward(self, epoch: Epoch, message: pb.Assign) -> None:
        def watch(onward: Stream) -> None:
            with self._reporting(epoch):
                _receive(onward, f"to the next stage at {message.next_address}")

        opening = codec.with_purpose(epoch.opening, pb.Open.ACTIVATIONS)
        try:
            epoch.onward, _ = dial(message.next_address, opening, None, self._host.key)
        except LinkError as error:
            time.sleep(GRACE_SECONDS)
            raise LinkError(f"it cannot reach the next stage at {message.next_address}: {error}") from None
        epoch.streams.append(epoch.onward)
        epoch.onward.beat(message.timeout)  # The next stage may still be loading.
        threading.Thread(target=watch, args=(epoch.onward,), daemon=True).start()

    def _check(self, assignment: Assignment, message: pb.Assign) -> None:
        is_last = assignment.layers.stop == self._host.checkpoint.config.num_hidden_layers
        routed = is_last != bool(message.next_address)
        if not (routed and 0 < message.timeout <= 1e6 and self._can_serve(assignment)):
            raise LinkError("it got no valid assignment", permanent=True)
        try:
            if message.next_address:
                parse_address(message.next_address)
        except ValueError as error:
            raise LinkError(str(error), permanent=True) from None

    def _can_serve(self, assignment: Assignment) -> bool:
        config = self._host.checkpoint.config
        capabilities = self._capabilities
        layers = assignment.layers
        conditions = [
            0 < layers.start < layers.stop <= config.num_hidden_layers,
            assignment.dtype in ("float32", "bfloat16"),
            assignment.kv_dtype in ("auto", "int8"),
            assignment.residual_dtype in ("float32", "bfloat16", "int8"),
            assignment.quantize in ("none", *QUANTISED),
            assignment.rows in (CPU_WINDOW_ROWS, *PREFILL_BUCKETS),
            assignment.decode_rows in (CPU_DECODE_ROWS, ACCELERATOR_DECODE_ROWS),
            assignment.decode_rows <= assignment.rows,
            0 < assignment.devices <= capabilities.devices,
            assignment.devices % capabilities.hosts == 0,
            0 < pages_for(assignment.max_context) <= assignment.pages,
            0 < assignment.lanes <= MAX_LANES,
        ]
        if not all(conditions):
            return False
        slot_bytes = config.kv_shape(Shard(0, assignment.devices)).slot_bytes(assignment.pool_dtype)
        return assignment.pages * PAGE_SIZE * len(layers) * slot_bytes <= capabilities.memory

    @contextlib.contextmanager
    def _reporting_progress(self, control: Stream) -> Iterator[Progress]:
        told_at = 0.0

        def progress(activity: str, done: int, total: int) -> None:
            nonlocal told_at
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
            work = frame.work
            window, x = codec.read_work(work, serving.rows, serving.input_width)
            serving.checker.check(window)
            serving.steps.wait_for_room()  # First, since more of its rows may be cancelled meanwhile.
            stale = epoch.stale.take(window.id)
            if stale:
                window, kept = window.without(stale)
                x = x[kept]
            deliver = functools.partial(_pass_on, epoch, serving.rows, codec.Encoding.of(work))
            serving.steps.submit(window, x, work.seconds[:], deliver)


def _pass_on(epoch: Epoch, rows: codec.RowFormat, encoding: codec.Encoding, output: Output) -> None:
    if isinstance(output, Activations):
        assert epoch.onward
        epoch.onward.send(codec.work_frame(output.window, output.x, output.seconds, rows, encoding))
        epoch.onward.silence_timeout = SILENCE_SECONDS
        epoch.window = output.window.id
    else:
        epoch.control.send(codec.reply_frame(output))
        epoch.window = output.id


def _hear_cancelled_rows(epoch: Epoch) -> None:
    """Until the control stream ends."""
    while True:
        frame = epoch.control.receive()
        if not frame.HasField("cancelled"):
            raise LinkError("it got an unexpected frame on its control stream")
        epoch.stale.hear(CancelledRows(frame.cancelled.windows, frame.cancelled.slots))


def _receive(stream: Stream, whither: str) -> pb.Frame:
    try:
        return stream.receive()
    except LinkError as error:
        time.sleep(GRACE_SECONDS)
        raise LinkError(f"its link {whither} is lost: {error}") from None
