"""What one host brings to its stage: its devices, their memory, and its kernels."""

import contextlib
import functools
import logging
import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import jax
from jax._src import distributed

from engine.config.settings import HostSettings, Settings
from engine.errors import SettingsError
from engine.stage.compile_cache import use_compile_cache
from engine.stage.hardware import card_memory, cards, speed
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.hardware.cores import Turns, free_memory, usable_cores, usable_memory
from engine.stage.hardware.devices import Device, Devices
from models.kernels.cpu.library import Library
from models.kernels.select import EMULATOR, KernelSelector

log = logging.getLogger(__name__)

EXTRAS = {"gpu": "cuda", "tpu": "tpu"}  # That bring each platform's plugin for JAX.


def prepare_jax(settings: HostSettings, stages: int = 1, gpus: Sequence[int] | None = None) -> Path:
    """Must come before JAX first looks for devices, which so many `stages` share. JAX may be given only some `gpus`."""
    cache_dir = settings.cache_dir.expanduser()
    try:
        (cache_dir / "compiled").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"--cache-dir {cache_dir}: {error.strerror}") from None
    if settings.device in ("auto", "gpu"):
        used = settings.tensor_parallel if isinstance(settings, Settings) else None
        card_memory.claim(settings.memory_gib, stages, gpus, used)
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # The CPU kernels are checked there, for experts in RAM.
        jax.config.update("jax_platforms", f"{platforms},cpu")
    use_compile_cache(cache_dir / "compiled")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Every step's result is needed at once.
    return cache_dir


def find_devices(kind: str) -> list[Device]:
    """Those of every host of the job, if there is one."""
    try:
        devices = jax.devices({"auto": None, EMULATOR: "cpu"}.get(kind, kind))
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        if sys.platform == "darwin" and kind in EXTRAS:
            cause = "a Mac computes on its CPU; give --device cpu"
        elif kind in ("auto", "gpu") and cards.has_card():
            cause = f"this machine has an NVIDIA card, but {cards.what_is_missing()}"
        elif kind in EXTRAS:
            cause += f"; install farstage[{EXTRAS[kind]}]"
        raise SettingsError(f"--device {kind}: {cause}") from None
    if kind == "auto" and devices[0].platform == "cpu" and cards.has_card():
        log.warning("This machine has an NVIDIA card, but %s. Using the CPU.", cards.what_is_missing())
    return list(devices)


class Machine:
    def __init__(self, settings: HostSettings, hosts: Sequence[int] = (), stages: int = 1) -> None:
        """`hosts` are the JAX processes that make up the stage, if it spans several. `stages` share the devices."""
        self.settings = settings
        self.cache_dir = prepare_jax(settings, stages)
        everywhere = find_devices(settings.device)
        self._hosts = [[d for d in everywhere if d.process_index == host] for host in hosts or [jax.process_index()]]
        self.local = [device for device in everywhere if device.process_index == jax.process_index()]
        self.platform: str = EMULATOR if settings.device == EMULATOR else self.local[0].platform
        on_cpu = self.platform == "cpu"
        threads = settings.threads or usable_cores()
        if len(hosts) > 1:
            compile_alike_on_every_host()
        pins_experts = settings.cpu_experts not in (0, "auto")
        if pins_experts and on_cpu:
            raise SettingsError("--cpu-experts keeps experts off an accelerator, and this host computes on its CPU")
        self.selector = KernelSelector(self.platform, self.local, self.cache_dir)
        self.library: Library | None = self.selector.cpu_library if on_cpu or settings.cpu_experts else None
        if self.library:
            self.library.set_threads(threads)
        elif settings.threads or pins_experts:
            flag = "--threads" if settings.threads else "--cpu-experts"
            raise SettingsError(f"{flag} needs the tuned CPU kernels, which are not in use")
        # Hosts of one stage wait for each other inside a step, and so cannot take turns.
        takes_turns = on_cpu and len(hosts) < 2 and 2 * threads > usable_cores()
        self._turns = _turns_in(self.cache_dir) if takes_turns else None
        self.memory = self._memory(stages)

    def devices(self, count: int) -> Devices:
        """As many from each of the stage's hosts."""
        return Devices([device for host in self._hosts for device in host[: count // len(self._hosts)]])

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        side = 512 * math.ceil(math.sqrt(self.settings.threads or usable_cores()))  # Enough work for every thread.
        with self.turn():
            rates = speed.ram_rates(self.library, side)
            ram_bandwidth, ram_matrix_rate, integer_rate = (rate / len(self.local) for rate in rates)
            in_ram = self.local[0].platform == "cpu"
            bandwidth = ram_bandwidth if in_ram else speed.bandwidth(self.local[0])
            matrix_rate = ram_matrix_rate if in_ram else speed.matrix_rate(self.local[0])
            copy_bandwidth = 0.0
            # The hosts of one stage must run one program, and so one that could not pin its RAM would stop them all.
            if self.library and self.platform in ("gpu", EMULATOR) and len(self._hosts) == 1:
                copy_bandwidth = ram_bandwidth if in_ram else min(speed.copy_bandwidth(self.local[0]), ram_bandwidth)
        cpu_experts = self.settings.cpu_experts
        return Capabilities(
            platform=self.platform,
            hosts=len(self._hosts),
            devices=min(map(len, self._hosts)) * len(self._hosts),
            memory=self.memory,
            bandwidth=bandwidth,
            matrix_rate=matrix_rate,
            cpu_experts=0 if cpu_experts == "auto" else cpu_experts,
            auto_experts=cpu_experts == "auto" and self.platform != "cpu" and self.library is not None,
            copy_bandwidth=copy_bandwidth,
            ram=free_memory() // len(self.local),
            ram_bandwidth=ram_bandwidth,
            ram_matrix_rate=ram_matrix_rate,
            integer_gain=integer_rate / ram_matrix_rate,
            cores=self._turns.name if self._turns else secrets.token_hex(8),
        )

    def turn(self) -> AbstractContextManager[None]:
        return self._turns.turn() if self._turns else contextlib.nullcontext()

    def close(self) -> None:
        if self._turns:
            self._turns.close()

    def _memory(self, stages: int) -> int:
        """Of each device, for all the stages that share it."""
        found = (self.local[0].memory_stats() or {}).get("bytes_limit") or usable_memory() // len(self.local)
        if self.platform == "gpu":
            found = stages * (found + card_memory.OUTSIDE_JAX)
        bound = int((self.settings.memory_gib or 0) * 2**30) // len(self.local)
        return int(min(found, bound or found))


def _turns_in(cache_dir: Path) -> Turns | None:
    try:
        return Turns(cache_dir)
    except OSError as error:
        message = "cannot write to --cache-dir %s: %s; stages on these cores will not take turns"
        log.warning(message, cache_dir, error.strerror)
        return None


def compile_alike_on_every_host() -> None:
    """Hosts match up their collectives by a launch id, which JAX derives from the program's fingerprint.

    That covers the Python call stack of each operation, and a leader compiles from another stack than its followers.
    With stacks left in, on JAX 0.12, each host waits for ever in the first collective.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)  # No kept program with stacks will do.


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
