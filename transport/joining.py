"""Streams to a worker that only dials out.

The worker keeps a JOIN stream open to stage 0's `JoinServer`. To "dial" it, stage 0 sends a ticket on that stream, and
the worker calls back with the ticket on a new connection. From then on the stream is like one that stage 0 had dialled.
"""

import logging
import queue
import secrets
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from transport.address import MOST_WORKERS, WORKER_ID
from transport.credentials import ClusterKey
from transport.stage_pb2 import Frame, Open, Welcome
from transport.stream import LinkError, Stream
from transport.streams import OPEN_SECONDS, PROTOCOL, SILENCE_SECONDS, Listener, Responder, dial, greet

log = logging.getLogger(__name__)

STREAMS_PER_WORKER = 7  # OFFER, JOIN, control, activations, relay and standby, and one that is closing.
GONE_SECONDS = 30.0  # Of silence from a worker, which may be busy loading, before its id is free again.
RETRY_SECONDS = 1.0
LINGER_SECONDS = 2.0  # For a worker's last frame, which says why it failed, to leave.


class Joined(NamedTuple):
    instance: int
    stream: Stream


class Callback(NamedTuple):
    worker: str
    answers: queue.SimpleQueue[Stream | None]  # None if the worker has left.


class Guests(Protocol):
    """The hosts that stage 0 has invited."""

    def admit(self, stream: Stream) -> None:
        """Raises LinkError unless its caller is welcome, and ends it later if that changes."""

    def make_offer(self, stream: Stream) -> None:
        """Returns when the stream has ended."""


class JoinServer:
    """Stage 0's port for workers that join. Any thread may call it."""

    def __init__(self, address: str, fingerprint: str, key: ClusterKey | None, guests: Guests | None = None) -> None:
        self._guests = guests
        self._lock = threading.Lock()
        self._joined: dict[str, Joined] = {}
        self._calls: dict[int, Callback] = {}  # By ticket.
        self._closed = False
        self._listener = Listener(address, fingerprint, self._serve, streams=MOST_WORKERS * STREAMS_PER_WORKER, key=key)
        self.address = self._listener.address
        log.info("accepting workers on %s", self.address)

    def workers(self) -> list[str]:
        """The ids of those that are connected, sorted."""
        with self._lock:
            return sorted(self._joined)

    def dial(self, worker: str, opening: Open, wait: float) -> tuple[Stream, Welcome]:
        ticket = secrets.randbits(64)
        answers: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()
        with self._lock:
            if worker not in self._joined:
                raise LinkError(f"it is not connected to {self.address}")
            self._calls[ticket] = Callback(worker, answers)
            self._joined[worker].stream.send(Frame(call=ticket))
        try:
            stream = answers.get(timeout=min(wait, OPEN_SECONDS))
        except queue.Empty:
            with self._lock:
                if self._calls.pop(ticket, None):
                    raise LinkError("no answer") from None
            stream = answers.get()  # It came just now.
        if not stream:
            raise LinkError(f"it is not connected to {self.address}")
        return stream, greet(stream, opening, wait)

    def close(self) -> None:
        self._closed = True
        self._listener.close()

    def _serve(self, opening: Open, stream: Stream) -> None:
        if self._guests:
            self._guests.admit(stream)
        if opening.purpose == Open.OFFER and self._guests:
            self._guests.make_offer(stream)
        elif opening.purpose == Open.JOIN:
            self._keep(opening, stream)
        elif opening.purpose == Open.CALLBACK:
            self._hand_over(opening.ticket, stream)
        else:
            raise LinkError("that port is a stage 0's --accept, and not a worker; reach it with --join", permanent=True)

    def _keep(self, opening: Open, stream: Stream) -> None:
        """For as long as the worker is connected."""
        worker = opening.worker
        if not WORKER_ID.fullmatch(worker):
            raise LinkError("it got no valid worker id", permanent=True)
        with self._lock:
            earlier = self._joined.get(worker)
            if earlier and earlier.instance != opening.instance and not earlier.stream.closed:
                raise LinkError(f"a worker with the id {worker} is already connected; give each its own --worker-id")
            if not earlier and len(self._joined) == MOST_WORKERS:
                raise LinkError(f"it has {MOST_WORKERS} workers, and takes no more")
            stream.send(Frame(welcome=Welcome()))
            self._end_calls(worker)
            self._joined[worker] = Joined(opening.instance, stream)
        if earlier:
            earlier.stream.abort()
        log.info("worker %s has joined from %s", worker, stream.caller)
        stream.beat(GONE_SECONDS)
        try:
            stream.receive()
            raise LinkError("it sent an unexpected frame")
        except LinkError as error:
            with self._lock:
                current = self._joined.get(worker)
                if current and current.stream is stream:
                    del self._joined[worker]
                    self._end_calls(worker)
                    if not self._closed:
                        log.info("worker %s has left: %s", worker, error)
            raise

    def _end_calls(self, worker: str) -> None:
        """Under the lock, when the stream that carried their tickets is gone."""
        for ticket in [ticket for ticket, call in self._calls.items() if call.worker == worker]:
            self._calls.pop(ticket).answers.put(None)

    def _hand_over(self, ticket: int, stream: Stream) -> None:
        with self._lock:
            call = self._calls.pop(ticket, None)
        if not call:
            raise LinkError("no call has that ticket")
        stream.hang_up = stream.abort  # As on a stream that it has dialled, the worker must see stage 0 leave at once.
        stream.send(Frame(welcome=Welcome()))
        call.answers.put(stream)
        stream.wait_until_closed()


