"""Work out a model's split, memory and speed on given hosts, from its config alone. Nothing is downloaded or run."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.cli import flags
from engine.errors import SettingsError
from engine.stage.hardware.capabilities import GPU_SHARE, Capabilities
from transport.emulator import Link


class DeviceSpeed(NamedTuple):
    gbs: float
    tflops: float


# Of one device: about an H100, a TPU v6e, and a server's CPU.
TYPICAL = {"gpu": DeviceSpeed(3000.0, 800.0), "tpu": DeviceSpeed(1600.0, 900.0), "cpu": DeviceSpeed(200.0, 3.0)}


def main() -> None:
    parser = flags.Parser("engine.plan", __doc__)
    flags.add_model_flags(parser)
    add = parser.add_argument_group("hosts: one value for all, or one for each").add_argument
    numbers = flags.list_of(float)
    add(
        "--memory-gib",
        dest="memories",
        type=numbers,
        required=True,
        metavar="GIB,…",
        help="of each host, over all its devices",
    )
    add(
        "--device",
        dest="kinds",
        type=flags.list_of(str),
        default=("gpu",),
        metavar="KIND,…",
        help="gpu (default), tpu or cpu",
    )
    add("--devices", type=flags.list_of(int), default=(1,), metavar="N,…", help="on each host (default: 1)")
    add(
        "--bandwidth-gbs",
        type=numbers,
        metavar="GBS,…",
        help="of one device's memory (default: 3000, 1600 or 200, by kind)",
    )
    add("--tflops", type=numbers, metavar="N,…", help="of one device (default: 800, 900 or 3, by kind)")
    add(
        "--cpu-experts",
        dest="offloaded",
        type=flags.list_of(int),
        default=(0,),
        metavar="N,…",
        help="layers whose experts stay in RAM",
    )
    add = parser.add_argument_group("links and load").add_argument
    add("--rtt-ms", type=float, default=0.0, metavar="MS", help="between neighbouring hosts (default: 0)")
    add("--link-mbps", dest="mbps", type=float, metavar="MBPS", help="default: unlimited")
    add("--context", type=int, default=8192, metavar="TOKENS", help="of a typical request (default: 8192)")
    add("--concurrency", type=int, default=1, metavar="N", help="requests decoding at once (default: 1)")
    add("--split", type=flags.list_of(int), metavar="N,…", help="layers per stage (default: the fastest that fits)")
    flags.add_number_flags(parser)
    flags.add_head_flags(parser.add_argument_group("speculation").add_argument)
    with flags.command():
        print("\n".join(report(vars(parser.parse_args()))))


def report(given: dict[str, Any]) -> list[str]:
    capabilities, rates = _hosts(given)
    context = given["context"]
    requests = given["concurrency"]
    link = Link(given["rtt_ms"], 0, given.get("mbps"))
    for name, value in ("--context", context), ("--concurrency", requests), ("--link-mbps", given.get("mbps", 1)):
        _require(name, 0 < value < math.inf)
    _require("--rtt-ms", 0 <= link.rtt_ms < math.inf)
    settings = flags.read_settings(given | {"local_stages": len(capabilities)})
    from engine.planner.boundaries import boundaries_for
    from engine.planner.estimate import Estimate
    from engine.planner.partition import Planner, check_split
    from models.checkpoint.checkpoint import Checkpoint
    from models.checkpoint.heads import NativeHead, find_head
    from models.limits import PAGE_SIZE

    model = Checkpoint(settings.model, settings.cache_dir.expanduser(), settings.revision)
    check_split(model.config, settings)
    native = NativeHead(model)
    head = None
    if location := settings.speculation.mtp_head:
        head = find_head(model, location, settings.cache_dir.expanduser())
    elif native.is_expected():
        head = native
    planner = Planner(model, settings, head, boundaries=boundaries_for(head, settings.speculation, model.config))

    def estimate(hosts: Sequence[int]) -> Estimate:
        plan = planner.plan([capabilities[host] for host in hosts])
        return Estimate(model.config, plan, [rates[host] for host in hosts], link, settings.link_dtype)

    whole = estimate(range(len(capabilities)))
    own = whole.plan.assignments[0]
    context = min(context, own.max_context)
    capacity = own.pages * PAGE_SIZE
    speed = whole.decode(requests, context)
    lines = [
        *whole.plan.lines(),
        f"split: {','.join(map(str, whole.plan.split))}",
        f"KV: {capacity:,} tokens, which is {capacity // context} requests of {context:,}; "
        f"longest context {own.max_context:,}",
        f"first token: about {whole.first_token(context):.2f} s after a prompt of {context:,} tokens",
        f"decoding: about {speed:.1f} tok/s for each of {requests} at once, before speculation",
    ]
    if requests * context > capacity:
        lines.append(f"the pool cannot hold {requests} such requests, so some would wait")
    # The largest hosts and the fastest are the sets worth trying.
    orders = [
        sorted(range(len(capabilities)), key=lambda n: -getattr(capabilities[n], by) * capabilities[n].devices)
        for by in ("memory", "bandwidth")
    ]
    better = []
    for order, count in itertools.product([] if settings.split else orders, range(1, len(capabilities))):
        with contextlib.suppress(SettingsError):
            hosts = sorted(order[:count])
            fewer = estimate(hosts)
            if fewer.plan.assignments[0].pages * PAGE_SIZE >= requests * context:
                better.append((fewer.decode(requests, context), hosts))
    if better and max(better)[0] > 1.01 * speed:
        faster, hosts = max(better)
        lines.append(
            f"fewer stages would be faster: about {faster:.1f} tok/s on only hosts {', '.join(map(str, hosts))}"
        )
    return lines


def _hosts(given: dict[str, Any]) -> tuple[list[Capabilities], list[float]]:
    count = len(given["memories"])

    def each(name: str, values: Sequence[Any], least: float | None = 1e-9) -> Sequence[Any]:
        if len(values) not in (1, count):
            raise SettingsError(f"{name} has {len(values)} values, and --memory-gib has {count}")
        _require(name, least is None or all(least <= value < math.inf for value in values))
        return list(values) * (count // len(values))

    kinds = each("--device", given["kinds"], None)
    if not set(kinds) <= TYPICAL.keys():
        raise SettingsError(f"--device takes {', '.join(TYPICAL)}")
    memories = each("--memory-gib", given["memories"])
    devices = each("--devices", given["devices"])
    bandwidths = each("--bandwidth-gbs", given.get("bandwidth_gbs") or [TYPICAL[kind].gbs for kind in kinds])
    offloaded = each("--cpu-experts", given["offloaded"], least=0)
    tflops = each("--tflops", given.get("tflops") or [TYPICAL[kind].tflops for kind in kinds])
    hosts = []
    for host, kind in enumerate(kinds):
        usable_share = GPU_SHARE if kind == "gpu" else 1
        capabilities = Capabilities(
            platform=kind,
            memory=int(memories[host] * 2**30 / devices[host] * usable_share),
            bandwidth=bandwidths[host] * 1e9,
            devices=devices[host],
            hosts=1,
            cpu_experts=offloaded[host],
            ram=2**60,
            ram_bandwidth=TYPICAL["cpu"].gbs * 1e9 / devices[host],
        )
        hosts.append(capabilities)
    return hosts, [1e12 * rate for rate in tflops]


def _require(name: str, holds: bool) -> None:
    if not holds:
        raise SettingsError(f"{name} is out of range")
