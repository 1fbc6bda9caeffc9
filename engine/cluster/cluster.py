"""Joins the stages: gathers the workers, has every host load its layers, and makes a `Pipeline` of them."""

import contextlib
import logging
import queue
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from engine.cluster import codec
from engine.cluster.growth import STUCK_SECONDS, Growth
from engine.cluster.links import StageLinks
from engine.cluster.membership import Membership, Proposal
from engine.cluster.page_secrets import OwnDisk, PageSecrets
from engine.cluster.peers import Peers
from engine.cluster.pipeline import Pipeline
from engine.cluster.remote import Dialer, Remote
from engine.cluster.stage_loader import StageLoader
from engine.cluster.weight_check import Doubts, check_report
from engine.cluster.work_frames import Encoding, choose_encoding
from engine.config.settings import Settings
from engine.errors import StageError
from engine.planner.partition import Planner
from engine.progress import Bars
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.interface import Provenance, Stage
from models.checkpoint.comparing import Report
from models.checkpoint.files import Progress
from transport import stage_pb2 as pb
from transport.joining import JoinServer
from transport.stream import LinkError, Stream
from transport.streams import GRACE_SECONDS, PROTOCOL, SILENCE_SECONDS

log = logging.getLogger(__name__)


class Hop(NamedTuple):
    """A link of the ring, from one stage to the next."""

    round_trip: float
    sent_bytes: int
    mbps: float | None = None  # As it was measured at the start.


