import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.serving import router
from tests.networks import network_or_skip
from transport.credentials import ClusterKey

# Stage 0 and a worker that dials out, with a key. Each says when a stream that stage 0 called for is open.
HOST = """
import pathlib, sys, time
from transport import stage_pb2 as pb
from transport.credentials import ClusterKey
from transport.joining import Joiner, Lobby
from transport.streams import PROTOCOL

role, address, key = sys.argv[1], sys.argv[2], ClusterKey.read(pathlib.Path(sys.argv[3]))
if role == "worker":
    def welcome(opening, stream):
        stream.send(pb.Frame(welcome=pb.Welcome()))
        print("open", flush=True)
        stream.receive()
    joiner = Joiner(address, "0123456789ab", "model", welcome, key)
else:
    lobby = Lobby(address, "model", key)
    print("listening", flush=True)
    while not lobby.workers():
        time.sleep(0.02)
    stream = lobby.dial(lobby.workers()[0], pb.Open(protocol=PROTOCOL, fingerprint="model"), 60)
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
