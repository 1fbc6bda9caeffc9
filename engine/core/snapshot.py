"""The engine's state at one moment, for the metrics and the page. Any thread may take one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from engine.cluster.cluster import Cluster, Hop
from engine.progress import Task
from engine.scheduler import sequence as scheduled
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.stats import Stats
from engine.scheduler.time_spent import TimeSpent
from engine.speculation.cost_model import CostModel


@dataclasses.dataclass(frozen=True)
class StageSnapshot:
    layers: range
    platform: str
    address: str | None  # None for stage 0.


class RequestSnapshot(NamedTuple):
    """In tokens, but for `trips`."""

    prompt: int
    processed: int
    written: int
    trips: int


@dataclasses.dataclass(frozen=True)
class SchedulerSnapshot:
    costs: CostModel
    windows_in_flight: int
    requests_running: int
    requests_waiting: int
    pages: int
    pages_used: int
    pages_cached: int
    keeps_pages: bool  # On the stages' disks.
    running: Sequence[RequestSnapshot]
    most_running: int
    lanes: int
    spent: Sequence[TimeSpent]  # By the open requests, and by the last few that have ended.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    trouble: str | None  # Why no token can cross the stages.
    progress: Sequence[Task]  # Of the stages that are downloading, loading or compiling.
    open_requests: int
    stats: Stats  # Not a copy: its counts go on rising.
    stages: Sequence[StageSnapshot]
    hops: Sequence[Hop]  # From each stage to the next. Empty if there is one stage.
    scheduler: SchedulerSnapshot | None  # None until the stages have first joined.
    draft_costs: CostModel | None


def snapshot_scheduler(scheduler: Scheduler) -> SchedulerSnapshot:
    queues = scheduler.queues
    pages = scheduler.kv.pool
    running = queues.running.copy()
    waiting = [
        TimeSpent(queue=scheduler.clock() - each.submitted) for each in queues.waiting.copy() if not each.started
    ]
    return SchedulerSnapshot(
        costs=scheduler.costs,
        windows_in_flight=len(scheduler.flights),
        requests_running=len(queues.running),
        requests_waiting=len(queues.waiting),
        pages=pages.count,
        pages_used=pages.count - pages.free,
        pages_cached=pages.idle,
        keeps_pages=scheduler.kv.disk is not None,
        running=[_snapshot_request(sequence) for sequence in running],
        most_running=queues.most_running,
        lanes=scheduler.kv.lanes,
        spent=[*scheduler.lately_spent.copy(), *(sequence.spent for sequence in running), *waiting],
    )


def _snapshot_request(sequence: scheduled.Sequence) -> RequestSnapshot:
    prompt = sequence.prompt_length
    return RequestSnapshot(prompt, min(sequence.processed, prompt), len(sequence.tokens) - prompt, sequence.trips)


def snapshot_stages(cluster: Cluster, own_platform: str) -> list[StageSnapshot]:
    hosts: list[tuple[str, str | None]] = [(own_platform, None)]
    for remote in cluster.remotes:
        hosts.append((remote.capabilities.platform, remote.address))
    # While the stages are being joined, the plan and the workers may differ in number.
    pairs = zip(cluster.assignments, hosts, strict=False)
    return [StageSnapshot(assignment.layers, platform, address) for assignment, (platform, address) in pairs]
