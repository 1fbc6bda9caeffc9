"""Bidirectional streams of frames over gRPC, each of which starts with `Open`."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC reads this on import; its errors reach us as exceptions.

import grpc

from transport.address import listen_on, parse_address
from transport.stage_pb2 import Failure, Frame, Open, Welcome

PROTOCOL = 3
SERVICE = "farstage.Stage"
OPEN_SECONDS = 10.0  # For the other side's first frame.
LISTENER_PATIENCE = 180.0  # Above the default --stage-timeout. A vanished stage 0 keeps a worker busy this long.
OPTIONS = (
    ("grpc.max_receive_message_length", 64 << 20),
    # A fixed, wide flow-control window: one that grows by probing would stall the first long prompt.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Otherwise a new dial inherits the last one's back-off.
    ("grpc.so_reuseport", 0),
)


class LinkError(Exception):
    """A stream could not be opened, or has ended."""

    def __init__(self, reason: str, permanent: bool = False) -> None:
        super().__init__(reason)
        self.permanent = permanent


class Stream:
    """One end of a stream. Any thread may send or close; one thread receives."""

    def __init__(self) -> None:
        self._outbox: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        self.incoming: Iterator[Frame] = iter(())
        self.closed = False
        self.hang_up: Callable[[], object] = lambda: None

    def outgoing(self) -> Iterator[Frame]:
        while (frame := self._outbox.get()) is not None:
            yield frame

    def send(self, frame: Frame) -> None:
        self._outbox.put(frame)

    def receive(self, timeout: float | None = None) -> Frame:
        """The next frame. The stream's end and the other side's `Failure` are both a `LinkError`."""
        timer = None if timeout is None else threading.Timer(timeout, self.close)
        try:
            if timer:
                timer.daemon = True
                timer.start()
            frame = next(self.incoming)
        except (StopIteration, grpc.RpcError) as error:
            raise LinkError("no answer" if timer and timer.finished.is_set() else _explain(error)) from None
        finally:
            if timer:
                timer.cancel()
        if frame.HasField("failure"):
            raise LinkError(frame.failure.reason, frame.failure.permanent)
        return frame

    def fail(self, error: LinkError) -> None:
        """Tells the other side why the stream ends."""
        self.send(Frame(failure=Failure(reason=str(error), permanent=error.permanent)))
        self.close()

    def close(self) -> None:
        self.closed = True
        self._outbox.put(None)
        self.hang_up()


def dial(address: str, opening: Open, patience: float) -> tuple[Stream, Welcome]:
    """Opens a stream, which ends by itself once keep-alives go unanswered for `patience` seconds."""
    channel = grpc.insecure_channel(f"dns:///{address}", (*OPTIONS, *_patience(patience)))
    connect = channel.stream_stream(f"/{SERVICE}/Connect", Frame.SerializeToString, Frame.FromString)
    stream = Stream()
    stream.send(Frame(open=opening))
    stream.incoming, stream.hang_up = connect(stream.outgoing()), channel.close
    try:
        answer = stream.receive(min(OPEN_SECONDS, patience))
        if not answer.HasField("welcome"):
            raise LinkError("it did not answer Open with Welcome", permanent=True)
    except LinkError:
        stream.close()
        raise
    return stream, answer.welcome


class Listener:
    """Accepts streams, and gives each one whose `Open` matches to `handle`, on a thread of its own."""

    def __init__(
        self,
        address: str,
        fingerprint: str,
        handle: Callable[[Open, Stream], None],
        refused: Callable[[Open], None] = lambda _: None,
        streams: int = 32,
        patience: float = LISTENER_PATIENCE,
    ) -> None:
        self._fingerprint, self._handle, self._refused = fingerprint, handle, refused
        method = grpc.stream_stream_rpc_method_handler(self._connect, Frame.FromString, Frame.SerializeToString)
        service = grpc.method_handlers_generic_handler(SERVICE, {"Connect": method})
        options = (*OPTIONS, *_patience(patience))
        self._server = grpc.server(
            ThreadPoolExecutor(streams), [service], options=options, maximum_concurrent_rpcs=streams
        )
        try:
            self.port: int = self._server.add_insecure_port(address)
        except RuntimeError:
            raise LinkError(f"cannot listen on {address}: {_why_not_bound(address)}", permanent=True) from None
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def _connect(self, frames: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[Frame]:
        stream = Stream()
        stream.incoming = frames
        if context.add_callback(stream.close):
            threading.Thread(target=self._serve, args=(stream,), daemon=True).start()
            yield from stream.outgoing()

    def _serve(self, stream: Stream) -> None:
        try:
            first = stream.receive(OPEN_SECONDS)
            if not first.HasField("open"):
                raise LinkError("a stream must start with Open", permanent=True)
            if (first.open.protocol, first.open.fingerprint) != (PROTOCOL, self._fingerprint):
                self._refused(first.open)
            if first.open.protocol != PROTOCOL:
                versions = f"it speaks stage protocol {PROTOCOL}, not {first.open.protocol}"
                raise LinkError(f"{versions}; run the same Farstage release on every host", permanent=True)
            if first.open.fingerprint != self._fingerprint:
                models = f"it has another model ({self._fingerprint}, not {first.open.fingerprint})"
                raise LinkError(f"{models}; give every host the same --model", permanent=True)
            self._handle(first.open, stream)
        except LinkError as error:
            stream.fail(error)
        finally:
            stream.close()


def _patience(seconds: float) -> tuple[tuple[str, int], ...]:
    milliseconds = min(round(seconds * 1000), 2**31 - 1)
    return ("grpc.keepalive_timeout_ms", milliseconds), ("grpc.http2.ping_timeout_ms", milliseconds)


def _explain(error: Exception) -> str:
    """gRPC's account of a failure is a paragraph, with the cause somewhere in it."""
    if not isinstance(error, grpc.Call):
        return "the connection closed"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "that port is not a Farstage worker"
    details = error.details() or ""
    if re.search(r"resolv|DNS|lookup", details):
        return "its name does not resolve"
    cause = re.search(r"connection refused|no route to host|network is unreachable|timed out", details, re.IGNORECASE)
    if cause:
        return cause[0].lower()
    return "no worker answers on that port" if "failed to connect" in details else "the connection closed"


def _why_not_bound(address: str) -> str:
    """gRPC does not say."""
    try:
        listen_on(*parse_address(address)).close()
    except ValueError as error:
        return str(error)
    return "the address is not available"
