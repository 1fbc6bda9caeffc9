"""Clients that say nothing, upload slowly or never read, against small limits. `bench.heavy` meets the real ones."""

import contextlib
import json
import logging
import select
import socket
import ssl

import httpx
import pytest

from engine import Engine
from engine.api import connections, uploads
from engine.api.server import in_background
from engine.config.settings import EndpointSettings
from tests.engine.api.test_guards import write_certificate
from tests.helpers import PATIENCE, metric, wait_for
from tests.workers import fake_stages

SHORT = {"prompt": "a", "max_tokens": 2}
LONG = {"prompt": ["a"] * 8, "max_tokens": 500, "ignore_eos": True, "logprobs": 1, "stream": True}
KIB = 1 << 10


@pytest.fixture(scope="module")
def service(checkpoint, cache_dir):
    with fake_stages(), Engine(checkpoint("llama")[1], cache_dir=cache_dir, max_batch=8, speculation="off") as llm:
        yield llm._service


class Server:
    def __init__(self, url, stack):
        self.url = url
        self._stack = stack

    def connect(self, first_bytes=b""):
        connection = self._stack.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        connection.sendall(first_bytes)
        return connection

    def post(self, data, length=None):
        """In HTTP/1.0, whose replies are not cut into chunks."""
        return self.connect(
            b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (length or len(data), data)
        )

    def status(self, body=SHORT):
        return httpx.post(f"{self.url}/v1/completions", json=body, timeout=PATIENCE).status_code

    def await_waiting(self, count):
        wait_for(
            lambda: [metric(self.url, f"farstage_requests_{state}") for state in ("waiting", "running")] == [count, 0]
        )


@pytest.fixture
def serve(service, monkeypatch):
    """Starts an endpoint with other values for the limits of `connections` and `uploads`."""
    monkeypatch.setattr(logging.getLogger("transport"), "propagate", True)
    with contextlib.ExitStack() as stack:

        def start(endpoint=None, **limits):
            for name, value in {
                "SWEEP_SECONDS": 0.02,
                "LOOK_SECONDS": 0.02,
                "KERNEL_UNSENT_BYTES": KIB,
                **limits,
            }.items():
                monkeypatch.setattr(connections if hasattr(connections, name) else uploads, name, value)
            return Server(stack.enter_context(in_background(service, endpoint or EndpointSettings())), stack)

        yield start
    wait_for(lambda: not service.open_requests)


def everything_from(connection):
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(64 * KIB):
            data += chunk
    return bytes(data)


def answered(sockets):
    return select.select(sockets, [], [], 0)[0]


