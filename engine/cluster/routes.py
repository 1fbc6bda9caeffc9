"""How activations get from each stage to the next: directly, or through stage 0 where a worker cannot dial the next."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from engine.cluster.remote import Remote, has_joined
from engine.errors import StageError
from transport import stage_pb2 as pb
from transport.credentials import ClusterKey
from transport.pings import measure_mbps, ping
from transport.stream import LinkError
from transport.streams import OPEN_SECONDS, dial

REACH_SECONDS = 4.0  # For a worker to open a stream to the next.
ANSWER_SECONDS = 25.0  # For it to tell stage 0, which may include finding out why it could not.


class Route(NamedTuple):
    """From one stage to the next, or from the last back to stage 0."""

    round_trip: float  # Of both legs, if it is relayed.
    obstacle: str = ""  # Why it is relayed.
    mbps: float | None = None  # Of the slower leg. It is not measured back to stage 0, where only tokens go.

    @property
    def relayed(self) -> bool:
        return bool(self.obstacle)


class RouteFinder:
    """A rate is measured once, so that neither a recovery nor a pipeline that is serving pays for it again.

    Links may share an uplink, so they are measured one at a time.
    """

    def __init__(self) -> None:
        self._rates: dict[tuple[str, str], float] = {}  # By the addresses of a link's ends. Stage 0's is empty.

    def find(self, remotes: Sequence[Remote]) -> list[Route]:
        """One for each stage, from stage 0 on. None if stage 0 is alone."""
        if not remotes:
            return []
        with _naming(1, remotes[0]):
            routes = [Route(remotes[0].round_trip, mbps=self._rate(remotes[0], inward=False))]
        pairs = list(itertools.pairwise(remotes))
        with ThreadPoolExecutor(len(remotes)) as threads:
            attempts = [threads.submit(_route, *pair, measures_rate=False) for pair in pairs]
        for stage, ((source, target), attempt) in enumerate(zip(pairs, attempts, strict=True), 1):
            with _naming(stage, source):
                route = attempt.result()
                mbps = self._rate(source, inward=True) if route.relayed else self._onward_rate(source, target)
            if route.relayed:
                with _naming(stage + 1, target):
                    mbps = min(mbps, self._rate(target, inward=False))
            routes.append(route._replace(mbps=mbps))
        return [*routes, Route(remotes[-1].round_trip)]

    def _rate(self, remote: Remote, inward: bool) -> float:
        ends = (remote.address, "") if inward else ("", remote.address)
        if ends not in self._rates:
            self._rates[ends] = measure_mbps(remote.control, remote.round_trip, OPEN_SECONDS, inward)
        return self._rates[ends]

    def _onward_rate(self, source: Remote, target: Remote) -> float:
        ends = source.address, target.address
        if ends not in self._rates:
            route = _route(source, target, measures_rate=True)
            if not route.mbps:
                raise LinkError(f"it cannot reach the next stage at {target.address}: {route.obstacle}")
            self._rates[ends] = route.mbps
        return self._rates[ends]


@contextlib.contextmanager
def _naming(stage: int, remote: Remote) -> Iterator[None]:
    try:
        yield
    except LinkError as error:
        raise StageError(f"stage {stage} ({remote.address}): {error}", error.permanent) from None


def _route(source: Remote, target: Remote, measures_rate: bool) -> Route:
    detour = source.round_trip + target.round_trip
    if has_joined(target.address):
        return Route(detour, "it only dials out")
    reach = pb.Reach(address=target.address, instance=target.instance, measures_rate=measures_rate)
    source.control.send(pb.Frame(reach=reach))
    reached = source.control.receive(ANSWER_SECONDS).reached
    if reached.obstacle:
        return Route(detour, reached.obstacle)
    if not 0 < reached.round_trip < ANSWER_SECONDS or not 0 <= reached.mbps < math.inf:
        raise LinkError("it sent an unexpected frame")
    return Route(reached.round_trip, mbps=reached.mbps)


def try_route(request: pb.Reach, opening: pb.Open, key: ClusterKey | None) -> pb.Frame:
    """A worker's answer to `Reach`."""
    try:
        stream, welcome = dial(request.address, opening, None, key, REACH_SECONDS)
        try:
            # An address may mean another host here than at stage 0, as that of a tunnel on loopback does.
            if welcome.instance != request.instance:
                raise LinkError("from there, that address leads to another worker")
            round_trip = ping(stream, REACH_SECONDS)
            mbps = measure_mbps(stream, round_trip, OPEN_SECONDS) if request.measures_rate else 0.0
            return pb.Frame(reached=pb.Reached(round_trip=round_trip, mbps=mbps))
        finally:
            stream.close()
    except LinkError as error:
        return pb.Frame(reached=pb.Reached(obstacle=str(error)))