class Joiner:
    """The worker's side. It gives `handle` each stream that stage 0 calls for, as a `Listener` would."""

    def __init__(
        self,
        address: str,
        worker: str,
        fingerprint: str,
        handle: Callable[[Open, Stream], None],
        key: ClusterKey | None,
        is_guest: bool = False,
    ) -> None:
        """A guest's OFFER stream meets every trouble that this does, so there it only tries again, in silence."""
        self._is_guest = is_guest
        self._address = address
        self._fingerprint = fingerprint
        self._key = key
        self._opening = Open(
            protocol=PROTOCOL, fingerprint=fingerprint, purpose=Open.JOIN, worker=worker, instance=secrets.randbits(64)
        )
        self._responder = Responder(fingerprint, handle)
        self._streams: set[Stream] = set()
        self._closed = threading.Event()
        self.fatal: LinkError | None = None  # A refusal of its first attempt, which only other settings can mend.
        threading.Thread(target=self._stay_joined, name="joiner", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for stream in self._streams.copy():
            stream.close()
            stream.abort()

    def _stay_joined(self) -> None:
        has_joined = False
        trouble = ""
        while not self._closed.is_set():
            try:
                stream, _ = dial(self._address, self._opening, None, self._key)
                has_joined = True
                trouble = ""
                log.info("joined stage 0 at %s as %s", self._address, self._opening.worker)
                self._answer_calls(stream)
            except LinkError as error:
                if error.permanent and not has_joined and not self._is_guest:
                    self.fatal = LinkError(f"stage 0 ({self._address}): {error}", permanent=True)
                    return
                if str(error) != trouble and not self._closed.is_set() and not self._is_guest:
                    log.warning("stage 0 (%s): %s; trying again", self._address, error)
                trouble = str(error)
            self._closed.wait(RETRY_SECONDS)

    def _answer_calls(self, stream: Stream) -> None:
        self._streams.add(stream)
        stream.beat(SILENCE_SECONDS)
        try:
            while not self._closed.is_set():
                ticket = stream.receive().call
                threading.Thread(target=self._call_back, args=(ticket,), daemon=True).start()
        finally:
            stream.close()
            self._streams.discard(stream)

    def _call_back(self, ticket: int) -> None:
        opening = Open(protocol=PROTOCOL, fingerprint=self._fingerprint, purpose=Open.CALLBACK, ticket=ticket)
        try:
            stream, _ = dial(self._address, opening, None, self._key)
        except LinkError:
            return  # Stage 0 reports a call that has no answer, and calls again.
        disconnect = stream.hang_up
        stream.abort = disconnect
        stream.hang_up = lambda: _after(LINGER_SECONDS, disconnect)
        stream.caller = self._address
        self._streams.add(stream)
        try:
            self._responder.serve(stream)
        finally:
            self._streams.discard(stream)


def _after(seconds: float, action: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
