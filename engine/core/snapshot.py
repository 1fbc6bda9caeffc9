"""The engine's state at one moment, for the metrics and the page. Any thread may take one."""

import dataclasses
from collections.abc import Sequence

from engine.cluster.cluster import Cluster, Hop
from engine.progress import Task
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.stats import Stats
from engine.speculation.cost_model import CostModel


@dataclasses.dataclass(frozen=True)
class StageSnapshot:
    layers: range
    platform: str
    address: str | None  # None for stage 0.


@dataclasses.dataclass(frozen=True)
class SchedulerSnapshot:
    costs: CostModel
    windows_in_flight: int
    requests_running: int
    requests_waiting: int
    pages: int
    pages_used: int
    pages_cached: int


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
    return SchedulerSnapshot(
        costs=scheduler.costs,
        windows_in_flight=len(scheduler.flights),
        requests_running=len(queues.running),
        requests_waiting=len(queues.waiting),
        pages=pages.count,
        pages_used=pages.count - pages.free,
        pages_cached=pages.idle,
    )


def snapshot_stages(cluster: Cluster, own_platform: str) -> list[StageSnapshot]:
    hosts: list[tuple[str, str | None]] = [(own_platform, None)]
    for remote in cluster.remotes:
        hosts.append((remote.capabilities.platform, remote.address))
    # While the stages are being joined, the plan and the workers may differ in number.
    pairs = zip(cluster.assignments, hosts, strict=False)
    return [StageSnapshot(assignment.layers, platform, address) for assignment, (platform, address) in pairs]
