"""Sets up the TCP connections under the streams for a long link that carries bursts.

Cubic, the usual congestion control, forgets its window in every pause and cuts it at every lost packet, so a window of
rows takes many round trips. BBR does neither.
"""

import contextlib
import functools
import logging
import os
import socket
import sys
from pathlib import Path

import psutil

from transport.address import is_loopback
from transport.bbr import Keeper

log = logging.getLogger(__name__)

CONGESTION = b"bbr"
SEND_BUFFER_BYTES = 16 << 20  # A gigabit a second over 130 ms, and gRPC's own flow-control window.
SO_SNDBUFFORCE = 32  # As SO_SNDBUF, past the system's limit, for a privileged process.

_keeper = Keeper()  # Of the process, as its descriptors are.


def tune_connections(port: int) -> None:
    """Those of this process that have `port` at either end. gRPC does not hand out its sockets, so we look for them."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(psutil.Error, OSError):  # A sandbox may hide them.
        for found in psutil.Process().net_connections("tcp"):
            if not found.raddr or port not in (found.laddr.port, found.raddr.port):
                continue
            if is_loopback(found.raddr.ip.removeprefix("::ffff:")):
                continue
            # It may have closed since it was listed. This is a copy of the descriptor, and gRPC keeps its own.
            with contextlib.suppress(OSError), socket.fromfd(found.fd, found.family, found.type) as connection:
                _widen_send_buffer(connection)
                if _choose_bbr(connection):
                    _keeper.watch(found.fd, os.fstat(connection.fileno()).st_ino)


def _choose_bbr(connection: socket.socket) -> bool:
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, CONGESTION)
    except (PermissionError, FileNotFoundError):  # It is reserved for root, or its module is not loaded.
        _advise()
        return False
    return True


def _widen_send_buffer(connection: socket.socket) -> None:
    """A size that is set stops Linux from growing the buffer, so it is set only if that gives more.

    The receive buffer is left to grow: its window opens with the traffic whatever its size.
    """
    if _last_number("ipv4/tcp_wmem") >= SEND_BUFFER_BYTES:
        return
    option = socket.SO_SNDBUF if _last_number("core/wmem_max") >= SEND_BUFFER_BYTES else SO_SNDBUFFORCE
    with contextlib.suppress(PermissionError):
        connection.setsockopt(socket.SOL_SOCKET, option, SEND_BUFFER_BYTES)


def _last_number(setting: str) -> int:
    try:
        return int(Path("/proc/sys/net", setting).read_text().split()[-1])
    except OSError:
        return 0


@functools.cache
def _advise() -> None:
    """Once. The setting also loads the module, and lets every user have it."""
    log.warning(
        "warning: this host does not let us use BBR, so a distant link will be slow after a pause or a lost packet; "
        "run `sudo sysctl net.ipv4.tcp_congestion_control=bbr`, and start again"
    )
