"""Dials the workers, and gives layers to the best pipeline that can be made of those that answer."""

import dataclasses
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence

from engine.cluster import codec
from engine.cluster.peers import Peers
from engine.cluster.remote import Dialer, Remote, connect, has_joined
from engine.cluster.routes import Route, RouteFinder
from engine.config.settings import Settings
from engine.errors import SettingsError, StageError
from engine.planner.partition import Plan, Planner
from engine.planner.splits import LastSplit
from engine.stage.assignment import Assignment
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.host import Host
from transport import stage_pb2 as pb
from transport.emulator import Link
from transport.stream import LinkError
from transport.streams import OPEN_SECONDS

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A pipeline of particular workers, and its plan."""

    addresses: list[str]
    instances: list[int]  # A worker that has restarted may have other settings.
    round_trips: list[float]  # From stage 0.
    routes: list[Route]
    machines: list[str]  # Each stage's cores.
    plan: Plan
    request_seconds: float  # As the planner predicts it.

    @property
    def relays(self) -> dict[int, str]:
        """Each stage whose activations stage 0 relays, and the worker that they go to."""
        return {stage: self.addresses[stage] for stage, route in enumerate(self.routes) if route.relayed}

    def stage_lines(self) -> Iterator[str]:
        pairs = zip(self.round_trips, self.routes, strict=False)  # The last route leads back to stage 0.
        distances = ["", *(f", {1000 * seconds:.1f} ms away, at {route.mbps:,.0f} Mbit/s" for seconds, route in pairs)]
        for line, load, distance in zip(self.plan.lines(), self.plan.loads, distances, strict=True):
            yield f"{line}, {load.capabilities.bandwidth * load.capabilities.devices / 1e9:.0f} GB/s{distance}"
        yield from self.plan.link_advice()

    def relay_lines(self) -> Iterator[str]:
        for stage, target in self.relays.items():
            route = self.routes[stage]
            yield (
                f"stage {stage} ({self.addresses[stage - 1]}) cannot reach stage {stage + 1} ({target}): "
                f"{route.obstacle}; stage 0 relays between them, so that hop takes {500 * route.round_trip:.1f} ms"
            )


class Membership:
    def __init__(self, host: Host, settings: Settings, planner: Planner, dialer: Dialer) -> None:
        self._host = host
        self._settings = settings
        self._planner = planner
        self._routes = RouteFinder()
        self.dialer = dialer
        self.current: Proposal | None = None

    @property
    def assignments(self) -> list[Assignment]:
        return self.current.plan.assignments if self.current else []

    def gather(self, peers: Peers, opening: pb.Open, waited: float) -> list[Remote]:
        """The workers of the best pipeline that fits, in order. A stage was lost `waited` seconds ago."""
        peers.await_joiners()
        present, absent = self._dial(peers, codec.with_purpose(opening, pb.Open.CONTROL), waited)
        chosen: list[Remote] = []
        misfit: SettingsError | None = None
        try:
            topologies = peers.topologies(present, waited)
            if not self.current:  # Workers that have served together before have their layers on disk.
                topologies.sort(key=lambda topology: not self._kept_split(topology))
            for topology in topologies:
                remotes = [present[address] for address in topology]
                try:
                    self._adopt(self.propose(remotes))
                except SettingsError as error:
                    misfit = misfit or _with_ids(error, topology)
                    continue
                gone = [address for address in peers.addresses if address not in topology]
                if gone and misfit:
                    log.warning("%s", misfit)
                if gone:
                    workers = ", ".join(topology) or "none"
                    log.warning("going on without %s; the workers are now: %s", ", ".join(gone), workers)
                chosen = remotes
                return chosen
        finally:
            for remote in present.values():
                if remote not in chosen:
                    remote.control.close()
        if misfit and not absent:
            peers.failures.update(self._restarted(present))  # With less memory, it may be.
            raise misfit
        address, cause = next(iter(absent.items()))
        message = f"stage {1 + peers.addresses.index(address)} ({address}): {cause}"
        if misfit:
            message += ", and no other has room for its layers"
        raise StageError(message, permanent=cause.permanent)

    def _restarted(self, present: Mapping[str, Remote]) -> list[str]:
        before = dict(zip(self.current.addresses, self.current.instances, strict=True)) if self.current else {}
        return [address for address in before if address in present and present[address].instance != before[address]]

    def _dial(self, peers: Peers, opening: pb.Open, waited: float) -> tuple[dict[str, Remote], dict[str, LinkError]]:
        """The workers and spares that answer, and why each absent worker does not."""
        # A dial that hangs must not keep requests long past their deadline. After it, there is no hurry.
        seconds_left = self._settings.stage_timeout - waited
        timeout = max(seconds_left, 2.0) if seconds_left > 0 else OPEN_SECONDS
        present, absent = connect(peers.addresses, opening, timeout, self.dialer)
        spares, _ = connect(peers.spares(present, waited), opening, timeout, self.dialer)
        return present | spares, absent

    def gather_proposed(self, proposal: Proposal, opening: pb.Open) -> list[Remote]:
        """The workers for which this was planned, if they are all still there."""
        control = codec.with_purpose(opening, pb.Open.CONTROL)
        present, absent = connect(proposal.addresses, control, OPEN_SECONDS, self.dialer)
        try:
            for stage, (address, instance) in enumerate(zip(proposal.addresses, proposal.instances, strict=True), 1):
                if address in absent or present[address].instance != instance:
                    raise StageError(f"stage {stage} ({address}): {absent.get(address, 'it has restarted')}")
        except StageError:
            for remote in present.values():
                remote.control.close()
            raise
        self._adopt(proposal)
        return list(present.values())

    def propose(self, remotes: Sequence[Remote]) -> Proposal:
        """Tries the links between these workers, and plans for them. Nothing changes until it is adopted."""
        addresses = [remote.address for remote in remotes]
        if len(remotes) >= self._host.checkpoint.config.num_hidden_layers:
            raise SettingsError(f"{self._settings.model} has too few layers for {1 + len(remotes)} stages")
        routes = self._routes.find(remotes)
        capabilities = [self._host.machine.capabilities, *(remote.capabilities for remote in remotes)]
        shared = _shared(capabilities, local=bool(self._settings.local_stages))

        # A layer that moves is a download, so the planner is told where the layers are now.
        current_split = [len(assignment.layers) for assignment in self.assignments]
        if len(current_split) != len(capabilities):
            current_split = self._kept_split(addresses)
        links = [Link(rtt_ms=1000 * route.round_trip, mbps=route.mbps) for route in routes]
        plan = self._planner.plan(shared, current_split, links)
        return Proposal(
            addresses=addresses,
            instances=[remote.instance for remote in remotes],
            round_trips=[remote.round_trip for remote in remotes],
            routes=routes,
            machines=[stage.cores for stage in capabilities],
            plan=plan,
            request_seconds=plan.seconds,
        )

    def _kept_split(self, addresses: Sequence[str]) -> list[int]:
        last_split = self._last_split(addresses)
        return last_split.read() if last_split else []

    def _last_split(self, addresses: Sequence[str]) -> LastSplit | None:
        if not addresses or self._settings.local_stages:
            return None
        return LastSplit(self._host.cache_dir, self._settings.model, addresses)

    def _adopt(self, proposal: Proposal) -> None:
        last_split = self._last_split(proposal.addresses)
        if last_split:
            try:
                last_split.write(proposal.plan.split)
            except OSError as error:
                log.warning("cannot keep the split in --cache-dir %s: %s", self._host.cache_dir, error.strerror)
        before = self.current
        if before and _covers(proposal.plan, before.plan.assignments):
            proposal = dataclasses.replace(proposal, plan=before.plan)
        else:
            for line in proposal.stage_lines():
                log.info("%s", line)
        if not before or proposal.relays != before.relays:
            for line in proposal.relay_lines():
                log.warning("%s", line)
        self.current = proposal


def _with_ids(error: SettingsError, topology: Sequence[str]) -> SettingsError:
    """Stage 0's owner chose the order of `--peers`, but cannot tell which stage a worker that has joined would be."""
    stages = [f"stage {stage} is {worker}" for stage, worker in enumerate(topology, 1) if has_joined(worker)]
    return SettingsError(f"{error} ({', '.join(stages)})") if stages else error


def _shared(capabilities: Sequence[Capabilities], local: bool) -> list[Capabilities]:
    """Stages on one machine divide its memory, and their speeds differ only by noise."""
    shared = []
    for stage in capabilities:
        together = [other for other in capabilities if local or other.cores == stage.cores]
        share = dataclasses.replace(
            stage,
            memory=stage.memory // len(together),
            ram=stage.ram // len(together),
            bandwidth=max(other.bandwidth for other in together),
            matrix_rate=max(other.matrix_rate for other in together),
            ram_bandwidth=max(other.ram_bandwidth for other in together),
            copy_bandwidth=max(other.copy_bandwidth for other in together),
            ram_matrix_rate=max(other.ram_matrix_rate for other in together),
            integer_gain=statistics.median(other.integer_gain for other in together),
        )
        shared.append(share)
    return shared


def _covers(plan: Plan, current: Sequence[Assignment]) -> bool:
    """Whether the stages can go on as they are. A larger pool is not worth loading every stage again."""
    if len(current) != len(plan.assignments):
        return False
    for new, old in zip(plan.assignments, current, strict=True):
        with_old_pool = dataclasses.replace(new, pages=old.pages, max_context=old.max_context)
        if new.pages < old.pages or with_old_pool != old:
            return False
    return True
