"""Which workers make up the pipeline, who may take the place of one that is lost, and who may be added."""

import collections
import itertools
import time
from collections.abc import Collection, Iterator, Sequence

from engine.cluster.remote import has_joined
from engine.config.settings import Settings
from engine.errors import StageError
from transport.joining import JoinServer

# Moving layers means loading them, so a worker first gets a while to return. Longer, where every survivor would reload.
SPARE_SECONDS = 5.0
SURVIVOR_SECONDS = 30.0
MOST_FAILURES = 3  # Of a worker that answers and cannot serve, before a shorter pipeline is the better hope.
# Between attempts to add a worker. It doubles, so that one that comes and goes cannot keep the hosts loading.
FIRST_DELAY_SECONDS = 2.0
LONGEST_DELAY_SECONDS = 120.0
MOST_CHOICES = 64  # Of workers for the same number of places. Each is planned, until one fits.


class Peers:
    def __init__(self, addresses: Sequence[str], settings: Settings, join_server: JoinServer | None = None) -> None:
        self.addresses = list(addresses)  # For a worker that has joined, its id.
        self._listed = list(addresses)
        self._join_server = join_server
        self._awaited = settings.joining_workers
        self._has_served = False
        self._delays: dict[str, float] = {}
        self._not_before: dict[str, float] = {}
        self._spares = list(settings.spares)
        self._pinned = bool(settings.split)
        self._spare_seconds = min(SPARE_SECONDS, settings.stage_timeout / 4)
        self._survivor_seconds = min(SURVIVOR_SECONDS, settings.stage_timeout / 2)
        self.failures = collections.Counter[str]()  # Each worker's failed loads, since the pipeline last served.

    @property
    def vacancies(self) -> int:
        """How many fewer workers there are than at the start."""
        return max(len(self._listed) + self._awaited - len(self.addresses), 0)

    def await_joiners(self) -> None:
        """Before the first pipeline has loaded: takes in as many as were asked for, or else raises.

        They go first, since stage 0 reaches them and they can dial a worker that listens, which cannot dial them.
        """
        if self._has_served or not self._join_server:
            return
        joined = self._join_server.workers()
        if len(joined) < self._awaited:
            raise StageError(f"{len(joined)} of {self._awaited} workers have joined at {self._join_server.address}")
        self.addresses = [*joined[: self._awaited], *self._listed]

    def can_replace(self, address: str) -> bool:
        """At the start: whether enough others have joined, and not failed, to do without this worker."""
        if not self._join_server or not has_joined(address):
            return False
        others = [worker for worker in self._join_server.workers() if worker != address and not self.failures[worker]]
        return len(others) >= self._awaited

    def spares(self, present: Collection[str], waited: float) -> list[str]:
        """Those worth dialling, so long after a loss. At the start, all that have joined."""
        if not self._has_served:
            return list(filter(has_joined, self._standing_by()))
        wanted = any(address not in present or self.failures[address] for address in self.addresses)
        return self._standing_by() if wanted and waited >= self._spare_seconds else []

    def topologies(self, present: Collection[str], waited: float) -> list[tuple[str, ...]]:
        """Pipelines that could be made of the workers that answer, best first."""
        if not self._has_served:
            return sorted(self._first_topologies(present), key=self._doubt)
        candidates: list[tuple[str, ...]] = []
        for most_failures in sorted({0, *self.failures.values()}):
            trusted = [address for address in present if self.failures[address] <= most_failures]
            candidates += self._filled(trusted, waited)
        return sorted(dict.fromkeys(candidates), key=self._doubt)

    def adopt(self, topology: Sequence[str]) -> None:
        """Once it has loaded. A worker that has been replaced becomes a spare, should it return."""
        left_out = [address for address in (*self._spares, *self.addresses) if address not in topology]
        self._spares = [address for address in left_out if not has_joined(address)]  # The join_server knows the others.
        self._has_served = True
        self.addresses = list(topology)
        self.failures.clear()

    def outsiders(self) -> list[str]:
        """Those that might now be added. A spare with an address only fills a vacancy."""
        if self._pinned:
            return []
        candidates = [address for address in self._standing_by() if self.vacancies or has_joined(address)]
        due = [address for address in candidates if self._not_before.get(address, 0.0) <= time.monotonic()]
        return sorted(due, key=lambda address: address not in self._listed)

    def additions(self, outsiders: Sequence[str]) -> list[Sequence[str]]:
        """Groups of these to try adding, best first: enough to fill every vacancy at once, and then each alone."""
        alone: list[Sequence[str]] = [[address] for address in outsiders]
        together = outsiders[: self.vacancies]
        return [together, *alone] if len(together) > 1 else alone

    def with_added(self, newcomers: Sequence[str]) -> list[str]:
        """A worker that returns gets its old place, and so the layers that it has downloaded."""
        order = [*sorted(filter(has_joined, [*self.addresses, *newcomers])), *self._listed]
        topology = list(self.addresses)
        for newcomer in newcomers:
            later = order[order.index(newcomer) :] if newcomer in order else []
            place = next((place for place, address in enumerate(topology) if address in later), len(topology))
            topology.insert(place, newcomer)
        return topology

    def put_off(self, addresses: Sequence[str]) -> None:
        """An attempt to add these is starting."""
        for address in addresses:
            delay = self._delays.get(address, FIRST_DELAY_SECONDS)
            self._not_before[address] = time.monotonic() + delay
            self._delays[address] = min(2 * delay, LONGEST_DELAY_SECONDS)

    def _standing_by(self) -> list[str]:
        joined = self._join_server.workers() if self._join_server else []
        return [*self._spares, *(worker for worker in joined if worker not in self.addresses)]

    def _doubt(self, topology: Sequence[str]) -> float:
        """The failures of its worst worker. Being shorter counts as just under MOST_FAILURES."""
        failures = max((self.failures[address] for address in topology), default=0)
        if len(topology) < len(self.addresses):
            return max(failures, MOST_FAILURES - 0.5)
        return failures

    def _first_topologies(self, present: Collection[str]) -> list[tuple[str, ...]]:
        """Every listed worker, after each choice of those that have joined."""
        if not all(address in present for address in self._listed):
            return []
        joined = sorted(filter(has_joined, present), key=lambda worker: (self.failures[worker], worker))
        return [(*sorted(choice), *self._listed) for choice in _choices(joined, self._awaited)]

    def _filled(self, present: Collection[str], waited: float) -> Iterator[tuple[str, ...]]:
        """Each way to put spares in the places of absent workers. In time, also each way to leave places empty."""
        gaps = sum(address not in present for address in self.addresses)
        spares = [spare for spare in self._standing_by() if spare in present]
        fewest = 0 if waited >= self._survivor_seconds and not self._pinned else gaps
        choices = [choice for count in range(gaps, fewest - 1, -1) for choice in _choices(spares, count)]
        for choice in choices:
            unused = list(choice)
            topology = []
            for address in self.addresses:
                if address in present:
                    topology.append(address)
                elif unused:
                    topology.append(unused.pop(0))
            yield tuple(topology)


def _choices(workers: Sequence[str], count: int) -> Iterator[tuple[str, ...]]:
    return itertools.islice(itertools.combinations(workers, count), MOST_CHOICES)
