"""A worker as stage 0 sees it: its control stream, what it offers, and what its last heartbeat said."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from engine.cluster import codec
from transport import stage_pb2 as pb
from transport.address import WORKER_ID
from transport.credentials import ClusterKey
from transport.joining import JoinServer
from transport.pings import ping
from transport.stream import LinkError, Stream
from transport.streams import LOADING_SILENCE_SECONDS, OPEN_SECONDS, dial


def has_joined(address: str) -> bool:
    """A worker that only dials out has an id in place of an address."""
    return bool(WORKER_ID.fullmatch(address))


class Dialer:
    """Opens a stream to a worker of either kind."""

    def __init__(self, key: ClusterKey | None, join_server: JoinServer | None) -> None:
        self._key = key
        self._join_server = join_server

    def dial(self, address: str, opening: pb.Open, timeout: float) -> tuple[Stream, pb.Welcome]:
        if self._join_server and has_joined(address):
            return self._join_server.dial(address, opening, timeout)
        # Heartbeats, and not gRPC's keep-alives, will say when this stream is dead.
        return dial(address, opening, None, self._key, timeout)


class Remote:
    def __init__(self, address: str, opening: pb.Open, timeout: float, dialer: Dialer) -> None:
        self.address = address
        self.heartbeat = pb.Heartbeat()
        self.control, welcome = dialer.dial(address, opening, timeout)
        self.capabilities = codec.read_welcome(welcome)
        self.instance = welcome.instance
        try:
            self.round_trip = ping(self.control, min(timeout, OPEN_SECONDS))
        except LinkError:
            self.control.close()
            raise

    def assign(self, frame: pb.Frame, wake: Callable[[], None]) -> None:
        def on_heartbeat(heartbeat: pb.Heartbeat) -> None:
            self.heartbeat = heartbeat
            if heartbeat.leaving:
                wake()

        self.control.send(frame)
        self.control.on_heartbeat = on_heartbeat
        self.control.beat(min(frame.assign.timeout, LOADING_SILENCE_SECONDS))


def connect(
    addresses: Sequence[str], opening: pb.Open, timeout: float, dialer: Dialer
) -> tuple[dict[str, Remote], dict[str, LinkError]]:
    """Dials them all at once. Returns those that answer, and why each of the others does not."""
    with ThreadPoolExecutor(len(addresses) or 1) as threads:
        attempts = {address: threads.submit(Remote, address, opening, timeout, dialer) for address in addresses}
    present = {}
    absent = {}
    for address, attempt in attempts.items():
        try:
            present[address] = attempt.result()
        except LinkError as error:
            absent[address] = error
    return present, absent