@pytest.mark.parametrize("said", [b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.0\r\nContent-Length: 9\r\n\r\n{"])
def test_connections_that_stall_give_way_to_a_request(serve, caplog, said):
    server = serve(MOST_CONNECTIONS=20, GRACE_SECONDS=0.05, REQUEST_SECONDS=10 * PATIENCE)
    crowd = [server.connect(said) for _ in range(60)]
    assert server.status() == 200
    assert len(answered(crowd)) > 40
    assert "turned away 127.0.0.1: it kept the server waiting" in caplog.text


def test_connections_get_half_of_the_files_that_the_process_may_have(monkeypatch):
    raised = []
    monkeypatch.setattr(connections.resource, "setrlimit", lambda _, limits: raised.append(limits))
    for limits, most in ((1024, 1024), 512), ((256, 2048), 1024), ((1 << 20, 1 << 20), connections.MOST_CONNECTIONS):
        monkeypatch.setattr(connections.resource, "getrlimit", lambda _, limits=limits: limits)
        assert connections.claim_files() == most
    assert raised == [(2048, 2048)]


def test_a_request_or_a_handshake_that_never_ends_times_out(serve, tmp_path):
    plain = serve(REQUEST_SECONDS=0.05)
    assert everything_from(plain.connect()) == everything_from(plain.connect(b"GET / HTTP/1.1\r\nHo")) == b""
    write_certificate(certificate := tmp_path / "site.pem")
    endpoint = EndpointSettings(ssl_certfile=certificate, ssl_keyfile=tmp_path / "site.key")
    assert everything_from(serve(endpoint).connect(b"\x16")) == b""
    secure = serve(endpoint, MOST_CONNECTIONS=4, GRACE_SECONDS=0.05, REQUEST_SECONDS=10 * PATIENCE)
    for _ in range(10):
        secure.connect()
    tls = ssl.create_default_context(cafile=certificate)
    assert httpx.get(f"{secure.url}/health", verify=tls, timeout=PATIENCE).status_code == 200


def test_an_upload_that_stalls_meets_its_deadline(serve):
    answer = everything_from(serve(SILENCE_SECONDS=0.05).post(b"{", length=100))
    assert answer.startswith(b"HTTP/1.1 408") and b"came too slowly" in answer


def test_uploads_share_one_budget_and_the_stalled_give_way(serve, monkeypatch):
    def counting(own, claim, room):
        set_room(own, claim, room)
        free.append(own._free)

    free, set_room = [], uploads.Uploads._set_room
    monkeypatch.setattr(uploads.Uploads, "_set_room", counting)
    server = serve(BUDGET=400 * KIB, UNDECLARED=100 * KIB, LAG_SECONDS=0.2, SILENCE_SECONDS=10 * PATIENCE)
    stalled = [server.post(b" " * 70 * KIB, length=200 * KIB) for _ in range(6)]
    large = SHORT | {"padding": " " * 100 * KIB}
    assert server.status() == server.status(large) == 200
    wait_for(lambda: len(answered(stalled)) >= 4)
    assert {everything_from(connection)[:12] for connection in answered(stalled)} == {b"HTTP/1.1 408"}
    assert min(free) >= 0

    for connection in stalled:
        connection.close()
    wait_for(lambda: free[-1] == 400 * KIB)
    for size, status in (300 * KIB, 200), (500 * KIB, 429):
        chunks = iter([json.dumps(SHORT).encode(), b" " * size])  # With no length declared.
        assert httpx.post(f"{server.url}/v1/completions", content=chunks).status_code == status


def test_past_the_uploads_that_may_wait_the_largest_is_told_to_retry(serve):
    server = serve(BUDGET=100 * KIB, MOST_WAITING=1, LAG_SECONDS=10 * PATIENCE)
    crowd = [server.post(b" ", length=size * KIB) for size in (80, 80, 100)]
    assert everything_from(crowd[2]).startswith(b"HTTP/1.1 429")


def test_a_stream_waits_for_its_reader_with_no_lane_and_then_goes_on_unchanged(serve):
    server = serve()
    before = metric(server.url, "farstage_tokens_total")
    unread = server.post(json.dumps(LONG).encode())
    server.await_waiting(8)
    assert metric(server.url, "farstage_pages_used") == 0
    assert metric(server.url, "farstage_tokens_total") - before < 8 * 500
    assert server.status() == 200

    texts = [""] * 8
    for line in everything_from(unread).splitlines():
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line[6:])["choices"]
            texts[choice["index"]] += choice["text"]
    whole = httpx.post(f"{server.url}/v1/completions", json=LONG | {"prompt": "a", "stream": False}).json()
    assert texts == [whole["choices"][0]["text"]] * 8


def test_unread_streams_give_up_their_places_in_a_full_queue(serve, service, monkeypatch):
    server = serve()
    monkeypatch.setattr(service._requests, "_capacity", 8)
    unread = server.post(json.dumps(LONG).encode())
    server.await_waiting(8)
    assert server.status() == 200
    assert b"the queue was full, and this reply was not read" in everything_from(unread)


@pytest.mark.parametrize(
    ("limits", "stream", "words"),
    [
        ({"READING_SECONDS": 0.3}, True, "it read nothing for"),
        ({"UNREAD_SECONDS": 0.05, "MOST_UNREAD": 0}, True, "too many others were not"),
        ({"UNREAD_SECONDS": 0.05, "MOST_UNREAD_BYTES": KIB}, False, "too many others were not"),
    ],
)
def test_a_reply_that_stays_unread_is_dropped_in_the_end(serve, service, caplog, limits, stream, words):
    body = LONG | {"stream": stream, "return_sources": True, "return_token_ids": True}
    serve(**limits).post(json.dumps(body).encode())
    wait_for(lambda: words in caplog.text)
    assert wait_for(lambda: service.open_requests == 0)


def test_a_python_whose_socket_module_lacks_newer_options_serves(serve, monkeypatch):
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    assert serve().status() == 200
