"""How activations get from each stage to the next: directly, or through stage 0 where a worker cannot dial the next."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from engine.cluster.remote import Remote, has_joined
from engine.errors import StageError
from transport import stage_pb2 as pb
from transport.credentials import ClusterKey
from transport.stream import LinkError
from transport.streams import dial, ping

REACH_SECONDS = 4.0  # For a worker to open a stream to the next.
ANSWER_SECONDS = 25.0  # For it to tell stage 0, which may include finding out why it could not.


class Route(NamedTuple):
    """From one stage to the next, or from the last back to stage 0."""

    round_trip: float  # Of both legs, if it is relayed.
    obstacle: str = ""  # Why it is relayed.

    @property
    def relayed(self) -> bool:
        return bool(self.obstacle)


def find_routes(remotes: Sequence[Remote]) -> list[Route]:
    """One for each stage, from stage 0 on. None if stage 0 is alone."""
    if not remotes:
        return []
    with ThreadPoolExecutor(len(remotes)) as threads:
        attempts = [threads.submit(_route, *pair) for pair in itertools.pairwise(remotes)]
    routes = [Route(remotes[0].round_trip)]
    for stage, attempt in enumerate(attempts, 1):
        try:
            routes.append(attempt.result())
        except LinkError as error:
            raise StageError(f"stage {stage} ({remotes[stage - 1].address}): {error}", error.permanent) from None
    return [*routes, Route(remotes[-1].round_trip)]


def _route(source: Remote, target: Remote) -> Route:
    detour = source.round_trip + target.round_trip
    if has_joined(target.address):
        return Route(detour, "it only dials out")
    source.control.send(pb.Frame(reach=pb.Reach(address=target.address, instance=target.instance)))
    reached = source.control.receive(ANSWER_SECONDS).reached
    if reached.obstacle:
        return Route(detour, reached.obstacle)
    if not 0 < reached.round_trip < ANSWER_SECONDS:
        raise LinkError("it sent an unexpected frame")
    return Route(reached.round_trip)


def try_route(request: pb.Reach, opening: pb.Open, key: ClusterKey | None) -> pb.Frame:
    """A worker's answer to `Reach`."""
    try:
        stream, welcome = dial(request.address, opening, None, key, REACH_SECONDS)
        try:
            # An address may mean another host here than at stage 0, as that of a tunnel on loopback does.
            if welcome.instance != request.instance:
                raise LinkError("from there, that address leads to another worker")
            return pb.Frame(reached=pb.Reached(round_trip=ping(stream, REACH_SECONDS)))
        finally:
            stream.close()
    except LinkError as error:
        return pb.Frame(reached=pb.Reached(obstacle=str(error)))
