"""A `jax.distributed` job: the same command on every host, and a stage on each run of hosts.

The first host of a stage leads it. Host 0 is stage 0, or else the worker that another pipeline dials.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax

from engine.cluster.multihost.placement import place
from engine.cluster.multihost.rendezvous import Rendezvous
from engine.cluster.multihost.tensor_parallel_group import Follower, TensorParallelGroup
from engine.cluster.worker import Worker
from engine.config.settings import HostSettings, JobSettings, read_key
from engine.errors import SettingsError, StageError
from engine.progress import Bars
from engine.stage.hardware.machine import find_devices, prepare_jax
from engine.stage.host import Host
from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError
from transport import stage_pb2 as pb
from transport.address import format_address, is_loopback, listen_on, own_address, parse_address
from transport.stream import LinkError

log = logging.getLogger(__name__)


class Job:
    def __init__(self, job: JobSettings, settings: HostSettings, timeout: float, insecure: bool) -> None:
        self._job = job
        self._settings = settings
        self._placement = place(job, timeout)
        self.first = self._placement.host == 0
        name = parse_address(self._placement.coordinator)[0]
        if not is_loopback(name) and not insecure:
            risk = "anyone who reaches JAX's own ports could disturb the job, and no cluster key guards those"
            raise SettingsError(f"the coordinator is {name}: {risk}; use a private network and add --insecure")
        if job.hosts_per_stage and self._placement.hosts % job.hosts_per_stage:
            raise SettingsError(
                f"--hosts-per-stage {job.hosts_per_stage} does not divide {self._placement.hosts} hosts"
            )
        cache_dir = prepare_jax(settings, gpus=self._placement.gpus)
        self._checkpoint = Checkpoint(settings.model, cache_dir, settings.revision)
        self._rendezvous = Rendezvous(self._placement, self._checkpoint.fingerprint, timeout, read_key(settings))
        self._server: Worker | Follower | None = None

    @contextlib.contextmanager
    def membership(self) -> Iterator[None]:
        """However this host ends, the others are told, and none waits at JAX's own job_ended."""
        try:
            yield
        except KeyboardInterrupt:
            self._end(None, 130)
        except Exception as error:
            if not isinstance(error, SettingsError | ModelError | StageError):
                log.exception("this host failed")
            self._end(str(error))
        self._end(None)

    def form(self, draft_head: str | None, one_stage: bool) -> tuple[Host, list[str]]:
        """Joins the hosts. Returns this one, and the addresses of the stages after the first."""
        hosts = self._placement.hosts
        own = self._placement.host
        name = parse_address(self._placement.coordinator)[0]
        self._start_jax(name)
        members = self._rendezvous.gather(pb.Member(process=jax.process_index(), tpu_slice=self._tpu_slice()))
        size = self._hosts_per_stage(members, one_stage)
        stage = own // size
        group = range(stage * size, (stage + 1) * size)
        leads = own == group[0]
        host = Host(self._settings, draft_head, self._checkpoint, hosts=[members[n].process for n in group])

        member = pb.Member(memory=host.machine.memory, cpu_experts=str(self._settings.cpu_experts))
        members = self._rendezvous.gather(member)
        if len({members[n].cpu_experts for n in group}) > 1:
            raise SettingsError(f"hosts {group[0]} to {group[-1]} are one stage, and must have the same --cpu-experts")
        host.machine.memory = min(members[n].memory for n in group)

        try:
            if own:
                address = format_address(own_address(name), 0)
                self._server = Worker(host, address, Bars()) if leads else Follower(host, address, self._end)
            members = self._rendezvous.gather(pb.Member(address=self._server.address if self._server else ""))
            if leads and size > 1:
                host.followers = TensorParallelGroup({n: members[n].address for n in group[1:]}, host, self._end)
            self._rendezvous.gather(pb.Member())  # So that stage 0 dials no leader that has no followers yet.
        except (LinkError, OSError) as error:
            raise StageError(f"the hosts cannot reach each other: {error}") from None
        role = "leads" if leads else "follows in"
        log.info("host %d of %d %s stage %d of the job", own, hosts, role, stage)
        return host, [member.address for member in members[size::size]]

    def _tpu_slice(self) -> int:
        """This host's, counted from 1; or 0 if it has no TPU."""
        devices = find_devices(self._settings.device)
        device = next(device for device in devices if device.process_index == jax.process_index())
        if device.platform != "tpu":
            return 0
        return 1 + (getattr(device, "slice_index", 0) or 0)

    def _hosts_per_stage(self, members: Sequence[pb.Member], one_stage: bool) -> int:
        """By default a TPU slice is a stage, and so is any other host."""
        hosts = self._placement.hosts
        asked = self._job.hosts_per_stage
        if one_stage and asked and asked != hosts:
            raise SettingsError(f"with --listen the job is one stage, and --hosts-per-stage must be {hosts}")
        if one_stage:
            return hosts
        if asked:
            return asked
        slices = [member.tpu_slice for member in members]
        return slices.count(slices[0]) if slices[0] else 1

    def _start_jax(self, name: str) -> None:
        """JAX's coordinator takes a free port, on the coordinator's address alone and not on every interface."""
        port = 0
        if self.first:
            with listen_on(name, 0) as probe:
                port = probe.getsockname()[1]
        address = self._rendezvous.gather(pb.Member(address=format_address(name, port)))[0].address
        self._rendezvous.watch(self._end)
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        jax.distributed.initialize(
            coordinator_address=address,
            num_processes=self._placement.hosts,
            process_id=self._placement.host,
            local_device_ids=self._placement.gpus,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )

    def _end(self, reason: str | None, status: int = 0) -> NoReturn:
        if reason:
            log.error("error: %s", reason)
        self._rendezvous.leave(reason)
        sys.stderr.flush()
        os._exit(1 if reason else status)
