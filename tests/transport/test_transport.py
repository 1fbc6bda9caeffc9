import grpc
import pytest

from transport.emulator import Emulator, Link, Wire
from transport.stage_pb2 import Frame, Open, Welcome, Work
from transport.streams import PROTOCOL, SERVICE, Listener, dial


@pytest.fixture
def address():
    def echo(opening, stream):
        stream.send(Frame(welcome=Welcome()))
        while True:
            stream.send(stream.receive())

    listener = Listener("127.0.0.1:0", "ours", echo)
    yield f"127.0.0.1:{listener.port}"
    listener.close()


def test_frames_cross_an_emulated_link_whole_and_in_order(address):
    link = Emulator(address, Link(rtt_ms=10, jitter_ms=5, mbps=2000))
    stream, _ = dial(link.address, Open(protocol=PROTOCOL, fingerprint="ours"), 10)
    frames = [Frame(work=Work(activations=bytes([n]) * (6_000_000 if n == 7 else n))) for n in range(40)]
    for frame in frames:
        stream.send(frame)
    assert [stream.receive(30) for _ in frames] == frames
    link.close()
    with pytest.raises(match="closed"):
        stream.receive(30)


def test_a_name_that_only_the_systems_resolver_knows_is_dialled(address):
    """The C library takes `127.1` for loopback, and asks no server. To c-ares it is no address."""
    stream, _ = dial(address.replace("127.0.0.1", "127.1"), Open(protocol=PROTOCOL, fingerprint="ours"), 10)
    stream.send(frame := Frame(work=Work(activations=b"here")))
    assert stream.receive(30) == frame
    stream.close()


@pytest.mark.parametrize(
    ("opening", "words"),
    [
        (Open(protocol=PROTOCOL + 1), "same Farstage release"),
        (Open(protocol=PROTOCOL, fingerprint="x"), "another model"),
    ],
)
def test_a_mismatch_is_refused_in_words(address, opening, words):
    with pytest.raises(match=words) as refusal:
        dial(address, opening, 10)
    assert refusal.value.permanent


def test_a_stream_must_start_with_open(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        connect = channel.stream_stream(f"/{SERVICE}/Connect", Frame.SerializeToString, Frame.FromString)
        assert [frame.failure.reason for frame in connect(iter([Frame(work=Work())]))] == [
            "a stream must start with Open"
        ]


def test_delay_does_not_serialise_and_bandwidth_does():
    delayed, thin = Wire(Link(rtt_ms=100), 0), Wire(Link(rtt_ms=100, mbps=8), 0)
    assert [delayed.arrival(now, 10_000) for now in (0, 0, 0.001)] == pytest.approx([0.05, 0.05, 0.051])
    assert [thin.arrival(now, 10_000) for now in (0, 0, 1)] == pytest.approx([0.06, 0.07, 1.06])


def test_jitter_stays_in_bounds_and_never_reorders():
    wire = Wire(Link(rtt_ms=20, jitter_ms=4), 0)
    arrivals = [wire.arrival(n / 1000, 1) for n in range(500)]
    delays = [arrival - n / 1000 for n, arrival in enumerate(arrivals)]
    assert arrivals == sorted(arrivals)
    assert 0.006 <= min(delays) < 0.01 < max(delays) <= 0.014
