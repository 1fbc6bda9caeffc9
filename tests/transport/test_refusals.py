"""Each way in which a handshake fails has its own words, at both ends."""

import contextlib
import http.server
import logging
import socket
import socketserver
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.helpers import PATIENCE, free_port, wait_for
from transport import gate, refusals
from transport.credentials import ClusterKey
from transport.emulator import Emulator, Link
from transport.joining import JoinServer
from transport.stage_pb2 import Frame, Open, Welcome, Work
from transport.stream import LinkError
from transport.streams import PROTOCOL, Listener, dial

KEY, OTHER_KEY = ClusterKey.generate(), ClusterKey.generate()
OURS = Open(protocol=PROTOCOL, fingerprint="ours")


@pytest.fixture(autouse=True)
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transport"), "propagate", True)
    return lambda words: wait_for(lambda: words in caplog.text)


def listening(key):
    def echo(opening, stream):
        stream.send(Frame(welcome=Welcome()))
        while True:
            stream.send(stream.receive())

    return contextlib.closing(Listener("127.0.0.1:0", "ours", echo, key=key))


def refusal(address, key, opening=OURS):
    with pytest.raises(LinkError) as caught:
        dial(address, opening, None, key)
    return str(caught.value)


@pytest.mark.parametrize(
    ("its_key", "our_key", "told", "noted"),
    [
        (KEY, None, "it wants a cluster key, and this host was started without", "it was started without --cluster"),
        (KEY, OTHER_KEY, "it has another cluster key", "it did not show our cluster key"),
        (None, KEY, "it was started without a cluster key", "it has a cluster key, and this host was started without"),
    ],
)
def test_both_ends_name_the_fault_in_the_keys(logged, its_key, our_key, told, noted):
    with listening(its_key) as listener:
        assert refusal(listener.address, our_key).startswith(told)
        logged(f"turned away 127.0.0.1: {noted}")


@contextlib.contextmanager
def other_program(kind, folder):
    class Banner(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"SSH-2.0-Test\r\n")
            self.request.recv(4096)

    if kind == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None)
    elif kind == "tunnel":
        with contextlib.closing(Emulator(f"127.0.0.1:{free_port()}", Link())) as tunnel:
            yield tunnel.address
    else:
        handler = Banner if kind == "ssh" else http.server.BaseHTTPRequestHandler
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            if kind == "https":
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr("transport.credentials.NAME", "www.example.org")
                    (folder / "site.pem").write_text(ClusterKey.generate().text)
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(folder / "site.pem")
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield f"127.0.0.1:{server.server_port}"
            server.shutdown()


@pytest.mark.parametrize("key", [None, KEY], ids=["no key", "key"])
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("http", "another program has that port: it speaks HTTP"),
        ("https", "another program has that port: it speaks TLS"),
        ("ssh", "another program has that port: it speaks SSH"),
        ("grpc", "Farstage"),
        ("tunnel", "as a tunnel does when nothing listens"),
    ],
)
def test_another_program_is_not_blamed_on_the_key(tmp_path, key, kind, words):
    with other_program(kind, tmp_path) as address:
        reason = refusal(address, key)
    assert words in reason
    assert "--cluster-key" not in reason


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")
@pytest.mark.parametrize("key", [None, KEY], ids=["no key", "key"])
def test_a_caller_over_ipv6_is_named(logged, key):
    try:
        listener = Listener("[::1]:0", "theirs", lambda *_: None, key=key)
    except LinkError:
        pytest.skip("no IPv6 on loopback")
    with contextlib.closing(listener):
        assert "another model" in refusal(listener.address, key)
        logged("turned away ::1: ")


def test_a_listener_notes_what_it_told_a_caller_once_and_on_one_line(caplog):
    with listening(KEY) as listener:
        for number in range(2 * refusals.MOST_LINES + 10):
            refusal(listener.address, KEY, Open(protocol=PROTOCOL, fingerprint=f"x\n{number // 2}"))
    assert caplog.messages[0].startswith('turned away 127.0.0.1: it was told "it has another model (ours, not x?0)')
    assert len(set(caplog.messages)) == len(caplog.messages) == refusals.MOST_LINES + 1


def test_silent_callers_are_dropped_and_a_host_with_the_key_is_not(logged, monkeypatch):
    monkeypatch.setattr(gate, "PROOF_SECONDS", 1.0)
    frame = Frame(work=Work(activations=bytes(range(256)) * 20_000))
    with listening(KEY) as listener, socket.create_connection(("127.0.0.1", listener.port), PATIENCE) as before:
        stream, _ = dial(listener.address, OURS, None, KEY)
        with socket.create_connection(("127.0.0.1", listener.port), PATIENCE) as after:
            after.sendall(gate.TLS_HANDSHAKE)
            assert before.recv(1) == after.recv(1) == b""
        logged("it did not show our cluster key within 1 s")
        stream.send(frame)
        assert stream.receive(PATIENCE) == frame


def test_a_lobby_refuses_a_second_worker_with_one_id_and_a_call_back_that_it_did_not_ask_for():
    def opening(**fields):
        return Open(protocol=PROTOCOL, fingerprint="ours", **fields)

    with contextlib.closing(JoinServer("127.0.0.1:0", "ours", None)) as join_server:
        first, _ = dial(join_server.address, opening(purpose=Open.JOIN, worker="a", instance=1), None)
        assert "already connected" in refusal(
            join_server.address, None, opening(purpose=Open.JOIN, worker="a", instance=2)
        )
        assert "no valid worker id" in refusal(join_server.address, None, opening(purpose=Open.JOIN, worker="a:1"))
        assert "no call has" in refusal(join_server.address, None, opening(purpose=Open.CALLBACK, ticket=7))
        assert "reach it with --join" in refusal(join_server.address, None, opening(purpose=Open.CONTROL))
        # The same worker dials again, as after its router has forgotten the first connection.
        second, _ = dial(join_server.address, opening(purpose=Open.JOIN, worker="a", instance=1), None)
        with pytest.raises(LinkError, match="closed"):
            first.receive(PATIENCE)
        assert join_server.workers() == ["a"]
        second.close()
        wait_for(lambda: not join_server.workers())
