"""A job's rendezvous: a stream from each host to host 0, opened before JAX's own joining and kept open after.

JAX cannot say which host never came, and takes 100 seconds to notice one that died. This can, at once.
"""

import queue
import threading
import time
from collections.abc import Callable

from engine.cluster.multihost.placement import Placement
from engine.errors import StageError
from transport import stage_pb2 as pb
from transport.credentials import ClusterKey
from transport.stream import LinkError, Stream
from transport.streams import PROTOCOL, Listener, dial

RETRY_SECONDS = 0.3
SILENCE_SECONDS = 30.0  # A host whose keep-alives stop for this long is dead.
LAST_FRAME_SECONDS = 0.3  # For a last frame to leave.


class Rendezvous:
    """Once `watch` is called, any host's leaving ends every host, through `end(reason)`. None is a planned end."""

    def __init__(self, placement: Placement, fingerprint: str, timeout: float, key: ClusterKey | None) -> None:
        self._placement = placement
        self._deadline = time.monotonic() + timeout
        self._timeout = timeout
        self._news: queue.SimpleQueue[tuple[int, pb.Frame | LinkError]] = queue.SimpleQueue()
        self._streams: dict[int, Stream] = {}
        self._end: Callable[[str | None], None] | None = None
        self._lock = threading.Lock()
        try:
            if placement.host:
                self._streams[0] = self._dial(fingerprint, key)
                threading.Thread(target=self._listen, args=(0, self._streams[0]), daemon=True).start()
            else:
                self._listener = Listener(
                    placement.coordinator,
                    fingerprint,
                    handle=self._admit,
                    refused=self._refused,
                    streams=placement.hosts + 8,
                    keepalive_timeout=SILENCE_SECONDS,
                    key=key,
                )
        except LinkError as error:
            raise StageError(f"host 0 ({placement.coordinator}): {error}") from None

    def gather(self, own: pb.Member) -> list[pb.Member]:
        """Every host's entry, in order. All must call it equally often."""
        if self._placement.host:
            self._streams[0].send(pb.Frame(member=own))
            return list(self._next(None)[1].members.members)
        members = {0: own}
        try:
            while len(members) < self._placement.hosts:
                left = max(self._deadline - time.monotonic(), 0)
                host, frame = self._next(None if self._end else left)  # Only the first round has a deadline.
                members[host] = frame.member
        except queue.Empty:
            absent = ", ".join(f"host {host}" for host in range(self._placement.hosts) if host not in members)
            raise StageError(f"{absent} did not arrive within {self._timeout:g} s (--stage-timeout)") from None
        ordered = [members[host] for host in sorted(members)]
        for stream in self._streams.values():
            stream.send(pb.Frame(members=pb.Members(members=ordered)))
        return ordered

    def watch(self, end: Callable[[str | None], None]) -> None:
        self._end = end

    def leave(self, reason: str | None) -> None:
        """Tells the others why."""
        self._end = lambda _: None
        frame = pb.Frame(job_ended=pb.Nothing())
        if reason:
            frame = pb.Frame(failure=pb.Failure(reason=reason))
        for stream in list(self._streams.values()):
            stream.send(frame)
        time.sleep(LAST_FRAME_SECONDS)

    def _dial(self, fingerprint: str, key: ClusterKey | None) -> Stream:
        opening = pb.Open(
            protocol=PROTOCOL,
            fingerprint=fingerprint,
            purpose=pb.Open.RENDEZVOUS,
            host=self._placement.host,
            hosts=self._placement.hosts,
        )
        while True:
            try:
                return dial(self._placement.coordinator, opening, SILENCE_SECONDS, key)[0]
            except LinkError as error:
                if error.permanent:
                    raise
                if time.monotonic() > self._deadline:
                    raise LinkError(f"it did not arrive within {self._timeout:g} s: {error}") from None
            time.sleep(RETRY_SECONDS)

    def _admit(self, opening: pb.Open, stream: Stream) -> None:
        with self._lock:
            if opening.purpose != pb.Open.RENDEZVOUS:
                raise LinkError("that port is a job's coordinator, and not a worker", permanent=True)
            if opening.hosts != self._placement.hosts or not 0 < opening.host < opening.hosts:
                raise LinkError(f"it has --num-hosts {self._placement.hosts}, not {opening.hosts}", permanent=True)
            if self._streams.setdefault(opening.host, stream) is not stream:
                raise LinkError(f"another host has --host-id {opening.host}", permanent=True)
        stream.send(pb.Frame(welcome=pb.Welcome()))
        self._listen(opening.host, stream)

    def _refused(self, opening: pb.Open) -> None:
        """A host with another release or model ends the rendezvous. Once the job runs, it is only a stranger."""
        if opening.purpose == pb.Open.RENDEZVOUS and not self._end:
            fault = f"has another model ({opening.fingerprint})"
            if opening.protocol != PROTOCOL:
                fault = "runs another release"
            self._news.put((opening.host, LinkError(f"it {fault}")))

    def _listen(self, host: int, stream: Stream) -> None:
        try:
            frame = stream.receive()
            while not frame.HasField("job_ended"):
                self._news.put((host, frame))
                frame = stream.receive()
            error = LinkError("it was stopped")
            reason = f"host {host} was stopped" if host else None
        except LinkError as fault:
            error = fault
            reason = f"host {host}: {fault}"
        if self._end:
            self._end(reason)
        self._news.put((host, error))

    def _next(self, timeout: float | None) -> tuple[int, pb.Frame]:
        host, news = self._news.get(timeout=timeout)
        if isinstance(news, LinkError):
            raise StageError(f"host {host}: {news}")
        return host, news
