"""Dials and accepts streams over gRPC. Each starts with `Open`, and with a cluster key runs over mutual TLS."""

import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import grpc

from transport.address import listen_on, parse_address
from transport.credentials import NAME, ClusterKey
from transport.diagnosis import diagnose
from transport.gate import Gate
from transport.refusals import RefusalLog
from transport.stage_pb2 import Frame, Open, Welcome
from transport.stream import HandshakeError, LinkError, Stream
from transport.tcp import tune_connections

PROTOCOL = 10
SERVICE = "farstage.Stage"
OPEN_SECONDS = 10.0  # For the other side's first frame.
DIAGNOSIS_SECONDS = 3.0  # For each look at a port on which a handshake has failed.
SILENCE_SECONDS = 6.0  # After which a stream between serving stages is given up and dialled again.
# The same while a stage loads, when a download may hold up its heartbeats. It is under OPEN_SECONDS, so that stage 0
# names a frozen worker before the stage that dials it reports a failure of its own.
LOADING_SILENCE_SECONDS = 8.0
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
    try:
        stream = _connect(address, keepalive_timeout, key)
        welcome = greet(stream, opening, wait)
    except HandshakeError:
        raise LinkError(why_no_handshake(address, key, min(wait, DIAGNOSIS_SECONDS))) from None
    tune_connections(parse_address(address)[1])
    return stream, welcome


def why_no_handshake(address: str, key: ClusterKey | None, seconds: float = DIAGNOSIS_SECONDS) -> str:
    return diagnose(address, key, seconds, lambda: _answers_without_key(address, seconds))


def greet(stream: Stream, opening: Open, wait: float) -> Welcome:
    """The opening side of a stream's start. The stream is closed if that fails."""
    stream.send(Frame(open=opening))
    try:
        answer = stream.receive(min(OPEN_SECONDS, wait))
        if not answer.HasField("welcome"):
            raise LinkError("it did not answer Open with Welcome", permanent=True)
    except LinkError:
        stream.close()
        raise
    return answer.welcome


def _connect(address: str, keepalive_timeout: float | None, key: ClusterKey | None) -> Stream:
    target = f"dns:///{address}"
    options = (*OPTIONS, *_keepalive_options(keepalive_timeout))
    if key:
        credentials = grpc.ssl_channel_credentials(key.trusted, key.private, key.certificate)
        channel = grpc.secure_channel(target, credentials, (*options, ("grpc.ssl_target_name_override", NAME)))
    else:
        channel = grpc.insecure_channel(target, options)
    connect: grpc.StreamStreamMultiCallable[bytes, Frame] = channel.stream_stream(
        f"/{SERVICE}/Connect", None, Frame.FromString
    )
    stream = Stream()
    call = connect(stream.outgoing())
    stream.incoming = call
    stream.hang_up = channel.close
    assert isinstance(call, grpc.Future)
    call.add_done_callback(lambda _: stream.mark_ended())
    return stream


def _answers_without_key(address: str, seconds: float) -> bool:
    """Whether a Farstage host refuses, in the clear, an `Open` that says nothing about us."""
    try:
        greet(_connect(address, None, None), Open(protocol=PROTOCOL, purpose=Open.KEY_CHECK), seconds)
    except LinkError as error:
        return error.permanent
    return False


class Responder:
    """The answering side of a stream's start: gives each stream whose `Open` matches to `handle`."""

    def __init__(
        self, fingerprint: str, handle: Callable[[Open, Stream], None], refused: Callable[[Open], None] = lambda _: None
    ) -> None:
        self._fingerprint = fingerprint
        self._handle = handle
        self._refused = refused
        self.refusals = RefusalLog()

    def serve(self, stream: Stream) -> None:
        """Returns when the stream has ended. `handle` turns a caller away by raising before it has sent anything."""
        sent_before = stream.sent_bytes
        mismatched = None
        try:
            opening = self._receive_open(stream)
            mismatch = self._mismatch(opening)
            if mismatch:
                mismatched = opening
                raise LinkError(mismatch, permanent=True)
            self._handle(opening, stream)
        except LinkError as error:
            if stream.sent_bytes == sent_before and not stream.closed:
                self.refusals.note(stream.caller, f'it was told "{error}"')
            if mismatched:
                self._refused(mismatched)
            stream.fail(error)
        finally:
            stream.close()

    def _receive_open(self, stream: Stream) -> Open:
        try:
            first = stream.receive(OPEN_SECONDS)
        except LinkError as error:
            self.refusals.note(stream.caller, f"it sent no Open ({error})")
            stream.close()
            raise
        if not first.HasField("open"):
            raise LinkError("a stream must start with Open", permanent=True)
        if first.open.purpose == Open.KEY_CHECK:
            self.refusals.note(stream.caller, "it has a cluster key, and this host was started without --cluster-key")
            refusal = LinkError("it has no cluster key", permanent=True)
            stream.fail(refusal)
            raise refusal
        return first.open

    def _mismatch(self, opening: Open) -> str | None:
        if opening.protocol != PROTOCOL:
            versions = f"it speaks stage protocol {PROTOCOL}, not {opening.protocol}"
            return f"{versions}; run the same Farstage release on every host"
        if opening.fingerprint != self._fingerprint and opening.purpose != Open.OFFER:
            models = f"it has another model ({self._fingerprint}, not {opening.fingerprint})"
            return f"{models}; give every host the same --model"
        return None


class Listener:
    """Accepts streams, and answers each on a thread of its own. With a key, a `Gate` holds the port."""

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
        self._responder = Responder(fingerprint, handle, refused)
        self._gate: Gate | None = None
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
                credentials = grpc.ssl_server_credentials([(key.private, key.certificate)], key.trusted, True)
                inner_port = self._server.add_secure_port("127.0.0.1:0", credentials)
                self._gate = Gate(address, inner_port, self._responder.refusals, has_guests=bool(key.others))
                self.port: int = self._gate.port
            else:
                self.port = self._server.add_insecure_port(address)
        except (RuntimeError, OSError):
            raise LinkError(f"cannot listen on {address}: {_why_not_bound(address)}", permanent=True) from None
        self.address = f"{address.rpartition(':')[0]}:{self.port}"
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()
        if self._gate:
            self._gate.close()

    def _connect(self, frames: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[bytes]:
        stream = Stream()
        stream.incoming = frames
        stream.abort = context.cancel
        host, port = parse_address(urllib.parse.unquote(context.peer()).partition(":")[2])
        stream.caller = self._gate.admit(port) if self._gate else host
        stream.certificate = b"".join(cast(list[bytes], context.auth_context().get("x509_pem_cert", [])))
        tune_connections(self.port)
        if context.add_callback(stream.close):
            threading.Thread(target=self._responder.serve, args=(stream,), daemon=True).start()
            yield from stream.outgoing()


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
