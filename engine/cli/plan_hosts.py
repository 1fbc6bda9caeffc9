"""The hosts and links that `engine.plan` is told about, and the command that each host should run."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

from engine.cli import flags
from engine.config.settings import Settings, flag
from engine.errors import SettingsError
from engine.planner.devices import DEVICES
from engine.stage.hardware.capabilities import Capabilities
from transport.emulator import Link

GPU_SHARE = 0.95  # Of an idle card, about what a stage finds free and takes.
PCIE_GBS = 25.0  # What 16 lanes of PCIe 4 reach.
DESKTOP_RAM_GBS = 75.0
DESKTOP_TFLOPS = 1.0
UNLIMITED_RAM_GIB = 2.0**30
PORT = 9000
OF_HOSTS = (
    "memory_gib",
    "device",
    "devices",
    "bandwidth_gbs",
    "tflops",
    "cpu_experts",
    "ram_gib",
    "ram_gbs",
    "cpu_tflops",
)
FOR_EXPERTS_IN_RAM = "ram_gib", "ram_gbs", "cpu_tflops", "pcie_gbs"
EVERY_HOSTS_SETTINGS = "model", "revision", "cache_dir"
STAGE_0S_SETTINGS = (
    *(
        "split",
        "dtype",
        "quantize",
        "kv_dtype",
        "wire_dtype",
        "residual_dtype",
        "max_context",
        "max_batch",
        "kv_cache_gib",
    ),
    *("typical_context", "typical_reply", "typical_concurrency"),
)


def add_flags(parser: flags.Parser) -> None:
    numbers = flags.list_of(float)
    add = parser.add_argument_group("hosts: one value for all, or one for each").add_argument
    add("--device", type=flags.list_of(str), metavar="NAME,…", help=f"{', '.join(DEVICES)} (default: gpu)")
    add("--devices", type=flags.list_of(int), metavar="N,…", help="on each host (default: 1)")
    add("--memory-gib", type=numbers, metavar="GIB,…", help="of each host, over all its devices (default: the card's)")
    add("--bandwidth-gbs", type=numbers, metavar="GBS,…", help="of one device's memory (default: by --device)")
    add("--tflops", type=numbers, metavar="N,…", help="of one device (default: by --device)")
    add = parser.add_argument_group("experts in RAM: likewise").add_argument
    add(
        "--cpu-experts",
        type=flags.list_of(flags.layers_or_auto),
        metavar="N|auto,…",
        help="layers whose experts stay in RAM; auto: as few as will fit (default: auto with --ram-gib, or else 0)",
    )
    add("--ram-gib", type=numbers, metavar="GIB,…", help="default: as much as is needed")
    add("--ram-gbs", type=numbers, metavar="GBS,…", help=f"its bandwidth (default: {DESKTOP_RAM_GBS:g}, a desktop's)")
    add("--cpu-tflops", type=numbers, metavar="N,…", help=f"of all the host's cores (default: {DESKTOP_TFLOPS:g})")
    add("--pcie-gbs", type=float, metavar="GBS", help="from RAM to a card, on every host (default: 25)")
    add = parser.add_argument_group(
        "links: one value for all, or one from each host to the next and then from the last to the first"
    ).add_argument
    add("--rtt-ms", type=numbers, metavar="MS,…", help="round trips (default: 0)")
    add("--link-mbps", type=numbers, metavar="MBPS,…", help="default: unlimited")


class Hosts:
    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self.count = max(len(given.get(name, [None])) for name in OF_HOSTS)
        self._names = self._each("device", default="gpu")
        if unknown := [name for name in self._names if name.lower() not in DEVICES]:
            raise SettingsError(f"--device does not know {unknown[0]!r}; it takes {', '.join(DEVICES)}")
        self._specs = [DEVICES[name.lower()] for name in self._names]
        self._cpu_experts = self._read_cpu_experts()
        self.capabilities = [self._capabilities(host) for host in range(self.count)]
        rtts_ms = self._numbers("rtt_ms", default=0.0, least=0)
        rates = self._numbers("link_mbps", default=None)
        self._ring = [Link(rtt_ms, mbps=mbps) for rtt_ms, mbps in zip(rtts_ms, rates, strict=True)]

    def links(self, hosts: Sequence[int]) -> list[Link]:
        """Round a pipeline of only these hosts."""
        if len(hosts) == self.count:
            return self._ring
        return [self._between(host, onward) for host, onward in zip(hosts, [*hosts[1:], hosts[0]], strict=True)]

    def commands(self, settings: Settings) -> list[str]:
        """One for each host, in which HOST1 and so on stand for the workers' addresses."""
        commands = []
        for host, capabilities in enumerate(self.capabilities):
            words = ["farstage", "serve", *_spelt(settings, EVERY_HOSTS_SETTINGS), "--device", capabilities.platform]
            if share := self._part_of_cards(host):
                words += ["--memory-gib", f"{share:g}"]
            if capabilities.platform != "cpu":  # `serve` has another default, since it knows the RAM.
                words += ["--cpu-experts", str(self._cpu_experts[host])]
            if settings.speculation.draft_head:
                words += ["--draft-head", settings.speculation.draft_head]
            if host:
                words += ["--listen", f"0.0.0.0:{PORT}"]
            else:
                words += self._first_hosts_words(settings)
            if self.count > 1:
                words += ["--cluster-key", "cluster.key"]
            commands.append(shlex.join(words))
        return commands

    def _part_of_cards(self, host: int) -> float | None:
        """`--memory-gib`, where it is less than the named cards have. Otherwise it only describes the host."""
        given: float | None = self._numbers("memory_gib", default=None)[host]
        whole = (self._specs[host].gib or 0) * self.capabilities[host].devices
        return given if given and given < whole else None

    def _first_hosts_words(self, settings: Settings) -> list[str]:
        plans = self.count > 1 or self._cpu_experts[0] == "auto"
        words = _spelt(settings, [name for name in STAGE_0S_SETTINGS if plans or not name.startswith("typical")])
        if boundaries := settings.speculation.draft_boundaries:
            words += ["--draft-boundaries", ",".join(map(str, boundaries))]
        if self.count > 1:
            words += ["--peers", ",".join(f"HOST{host}:{PORT}" for host in range(1, self.count))]
        return words

    def _between(self, one: int, other: int) -> Link:
        """Hosts that are not neighbours are taken to be as far apart as the shorter way round."""
        if len(set(self._ring)) == 1:
            return self._ring[0]
        low, high = sorted([one, other])
        ways = self._ring[low:high], self._ring[high:] + self._ring[:low]
        way = min(ways, key=lambda links: sum(link.rtt_ms for link in links))
        rates = [link.mbps for link in way if link.mbps]
        return Link(sum(link.rtt_ms for link in way), mbps=min(rates, default=None))

    def _read_cpu_experts(self) -> list[int | str]:
        """One value for all is for those with an accelerator."""
        asked = self._each("cpu_experts", default="auto" if "ram_gib" in self._given else 0)
        usable = [0 if spec.platform == "cpu" else own for own, spec in zip(asked, self._specs, strict=True)]
        for_all = len(self._given.get("cpu_experts", ())) == 1
        if "cpu_experts" in self._given and usable != asked and not (for_all and any(usable)):
            raise SettingsError("--cpu-experts keeps experts off an accelerator, and a host computes on its CPU")
        for name in FOR_EXPERTS_IN_RAM:
            if name in self._given and not any(usable):
                raise SettingsError(f"{flag(name)} is for a card's experts in RAM; give --cpu-experts too")
        return usable

    def _capabilities(self, host: int) -> Capabilities:
        spec = self._specs[host]
        devices = self._numbers("devices", default=1)[host]
        memory_gib = self._numbers("memory_gib", default=spec.gib and devices * spec.gib)[host]
        if memory_gib is None:
            cards = "" if spec.platform == "cpu" else ", or name each card with --device, such as rtx3090 or h100"
            raise SettingsError(f"give --memory-gib{cards}")
        cpu_experts = self._cpu_experts[host]
        ram_bandwidth = 1e9 * self._numbers("ram_gbs", default=DESKTOP_RAM_GBS)[host] / devices
        pcie_gbs = self._given.get("pcie_gbs", PCIE_GBS)
        if not 0 < pcie_gbs < math.inf:
            raise SettingsError("--pcie-gbs is out of range")
        return Capabilities(
            platform=spec.platform,
            devices=devices,
            memory=int(memory_gib * 2**30 / devices * (GPU_SHARE if spec.platform == "gpu" else 1)),
            bandwidth=1e9 * self._numbers("bandwidth_gbs", default=spec.gbs)[host],
            matrix_rate=1e12 * self._numbers("tflops", default=spec.tflops)[host],
            cpu_experts=cpu_experts if isinstance(cpu_experts, int) else 0,
            auto_experts=cpu_experts == "auto",
            ram=int(2**30 * self._numbers("ram_gib", default=UNLIMITED_RAM_GIB)[host] / devices),
            ram_bandwidth=ram_bandwidth,
            copy_bandwidth=min(1e9 * pcie_gbs, ram_bandwidth) if spec.platform == "gpu" else 0.0,
            ram_matrix_rate=1e12 * self._numbers("cpu_tflops", default=DESKTOP_TFLOPS)[host] / devices,
        )

    def _numbers(self, name: str, default: float | None, least: float = 1e-9) -> list[Any]:
        if not all(least <= value < 1e12 for value in self._given.get(name, ())):
            raise SettingsError(f"{flag(name)} is out of range")
        return self._each(name, default)

    def _each(self, name: str, default: object) -> list[Any]:
        values = list(self._given.get(name, [default]))
        if len(values) not in (1, self.count):
            raise SettingsError(f"{flag(name)} has {len(values)} values; give one, or {self.count} for the hosts")
        return values * (self.count // len(values))


def _spelt(settings: Settings, names: Sequence[str]) -> list[str]:
    """As flags, those that were given."""
    words = []
    for name in names:
        if name in settings.model_fields_set:
            value = getattr(settings, name)
            words += [flag(name), ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    return words
