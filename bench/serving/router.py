"""Carries IP packets between TUN devices: late, no faster than a rate, and not all of them.

It is a process of its own, so that no client's thread can hold a packet up.
"""

import collections
import contextlib
import dataclasses
import json
import os
import random
import select
import sys
import time
from collections.abc import Sequence

SUBNET = "10.77.0"  # Host n, from 0, ends in n + 1.
VIRTIO_HEADER = 10  # Bytes before each IP packet.
LARGEST_PACKET = VIRTIO_HEADER + (1 << 16)
LAST_BYTE_OF_DESTINATION = VIRTIO_HEADER + 19
BURST = 64  # Packets read from one device before those that are due get their turn.


@dataclasses.dataclass(frozen=True)
class Path:
    rtt_ms: float = 0.0
    loss: float = 0.0  # The share of packets that are dropped at random, in each direction.
    mbps: float | None = None  # Of each host's uplink.
    queue_ms: float = 100.0  # A packet that would wait longer for the uplink is dropped.

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self))


class Uplink:
    """The packets on their way from one host, each with the time at which it arrives."""

    def __init__(self, path: Path, seed: int) -> None:
        self._path = path
        self._random = random.Random(seed)
        self._free_at = 0.0
        self.travelling = collections.deque[tuple[float, bytes]]()

    def send(self, packet: bytes, now: float) -> None:
        path = self._path
        departure = max(self._free_at, now)
        if departure - now > path.queue_ms / 1000:
            return
        if path.mbps:
            departure += 8 * (len(packet) - VIRTIO_HEADER) / (path.mbps * 1e6)
        self._free_at = departure
        if self._random.random() >= path.loss:
            self.travelling.append((departure + path.rtt_ms / 2000, packet))


def route(devices: Sequence[int], path: Path, until_readable: int) -> None:
    uplinks = {device: Uplink(path, seed) for seed, device in enumerate(devices)}
    for device in devices:
        os.set_blocking(device, False)
    while True:
        arrivals = [uplink.travelling[0][0] for uplink in uplinks.values() if uplink.travelling]
        wait = max(min(arrivals) - time.monotonic(), 0.0) if arrivals else None
        readable, _, _ = select.select([until_readable, *devices], [], [], wait)
        if until_readable in readable:
            return
        for device in readable:
            with contextlib.suppress(BlockingIOError):
                for _ in range(BURST):
                    uplinks[device].send(os.read(device, LARGEST_PACKET), time.monotonic())
        for uplink in uplinks.values():
            while uplink.travelling and uplink.travelling[0][0] <= time.monotonic():
                _deliver(uplink.travelling.popleft()[1], devices)


def _deliver(packet: bytes, devices: Sequence[int]) -> None:
    is_ipv4 = packet[VIRTIO_HEADER] >> 4 == 4
    host = packet[LAST_BYTE_OF_DESTINATION] - 1
    if is_ipv4 and 0 <= host < len(devices):
        os.write(devices[host], packet)


if __name__ == "__main__":
    route([int(device) for device in sys.argv[2:]], Path(**json.loads(sys.argv[1])), sys.stdin.fileno())
