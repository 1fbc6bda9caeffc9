"""Keeps BBR's window open on a connection that is mostly quiet.

BBR disregards the rate of a sender that has little to send, except in a packet that it sends again. So one lost packet
among narrow windows convinces it that the link carries one row a round trip, and it then recovers by a quarter in
eight. In its start-up phase it never slows down, so we take it back there.
"""

import dataclasses
import os
import socket
import struct
import threading
import time
from typing import NamedTuple

WATCH_SECONDS = 0.1
QUEUEING = 1.5  # A round trip of this many times the least has met a queue.
OVERFLOWING = 0.02  # As has a connection that sends this share of its packets again,
LEAST_PACKETS = 500  # out of at least so many.
COLLAPSED = 0.5  # Of the best rate seen.

TCP_CC_INFO = 26
BBR_INFO = struct.Struct("2I 4x 2I")  # Linux's tcp_bbr_info: the rate's two halves, and the pacing and window gains.
TCP_INFO = struct.Struct("x B 66x I 28x I 32x I 4x I I")  # The fields of its tcp_info that `TcpState` names.
GAIN_UNIT = 256


class TcpState(NamedTuple):
    recovery_state: int  # Zero unless it is mending a loss.
    round_trip: int
    resent_packets: int
    sent_packets: int
    unsent_bytes: int
    least_round_trip: int
    rate: int  # BBR's estimate, in bytes a second.
    is_cruising: bool  # Past start-up, and not in the pause in which it times the link.

    @staticmethod
    def of(connection: socket.socket) -> "TcpState":
        low, high, pacing_gain, window_gain = BBR_INFO.unpack(
            connection.getsockopt(socket.IPPROTO_TCP, TCP_CC_INFO, BBR_INFO.size)
        )
        counters = TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size))
        is_cruising = window_gain == 2 * GAIN_UNIT and pacing_gain < 2 * GAIN_UNIT
        return TcpState._make((*counters, high << 32 | low, is_cruising))


@dataclasses.dataclass
class Restarts:
    """Decides when one connection starts again."""

    best_rate: int = 0
    has_filled_link: bool = False  # Since the last restart.
    resent_before: int = 0
    sent_before: int = 0

    def is_due(self, reading: TcpState) -> bool:
        """Start-up overshoots a link that we can fill, so there it waits until the estimate has collapsed."""
        self.best_rate = max(self.best_rate, reading.rate)
        resent = reading.resent_packets - self.resent_before
        sent = max(reading.sent_packets - self.sent_before, LEAST_PACKETS)
        if reading.round_trip > QUEUEING * reading.least_round_trip or resent > OVERFLOWING * sent:
            self.has_filled_link = True
        if not reading.is_cruising or reading.recovery_state or reading.unsent_bytes:
            return False
        if self.has_filled_link and reading.rate > COLLAPSED * self.best_rate:
            return False
        self.has_filled_link = False
        self.resent_before = reading.resent_packets
        self.sent_before = reading.sent_packets
        return True


class Watched(NamedTuple):
    descriptor: int  # Its owner's. A copy that we kept would hold the connection open.
    restarts: Restarts


class Keeper:
    """One thread watches every connection that it is given, and runs while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[int, Watched] = {}  # By inode, which tells a socket from a later one with its descriptor.

    def watch(self, descriptor: int, inode: int) -> None:
        with self._lock:
            if not self._watched:
                threading.Thread(target=self._run, name="bbr", daemon=True).start()
            self._watched.setdefault(inode, Watched(descriptor, Restarts()))

    def _run(self) -> None:
        while True:
            time.sleep(WATCH_SECONDS)
            with self._lock:
                self._watched = {inode: own for inode, own in self._watched.items() if _tend(inode, own)}
                if not self._watched:
                    return


def _tend(inode: int, watched: Watched) -> bool:
    """Whether the connection is still there."""
    try:
        if os.fstat(watched.descriptor).st_ino != inode:
            return False
        with socket.fromfd(watched.descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            if watched.restarts.is_due(TcpState.of(connection)):
                # Choosing it afresh resets it, and keeps the window. Every user may choose Reno.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
    except (OSError, struct.error):
        return False
    return True
