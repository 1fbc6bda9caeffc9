"""Uvicorn, on a thread of its own, so that it answers while the main thread imports JAX and builds kernels."""

import socket
import threading

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.config.settings import EndpointSettings
from transport.address import format_address

CLOSING_SECONDS = 3  # For which open connections may go on once the server closes.


class HttpServer:
    """Serves `app`, which may be replaced at any time without the loss of a connection."""

    def __init__(self, app: ASGIApp, listener: socket.socket, endpoint: EndpointSettings) -> None:
        self.app = app
        # Accepted sockets inherit this. Without it a streamed chunk can wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)
