"""Stage 0's end of the pipeline: joins the workers, runs the first stage, and sends windows on their way."""

import dataclasses
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.cluster import wire
from engine.cluster.plan import Planner
from engine.cluster.splits import LastSplit
from engine.errors import StageError
from engine.progress import Bars
from engine.settings import Settings
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.offer import Offer
from engine.stage.stage import Stage
from engine.window import Notice, Reply, Window
from models.checkpoint.files import Progress
from transport import stage_pb2 as pb
from transport.streams import PROTOCOL, LinkError, Stream, dial

log = logging.getLogger(__name__)


class Arrival(NamedTuple):
    """News from a stage."""

    epoch: int
    stage: int
    news: Reply | pb.Loaded | LinkError
    time: float


class Pipeline:
    """One thread drives it. `wake` is called whenever there is news to receive."""

    def __init__(self, host: Host, settings: Settings, bars: Bars, wake: Callable[[], None]) -> None:
        self._host, self._settings, self._bars, self._wake = host, settings, bars, wake
        self._owner, self._epoch = secrets.randbits(64), 0
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._streams: list[Stream] = []
        self._stage: Stage | None = None
        self._onward: Stream | None = None
        self._peers: Sequence[str] = ()
        self.assignments: list[Assignment] = []
        self.machines: list[str] = []

    def join(self, peers: Sequence[str], planner: Planner, progress: Progress, download_only: bool = False) -> None:
        """Starts a new epoch, and returns when every stage has loaded its layers, or only downloaded them."""
        self.leave()
        self._epoch += 1
        self._peers, host, checkpoint = peers, self._host, self._host.checkpoint
        opened = [self._dial(stage, pb.Open.CONTROL) for stage in range(1, 1 + len(peers))]
        trips = [self._ping(stage, control) for stage, (control, _) in enumerate(opened, 1)]
        self._plan(planner, [host.machine.offer, *(wire.read_welcome(welcome) for _, welcome in opened)], trips)
        for stage, (control, _) in enumerate(opened, 1):
            next_address = peers[stage] if stage < len(peers) else ""
            control.send(
                wire.assign_frame(self.assignments[stage], next_address, self._settings.stage_timeout, download_only)
            )
            threading.Thread(target=self._listen, args=(self._epoch, stage, control), daemon=True).start()
        if download_only:
            host.download(self.assignments[0], progress)
        elif not self._stage or self._stage.assignment != self.assignments[0]:
            self._stage = None
            self._stage = host.load(self.assignments[0], progress)
        # Loading has no deadline: keep-alives show that the worker is there.
        for _ in peers:
            _, stage, loaded, _ = self._next(None)
            if not isinstance(loaded, pb.Loaded):
                raise self._error(stage, LinkError("it replied before it had loaded"))
            if loaded.digest != checkpoint.layer_digest(self.assignments[stage].layers[0]):
                raise self._error(stage, LinkError("its weights are not ours; give every host the same --model", True))
        self._onward = self._dial(1, pb.Open.ACTIVATIONS)[0] if peers else None

    def leave(self) -> None:
        """Closes every stream. Any thread may call it, and a wait for news then ends in an error."""
        streams, self._streams = self._streams, []
        for stream in streams:
            stream.close()

    def send(self, window: Window) -> None:
        assert self._stage
        if self._onward:
            activations, seconds = self._stage.forward(window, None)
            self._onward.send(wire.work_frame(window, activations, [seconds], self._settings.wire_dtype))
        else:
            self._arrivals.put(Arrival(self._epoch, 0, self._stage.reply(window, None), time.monotonic()))

    def declare(self, notice: Notice) -> None:
        """Straight to every worker, where it may arrive before the windows that it names."""
        frame = pb.Frame(notice=pb.Notice(windows=notice.windows, slots=notice.slots))
        for control in self._streams[: len(self._peers)]:
            control.send(frame)

    def receive(self, timeout: float = 0.0) -> tuple[Reply, float] | None:
        """The next reply and when it came, if it comes in time."""
        try:
            _, stage, news, arrived = self._next(timeout)
        except queue.Empty:
            return None
        if not isinstance(news, Reply):
            raise self._error(stage, LinkError("it sent an unexpected frame"))
        return news, arrived

    def trip(self, window: Window) -> tuple[Reply, float]:
        """Takes one window through an idle pipeline, and times it."""
        start = time.monotonic()
        self.send(window)
        if not (received := self.receive(self._settings.stage_timeout)):
            raise self.silence()
        return received[0], received[1] - start

    def silence(self) -> StageError:
        stages = ", ".join(f"stage {stage} ({peer})" for stage, peer in enumerate(self._peers, 1))
        return StageError(f"no reply for {self._settings.stage_timeout:g} s from {stages}")

    def _plan(self, planner: Planner, offers: Sequence[Offer], trips: Sequence[float]) -> None:
        self.machines = [offer.cores for offer in offers]
        local, shared = bool(self._settings.local_stages), []
        for offer in offers:
            # Stages on one machine divide its memory, and their speeds differ only by noise.
            together = [other for other in offers if local or other.cores == offer.cores]
            memory, ram, fastest = (
                offer.memory // len(together),
                offer.ram // len(together),
                max(o.bandwidth for o in together),
            )
            shared.append(dataclasses.replace(offer, memory=memory, ram=ram, bandwidth=fastest))
        last = LastSplit(self._host.cache_dir, self._settings.model, self._peers) if self._peers and not local else None
        plan = planner.plan(shared, last.read() if last else ())
        if last:
            last.write(plan.split)
        if plan.assignments != self.assignments:
            for line, offer, trip in zip(plan.lines(), shared, [None, *trips], strict=True):
                away = "" if trip is None else f", {1000 * trip:.1f} ms away"
                log.info("%s, %.0f GB/s%s", line, offer.bandwidth * offer.devices / 1e9, away)
        self.assignments = plan.assignments

    def _ping(self, stage: int, control: Stream) -> float:
        """The link's round trip."""
        trips = []
        for _ in range(2):
            start = time.monotonic()
            control.send(pb.Frame(ping=pb.Nothing()))
            try:
                control.receive(self._settings.stage_timeout)
            except LinkError as error:
                raise self._error(stage, error) from None
            trips.append(time.monotonic() - start)
        return min(trips)

    def _dial(self, stage: int, purpose: "pb.Open.Purpose.ValueType") -> tuple[Stream, pb.Welcome]:
        fingerprint = self._host.checkpoint.fingerprint
        opening = pb.Open(
            protocol=PROTOCOL, fingerprint=fingerprint, purpose=purpose, owner=self._owner, epoch=self._epoch
        )
        try:
            stream, welcome = dial(self._peers[stage - 1], opening, self._settings.stage_timeout)
        except LinkError as error:
            raise self._error(stage, error) from None
        self._streams.append(stream)
        return stream, welcome

    def _listen(self, epoch: int, stage: int, control: Stream) -> None:
        news: Reply | pb.Loaded | LinkError | None = None
        while not isinstance(news, LinkError):
            try:
                frame = control.receive()
            except LinkError as error:
                news = error
            else:
                if frame.HasField("progress"):
                    self._bars.of(f"stage {stage}")(frame.progress.activity, frame.progress.done, frame.progress.total)
                    continue
                news = wire.read_reply(frame.reply) if frame.HasField("reply") else frame.loaded
            self._arrivals.put(Arrival(epoch, stage, news, time.monotonic()))
            self._wake()

    def _next(self, timeout: float | None) -> Arrival:
        while (arrival := self._arrivals.get(timeout=timeout)).epoch != self._epoch:
            pass
        if isinstance(arrival.news, LinkError):
            raise self._error(arrival.stage, arrival.news)
        return arrival

    def _error(self, stage: int, error: LinkError) -> StageError:
        return StageError(f"stage {stage} ({self._peers[stage - 1]}): {error}", error.permanent)
