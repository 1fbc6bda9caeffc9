"""Dials and accepts streams over gRPC. Each starts with `Open`, and with a cluster key runs over mutual TLS."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from transport.address import listen_on, parse_address
from transport.credentials import NAME, ClusterKey
from transport.stage_pb2 import Frame, Open, Welcome
from transport.stream import LinkError, Stream
from transport.tcp import tune_connections

PROTOCOL = 5
SERVICE = "farstage.Stage"
OPEN_SECONDS = 10.0  # For the other side's first frame.
SILENCE_SECONDS = 6.0  # After which a stream between serving stages is given up and dialled again.
GRACE_SECONDS = 1.0  # For which a host that sees another's death lets stage 0 see it first, and so name the right one.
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


def dial(
    address: str,
    opening: Open,
    keepalive_timeout: float | None,
    key: ClusterKey | None = None,
    wait: float = OPEN_SECONDS,
) -> tuple[Stream, Welcome]:
    """Opens a stream, which ends by itself once gRPC's keep-alives go unanswered for `keepalive_timeout` seconds."""
    target = f"dns:///{address}"
    options = (*OPTIONS, *_keepalive_options(keepalive_timeout))
    if key:
        credentials = grpc.ssl_channel_credentials(key.certificate, key.private, key.certificate)
        channel = grpc.secure_channel(target, credentials, (*options, ("grpc.ssl_target_name_override", NAME)))
    else:
        channel = grpc.insecure_channel(target, options)
    connect: grpc.StreamStreamMultiCallable[bytes, Frame] = channel.stream_stream(
        f"/{SERVICE}/Connect", None, Frame.FromString
    )
    stream = Stream()
    stream.send(Frame(open=opening))
    stream.incoming = connect(stream.outgoing())
    stream.hang_up = channel.close
    try:
        answer = stream.receive(min(OPEN_SECONDS, wait))
        if not answer.HasField("welcome"):
            raise LinkError("it did not answer Open with Welcome", permanent=True)
    except LinkError:
        stream.close()
        raise
    tune_connections(parse_address(address)[1])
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
        keepalive_timeout: float | None = None,
        key: ClusterKey | None = None,
    ) -> None:
        self._fingerprint = fingerprint
        self._handle = handle
        self._refused = refused
        method: grpc.RpcMethodHandler[Frame, bytes] = grpc.stream_stream_rpc_method_handler(
            self._connect, Frame.FromString
        )
        service = grpc.method_handlers_generic_handler(SERVICE, {"Connect": method})
        options = (*OPTIONS, *_keepalive_options(keepalive_timeout))
        self._server = grpc.server(
            ThreadPoolExecutor(streams), [service], options=options, maximum_concurrent_rpcs=streams
        )
        try:
            if key:
                credentials = grpc.ssl_server_credentials([(key.private, key.certificate)], key.certificate, True)
                self.port: int = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise LinkError(f"cannot listen on {address}: {_why_not_bound(address)}", permanent=True) from None
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def _connect(self, frames: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[bytes]:
        stream = Stream()
        stream.incoming = frames
        stream.abort = context.cancel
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
            tune_connections(self.port)
            self._handle(first.open, stream)
        except LinkError as error:
            stream.fail(error)
        finally:
            stream.close()


def _keepalive_options(seconds: float | None) -> tuple[tuple[str, int], ...]:
    milliseconds = min(round((seconds or 1e9) * 1000), 2**31 - 1)
    return ("grpc.keepalive_timeout_ms", milliseconds), ("grpc.http2.ping_timeout_ms", milliseconds)


def _why_not_bound(address: str) -> str:
    """gRPC does not say."""
    try:
        listen_on(*parse_address(address)).close()
    except ValueError as error:
        return str(error)
    return "the address is not available"
