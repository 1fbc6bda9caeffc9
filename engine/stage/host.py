"""A machine with its copy of the model, from which it loads whatever it is assigned."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from engine.config.settings import HostSettings, read_key
from engine.stage.assignment import Assignment
from engine.stage.disk.disk_pages import DiskPages
from engine.stage.disk.page_folder import PageFolder
from engine.stage.drafters import drafter_for
from engine.stage.hardware.devices import Device, Devices
from engine.stage.hardware.machine import Machine, caching_on_every_host
from engine.stage.hardware.offload_check import check_offload
from engine.stage.input_batch import buckets_of
from engine.stage.interface import Followers, Provenance, Stage
from engine.stage.model_runner import ModelRunner
from engine.stage.provenance import arithmetic_of
from engine.stage.step import Model
from models.checkpoint import loader
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.heads import Head, check_boundaries, find_head
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.published_head import PublishedHead
from models.checkpoint.store import Store
from models.checkpoint.weights import Weights
from models.errors import ModelError
from models.heads.projection import Recorder
from models.kernels.checks import KernelWorkload
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.offload import RamExperts
from models.kernels.interface import Kernels
from models.kernels.select import bus_of, layouts_for
from models.quant.formats import F32
from models.trunk import Trunk


class ModulePart(NamedTuple):
    """Modules that are loaded together, and where their weights are."""

    build: Callable[[Weights], Any]
    store: Store


class ModuleParts(NamedTuple):
    trunk: ModulePart
    head: ModulePart | None = None
    tap: ModulePart | None = None

    def present(self) -> list[ModulePart]:
        return [part for part in self if part]


class Host:
    def __init__(
        self, settings: HostSettings, draft_head: str | None, checkpoint: Checkpoint | None = None, **placing: Any
    ) -> None:
        """`placing` is for `Machine`."""
        self.key = read_key(settings)
        self.cache_dir = settings.cache_dir.expanduser()
        self.checkpoint = checkpoint or Checkpoint(settings.model, self.cache_dir, settings.revision)
        self.head: Head | None = find_head(self.checkpoint, draft_head, self.cache_dir)
        self.machine = Machine(settings, **placing)
        self.followers: Followers | None = None
        self._page_folder = None if settings.kv_disk_gib == 0 else PageFolder(self.cache_dir, settings.kv_disk_gib)

    @property
    def keeps_pages(self) -> bool:
        return self._page_folder is not None

    def disk_pages(self, stage: Stage, draft_model: Checkpoint | None = None) -> DiskPages | None:
        """None if this host keeps no KV on disk."""
        if not self._page_folder:
            return None
        followers = None if draft_model else self.followers
        return DiskPages(stage, self._page_folder, (draft_model or self.checkpoint).short_name, followers)

    def download(self, assignment: Assignment, progress: Progress, draft_model: Checkpoint | None = None) -> None:
        def fetch() -> None:
            kernels = layouts_for(self.machine.platform, assignment.dtype)
            configs = self._load_configs(kernels, assignment, self._devices(assignment, draft_model), draft_model)
            for build, store in self._parts(assignment, draft_model).present():
                loader.fetch(build, store, configs, progress)

        if not self.followers or draft_model:
            return fetch()
        with self.followers.loading(assignment, download_only=True):
            fetch()

    def load(self, assignment: Assignment, progress: Progress, draft_model: Checkpoint | None = None) -> ModelRunner:
        """A stage of the model; or the whole of a draft model, on one device."""
        if not self.followers or draft_model:
            return self._load(assignment, progress, draft_model, followers=None)
        with self.followers.loading(assignment, download_only=False):
            return self._load(assignment, progress, draft_model=None, followers=self.followers)

    def load_modules(
        self,
        build: Callable[[Weights], Any],
        store: Store,
        places: Sequence[tuple[LoadConfig, Device]],
        progress: Progress,
    ) -> list[Any]:
        """One on each device."""
        return loader.load(build, store, places, progress)

    def close(self) -> None:
        self.machine.close()

    def _load(
        self, assignment: Assignment, progress: Progress, draft_model: Checkpoint | None, followers: Followers | None
    ) -> ModelRunner:
        devices = self._devices(assignment, draft_model)
        if self.machine.platform != "cpu":  # A CPU's were built when its `Machine` was made.
            progress("building and checking kernels", 0, 1)
        workload = functools.cache(lambda: self._workload(assignment, devices, draft_model))
        with caching_on_every_host(), jax.default_device(devices.local[0][1]):
            kernels = self.machine.selector.select(assignment.dtype, workload)
            configs = self._load_configs(kernels, assignment, devices, draft_model)
            offload = configs[0].offload
            if isinstance(offload, RamExperts) and bus_of(kernels):
                _check_bus(offload, kernels, devices.local[0][1], workload())
        places = [(config, device) for config, (_, device) in zip(configs, devices.local, strict=True)]
        streams = isinstance(offload, RamExperts) and offload.streams
        stamp = (draft_model or self.checkpoint).weights_stamp()  # Before they are read, since they may change.
        try:
            models = self._load_models(self._parts(assignment, draft_model), places, progress)
            return ModelRunner(
                models,
                devices,
                kernels,
                assignment,
                progress,
                turn=self.machine.turn,
                followers=followers,
                streams=streams,
                provenance=Provenance(arithmetic_of(self.machine, configs[0], streams), stamp),
            )
        except MemoryError as error:
            raise ModelError(f"the host ran out of RAM for {len(assignment.layers)} layers: {error}") from None
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            cure = "close other programs that use it, or give a lower --kv-cache-gib"
            raise ModelError(f"the device ran out of memory for {len(assignment.layers)} layers; {cure}") from None

    def _load_models(
        self, parts: ModuleParts, places: Sequence[tuple[LoadConfig, Device]], progress: Progress
    ) -> list[Model]:
        """One on each device."""

        def load(part: ModulePart | None) -> list[Any]:
            return self.load_modules(part.build, part.store, places, progress) if part else [None] * len(places)

        trunks, heads, taps = map(load, parts)
        return [
            Model(trunk, None if head is None else drafter_for(head), tap)
            for trunk, head, tap in zip(trunks, heads, taps, strict=True)
        ]

    def _devices(self, assignment: Assignment, draft_model: Checkpoint | None) -> Devices:
        return Devices(self.machine.local[:1]) if draft_model else self.machine.devices(assignment.devices)

    def _load_configs(
        self, kernels: Kernels, assignment: Assignment, devices: Devices, draft_model: Checkpoint | None
    ) -> list[LoadConfig]:
        """One for each local device."""
        config = LoadConfig(kernels, assignment.quantize)
        own = self.machine.settings.cpu_experts
        layers = assignment.cpu_experts if own == "auto" else own
        if layers and self.machine.library and not draft_model:
            offload = RamExperts(
                CpuKernels(self.machine.library, assignment.dtype),
                top_k=self.checkpoint.config.routing[0],
                bus=bus_of(kernels),
                rows=max(buckets_of(assignment)),
                streams=bool(assignment.streamed_prompt),
            )
            config = dataclasses.replace(config, offloaded_layers=layers, offload=offload)
        return [dataclasses.replace(config, shard=shard) for shard, _ in devices.local]

    def _workload(self, assignment: Assignment, devices: Devices, draft_model: Checkpoint | None) -> KernelWorkload:
        kernels = layouts_for(self.machine.platform, assignment.dtype)
        config = self._load_configs(kernels, assignment, devices, draft_model)[0]
        modules = [
            loader.abstract_init(part.build, part.store, config)[0]
            for part in self._parts(assignment, draft_model).present()
        ]
        return KernelWorkload.of(modules, assignment.pool_dtype)

    def _parts(self, assignment: Assignment, draft_model: Checkpoint | None) -> ModuleParts:
        checkpoint = draft_model or self.checkpoint
        head = self.head if assignment.head else None
        if assignment.head and (head is None or head.identity != assignment.head):
            raise ModelError("its draft head is missing, or is not stage 0's; give every host the same --draft-head")
        drafting = head if assignment.layers.stop == checkpoint.config.num_hidden_layers else None
        embeds = drafting is not None and drafting.uses_trunk_embedding
        return ModuleParts(
            trunk=ModulePart(
                lambda weights: Trunk(weights, checkpoint.config, assignment.layers, embeds), checkpoint.tensors
            ),
            head=ModulePart(drafting.build, drafting.store) if drafting else None,
            tap=self._tap(assignment, head),
        )

    def _tap(self, assignment: Assignment, head: Head | None) -> ModulePart | None:
        boundaries = assignment.boundaries
        layers = assignment.layers
        config = self.checkpoint.config
        depth = config.num_hidden_layers
        count = len(head.boundaries if head else boundaries)
        if not count and not boundaries:
            return None
        try:
            check_boundaries(boundaries, count, depth)
        except ValueError as error:
            raise ModelError(str(error)) from None
        if isinstance(head, PublishedHead):
            return ModulePart(lambda weights: head.build_projection(weights, boundaries, layers), head.store)
        return ModulePart(lambda _: Recorder(boundaries, layers, depth, config.hidden_size), self.checkpoint.tensors)


def _check_bus(offload: RamExperts, kernels: Kernels, device: Device, workload: KernelWorkload) -> None:
    """One format will do, since what differs between machines is the bus and its driver."""
    form = min(workload.formats, key=lambda form: (form == F32, form.name))
    agreement = check_offload(kernels, offload.kernels, device, form, offload.streams)
    if not agreement.cpu_is_close:
        cure = "give --cpu-experts 0, and please send us the result of `farstage gpu`"
        raise ModelError(f"experts in RAM give wrong results with this card; {cure}")
    if offload.streams and not all(agreement):
        offload.stop_streaming("the card failed its check")
