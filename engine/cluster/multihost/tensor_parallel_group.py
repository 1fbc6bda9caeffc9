"""A stage on several hosts. The leader passes on each assignment and window, so all run the same programs in order."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from engine.cluster import codec
from engine.cluster.work_frames import RowFormat, WorkCoder
from engine.stage.assignment import Assignment
from engine.stage.disk.disk_pages import DiskPages
from engine.stage.host import Host
from engine.stage.model_runner import ModelRunner, Submitted
from engine.stage.packed_window import PackedWindow
from engine.stage.step_queue import overwriting
from engine.stage.window_checker import WindowChecker
from engine.window import PageTransfer
from models.checkpoint.comparing import (
    Report,
    compare,
    first_difference,
    read_samples,
    refusal,
    report_weights,
    zeros_in,
)
from models.checkpoint.samples import Sample
from models.errors import ModelError
from transport import stage_pb2 as pb
from transport.stream import LinkError, Stream
from transport.streams import PROTOCOL, Listener, dial

log = logging.getLogger(__name__)


class TensorParallelGroup:
    """The leader's end. `end(reason)` ends the job."""

    def __init__(self, addresses: Mapping[int, str], host: Host, end: Callable[[str], None]) -> None:
        opening = pb.Open(protocol=PROTOCOL, fingerprint=host.checkpoint.fingerprint, purpose=pb.Open.FOLLOW)
        self._streams = {number: dial(address, opening, None, host.key)[0] for number, address in addresses.items()}
        self._host = host
        self._end = end

    @contextlib.contextmanager
    def loading(self, assignment: Assignment, download_only: bool) -> Iterator[None]:
        self._tell(codec.assign_frame(assignment, next_address="", timeout=0, download_only=download_only))
        try:
            yield
        finally:
            answers = {number: _answer(stream) for number, stream in self._streams.items()}
        for number, answer in answers.items():
            if isinstance(answer, LinkError):
                raise ModelError(f"host {number}: {answer}")
            self._check_weights(number, answer.samples, assignment.layers)

    def submit(self, window: PackedWindow, x: np.ndarray | None) -> None:
        if x is None:
            x = np.empty((window.count, 0), np.float32)
        self._tell(WorkCoder(RowFormat(x.shape[1])).write(window, x, seconds=()))

    def transfer(self, transfer: PageTransfer) -> PageTransfer:
        self._tell(codec.pages_frame(transfer))
        if transfer.action != "load":
            return transfer
        for stream in self._streams.values():
            answer = stream.receive().pages
            transfer = transfer.keeping(answer.pages, answer.seconds)
        return transfer

    def abandon(self, error: Exception) -> None:
        self._end(f"the step failed: {type(error).__name__}: {error}".splitlines()[0])

    def _check_weights(self, number: int, report: Report, layers: range) -> None:
        """The leader has the same layers, so it can read every sample."""
        checkpoint = self._host.checkpoint
        if zeros := zeros_in(report_weights(checkpoint, layers)):
            stream = self._streams[number]
            stream.send(pb.Frame(sample=pb.Sample(keys=zeros)))
            try:
                key = first_difference(zeros, stream.receive().sampled.samples)
            except LinkError as error:
                raise ModelError(f"host {number}: {error}") from None
            if key:
                damage = f"{Sample.of(key).name} has a long run of zeros, and host {number}'s copy has not"
                raise ModelError(f"the leader's {damage}; copy its files again")
        if key := compare(checkpoint, report).difference:
            raise ModelError(f"host {number}: {refusal(key)}")

    def _tell(self, frame: pb.Frame) -> None:
        for stream in self._streams.values():
            stream.send(frame)


def _answer(stream: Stream) -> pb.Loaded | LinkError:
    try:
        return stream.receive().loaded
    except LinkError as error:
        return error


class Follower:
    def __init__(self, host: Host, address: str, end: Callable[[str], None]) -> None:
        self._host = host
        self._end = end
        self._led = False
        self._stage: ModelRunner | None = None
        self._checker: WindowChecker | None = None
        self._running: Submitted | None = None
        self._disk: DiskPages | None = None
        self._listener = Listener(address, host.checkpoint.fingerprint, self._serve, key=host.key)
        self.address = f"{address.rpartition(':')[0]}:{self._listener.port}"

    def _serve(self, opening: pb.Open, stream: Stream) -> None:
        led = self._led
        self._led = self._led or opening.purpose == pb.Open.FOLLOW
        if led or opening.purpose != pb.Open.FOLLOW:
            raise LinkError("it follows the leader of its stage, and no one else", permanent=True)
        stream.send(pb.Frame(welcome=pb.Welcome()))
        while True:
            frame = stream.receive()
            try:
                if frame.HasField("assign"):
                    stream.send(self._load(frame.assign))
                elif frame.HasField("sample"):
                    samples = read_samples(self._host.checkpoint, frame.sample.keys)
                    stream.send(pb.Frame(sampled=pb.Sampled(samples=samples)))
                elif frame.HasField("pages"):
                    self._transfer(frame.pages, stream)
                else:
                    self._step(frame.work)
            except Exception as error:
                log.exception("the stage failed")
                self._end(f"{type(error).__name__}: {error}".splitlines()[0])

    def _load(self, message: pb.Assign) -> pb.Frame:
        assignment = codec.read_assign(message)
        try:
            if message.download_only:
                self._host.download(assignment, lambda *_: None)
            else:
                if self._disk:
                    self._disk.join()
                self._disk = None
                self._running = None
                self._stage = None  # Frees the old weights first.
                self._stage = self._host.load(assignment, lambda *_: None)
                self._checker = WindowChecker(assignment, self._stage.config.vocab_size)
                self._disk = self._host.disk_pages(self._stage)
            return pb.Frame(loaded=pb.Loaded(samples=report_weights(self._host.checkpoint, assignment.layers)))
        except ModelError as error:
            return pb.Frame(failure=pb.Failure(reason=str(error)))

    def _transfer(self, message: pb.Pages, stream: Stream) -> None:
        assert self._stage
        assignment = self._stage.assignment
        transfer = codec.read_pages(message, assignment.pages + assignment.states)
        done = self._disk.transfer(transfer) if self._disk else transfer.keeping(())
        if transfer.action == "load":
            stream.send(codec.pages_frame(done))

    def _step(self, work: pb.Work) -> None:
        assert self._stage and self._checker
        stage = self._stage
        width = 0 if stage.first else stage.input_width  # All of it is lossless: every host must have the same rows.
        window, x = WorkCoder(RowFormat(width)).read(work, width)
        self._checker.check(window)
        previous = self._running
        with overwriting(self._disk, window):
            self._running = stage.submit(window, None if stage.first else x)
        if previous:
            stage.collect(previous)  # Only to learn of a failure: the leader sends the results on.
