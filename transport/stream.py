"""One end of a stream of frames, and the heartbeats by which it knows that the other end is there."""

import collections
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from transport.stage_pb2 import Failure, Frame, Heartbeat

HEARTBEAT_SECONDS = 1.0
LEAST_SILENCE_SECONDS = 3.0


class LinkError(Exception):
    """A stream could not be opened, or has ended. It had then been `silent` for so many seconds."""

    def __init__(self, reason: str, permanent: bool = False, silent: float = 0.0) -> None:
        super().__init__(reason)
        self.permanent = permanent
        self.silent = silent


class HandshakeError(LinkError):
    """Something took the connection, and no stream came of it. gRPC's account does not show why."""


class Stream:
    """Any thread may send or close; one thread receives."""

    def __init__(self) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._listening = False
        self._gave_up = False
        self._timed_out = False
        self._trips: collections.deque[float] = collections.deque(maxlen=8)
        self.incoming: Iterator[Frame] = iter(())
        self.hang_up: Callable[[], object] = lambda: None  # Lets what is queued leave first, if it can.
        self.abort: Callable[[], object] = lambda: None
        self.on_heartbeat: Callable[[Heartbeat], object] = lambda _: None
        self.silence_timeout: float | None = None  # Once it beats, it gives up on the other end after this.
        self.silent = 0.0
        self.sent_bytes = 0
        self.caller = ""  # The other end's host, if it dialled,
        self.certificate = b""  # and the certificate that it showed.

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    @property
    def round_trip(self) -> float:
        """The least of the last few, since a heartbeat may wait behind a window."""
        return min(self._trips.copy(), default=0.0)

    def outgoing(self) -> Iterator[bytes]:
        return iter(self._outbox.get, None)

    def send(self, frame: Frame) -> None:
        data = frame.SerializeToString()
        self._outbox.put(data)
        self.sent_bytes += len(data)

    def receive(self, timeout: float | None = None) -> Frame:
        """The next frame but a heartbeat. The stream's end and the other side's `Failure` are both a `LinkError`."""
        timer = None if timeout is None else threading.Timer(timeout, self._time_out)
        try:
            if timer:
                timer.daemon = True
                timer.start()
            self.silent = 0.0
            self._listening = True
            frame = next(self.incoming)
            while frame.HasField("heartbeat"):
                self._on_heartbeat(frame.heartbeat)
                frame = next(self.incoming)
        except (StopIteration, grpc.RpcError) as error:
            if self._gave_up:
                raise LinkError(f"nothing heard for {self.silent:g} s", silent=self.silent) from None
            if self._timed_out:
                raise LinkError("no answer") from None
            raise _explain(error) from None
        finally:
            self.silent = 0.0
            self._listening = False
            if timer:
                timer.cancel()
        if frame.HasField("failure"):
            raise LinkError(frame.failure.reason, frame.failure.permanent)
        return frame

    def beat(self, silence_timeout: float | None, report: Callable[[], Heartbeat] = Heartbeat) -> None:
        """Starts sending heartbeats. Each end sends its own, so windows that queue one way cannot pass for silence."""
        self.silence_timeout = silence_timeout
        threading.Thread(target=self._beat, args=(report,), daemon=True).start()

    def fail(self, error: LinkError) -> None:
        """Tells the other side why the stream ends."""
        self.send(Frame(failure=Failure(reason=str(error), permanent=error.permanent)))
        self.close()

    def wait_until_closed(self) -> None:
        self._closed.wait()

    def mark_ended(self) -> None:
        """The other end has gone. Frames that it sent first can still be received."""
        self._closed.set()

    def close(self) -> None:
        self._closed.set()
        self._outbox.put(None)
        self.hang_up()

    def _time_out(self) -> None:
        self._timed_out = True
        self.close()

    def _beat(self, report: Callable[[], Heartbeat]) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            # Counted in beats, and only while someone listens: our own pauses are not the other side's.
            if self._listening:
                self.silent += HEARTBEAT_SECONDS
            if self.silence_timeout and self.silent >= max(self.silence_timeout, LEAST_SILENCE_SECONDS):
                self._gave_up = True
                self.close()
                self.abort()
            else:
                heartbeat = report()
                heartbeat.sent = time.monotonic()
                self.send(Frame(heartbeat=heartbeat))

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.silent = 0.0
        if heartbeat.echo:
            self._trips.append(time.monotonic() - heartbeat.sent)
        else:
            self.send(Frame(heartbeat=Heartbeat(sent=heartbeat.sent, echo=True)))
            self.on_heartbeat(heartbeat)


def _explain(error: Exception) -> LinkError:
    """gRPC's account of a failure is a paragraph, with the cause somewhere in it."""
    if not isinstance(error, grpc.Call):
        return LinkError("the connection closed")
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return LinkError("another program has that port: a gRPC server that is not Farstage")
    details = error.details() or ""
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "limit exceeded" in details:
        return LinkError("it has too many streams open")
    if re.search(r"resolv|DNS|lookup", details):
        return LinkError("its name does not resolve")
    if cause := re.search(r"connection refused|no route to host|network is unreachable|timed out", details, re.I):
        return LinkError(cause[0].lower())
    if "failed to connect" in details:
        return HandshakeError("the connection closed during the handshake")
    return LinkError("the connection closed")
