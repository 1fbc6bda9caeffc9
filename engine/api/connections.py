"""Accepts connections within a share of the process's files. Those that keep the server waiting time out or give way.

Uvicorn alone would accept until no file was left, and wait for ever for a client that says or reads nothing.
"""

import asyncio
import collections
import contextlib
import resource
import socket
import ssl
import sys
import time
from collections.abc import Callable
from typing import Any

from engine.api.connection import AwaitedOfClient, ClientConnection
from engine.window import MAX_LANES
from transport.refusals import RefusalLog

MOST_CONNECTIONS = MAX_LANES + 512  # Room for every lane, a full queue, and as many again that are idle.
WANTED_FILES = 8192
STALLED_SHARE = 0.25  # Of a full server's connections. If more keep it waiting, they give way to newcomers.
GRACE_SECONDS = 0.25  # A connection that has kept the server waiting for less never gives way.
REQUEST_SECONDS = 10.0  # For a request's line and headers, and any TLS handshake before them.
READING_SECONDS = 600.0  # For a client to read on.
UNREAD_SECONDS = 5.0  # After these, a reply counts toward the next two limits.
MOST_UNREAD = 64  # Replies.
MOST_UNREAD_BYTES = 64 << 20
KERNEL_UNSENT_BYTES = 128 << 10  # Linux would otherwise take megabytes that a client is not reading.
TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25  # Conda's `socket` module lacks the name.
SWEEP_SECONDS = 1.0
FULL_SECONDS = 0.02  # Between looks for room, while there is none.
BACKLOG = 2048

MakeProtocol = Callable[
    [ClientConnection, Callable[[], None]], asyncio.Protocol
]  # The second is called when it is lost.


def claim_files() -> int:
    """Raises the process's limit on files where it may. Returns how many connections get half of them."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return MOST_CONNECTIONS
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(WANTED_FILES, hard)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return min(soft // 2, MOST_CONNECTIONS)


class Connections:
    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, make_protocol: MakeProtocol) -> None:
        listener.setblocking(False)
        listener.listen(BACKLOG)
        self._listener = listener
        self._tls: dict[str, Any] = {"ssl": tls, "ssl_shutdown_timeout": READING_SECONDS} if tls else {}
        self._make_protocol = make_protocol
        self._most = claim_files()
        self._open: dict[ClientConnection, asyncio.Task[None]] = {}  # Each with the task that sets it up.
        self._refusals = RefusalLog()

    async def accept(self) -> None:
        """Until it is cancelled."""
        event_loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, (caller, *_) = await event_loop.sock_accept(self._listener)
            except OSError as error:
                if not isinstance(error, ConnectionError) and not self._make_room():
                    self._refusals.note("new connections", str(error.strerror).lower())
                await asyncio.sleep(FULL_SECONDS)
                continue
            while len(self._open) >= self._most and not self._make_room():
                self._refusals.note("new connections", f"they wait until one of the {self._most} open ones ends")
                await asyncio.sleep(FULL_SECONDS)
            connection = ClientConnection(accepted, caller)
            self._open[connection] = asyncio.create_task(self._set_up(connection))
            await asyncio.sleep(0)  # A crowd of newcomers must not hold up the replies that are streaming.

    async def sweep(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            unread = []
            for connection in list(self._open):
                seconds = now - connection.since
                if (
                    connection.awaited in (AwaitedOfClient.REQUEST, AwaitedOfClient.READING)
                    and seconds > READING_SECONDS
                ):
                    self._drop(connection, f"it read nothing for {READING_SECONDS:g} s")
                elif connection.awaited is AwaitedOfClient.REQUEST and seconds > REQUEST_SECONDS:
                    connection.close()
                elif connection.awaited is AwaitedOfClient.READING and seconds > UNREAD_SECONDS:
                    unread.append(connection)
            self._limit_unread(unread)

    async def _set_up(self, connection: ClientConnection) -> None:
        def forget() -> None:
            self._open.pop(connection, None)

        with contextlib.suppress(OSError):
            # Without this a streamed chunk can wait 40 ms for an acknowledgement.
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.socket.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, KERNEL_UNSENT_BYTES)
        try:
            connection.transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._make_protocol(connection, forget), connection.socket, **self._tls
            )
        except OSError:
            forget()

    def _make_room(self) -> bool:
        """The address with the most stalled connections loses the one that costs it least."""
        stalled = [connection for connection in self._open if connection.awaited is not AwaitedOfClient.NOTHING]
        young = time.monotonic() - GRACE_SECONDS
        candidates = [connection for connection in stalled if connection.since < young]
        if not candidates or len(stalled) <= STALLED_SHARE * len(self._open):
            return False
        held = collections.Counter(connection.caller for connection in stalled)
        victim = min(candidates, key=lambda each: (-held[each.caller], each.awaited, each.since))
        self._drop(victim, f"it kept the server waiting while all {self._most} connections were in use")
        return True

    def _limit_unread(self, unread: list[ClientConnection]) -> None:
        unread.sort(key=lambda connection: (connection.unsent, -connection.since))
        size = sum(connection.unsent for connection in unread)
        while len(unread) > MOST_UNREAD or size > MOST_UNREAD_BYTES:
            victim = unread.pop()
            size -= victim.unsent
            self._drop(victim, "it was not reading its reply, and too many others were not either")

    def _drop(self, connection: ClientConnection, reason: str) -> None:
        del self._open[connection]
        connection.abort()
        self._refusals.note(connection.caller, reason)
