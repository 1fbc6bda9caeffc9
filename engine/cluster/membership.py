"""Dials the workers, and gives layers to the best pipeline that can be made of those that answer."""

import dataclasses
import logging
from collections.abc import Sequence

from engine.cluster.peers import Peers
from engine.cluster.remote import Remote, connect
from engine.config.settings import Settings
from engine.errors import SettingsError, StageError
from engine.planner.partition import Plan, Planner
from engine.planner.splits import LastSplit
from engine.stage.assignment import Assignment
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.host import Host
from transport import stage_pb2 as pb
from transport.stream import LinkError
from transport.streams import OPEN_SECONDS

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, host: Host, settings: Settings, planner: Planner) -> None:
        self._host = host
        self._settings = settings
        self._planner = planner
        self.assignments: list[Assignment] = []
        self.machines: list[str] = []  # Each stage's cores.

    def gather(self, peers: Peers, opening: pb.Open, waited: float) -> list[Remote]:
        """The workers of the best pipeline that fits, in order. A stage was lost `waited` seconds ago."""
        present, absent = self._dial(peers, opening, waited)
        chosen: list[Remote] = []
        misfit: SettingsError | None = None
        try:
            for topology in peers.topologies(present, waited):
                remotes = [present[address] for address in topology]
                try:
                    self._plan(remotes)
                except SettingsError as error:
                    misfit = misfit or error
                    continue
                gone = [address for address in peers.addresses if address not in topology]
                if gone:
                    log.warning("going on without %s; the workers are now: %s", ", ".join(gone), ", ".join(topology))
                chosen = remotes
                return chosen
        finally:
            for remote in present.values():
                if remote not in chosen:
                    remote.control.close()
        if misfit and not absent:
            raise misfit
        address, cause = next(iter(absent.items()))
        message = f"stage {1 + peers.addresses.index(address)} ({address}): {cause}"
        if misfit:
            message += ", and no other has room for its layers"
        raise StageError(message, permanent=cause.permanent)

    def _dial(self, peers: Peers, opening: pb.Open, waited: float) -> tuple[dict[str, Remote], dict[str, LinkError]]:
        """The workers and spares that answer, and why each absent worker does not."""
        # A dial that hangs must not keep requests long past their deadline. After it, there is no hurry.
        seconds_left = self._settings.stage_timeout - waited
        timeout = max(seconds_left, 2.0) if seconds_left > 0 else OPEN_SECONDS
        present, absent = connect(peers.addresses, opening, timeout, self._host.key)
        spares, _ = connect(peers.spares(present, waited), opening, timeout, self._host.key)
        return present | spares, absent

    def _plan(self, remotes: Sequence[Remote]) -> None:
        settings = self._settings
        capabilities = [self._host.machine.capabilities, *(remote.capabilities for remote in remotes)]
        shared = _shared(capabilities, local=bool(settings.local_stages))
        last_split = None
        if remotes and settings.peers:
            last_split = LastSplit(self._host.cache_dir, settings.model, [remote.address for remote in remotes])

        # A layer that moves is a download, so the planner is told where the layers are now.
        current_split = [len(assignment.layers) for assignment in self.assignments]
        if len(current_split) != len(capabilities):
            current_split = last_split.read() if last_split else []
        plan = self._planner.plan(shared, current_split)
        self.machines = [stage.cores for stage in capabilities]
        if last_split:
            last_split.write(plan.split)
        if _covers(plan, self.assignments):
            return
        for line, stage, remote in zip(plan.lines(), shared, [None, *remotes], strict=True):
            distance = f", {1000 * remote.round_trip:.1f} ms away" if remote else ""
            log.info("%s, %.0f GB/s%s", line, stage.bandwidth * stage.devices / 1e9, distance)
        self.assignments = plan.assignments


def _shared(capabilities: Sequence[Capabilities], local: bool) -> list[Capabilities]:
    """Stages on one machine divide its memory, and their speeds differ only by noise."""
    shared = []
    for stage in capabilities:
        together = [other for other in capabilities if local or other.cores == stage.cores]
        share = dataclasses.replace(
            stage,
            memory=stage.memory // len(together),
            ram=stage.ram // len(together),
            bandwidth=max(other.bandwidth for other in together),
            matrix_rate=max(other.matrix_rate for other in together),
            ram_bandwidth=max(other.ram_bandwidth for other in together),
            ram_matrix_rate=max(other.ram_matrix_rate for other in together),
        )
        shared.append(share)
    return shared


def _covers(plan: Plan, current: Sequence[Assignment]) -> bool:
    """Whether the stages can go on as they are. A larger pool is not worth loading every stage again."""
    if len(current) != len(plan.assignments):
        return False
    for new, old in zip(plan.assignments, current, strict=True):
        with_old_pool = dataclasses.replace(new, pages=old.pages, max_context=old.max_context)
        if new.pages < old.pages or with_old_pool != old:
            return False
    return True
