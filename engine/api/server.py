"""Puts an engine behind the endpoint, and keeps it there until a signal or a fatal error."""

import contextlib
import gc
import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Iterator
from types import FrameType

from engine.api.http_server import HttpServer
from engine.api.routes import build_app
from engine.config.settings import EndpointSettings, Settings
from engine.core.service import Service
from engine.stage.host import Host

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# While a large request is being prepared, the engine's thread waits this long for the GIL many times in each step.
SWITCH_SECONDS = 0.001


def serve(settings: Settings, http: HttpServer, endpoint: EndpointSettings, own: Host | None = None) -> None:
    """`http` is already answering. Closing the service ends open replies with an error, which lets `http` close."""
    with contextlib.closing(Service(settings, own)) as service:
        http.app = build_app(service, endpoint)
        signals = _Signals()
        _watch(service, http, signals)
    if service.fatal:
        raise service.fatal
    if signals.interrupted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def in_background(service: Service, endpoint: EndpointSettings) -> Iterator[str]:
    """Serves on a thread of this process, at a free port on loopback. Gives the URL."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(HttpServer(build_app(service, endpoint), listener, endpoint)) as http,
    ):
        yield http.url


class _Signals:
    """The first SIGTERM drains. Ctrl-C, or a second one, does not wait. None raises, so none cuts the closing short."""

    def __init__(self) -> None:
        self.terminated = False
        self.interrupted = False
        signal.signal(signal.SIGINT, self._note)
        signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and not self.terminated:
            self.terminated = True
        else:
            self.interrupted = True


def _watch(service: Service, http: HttpServer, signals: _Signals) -> None:
    """Returns when the server should stop."""
    announced = False
    drain_deadline = math.inf
    while not signals.interrupted and not service.fatal:
        if not http.running:
            raise OSError("the HTTP server has stopped")
        if not announced and not service.trouble:
            announced = True
            sys.setswitchinterval(SWITCH_SECONDS)
            gc.freeze()  # Otherwise each full collection would pause decoding to walk all of JAX.
            log.info("ready at %s/v1: %s", http.url, service.summary())
        if signals.terminated:
            if drain_deadline == math.inf:
                drain_deadline = time.monotonic() + service.settings.drain_timeout
                service.drain("the server is shutting down")
                log.info("shutting down once %d replies have ended", service.open_requests)
            if service.open_requests == 0 or time.monotonic() > drain_deadline:
                return
        time.sleep(TICK_SECONDS)
