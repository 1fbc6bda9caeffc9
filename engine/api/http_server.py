"""Uvicorn, on a thread of its own, so that it answers while the main thread imports JAX and builds kernels."""

import asyncio
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from engine.api.connection import ClientConnection
from engine.api.connections import Connections
from engine.config.settings import EndpointSettings
from transport.address import format_address

CLOSING_SECONDS = 3  # For which open connections may go on once the server closes.


class HttpServer:
    """Serves `app`, which may be replaced at any time without the loss of a connection."""

    def __init__(self, app: ASGIApp, listener: socket.socket, endpoint: EndpointSettings) -> None:
        self.app = app
        scheme = "https" if endpoint.ssl_certfile else "http"
        address, port = listener.getsockname()[:2]
        self.url = f"{scheme}://{format_address(address, port)}"
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=CLOSING_SECONDS,
            ssl_certfile=endpoint.ssl_certfile,
            ssl_keyfile=endpoint.ssl_keyfile,
        )
        config.load()  # Here, so that a fault is raised to the caller.
        self._server = _Server(config, listener)
        # With no socket of its own, uvicorn accepts nothing itself.
        self._thread = threading.Thread(target=self._server.run, args=([],), name="http", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: ClientConnection = scope["state"]["connection"]
        await connection.answer(self.app, scope, receive, send)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener
        self._connections = Connections(listener, config.ssl, self._make_protocol)

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._connections.accept()), group.create_task(self._connections.sweep())]
            await super().main_loop()
            for task in tasks:
                task.cancel()
        self._listener.close()

    def _make_protocol(self, connection: ClientConnection, on_lost: Callable[[], None]) -> asyncio.Protocol:
        protocol = _Protocol(self.config, self.server_state, app_state={"connection": connection})
        protocol.on_lost = on_lost
        return protocol


class _Protocol(H11Protocol):
    on_lost: Callable[[], None]

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_lost()
        super().connection_lost(exc)
