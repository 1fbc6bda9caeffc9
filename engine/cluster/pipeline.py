"""Stage 0's end of the pipeline: joins the workers, runs the first stage, and sends windows on their way."""

import collections
import functools
import queue
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from engine.cli.progress import Bars
from engine.cluster import codec
from engine.cluster.arrivals import Arrival, Arrivals
from engine.cluster.growth import STUCK_SECONDS, Growth
from engine.cluster.membership import Membership, Proposal
from engine.cluster.peers import Peers
from engine.cluster.remote import Dialer, Remote
from engine.cluster.stage_loader import StageLoader
from engine.cluster.weight_check import Doubts, check_report
from engine.config.settings import Settings
from engine.errors import DeviceError, StageError
from engine.planner.partition import Planner
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.model_runner import Activations, Output
from engine.stage.packed_window import MalformedWindowError
from engine.stage.packer import Packer, SentWindow
from engine.stage.replies import MalformedReplyError, PackedReply, check_values, unpack_reply
from engine.stage.step_queue import StepQueue
from engine.window import CancelledRows, Reply, Window
from models.checkpoint.comparing import Report
from models.checkpoint.files import Progress
from transport import stage_pb2 as pb
from transport.joining import Lobby
from transport.stream import LinkError, Stream
from transport.streams import GRACE_SECONDS, PROTOCOL, SILENCE_SECONDS


class Hop(NamedTuple):
    """A link of the ring, from one stage to the next."""

    round_trip: float
    sent_bytes: int


