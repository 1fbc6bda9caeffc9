import argparse
import ctypes
import errno
import json
import socket
import time

import pytest

from bench.serving import router
from bench.serving.links import parse_link
from bench.serving.network import Network
from bench.studies.tables import KINDS
from engine.errors import SettingsError
from tests.helpers import PATIENCE, run_module
from tests.networks import network_or_skip

PACKET = bytes(router.VIRTIO_HEADER + 1250)  # Half a millisecond at 20 Mbit/s.


def test_an_uplink_keeps_its_rate_and_drops_what_its_queue_cannot_hold():
    uplink = router.Uplink(parse_link("tcp,mbps=20,queue-ms=10.2").path(rtt_ms=100), seed=0)
    for _ in range(100):
        uplink.send(PACKET, now=0.0)
    uplink.send(PACKET, now=1.0)
    expected = [0.05 + 0.0005 * (place + 1) for place in range(21)] + [1.0505]
    assert [arrival for arrival, _ in uplink.travelling] == pytest.approx(expected)


def test_an_uplink_loses_its_share():
    uplink = router.Uplink(parse_link("tcp,loss=5%").path(rtt_ms=0), seed=0)
    for _ in range(10_000):
        uplink.send(PACKET, now=0.0)
    assert len(uplink.travelling) == pytest.approx(9500, abs=70)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("udp", "delay or tcp"),
        ("tcp,loss=0.5", "a percentage"),
        ("tcp,loss=nan%", "a percentage"),
        ("delay,loss=1%", "delay takes mbps="),
        ("tcp,mbps=0", "above zero"),
        ("tcp,mbps=1,mbps=2", "each once"),
        ("tcp,queue-ms=5", "give mbps="),
        ("tcp,congestion=a b", "the name of"),
    ],
)
def test_a_bad_link_is_refused(text, message):
    with pytest.raises(argparse.ArgumentTypeError, match=message):
        parse_link(text)


def test_tcp_carries_every_byte_over_a_lossy_link_and_nothing_else_can_be_reached():
    sent = bytes(range(256)) * 200
    with network_or_skip(router.Path(rtt_ms=20, loss=0.05)) as network:
        with network.inside(1):
            listener = socket.create_server((network.address(1), 9000))
            assert {"lo", "wan"} <= {name for _, name in socket.if_nameindex()}
        assert "wan" not in {name for _, name in socket.if_nameindex()}
        began = time.monotonic()
        with network.inside(0):
            near = socket.create_connection((network.address(1), 9000), PATIENCE)
            with open("/proc/thread-self/net/route") as routes:
                assert [line.split()[0] for line in routes][1:] == ["wan"]
        assert time.monotonic() - began >= 0.02
        with listener, near, listener.accept()[0] as far:
            near.sendall(sent)
            assert far.recv(len(sent), socket.MSG_WAITALL) == sent


def test_where_namespaces_are_not_permitted_one_line_says_so(monkeypatch):
    class Unprivileged:
        def __getattr__(self, name):
            ctypes.set_errno(errno.EPERM)
            return lambda *_: -1

    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: Unprivileged())
    with pytest.raises(SettingsError, match=r"^--link tcp makes network namespaces, which needs [^\n]*$"):
        Network(2, router.Path())


def test_the_driver_measures_padded_rows_over_tcp(alphabet_model, cache_dir, tmp_path):
    with network_or_skip(router.Path()):
        pass
    (corpus := tmp_path / "a.csv").write_text("id,prompt\n1,one\n")
    model = "--model", alphabet_model, "--cache-dir", cache_dir, "--speculation=off,mtp"
    link = "--link=tcp,mbps=50", "--rtt-ms=10", "--link-row-width=5120", "--residual-dtype=bfloat16", "--pause=0.01"
    options = "--repeats=1", "--max-tokens=20", "--long-prompt=20", "--corpus", corpus, "--out", tmp_path
    done = run_module("bench.run", *model, *link, *options)
    assert (done.returncode, "padded to 5,120 values" in done.stdout) == (0, True), done.stderr
    result = json.loads((tmp_path / "driver-result.json").read_text())
    plain, guessed = result["rows"]
    assert (guessed["link"], guessed["row_width"], guessed["same_text_as_plain"]) == ("tcp,mbps=50", 5120, True)
    assert len(result["servers"][0]["resident_bytes"]) == 2
    # The probes alone are 318 rows. Two bytes a value come to over one once compressed.
    assert result["servers"][0]["metrics"]['farstage_link_bytes_total{link="0-1"}'] > 318 * 5120
    table = KINDS["links"](tmp_path / "driver-result.json")
    shown = table.partition("| TCP, 50 Mbit/s | ")[2].partition(" → ")[0]
    assert float(shown) == pytest.approx(plain["tokens_per_second"], abs=0.5)
    assert f"First token after {result['long_prompts'][0]['prompt_tokens']} tokens |" in table