class Cluster:
    """One thread joins. `wake` is called whenever a pipeline has news to receive."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        planner: Planner,
        bars: Bars,
        wake: Callable[[], None],
        join_server: JoinServer | None = None,
    ) -> None:
        self._host = host
        self._settings = settings
        self._bars = bars
        self._wake = wake
        self._opening = pb.Open(protocol=PROTOCOL, fingerprint=host.checkpoint.fingerprint, owner=secrets.randbits(64))
        self._loader = StageLoader(host)
        self._membership = Membership(host, settings, planner, Dialer(host.key, join_server))
        self._links = StageLinks([], bars, wake)
        self._pipeline: Pipeline | None = None
        self._caches: list[int] = []  # Each stage's `identity` in the last epoch.

    @property
    def remotes(self) -> Sequence[Remote]:
        return self._links.remotes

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

    def join(
        self,
        peers: Peers,
        progress: Progress,
        waited: float = 0.0,
        proposal: Proposal | None = None,
        gathered: Callable[[], None] = lambda: None,
    ) -> Pipeline:
        """Starts a new epoch, and returns when every stage has loaded its layers.

        A stage was lost `waited` seconds ago. With a `proposal`, the pipeline is that one or none. `gathered` is
        called once every worker has answered.
        """
        self._gather(peers, waited, proposal)
        gathered()
        if waited and not self._host.followers:  # They could not be told to stop.
            progress = self._until_a_loss(progress)
        assert self._membership.current
        hidden = self._host.checkpoint.config.residual_size
        encoding = choose_encoding(
            self._settings, self.assignments[0], hidden, self._membership.current.plan.estimate.links
        )
        with self._counting_failures(peers, waited, is_proposed=proposal is not None):
            self._assign(download_only=False)
            stage = self._loader.load(self.assignments[0], progress)
            workers = self._await_loading(max(self._settings.stage_timeout, STUCK_SECONDS) if waited else None)
            self._open_activations()
        peers.adopt([remote.address for remote in self.remotes])
        caches_before = self._caches
        self._caches = [stage.identity, *(loaded.cache for loaded in workers)]
        self._pipeline = Pipeline(
            stage,
            self._loader,
            self._links,
            self.assignments,
            encoding=encoding,
            disk=self._open_disk(stage, workers, encoding),
            timeout=self._settings.stage_timeout,
            streamed_prompt=streamed_prompt(self.assignments, [stage.streams, *(each.streams for each in workers)]),
            has_kept_caches=self._caches == caches_before,
        )
        return self._pipeline

    def download(self, peers: Peers, progress: Progress) -> None:
        """Returns when every stage has its files."""
        self._gather(peers, waited=0.0, proposal=None)
        with self._counting_failures(peers, waited=0.0, is_proposed=False):
            self._assign(download_only=True)
            self._host.download(self.assignments[0], progress)
            self._await_loading(timeout=None)

    def growth(self, peers: Peers) -> Growth:
        """Starts looking for workers to add to this epoch's."""
        return Growth(self._host, self._loader, self._membership, peers, self._opening, self._wake)

    def leave(self) -> None:
        """Ends the epoch. Any thread may call it."""
        self._links.close()
        if pipeline := self._pipeline:
            pipeline.close()

    def unload(self) -> None:
        """After `leave`: frees stage 0's weights and KV, even if something still refers to this."""
        self._finish_pipeline()
        self._loader.drop()

    def has_page(self, key: bytes) -> bool:
        """For the scheduler, which outlasts a pipeline."""
        return self._pipeline is not None and self._pipeline.has_page(key)

    def hops(self) -> list[Hop]:
        links = self._links
        remotes = links.remotes
        if not links.streams:
            return []
        hops = [Hop(remotes[0].control.round_trip, links.streams[0].sent_bytes)]
        relays = self.relays
        for stage, remote in enumerate(remotes, 1):
            round_trip = remote.heartbeat.onward_seconds
            if stage in relays and stage < len(remotes):
                round_trip += remotes[stage].control.round_trip
            hops.append(Hop(round_trip, remote.heartbeat.onward_bytes))
        routes = self._membership.current.routes if self._membership.current else []
        return [hop._replace(mbps=route.mbps) for hop, route in zip(hops, routes, strict=False)]

    def _gather(self, peers: Peers, waited: float, proposal: Proposal | None) -> None:
        self.leave()
        self._finish_pipeline()
        self._opening.epoch += 1
        if proposal:
            remotes = self._membership.gather_proposed(proposal, self._opening)
        else:
            remotes = self._membership.gather(peers, self._opening, waited)
        self._links = StageLinks(remotes, self._bars, self._wake)

    def _finish_pipeline(self) -> None:
        if self._pipeline:
            self._pipeline.finish()
        self._pipeline = None

    @contextlib.contextmanager
    def _counting_failures(self, peers: Peers, waited: float, is_proposed: bool) -> Iterator[None]:
        try:
            yield
        except StageError as error:
            blamed = self._links.blamed
            if waited and blamed and not is_proposed:
                peers.failures[blamed] += 1
            elif not waited and peers.can_replace(blamed):
                peers.failures[blamed] += 1
                raise StageError(str(error)) from None  # No longer permanent.
            raise

    def _until_a_loss(self, progress: Progress) -> Progress:
        """While requests wait, stage 0 does not go on loading for a pipeline that has lost a worker."""

        def report(activity: str, done: int, total: int) -> None:
            self._links.check_for_loss()
            progress(activity, done, total)

        return report

    def _assign(self, download_only: bool) -> None:
        for stage, remote in enumerate(self.remotes, 1):
            relayed = stage in self.relays
            next_address = self.remotes[stage].address if stage < len(self.remotes) and not relayed else ""
            frame = codec.assign_frame(
                self.assignments[stage], next_address, self._settings.stage_timeout, download_only
            )
            frame.assign.relayed = relayed
            remote.assign(frame, self._wake)
            self._links.listen(stage, remote.control)

    def _await_loading(self, timeout: float | None) -> list[pb.Loaded]:
        """Returns what each worker says, once their weights have been compared.

        With a `timeout`, for requests that are waiting, loading must make some progress in that time.
        """
        links = self._links
        unread: dict[int, Report] = {}  # By stage, the samples that stage 0 could not compare.
        loaded: dict[int, pb.Loaded] = {}
        stages = range(1, 1 + len(self.remotes))
        links.progressed = time.monotonic()
        while awaited := [stage for stage in stages if stage not in loaded]:
            try:
                stage, news, _ = links.take(max(links.progressed + timeout - time.monotonic(), 0) if timeout else None)
            except queue.Empty:
                if timeout and time.monotonic() < links.progressed + timeout:
                    continue
                raise links.error(
                    awaited[0], LinkError(f"its loading has made no progress for {timeout:g} s")
                ) from None
            if not isinstance(news, pb.Loaded):
                raise links.error(stage, LinkError("it replied before it had loaded"))
            try:
                unread[stage] = check_report(self._host.checkpoint, news.samples)
            except LinkError as error:
                raise links.error(stage, error) from None
            loaded[stage] = news
        if self.remotes:
            self._check_zeros(unread)
        return [loaded[stage] for stage in stages]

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
                    raise self._links.error(damaged, LinkError(cause, permanent=True))
        doubts.warn_of_the_rest()

    def _await_samples(self, stage: int) -> Report:
        try:
            arrival = self._links.take(STUCK_SECONDS)
        except queue.Empty:
            silence = LinkError(f"it sent no samples of its weights in {STUCK_SECONDS:g} s")
            raise self._links.error(stage, silence) from None
        if arrival.stage != stage or not isinstance(arrival.news, pb.Sampled):
            raise self._links.error(arrival.stage, LinkError("it sent an unexpected frame"))
        return arrival.news.samples

    def _open_activations(self) -> None:
        if not self.remotes:
            return
        silence = min(self._settings.stage_timeout, SILENCE_SECONDS)
        into = {stage: self._open(stage, pb.Open.ACTIVATIONS) for stage in [1, *(source + 1 for source in self.relays)]}
        for stage, stream in into.items():
            stream.beat(silence)
            self._links.listen(stage, stream, GRACE_SECONDS)
        for stage in self.relays:
            source = self._open(stage, pb.Open.RELAY)
            source.beat(None)  # One wide window may take longer to arrive than any silence that we allow.
            self._links.listen(stage, source, GRACE_SECONDS, relay_to=into[stage + 1])
        for remote in self.remotes:
            remote.control.silence_timeout = silence

    def _open(self, stage: int, purpose: "pb.Open.Purpose.ValueType") -> Stream:
        opening = codec.with_purpose(self._opening, purpose)
        try:
            stream, _ = self._membership.dialer.dial(
                self.remotes[stage - 1].address, opening, self._settings.stage_timeout
            )
        except LinkError as error:
            raise self._links.error(stage, error) from None
        self._links.streams.append(stream)
        return stream

    def _open_disk(self, stage: Stage, workers: Sequence[pb.Loaded], encoding: Encoding) -> OwnDisk | None:
        """A page is of use only if every stage has kept its part."""
        for remote, loaded in zip(self.remotes, workers, strict=True):
            if self._host.keeps_pages and not loaded.keeps_pages:
                log.info("no KV is kept on disk, since %s has --kv-disk-gib 0", remote.address)
                return None
        pages = self._host.disk_pages(stage)
        if not pages:
            return None
        provenances = [stage.provenance, *(Provenance(loaded.arithmetic, loaded.weights) for loaded in workers)]
        stages = list(zip(self.assignments, provenances, strict=True))
        rounding = encoding.rounding(stage.assignment.residual_dtype)
        return OwnDisk(pages, PageSecrets(self._host, stages, rounding))


def streamed_prompt(assignments: Sequence[Assignment], can_stream: Sequence[bool]) -> int:
    """As in `Assignment`. One stage that turns out unable to stream would run the widest windows on its CPU."""
    planned = [(own.streamed_prompt, can) for own, can in zip(assignments, can_stream, strict=True)]
    return max(rows for rows, _ in planned) if all(can for rows, can in planned if rows) else 0
