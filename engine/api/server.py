"""Runs the endpoint. It answers from the start, so that /health can say what the stages are waiting for."""

import asyncio
import gc
import logging
import socket

import uvicorn

from engine.api.routes import build_app
from engine.service import Service
from engine.settings import EndpointSettings, Settings
from engine.stage.host import Host
from transport.address import format_address

log = logging.getLogger(__name__)


def serve(settings: Settings, listener: socket.socket, endpoint: EndpointSettings, own: Host | None = None) -> None:
    # Accepted sockets inherit this. Without it a streamed chunk can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, port = listener.getsockname()[:2]
    service = Service(settings, own)
    try:
        config = uvicorn.Config(
            build_app(service, endpoint), log_level="warning", lifespan="off", timeout_graceful_shutdown=3
        )
        _Server(config, service, f"http://{format_address(host, port)}/v1").run([listener])
    finally:
        service.close()
    if service.loop.fatal:
        raise service.loop.fatal


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, url: str) -> None:
        super().__init__(config)
        self._service, self._url, self._announced = service, url, False

    async def on_tick(self, counter: int) -> bool:
        if not self._announced and not self._service.loop.trouble:
            self._announced = True
            gc.freeze()  # Otherwise each full collection would pause decoding to walk all of JAX.
            log.info("ready at %s: %s", self._url, self._service.summary())
        return await super().on_tick(counter) or self._service.loop.fatal is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._service.close)  # Ends open replies with an error, which lets them close.
        await super().shutdown(sockets)