class Pipeline:
    """One thread drives it. `wake` is called whenever there is news to receive."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        planner: Planner,
        bars: Bars,
        wake: Callable[[], None],
        lobby: Lobby | None = None,
    ) -> None:
        self._host = host
        self._settings = settings
        self._wake = wake
        self._opening = pb.Open(protocol=PROTOCOL, fingerprint=host.checkpoint.fingerprint, owner=secrets.randbits(64))
        self._arrivals = Arrivals(bars, wake)
        self._loader = StageLoader(host)
        self._steps: StepQueue | None = None
        self._packer: Packer | None = None
        self._in_flight: collections.deque[SentWindow] = collections.deque()
        self._cancelled: dict[int, set[int]] = {}  # The slots of the rows that a reply may leave out, by window.
        self._onward: Stream | None = None
        self._encoding = codec.EXACT
        self._streams: list[Stream] = []  # That carry activations: that one, and both legs of each relay.
        self._caches: list[int] = []
        self._streaming: dict[int, bool] = {}  # By stage, whether it can bring its experts from RAM to its card.
        self._blamed = ""  # The worker that the last error named.
        self.remotes: list[Remote] = []
        self._membership = Membership(host, settings, planner, Dialer(host.key, lobby))

    @property
    def assignments(self) -> list[Assignment]:
        return self._membership.assignments

    @property
    def machines(self) -> list[str]:
        return self._membership.current.machines if self._membership.current else []

    @property
    def relays(self) -> dict[int, str]:
        """Each stage whose activations stage 0 relays, and the worker that they go to."""
        return self._membership.current.relays if self._membership.current else {}

    @property
    def state_width(self) -> int:
        """Of the states that a reply may carry: the final one, and then any that are recorded at boundaries."""
        last = self.assignments[-1]
        recorded = 0 if last.head else len(last.boundaries)
        return (1 + recorded) * self._host.checkpoint.config.hidden_size

    def join(
        self,
        peers: Peers,
        progress: Progress,
        waited: float = 0.0,
        download_only: bool = False,
        proposal: Proposal | None = None,
        gathered: Callable[[], None] = lambda: None,
    ) -> bool:
        """Starts a new epoch, and returns when every stage has loaded its layers, or only downloaded them.

        It says whether they all still hold the KV of the last epoch. A stage was lost `waited` seconds ago.
        With a `proposal`, the pipeline is that one or none. `gathered` is called once every worker has answered.
        """
        self.leave()
        self._finish_steps()
        self._in_flight.clear()
        self._cancelled.clear()
        self._opening.epoch += 1
        if proposal:
            self.remotes = self._membership.gather_proposed(proposal, self._opening)
        else:
            self.remotes = self._membership.gather(peers, self._opening, waited)
        gathered()
        if waited and not self._host.followers:  # They could not be told to stop.
            progress = self._until_a_loss(progress)
        round_trips = [remote.round_trip for remote in self.remotes]
        self._encoding = codec.choose_encoding(self._settings, self._host.checkpoint.config.hidden_size, round_trips)
        load_timeout = max(self._settings.stage_timeout, STUCK_SECONDS) if waited else None
        try:
            caches = self._load(progress, download_only, load_timeout)
        except StageError as error:
            if waited and self._blamed and not proposal:
                peers.failures[self._blamed] += 1
            elif not waited and peers.can_replace(self._blamed):
                peers.failures[self._blamed] += 1
                raise StageError(str(error)) from None  # No longer permanent.
            raise
        peers.settle([remote.address for remote in self.remotes])
        kept = caches == self._caches
        self._caches = caches
        return kept

    @property
    def streamed_prompt(self) -> int:
        """As in `Assignment`. One stage that turns out unable to stream would run the widest windows on its CPU."""
        planned = {stage: own.streamed_prompt for stage, own in enumerate(self.assignments) if own.streamed_prompt}
        return max(planned.values(), default=0) if all(map(self._streaming.get, planned)) else 0

    def growth(self, peers: Peers) -> Growth:
        """Starts looking for workers to add to this epoch's."""
        return Growth(self._host, self._loader, self._membership, peers, self._opening, self._wake)

    def leave(self) -> None:
        """Closes every stream. Any thread may call it, and a wait for news then ends in an error."""
        for stream in [remote.control for remote in self.remotes] + self._streams:
            stream.close()
        steps = self._steps
        if steps:
            steps.close()

    def unload(self) -> None:
        """After `leave`: frees stage 0's weights and KV, even if something still refers to this."""
        self._loader.drop()
        self._steps = None

    def send(self, window: Window) -> None:
        """On a CPU it returns once stage 0 has run the window. On an accelerator it waits only for room behind the
        one that is running. Workers check a window as the packer does, so a malformed one is caught here.
        """
        assert self._packer and self._steps
        try:
            sent = self._packer.pack(window)
        except MalformedWindowError as error:
            raise StageError(f"stage 0: {error}", permanent=True, lanes=self._packer.faulty_lanes(window)) from None
        self._in_flight.append(sent)
        try:
            self._steps.submit(sent.packed, x=None, seconds=(), deliver=self._pass_on)
        except DeviceError as error:
            raise self._own_error(error) from None

    def declare(self, cancelled: CancelledRows) -> None:
        """Straight to every worker, where it may arrive before the windows that it names."""
        if not self.remotes:
            return
        for window, slot in zip(cancelled.windows, cancelled.slots, strict=True):
            self._cancelled.setdefault(window, set()).add(slot)
        frame = pb.Frame(cancelled=pb.CancelledRows(windows=cancelled.windows, slots=cancelled.slots))
        for remote in self.remotes:
            remote.control.send(frame)

    def receive(self, timeout: float = 0.0) -> tuple[Reply, float] | None:
        """The next reply and when it came, if it comes in time. One that is malformed counts as a lost stage."""
        if not timeout and self._arrivals.is_empty():
            return None
        try:
            arrival = self._next(timeout)
        except queue.Empty:
            return None
        if isinstance(arrival.news, PackedReply):
            return unpack_reply(arrival.news, self._in_flight.popleft(), self.state_width), arrival.time
        if not isinstance(arrival.news, pb.Reply) or arrival.stage != len(self.remotes):
            raise self._error(arrival.stage, LinkError("it sent an unexpected frame"))
        try:
            return self._read_reply(arrival.news), arrival.time
        except MalformedReplyError as error:
            raise self._error(arrival.stage, LinkError(str(error))) from None

    def trip(self, window: Window) -> tuple[Reply, float]:
        """Takes one window through an idle pipeline, and times it."""
        start = time.monotonic()
        self.send(window)
        received = self.receive(self._settings.stage_timeout)
        if not received:
            raise self.silence(window)
        reply, arrived = received
        return reply, arrived - start

    def silence(self, window: Window) -> StageError:
        """Every stage is there, and one has not run this window."""
        seconds = self._settings.stage_timeout
        if not self.remotes:
            return StageError(f"stage 0: no reply for {seconds:g} s", silent=seconds)
        behind = (stage for stage, remote in enumerate(self.remotes, 1) if remote.heartbeat.window < window.id)
        return self._error(next(behind, len(self.remotes)), LinkError(f"no reply for {seconds:g} s", silent=seconds))

    def farewell(self) -> StageError | None:
        """If a worker has been told to stop, and waits for the requests that are running."""
        for stage, remote in enumerate(self.remotes, 1):
            if remote.heartbeat.leaving:
                return self._error(stage, LinkError("it is shutting down"))
        return None

    def hops(self) -> list[Hop]:
        remotes = self.remotes
        onward = self._onward
        if not remotes or not onward:
            return []
        hops = [Hop(remotes[0].control.round_trip, onward.sent_bytes)]
        relays = self.relays
        for stage, remote in enumerate(remotes, 1):
            round_trip = remote.heartbeat.onward_seconds
            if stage in relays and stage < len(remotes):
                round_trip += remotes[stage].control.round_trip
            hops.append(Hop(round_trip, remote.heartbeat.onward_bytes))
        return hops

    def _pass_on(self, output: Output) -> None:
        """On an accelerator, this runs on the collector's thread."""
        if isinstance(output, Activations):
            assert self._onward
            rows = codec.RowFormat.of(self.assignments[0], self._host.checkpoint.config.hidden_size)
            frame = codec.work_frame(output.window, output.x, output.seconds, rows, self._encoding)
            self._onward.send(frame)
        else:
            self._arrivals.announce(self._opening.epoch, 0, output)

    def _read_reply(self, message: pb.Reply) -> Reply:
        if not self._in_flight:
            raise MalformedReplyError("no window is in flight")
        config = self._host.checkpoint.config
        sent = self._in_flight.popleft()
        reply = unpack_reply(codec.read_reply(message, sent.packed), sent, self.state_width)
        cancelled = self._cancelled.pop(reply.id, ())
        check_values(reply, sent, vocabulary=config.vocab_size, stages=1 + len(self.remotes), cancelled=cancelled)
        return reply

    def _finish_steps(self) -> None:
        """Nothing that the last epoch left on stage 0's device may be passed on in the next."""
        if self._steps:
            self._steps.join()
        self._steps = None

    def _load(self, progress: Progress, download_only: bool, load_timeout: float | None) -> list[int]:
        """Returns each stage's cache."""
        self._blamed = ""
        for stage, remote in enumerate(self.remotes, 1):
            relayed = stage in self.relays
            next_address = self.remotes[stage].address if stage < len(self.remotes) and not relayed else ""
            frame = codec.assign_frame(
                self.assignments[stage], next_address, self._settings.stage_timeout, download_only
            )
            frame.assign.relayed = relayed
            remote.assign(frame, self._wake)
            self._arrivals.listen(self._opening.epoch, stage, remote.control)
        own_cache = 0
        if download_only:
            self._host.download(self.assignments[0], progress)
        else:
            own_cache = self._load_own(progress)
        caches, unread = self._await_loading(load_timeout)
        if self.remotes:
            self._check_zeros(unread)
            self._open_activations()
        return [own_cache, *caches]

    def _until_a_loss(self, progress: Progress) -> Progress:
        """While requests wait, stage 0 does not go on loading for a pipeline that has lost a worker."""

        def report(activity: str, done: int, total: int) -> None:
            loss = self._arrivals.loss_in(self._opening.epoch)
            if loss and isinstance(loss.news, LinkError):
                raise self._error(loss.stage, loss.news)
            progress(activity, done, total)

        return report

    def _load_own(self, progress: Progress) -> int:
        """Returns stage 0's cache."""
        assignment = self.assignments[0]
        stage = self._loader.load(assignment, progress)
        self._packer = Packer(assignment, stage.config.vocab_size)
        self._steps = StepQueue(stage, failed=functools.partial(self._step_failed, self._opening.epoch))
        self._streaming[0] = stage.streams
        return stage.identity

    def _step_failed(self, epoch: int, error: Exception) -> None:
        self._loader.drop()  # Even if the epoch ends before anyone receives this.
        self._arrivals.announce(epoch, 0, error)

    def _await_loading(self, timeout: float | None) -> tuple[list[int], dict[int, Report]]:
        """Returns each worker's cache, and by stage the samples that stage 0 could not compare.

        With a `timeout`, for requests that are waiting, loading must make some progress in that time.
        """
        unread: dict[int, Report] = {}
        caches = [0] * len(self.remotes)
        self._arrivals.progressed = time.monotonic()
        while not all(caches):
            left = None
            if timeout:
                left = max(self._arrivals.progressed + timeout - time.monotonic(), 0)
            try:
                arrival = self._next(left)
            except queue.Empty:
                if timeout and time.monotonic() < self._arrivals.progressed + timeout:
                    continue
                stuck = LinkError(f"its loading has made no progress for {timeout:g} s")
                raise self._error(1 + caches.index(0), stuck) from None
            stage = arrival.stage
            if not isinstance(arrival.news, pb.Loaded):
                raise self._error(stage, LinkError("it replied before it had loaded"))
            try:
                unread[stage] = check_report(self._host.checkpoint, arrival.news.samples)
            except LinkError as error:
                raise self._error(stage, error) from None
            caches[stage - 1] = arrival.news.cache or 1
            self._streaming[stage] = arrival.news.streams
        return caches, unread

    def _check_zeros(self, unread: dict[int, Report]) -> None:
        """Most models have no long runs of zeros, and then no worker is asked."""
        doubts = Doubts(self._host.checkpoint, [assignment.layers for assignment in self.assignments], unread)
        for stage, remote in enumerate(self.remotes, 1):
            if keys := doubts.questions_for(stage):
                remote.control.send(pb.Frame(sample=pb.Sample(keys=keys)))
                if damage := doubts.damage_shown_by(stage, self._await_samples(stage)):
                    damaged, cause = damage
                    if not damaged:
                        raise StageError(f"stage 0: {cause}", permanent=True)
                    raise self._error(damaged, LinkError(cause, permanent=True))
        doubts.warn_of_the_rest()

    def _await_samples(self, stage: int) -> Report:
        try:
            arrival = self._next(STUCK_SECONDS)
        except queue.Empty:
            raise self._error(stage, LinkError(f"it sent no samples of its weights in {STUCK_SECONDS:g} s")) from None
        if arrival.stage != stage or not isinstance(arrival.news, pb.Sampled):
            raise self._error(arrival.stage, LinkError("it sent an unexpected frame"))
        return arrival.news.samples

    def _open_activations(self) -> None:
        silence = min(self._settings.stage_timeout, SILENCE_SECONDS)
        self._streams = []
        into = {stage: self._open(stage, pb.Open.ACTIVATIONS) for stage in [1, *(source + 1 for source in self.relays)]}
        self._onward = into[1]
        for stage, stream in into.items():
            stream.beat(silence)
            self._arrivals.listen(self._opening.epoch, stage, stream, GRACE_SECONDS)
        for stage in self.relays:
            source = self._open(stage, pb.Open.RELAY)
            source.beat(None)  # One wide window may take longer to arrive than any silence that we allow.
            self._arrivals.listen(self._opening.epoch, stage, source, GRACE_SECONDS, relay_to=into[stage + 1])
        for remote in self.remotes:
            remote.control.silence_timeout = silence

    def _open(self, stage: int, purpose: "pb.Open.Purpose.ValueType") -> Stream:
        opening = codec.with_purpose(self._opening, purpose)
        try:
            stream, _ = self._membership.dialer.dial(
                self.remotes[stage - 1].address, opening, self._settings.stage_timeout
            )
        except LinkError as error:
            raise self._error(stage, error) from None
        self._streams.append(stream)
        return stream

    def _next(self, timeout: float | None) -> Arrival:
        arrival = self._arrivals.take(self._opening.epoch, timeout)
        if isinstance(arrival.news, LinkError):
            raise self._error(arrival.stage, arrival.news)
        if isinstance(arrival.news, DeviceError):
            raise self._own_error(arrival.news)
        if isinstance(arrival.news, Exception):
            raise arrival.news
        return arrival

    def _own_error(self, error: DeviceError) -> StageError:
        self._loader.drop()  # A failed step may have consumed the donated cache.
        return StageError(f"stage 0: {error}", permanent=True)

    def _error(self, stage: int, error: LinkError) -> StageError:
        self._blamed = self.remotes[stage - 1].address
        return StageError(f"stage {stage} ({self._blamed}): {error}", error.permanent, error.silent)
