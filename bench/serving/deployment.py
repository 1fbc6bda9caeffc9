"""Starts the stages of one setup: as local stages, or as hosts of a private network."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.serving.client import Client
from bench.serving.matrix import Given, Setup
from bench.serving.network import Network
from bench.serving.server import Server, WorkerProcess, download

WORKER_PORT = 9000


class Deployment(NamedTuple):
    server: Server
    client: Client
    workers: tuple[WorkerProcess, ...] = ()  # Those that are not the server's own children.

    def resident_bytes(self) -> list[int]:
        return [size for process in (self.server, *self.workers) for size in process.resident_bytes()]


@contextlib.contextmanager
def deployed(setup: Setup, given: Given, checkout: Path | None = None) -> Iterator[Deployment]:
    """With a `checkout`, it runs the code in that folder."""
    link = setup.link
    if not link or not link.is_tcp:
        with Server(setup.arguments(given), checkout) as server, contextlib.closing(Client(server.url)) as client:
            yield Deployment(server, client)
        return

    locations = [setup.model, *(given[name] for name in ("draft_head", "draft_model") if name in given)]
    if not all(Path(location).expanduser().exists() for location in locations):
        download(setup.model_arguments(given))  # A private network cannot reach the Hub.
    with contextlib.ExitStack() as held:
        network = held.enter_context(Network(setup.stages, link.path(setup.rtt_ms), link.congestion))
        peers = {host: f"{network.address(host)}:{WORKER_PORT}" for host in range(1, setup.stages)}
        workers = []
        for host, address in peers.items():
            with network.inside(host):
                workers.append(held.enter_context(WorkerProcess(address, setup.worker_arguments(given), checkout)))
        with network.inside(0):
            server = held.enter_context(Server(setup.arguments(given, peers=list(peers.values())), checkout))
        client = Client(server.url, place=functools.partial(network.inside, 0))
        with contextlib.closing(client):
            yield Deployment(server, client, tuple(workers))


def check_network(setups: list[Setup]) -> None:
    """Before anything is measured, so that a link that cannot be made here costs no time."""
    for link in {setup.link for setup in setups if setup.link and setup.link.is_tcp}:
        with Network(1, link.path(0.0), link.congestion):
            pass
