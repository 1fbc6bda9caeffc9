"""Work out a model's split, memory and speed on given hosts, from its config alone. Nothing is downloaded or run."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from engine.cli import flags, plan_hosts
from engine.cli.plan_hosts import Hosts
from engine.config.settings import Settings
from engine.errors import SettingsError
from engine.window import MAX_LANES
from models.limits import PAGE_SIZE

if TYPE_CHECKING:
    from engine.planner.partition import Plan, Planner
    from models.checkpoint.heads import Head

WORTH_SAYING = 1.05  # The least gain for which another way is suggested.


def main() -> None:
    with flags.command():
        print("\n".join(report(vars(parser().parse_args()))))


def parser() -> flags.Parser:
    parser = flags.Parser("engine.plan", __doc__)
    flags.add_model_flags(parser)
    plan_hosts.add_flags(parser)
    add = parser.add_argument_group("a typical request").add_argument
    add("--context", dest="typical_context", type=flags.positive, metavar="TOKENS", help="its prompt (default: 8192)")
    add("--reply", dest="typical_reply", type=flags.positive, metavar="TOKENS", help="default: 512")
    add("--concurrency", dest="typical_concurrency", type=flags.positive, metavar="N", help="at once (default: 1)")
    add("--split", type=flags.list_of(int), metavar="N,…", help="layers per stage (default: the fastest that fits)")
    flags.add_number_flags(parser)
    flags.add_fields(parser, "speculation", "draft_head", "draft_boundaries")
    return parser


def report(given: dict[str, Any]) -> list[str]:
    hosts = Hosts(given)
    if given.get("typical_concurrency", 1) > MAX_LANES:
        raise SettingsError(f"--concurrency is at most {MAX_LANES}")
    # These are lists here, and one host's own in `Settings`.
    shared = {name: value for name, value in given.items() if name not in (*plan_hosts.OF_HOSTS, "link_mbps")}
    settings = flags.read_settings(shared | {"local_stages": hosts.count})
    planner, head = _open(settings)
    plan = planner.plan(hosts.capabilities, links=hosts.links(range(hosts.count)))
    lines = [*plan.lines(), *_memory(plan, head, settings.max_batch), *_speeds(plan, head)]
    if not settings.split:
        lines += _fewer_stages(plan, planner, hosts)
    if hosts.count == 1:
        if "rtt_ms" in given or "link_mbps" in given:
            lines.append("there is one host, and so no link; for several, give --device or --memory-gib a value each")
        return [*lines, "", *hosts.commands(settings)]
    lines += ["", "# Once, and copy the file to every host:", "farstage keygen cluster.key"]
    for host, command in enumerate(hosts.commands(settings)):
        lines += [f"# On HOST{host}:", command]
    return lines


def _open(settings: Settings) -> tuple["Planner", "Head | None"]:
    from engine.planner.boundaries import boundaries_for
    from engine.planner.partition import Planner, check_split
    from models.checkpoint.checkpoint import Checkpoint
    from models.checkpoint.heads import NativeHead, bundled_head, find_head

    model = Checkpoint(settings.model, settings.cache_dir.expanduser(), settings.revision)
    check_split(model.config, settings)
    native = NativeHead(model)
    head: Head | None
    if location := settings.speculation.draft_head:
        head = find_head(model, location, settings.cache_dir.expanduser())
    else:
        head = bundled_head(model) or (native if native.is_expected() else None)
    return Planner(model, settings, head, boundaries=boundaries_for(head, settings.speculation, model.config)), head


def _memory(plan: "Plan", head: "Head | None", max_batch: int) -> Iterator[str]:
    from engine.planner.load import gib

    own = plan.assignments[-1]
    prompt, reply, requests = plan.estimate.workload
    context = min(prompt, own.max_context)
    capacity = own.pages * PAGE_SIZE
    yield f"split: {','.join(map(str, plan.split))}"
    if head:
        yield f"draft head: {head.kind}, {gib(own.devices * plan.loads[-1].head.held)} of the last stage's weights"
    yield (
        f"KV: {capacity:,} tokens, which is {capacity // context} requests of {context:,}; "
        f"longest context {own.max_context:,}"
    )
    if prompt + reply > own.max_context:
        yield (
            f"the typical prompt of {prompt:,} tokens and its reply of {reply:,} do not fit in that context; "
            "the times below are for a prompt that does"
        )
    if requests * context > capacity:
        yield f"the pool cannot hold {requests} such requests, so some would wait"
    if requests > own.lanes:
        limit = "the states have room for" if own.lanes < max_batch else "--max-batch is"
        yield f"{limit} {own.lanes}, so some of {requests} requests would wait"


def _speeds(plan: "Plan", head: "Head | None") -> Iterator[str]:
    from engine.planner.outlook import NGRAMS, speculative_speed

    workload = plan.estimate.workload
    context = plan.assignments[0].max_context
    reply = min(workload.reply, context // 2) if workload.prompt + workload.reply > context else workload.reply
    workload = workload._replace(prompt=min(workload.prompt, context - reply), reply=reply)
    plan = dataclasses.replace(plan, estimate=dataclasses.replace(plan.estimate, workload=workload))
    speed = plan.speed
    yield f"first token: about {speed.first_token:.2f} s after a prompt of {workload.prompt:,} tokens"
    yield (
        f"decoding: about {1 / speed.each_token:.1f} tok/s for each of {workload.concurrency} at once, "
        "before speculation"
    )
    speeds = [f"{speculative_speed(plan, ngrams, head):.1f} tok/s {text}" for text, ngrams in NGRAMS.items()]
    yield f"with {'mtp-ngram' if head else 'ngram'}: about {', and '.join(speeds)}"
    yield f"a typical request: about {speed.request:.1f} s for a reply of {workload.reply:,} tokens, before speculation"
    if len(plan.loads) > 1:
        yield plan.link_cost()
    yield from plan.link_advice()
    if any(load.capabilities.platform != "cpu" for load in plan.loads):
        yield "these times are estimates, from single layers that were timed on an H100"


def _fewer_stages(whole: "Plan", planner: "Planner", hosts: Hosts) -> Iterator[str]:
    """The largest hosts and the fastest are the sets worth trying."""
    capabilities = hosts.capabilities
    orders = [
        sorted(range(hosts.count), key=lambda host: -getattr(capabilities[host], by) * capabilities[host].devices)
        for by in ("memory", "bandwidth", "matrix_rate")
    ]
    subsets = {tuple(sorted(order[:count])) for order, count in itertools.product(orders, range(1, hosts.count))}
    prompt, _, requests = whole.estimate.workload
    needed = min(requests * prompt, whole.assignments[0].pages * PAGE_SIZE)
    others: list[tuple[float, Sequence[int]]] = []
    for subset in subsets:
        with contextlib.suppress(SettingsError):
            plan = planner.plan([capabilities[host] for host in subset], links=hosts.links(subset))
            if plan.assignments[0].pages * PAGE_SIZE >= needed:
                others.append((plan.seconds, subset))
    if others and whole.seconds > WORTH_SAYING * min(others)[0]:
        seconds, fewer = min(others)
        yield f"fewer stages would be faster: about {seconds:.1f} s on only hosts {', '.join(map(str, fewer))}"
