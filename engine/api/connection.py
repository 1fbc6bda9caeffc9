"""One client's connection, and what the server is waiting for that client to do."""

import asyncio
import contextlib
import enum
import socket
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

WRITE_BYTES = 64 << 10  # A longer body is written in parts, so that a slow reader's progress shows.


class AwaitedOfClient(enum.IntEnum):
    """In the order of what a client loses with its connection."""

    REQUEST = enum.auto()
    BODY = enum.auto()
    READING = enum.auto()
    NOTHING = enum.auto()  # The client is waiting for the server.


class ClientConnection:
    def __init__(self, accepted: socket.socket, caller: str) -> None:
        self.socket = accepted
        self.caller = caller
        self.transport: asyncio.Transport | None = None  # None until any TLS handshake is over.
        self.awaited = AwaitedOfClient.REQUEST
        self.since = time.monotonic()  # When the wait for that began.
        self.unsent = 0  # Bytes of the body that is being written.

    async def answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app for one request."""
        is_answered = False

        async def receive_body() -> Message:
            message = await receive()
            if self.awaited is AwaitedOfClient.BODY and not message.get("more_body"):
                self._wait_for(AwaitedOfClient.NOTHING)
            return message

        async def send_reply(message: Message) -> None:
            nonlocal is_answered
            await self._send_in_parts(message, send)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            self._wait_for(AwaitedOfClient.REQUEST if is_answered else AwaitedOfClient.NOTHING)

        self._wait_for(AwaitedOfClient.BODY)
        try:
            await app(scope, receive_body, send_reply)
        finally:
            if not is_answered:  # Otherwise the connection's next request may have begun.
                self._wait_for(AwaitedOfClient.REQUEST)

    def close(self) -> None:
        """The end of the last reply is still delivered."""
        if self.transport is None:
            self.abort()
        elif not self.transport.is_closing():
            self.transport.close()

    def abort(self) -> None:
        if self.transport:
            return self.transport.abort()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # The handshake then fails, and closes the socket.

    async def _send_in_parts(self, message: Message, send: Send) -> None:
        body = message.get("body", b"")
        self.unsent = len(body)
        start = 0
        while len(body) - start > WRITE_BYTES:
            self._wait_for(AwaitedOfClient.READING)
            await send({**message, "body": body[start : start + WRITE_BYTES], "more_body": True})
            start += WRITE_BYTES
        self._wait_for(AwaitedOfClient.READING)
        await send({**message, "body": body[start:]} if start else message)

    def _wait_for(self, awaited: AwaitedOfClient) -> None:
        self.awaited = awaited
        self.since = time.monotonic()
