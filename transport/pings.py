"""Times a link's round trip and its rate, on a stream whose other end answers pings."""

import random
import time

from transport.stage_pb2 import Frame, Ping
from transport.stream import Stream

# Each burst also opens TCP's window for the next. The first that keeps the link busy for long enough is the measure.
BURST_BYTES = 64 << 10, 256 << 10, 1 << 20, 4 << 20
LONG_ENOUGH_SECONDS = 0.1
LONG_ENOUGH_TRIPS = 3


def ping(stream: Stream, timeout: float) -> float:
    """The link's round trip."""
    return min(_timed(stream, Ping(), timeout) for _ in range(2))


def measure_mbps(stream: Stream, round_trip: float, timeout: float, inward: bool = False) -> float:
    """The rate at which the link carries bytes away from this end, or `inward` toward it."""
    long_enough = max(LONG_ENOUGH_SECONDS, LONG_ENOUGH_TRIPS * round_trip)
    for size in BURST_BYTES:
        burst = Ping(answer_bytes=size) if inward else Ping(filler=_filler(size))
        seconds = _timed(stream, burst, timeout) - round_trip
        if seconds > long_enough:  # Or it has met a stall, which a second try will not.
            seconds = min(seconds, _timed(stream, burst, timeout) - round_trip)
        if seconds > long_enough:
            break
    return 8 * size / max(seconds, 1e-4) / 1e6


def answer_ping(stream: Stream, asked: Ping) -> None:
    stream.send(Frame(ping=Ping(filler=_filler(min(asked.answer_bytes, BURST_BYTES[-1])))))


def _timed(stream: Stream, sent: Ping, timeout: float) -> float:
    frame = Frame(ping=sent)
    start = time.monotonic()
    stream.send(frame)
    stream.receive(timeout)
    return time.monotonic() - start


def _filler(size: int) -> bytes:
    """No tunnel on the way can compress it."""
    return random.randbytes(size)
