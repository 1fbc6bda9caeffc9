"""Hosts in private network namespaces, joined by a slow link that the kernel's own TCP crosses.

Each host has a TUN device, and can reach nothing but the others. `router.py` carries the packets between the devices.
"""

import contextlib
import ctypes
import fcntl
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from typing import Self

from bench.serving.router import SUBNET, Path
from engine.errors import SettingsError

CLONE_NEWNET = 0x40000000
TUNSETIFF = 0x400454CA
TUNSETOFFLOAD = 0x400454D0
TUN_FLAGS = 0x0001 | 0x1000 | 0x4000  # IFF_TUN, IFF_NO_PI and IFF_VNET_HDR: IP packets, each after a virtio header.
SEGMENTATION_OFFLOAD = 0x01 | 0x02  # TUN_F_CSUM and TUN_F_TSO4.
DEVICE = "wan"
OWN_NAMESPACE = "/proc/thread-self/ns/net"


class Network:
    def __init__(self, hosts: int, path: Path, congestion: str | None = None) -> None:
        """Sockets start with Cubic, as on most systems. With `congestion` they have that, and may choose no other."""
        with contextlib.ExitStack() as self._held:
            self._namespaces: list[int] = []
            devices = []
            control = f"lock {congestion}" if congestion else "cubic"
            try:
                for host in range(hosts):
                    with self._visit():
                        _call("unshare", CLONE_NEWNET)
                        self._namespaces.append(self._open(OWN_NAMESPACE, os.O_RDONLY))
                        devices.append(self._add_device(host, path, control))
            except OSError as error:
                cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
                raise SettingsError(
                    f"--link tcp makes network namespaces, which needs Linux, root, `ip` and /dev/net/tun ({cause})"
                ) from None
            command = [sys.executable, "-m", "bench.serving.router", path.dumps(), *map(str, devices)]
            router = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=devices, start_new_session=True)
            self._held.enter_context(router)  # It ends when its stdin does.
            self._held = self._held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @staticmethod
    def address(host: int) -> str:
        return f"{SUBNET}.{host + 1}"

    @contextlib.contextmanager
    def inside(self, host: int) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes meanwhile belong to that host."""
        with self._visit():
            _call("setns", self._namespaces[host], CLONE_NEWNET)
            yield

    @contextlib.contextmanager
    def _visit(self) -> Iterator[None]:
        """Takes this thread back to its own namespace afterwards."""
        with open(OWN_NAMESPACE, "rb") as home:
            _call("setns", home.fileno(), CLONE_NEWNET)  # A thread that could not come back must not leave.
            try:
                yield
            finally:
                _call("setns", home.fileno(), CLONE_NEWNET)

    def _open(self, name: str, mode: int) -> int:
        descriptor = os.open(name, mode)
        self._held.callback(os.close, descriptor)
        return descriptor

    def _add_device(self, host: int, path: Path, control: str) -> int:
        device = self._open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), TUN_FLAGS))
        if not path.loss and not path.mbps:
            # Where no packet is dropped, many can travel as one, and the router takes less of the stages' cores.
            fcntl.ioctl(device, TUNSETOFFLOAD, SEGMENTATION_OFFLOAD)
        commands = [
            "link set dev lo up",
            f"address add {self.address(host)}/32 dev {DEVICE}",
            f"link set dev {DEVICE} up txqueuelen 10000",
            f"route add {SUBNET}.0/24 dev {DEVICE} congctl {control}",
        ]
        done = subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.partition("\n")[0]
            raise SettingsError(f"--link tcp: `ip` could not make a link with {control.split()[-1]}: {cause}")
        return device


def _call(name: str, *arguments: int) -> None:
    """Python has these in `os` from 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
