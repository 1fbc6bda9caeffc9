import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.serving import router
from tests.networks import network_or_skip
from transport.bbr import Restarts, TcpState
from transport.credentials import ClusterKey

# Stage 0 and a worker that dials out, with a key. Each says when a stream that stage 0 called for is open.
HOST = """
import pathlib, sys, time
from transport import stage_pb2 as pb
from transport.credentials import ClusterKey
from transport.joining import Joiner, JoinServer
from transport.streams import PROTOCOL

role, address, key = sys.argv[1], sys.argv[2], ClusterKey.read(pathlib.Path(sys.argv[3]))
if role == "worker":
    def welcome(opening, stream):
        stream.send(pb.Frame(welcome=pb.Welcome()))
        print("open", flush=True)
        stream.receive()
    joiner = Joiner(address, "0123456789ab", "model", welcome, key)
else:
    join_server = JoinServer(address, "model", key)
    print("listening", flush=True)
    while not join_server.workers():
        time.sleep(0.02)
    stream = join_server.dial(join_server.workers()[0], pb.Open(protocol=PROTOCOL, fingerprint="model"), 60)
    print("open", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("imposed", "expected"), [(None, "bbr"), ("cubic", "cubic")])
def test_both_ends_choose_bbr_or_name_the_sysctl_once(tmp_path, imposed, expected):
    (tmp_path / "key").write_text(ClusterKey.generate().text)
    with network_or_skip(router.Path(rtt_ms=2), imposed) as network, contextlib.ExitStack() as held:
        if "bbr" not in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text():
            pytest.skip("this kernel has not loaded BBR")

        def start(host, role):
            command = [sys.executable, "-c", HOST, role, f"{network.address(0)}:9000", tmp_path / "key"]
            with network.inside(host):
                process = subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True)
            held.enter_context(process)
            held.callback(process.kill)
            return process

        first = start(0, "stage 0")
        assert first.stdout.readline() == "listening\n"
        worker = start(1, "worker")
        assert first.stdout.readline() == worker.stdout.readline() == "open\n"
        for host in 0, 1:
            with network.inside(host):
                listed = subprocess.check_output(["ss", "-tinH", "dst", network.address(1 - host)], text=True)
            assert re.findall(r"^\s+(\w+) wscale", listed, re.MULTILINE) == [expected] * 2
        for process in first, worker:
            process.kill()
            assert process.stderr.read().count("sysctl net.ipv4.tcp_congestion_control=bbr") == bool(imposed)


CRUISING = TcpState(
    recovery_state=0,
    round_trip=101_000,
    resent_packets=50,
    sent_packets=10_000,
    unsent_bytes=0,
    least_round_trip=100_000,
    rate=5_000_000,
    is_cruising=True,
)


def test_bbr_starts_again_when_quiet_on_a_link_that_it_has_not_filled():
    for busy in {"is_cruising": False}, {"recovery_state": 3}, {"unsent_bytes": 1}:
        assert not Restarts().is_due(CRUISING._replace(**busy))
    assert Restarts().is_due(CRUISING)


@pytest.mark.parametrize("sign", [{"round_trip": 190_000}, {"resent_packets": 900}])
def test_on_a_link_that_it_has_filled_bbr_starts_again_only_once_it_has_collapsed(sign):
    restarts = Restarts()
    assert not restarts.is_due(CRUISING._replace(**sign))
    assert not restarts.is_due(CRUISING)
    assert restarts.is_due(CRUISING._replace(rate=200_000))


def test_a_reading_agrees_with_ss():
    with network_or_skip(router.Path(rtt_ms=5, loss=0.05), "bbr") as network:
        with network.inside(1):
            listener = socket.create_server((network.address(1), 9000))
        with (
            network.inside(0),
            listener,
            socket.create_connection(listener.getsockname()) as near,
            listener.accept()[0] as far,
        ):
            near.sendall(bytes(60_000))
            far.recv(60_000, socket.MSG_WAITALL)
            far.sendall(b"!")  # Which acknowledges all of it.
            near.recv(1)
            before = TcpState.of(near)
            listed = subprocess.check_output(["ss", "-tinH"], text=True)
            after = TcpState.of(near)

    def shown(pattern):
        return float(re.search(pattern, listed)[1])

    assert before.sent_packets <= shown(r" segs_out:(\d+)") <= after.sent_packets
    assert 0 < before.resent_packets <= shown(r" retrans:\d+/(\d+)") <= after.resent_packets
    assert shown(r" minrtt:([\d.]+)") == pytest.approx(after.least_round_trip / 1000, rel=0.5)
    assert shown(r" rtt:([\d.]+)") == pytest.approx(after.round_trip / 1000, rel=0.5)
    assert after.unsent_bytes == 0 < after.rate
