"""Holds a listener's port, and passes each connection's bytes to gRPC, which listens on loopback.

gRPC checks the cluster key. Alone, it would not say whom it had refused, and would keep any number of silent
connections for two minutes each, until the process had no files left. The gate sees only encrypted bytes.
"""

import collections
import contextlib
import dataclasses
import socket
import threading
import time

from transport.address import parse_address
from transport.diagnosis import EXPECTED_LOOK, HTTP2_PREFACE
from transport.refusals import RefusalLog

PROOF_SECONDS = 10.0  # For a caller to show the key and open a stream.
MOST_UNPROVEN = 64  # Connections that have not yet done so.
TLS_HANDSHAKE = b"\x16"  # The first byte of a client's hello.
HELLO_BYTES = 4096
CHUNK_BYTES = 256 << 10


@dataclasses.dataclass(eq=False)
class GateConnection:
    outer: socket.socket
    caller: str
    deadline: float
    verdict: str  # For the log, should it end unproven.
    spoke: bool = False


class Gate:
    def __init__(self, address: str, inner_port: int, refusals: RefusalLog, has_guests: bool = False) -> None:
        invited = ", or an invitation of ours; send that friend their line again" if has_guests else ""
        self._unproven_verdict = f"it did not show our cluster key{invited}"
        self._inner_port = inner_port
        self._refusals = refusals
        self._listener = _bind(*parse_address(address))
        self._listener.settimeout(0.5)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._unproven: list[GateConnection] = []  # Oldest first.
        self._by_port: dict[int, GateConnection] = {}  # The port from which gRPC sees each come.
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="gate", daemon=True)
        self._acceptor.start()

    def admit(self, port: int) -> str:
        """gRPC has a stream from this port, so its caller has the key. Returns that caller's host."""
        with self._lock:
            connection = self._by_port.get(port)
            if connection in self._unproven:
                self._unproven.remove(connection)
            return connection.caller if connection else "127.0.0.1"

    def close(self) -> None:
        self._closed = True
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            for connection in self._unproven:
                _shut(connection.outer)
            self._unproven.clear()

    def _accept(self) -> None:
        while not self._closed:
            try:
                outer, (host, *_) = self._listener.accept()
            except TimeoutError:
                pass
            except OSError:
                time.sleep(0.05)  # It is closing, or the process is out of files.
            else:
                connection = GateConnection(
                    outer, host.removeprefix("::ffff:"), time.monotonic() + PROOF_SECONDS, self._unproven_verdict
                )
                with self._lock:
                    self._unproven.append(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            self._evict()

    def _evict(self) -> None:
        """A crowd displaces its own connections, silent ones first, so that a host with the key still gets in."""
        with self._lock:
            evicted = {
                connection: f"it did not show our cluster key within {PROOF_SECONDS:g} s"
                for connection in self._unproven
                if connection.deadline < time.monotonic()
            }
            if not evicted and len(self._unproven) > MOST_UNPROVEN:
                held = collections.Counter(connection.caller for connection in self._unproven)
                candidates = self._unproven[: MOST_UNPROVEN // 2]  # The newest have had no time to speak.
                victim = max(candidates, key=lambda connection: (held[connection.caller], not connection.spoke))
                evicted[victim] = "too many connections were waiting to show a cluster key"
            for connection in evicted:
                self._unproven.remove(connection)
                _shut(connection.outer)
        for connection, reason in evicted.items():
            self._refusals.note(connection.caller, reason)

    def _serve(self, connection: GateConnection) -> None:
        with connection.outer:
            with contextlib.suppress(OSError):
                first = connection.outer.recv(HELLO_BYTES, socket.MSG_PEEK)
                connection.spoke = True
                if first.startswith(TLS_HANDSHAKE):
                    if EXPECTED_LOOK.encode() in first:
                        connection.verdict = ""
                    self._pass_through(connection)
                elif not first:
                    connection.verdict = "it left without a word"
                elif HTTP2_PREFACE.startswith(first[: len(HTTP2_PREFACE)]):
                    connection.verdict = "it was started without --cluster-key"
                else:
                    connection.verdict = "it is not a Farstage host"
            with self._lock:
                if connection in self._unproven:
                    self._unproven.remove(connection)
                    if connection.verdict:
                        self._refusals.note(connection.caller, connection.verdict)

    def _pass_through(self, connection: GateConnection) -> None:
        with socket.create_connection(("127.0.0.1", self._inner_port)) as inner:
            for end in inner, connection.outer:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            port = inner.getsockname()[1]
            with self._lock:
                self._by_port[port] = connection
            answers = threading.Thread(target=_carry, args=(inner, connection.outer), daemon=True)
            answers.start()
            _carry(connection.outer, inner)
            answers.join()
            with self._lock:
                del self._by_port[port]


def _bind(host: str, port: int) -> socket.socket:
    """As gRPC does, a wildcard takes callers of both IP versions."""
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True)
    family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if it has one.
    return socket.create_server(address, family=family, backlog=1024)


def _carry(source: socket.socket, sink: socket.socket) -> None:
    """Until either end closes, which also ends the other direction."""
    with contextlib.suppress(OSError):
        while data := source.recv(CHUNK_BYTES):
            sink.sendall(data)
    _shut(source)
    _shut(sink)


def _shut(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
