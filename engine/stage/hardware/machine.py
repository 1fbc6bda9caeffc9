"""What one host brings to its stage: its devices, their memory, and its kernels."""

import contextlib
import functools
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import jax
from jax._src import distributed

from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.compile_cache import use_compile_cache
from engine.stage.hardware import cards, speed
from engine.stage.hardware.capabilities import GPU_SHARE, Capabilities
from engine.stage.hardware.cores import Turns, usable_cores, usable_memory
from engine.stage.hardware.devices import Device, Devices
from models.kernels.cpu.library import Library
from models.kernels.select import EMULATOR, KernelSelector

log = logging.getLogger(__name__)

EXTRAS = {"gpu": "cuda", "tpu": "tpu"}  # That bring each platform's plugin for JAX.


def prepare_jax(settings: HostSettings, alone: bool = True) -> Path:
    """Must come before JAX first looks for devices. A host is not `alone` if other stages use its devices."""
    cache_dir = settings.cache_dir.expanduser()
    try:
        (cache_dir / "compiled").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"--cache-dir {cache_dir}: {error.strerror}") from None
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if settings.memory_gib or not alone:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    use_compile_cache(cache_dir / "compiled")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Every step's result is needed at once.
    return cache_dir


def find_devices(kind: str) -> list[Device]:
    """Those of every host of the job, if there is one."""
    try:
        devices = jax.devices({"auto": None, EMULATOR: "cpu"}.get(kind, kind))
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        if kind in ("auto", "gpu") and cards.has_card():
            cause = f"this machine has an NVIDIA card, but {cards.what_is_missing()}"
        elif kind in EXTRAS:
            cause += f"; install farstage[{EXTRAS[kind]}]"
        raise SettingsError(f"--device {kind}: {cause}") from None
    if kind == "auto" and devices[0].platform == "cpu" and cards.has_card():
        log.warning("This machine has an NVIDIA card, but %s. Using the CPU.", cards.what_is_missing())
    return list(devices)


class Machine:
    def __init__(self, settings: HostSettings, hosts: Sequence[int] = (), alone: bool = True) -> None:
        """`hosts` are the JAX processes that make up the stage, if it spans several."""
        self.settings = settings
        self.cache_dir = prepare_jax(settings, alone)
        everywhere = find_devices(settings.device)
        self._hosts = [[d for d in everywhere if d.process_index == host] for host in hosts or [jax.process_index()]]
        self.local = [device for device in everywhere if device.process_index == jax.process_index()]
        self.platform: str = EMULATOR if settings.device == EMULATOR else self.local[0].platform
        on_cpu = self.platform == "cpu"
        threads = settings.threads or usable_cores()
        if on_cpu and len(hosts) > 1 and jax.__version_info__ >= (0, 12):
            cure = "use JAX 0.10, or one host for each stage"
            raise SettingsError(
                f"a stage over several CPU hosts hangs in a collective on JAX {jax.__version__}; {cure}"
            )
        if settings.cpu_experts and on_cpu:
            raise SettingsError("--cpu-experts keeps experts off an accelerator, and this host computes on its CPU")
        self.selector = KernelSelector(self.platform, self.local[0], self.cache_dir)
        self.library: Library | None = self.selector.cpu_library if on_cpu or settings.cpu_experts else None
        if self.library:
            self.library.set_threads(threads)
        elif settings.threads or settings.cpu_experts:
            flag = "--threads" if settings.threads else "--cpu-experts"
            raise SettingsError(f"{flag} needs the tuned CPU kernels, which are not in use")
        # Hosts of one stage wait for each other inside a step, and so cannot take turns.
        takes_turns = on_cpu and len(hosts) < 2 and 2 * threads > usable_cores()
        self._turns = Turns(self.cache_dir) if takes_turns else None
        self.memory = self._memory()

    def devices(self, count: int) -> Devices:
        """As many from each of the stage's hosts."""
        return Devices([device for host in self._hosts for device in host[: count // len(self._hosts)]])

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        with self.turn():
            ram_bandwidth = speed.ram_bandwidth(self.library)
            in_ram = self.local[0].platform == "cpu"
            on_device = ram_bandwidth / len(self.local) if in_ram else speed.bandwidth(self.local[0])
        return Capabilities(
            platform=self.platform,
            hosts=len(self._hosts),
            devices=min(map(len, self._hosts)) * len(self._hosts),
            memory=self.memory,
            bandwidth=on_device,
            cpu_experts=self.settings.cpu_experts,
            ram=usable_memory() // len(self.local),
            ram_bandwidth=ram_bandwidth / len(self.local),
            cores=self._turns.name if self._turns else secrets.token_hex(8),
        )

    def turn(self) -> AbstractContextManager[None]:
        return self._turns.turn() if self._turns else contextlib.nullcontext()

    def close(self) -> None:
        if self._turns:
            self._turns.close()

    def _memory(self) -> int:
        """Of each device."""
        found = (self.local[0].memory_stats() or {}).get("bytes_limit") or usable_memory() // len(self.local)
        bound = int((self.settings.memory_gib or 0) * 2**30) // len(self.local)
        return int(min(found, bound or found))


@contextlib.contextmanager
def caching_on_every_host() -> Iterator[None]:
    """JAX lets only process 0 write its compile cache, as if all ran one program. Our stages each have their own."""
    state = distributed.global_state
    process = state.process_id
    state.process_id = 0
    try:
        yield
    finally:
        state.process_id = process
