"""Replay a recorded conversation from end to end, live or simulated, and divide its time by cause.

Each link is compared with the same hosts and no link at all. The time between turns is left out.
"""

import dataclasses
import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.fixtures.released import RELEASED
from bench.serving.deployment import deployed
from bench.serving.links import parse_link
from bench.serving.matrix import SMALL_MODEL, Setup
from bench.simulator import hosts
from bench.simulator.replay import Turn, corpus_turns
from bench.simulator.scripts import Replay
from bench.simulator.simulator import Hosts, Simulator
from engine.cli import flags
from engine.config.policy import resolve
from engine.config.settings import HostSettings, flag
from engine.config.speculation import Speculation
from engine.errors import SettingsError
from engine.scheduler.request import Request, Update
from engine.window import CPU_WINDOW_ROWS, PREFILL_BUCKETS, LaneSettings, pages_for
from models.checkpoint.checkpoint import Checkpoint
from models.quant.formats import FORMATS
from transport.emulator import Link

WIRES = {"The defaults": "bfloat16", "`--wire-dtype compact`": "compact"}  # The type that each has on the link.
LIVE_SHARE = 8  # A live turn adds at most this fraction of the context, so that a small model gets several.
PHASES = "prompt", "predicted"  # With `CAUSES`, they name the fields of `timings` in the order of `Spent`.
CAUSES = "link", "compute"
SIMULATED_ONLY = "shape", "format", "bandwidth_gbs", "tflops", "head"


class Spent(NamedTuple):
    """In seconds."""

    whole: float
    prompts_on_link: float
    prompts_computing: float
    round_trips: float  # With the bytes of the guesses.
    decoding: float


def main() -> None:
    parser = flags.Parser("bench.conversation", __doc__)
    add = parser.add_argument
    add("--corpus", type=flags.path, required=True, metavar="FILE", help='one record of "messages"')
    add("--turns", type=flags.positive, metavar="N", help="only the first so many")
    add("--stages", type=flags.positive, default=2, metavar="N", help="default: 2")
    add("--rtt-ms", type=float, default=25.0, metavar="MS", help="default: 25")
    add("--link-mbps", type=float, default=20.0, metavar="MBPS", help="default: 20")
    add("--cache-dir", metavar="DIR")
    add = parser.add_argument_group("live: a real model writes replies of the recorded lengths").add_argument
    add("--model", help="start its stages, and then simulate the same turns on what they were measured to cost")
    add("--tcp", action="store_true", help="over the kernel's TCP, in private network namespaces; needs root")
    add("--link-row-width", type=flags.positive, metavar="N", help="pad rows to N values, as a wider model's")
    add = parser.add_argument_group("simulated: the recorded replies, on modelled hosts").add_argument
    add("--shape", choices=list(RELEASED), help="default: glm-4.7")
    add("--format", choices=list(FORMATS), metavar="TYPE", help="of the weights (default: Q4_K)")
    add("--bandwidth-gbs", type=float, metavar="GBS", help="that a stage reaches (default: 1800)")
    add("--tflops", type=float, metavar="N", help="that a stage reaches (default: 280)")
    add("--head", choices=["none", *hosts.STAND_INS], help="a stand-in that drafts beside n-grams (default: mtp)")
    given = vars(parser.parse_args())
    with flags.command():
        _check(given)
        cache_dir = flags.read(HostSettings, given).cache_dir.expanduser()
        model = Checkpoint(given.get("model", SMALL_MODEL), cache_dir)
        turns = corpus_turns(model, {"corpus": given["corpus"], "turns": 2**30, "context": 2**30})[: given.get("turns")]
        rows = _live(model, turns, given, cache_dir) if "model" in given else _simulated(turns, given, cache_dir)
        for line in _table(rows):
            print(line, flush=True)


def _check(given: dict[str, Any]) -> None:
    foreign = SIMULATED_ONLY if "model" in given else ("tcp", "link_row_width")
    if misplaced := next((name for name in foreign if name in given), None):
        raise SettingsError(f"{flag(misplaced)} is for a {'simulated' if 'model' in given else 'live'} conversation")
    numbers = [given.get(name, 1) for name in ("link_mbps", "bandwidth_gbs", "tflops")]
    if given["stages"] < 2 or not 0 <= given["rtt_ms"] < 1e6 or not all(0 < number < 1e9 for number in numbers):
        raise SettingsError("give two stages or more, a round trip of zero or more, and rates above zero")


def _table(rows: Iterator[tuple[str, Spent]]) -> Iterator[str]:
    """The first row has no link."""
    first = next(rows)
    yield "| | Seconds | Over no link | Prompts on the link | Prompts computing | Round trips | Decoding |"
    yield "|---" * 7 + "|"
    for name, spent in itertools.chain([first], rows):
        whole, *causes = (f"{seconds:,.0f}" if first[1].whole > 100 else f"{seconds:.1f}" for seconds in spent)
        yield f"| {name} | {whole} | {spent.whole / first[1].whole:.2f} | {' | '.join(causes)} |"


def _describe(turns: Sequence[Turn]) -> str:
    written = sum(len(turn.reply) for turn in turns)
    return f"{len(turns)} turns, {written:,} tokens written, to a context of {len(turns[-1].prompt):,}"


def _simulated(turns: Sequence[Turn], given: dict[str, Any], cache_dir: Path) -> Iterator[tuple[str, Spent]]:
    print(f"Simulated: {_describe(turns)}\n")
    released = hosts.Released(given.get("shape", "glm-4.7"), given.get("format", "Q4_K"))
    head = given.get("head", "mtp")
    link = Link(given["rtt_ms"], mbps=given["link_mbps"])
    rates = 1e9 * given.get("bandwidth_gbs", 1800), 1e12 * given.get("tflops", 280)
    for name, own_link, dtype in ("No link", Link(), "bfloat16"), *((name, link, WIRES[name]) for name in WIRES):
        place = released.hosts(given["stages"], own_link, *rates, head="mtp" if head == "none" else head)
        row_bytes = hosts.row_bytes(released.hidden, own_link, dtype, running_sum=head not in ("none", "mtp"))
        place = dataclasses.replace(place, row_bytes=row_bytes)
        speculation = Speculation(strategy="ngram" if head == "none" else "mtp-ngram")
        yield name, simulate(place, turns, speculation, PREFILL_BUCKETS[-1], cache_dir)


def simulate(place: Hosts, turns: Sequence[Turn], speculation: Speculation, rows: int, cache_dir: Path) -> Spent:
    """The turns share their prefixes, so one text stands for whichever is being replayed."""
    text: list[int] = []
    pages = 2 * pages_for(max(len(prompt) + len(reply) for prompt, reply in turns)) + 4 * CPU_WINDOW_ROWS
    simulator = Simulator(place, Replay([text]), 1, pages, rows, cache_dir)
    policy = resolve(Speculation(), True, speculation)
    finished: list[Update] = []
    simulator.on_update = lambda update: finished.append(update) if update.finish else None
    totals = []
    for prompt, reply in turns:
        text[:] = [*prompt, *reply]
        began = simulator.now
        simulator.scheduler.submit(Request(prompt, len(reply), frozenset(), LaneSettings(), policy))
        while not finished:
            simulator.step()
        spent = finished.pop().spent
        assert spent
        seconds = simulator.now - began
        totals.append(Spent(seconds, spent.prompt_link, spent.prompt_compute, spent.reply_link, spent.reply_compute))
        while simulator.step():  # Guesses past the reply's end, which drain while the agent's tool runs.
            pass
    return _sum(totals)


def _live(
    model: Checkpoint, recorded: Sequence[Turn], given: dict[str, Any], cache_dir: Path
) -> Iterator[tuple[str, Spent]]:
    stages = given["stages"]
    link = Link(given["rtt_ms"], mbps=given["link_mbps"])
    spec = parse_link(f"{'tcp' if 'tcp' in given else 'delay'},mbps={link.mbps}")
    common: dict[str, Any] = {name: given[name] for name in ("cache_dir", "link_row_width") if name in given}
    common["concurrency"] = (1,)
    context = model.config.max_position_embeddings
    turns, spent, _ = _converse(Setup(model.name, stages, (), 0.0), common, recorded, context)
    print(f"Live: {_describe(turns)}\n")
    yield "No link", spent
    for name, dtype in WIRES.items():
        wire = {"wire_dtype": dtype} if dtype == "compact" else {}
        setup = Setup(model.name, stages, (), link.rtt_ms, spec)
        turns, spent, metrics = _converse(setup, common | wire, recorded, context)
        yield name, spent
        width = given.get("link_row_width", model.config.hidden_size)
        place = hosts.measured(metrics, stages, link, width, link.rtt_ms, hops=stages)
        place = dataclasses.replace(place, row_bytes=hosts.row_bytes(width, link, dtype))
        yield "The same, simulated", simulate(place, turns, Speculation(strategy="ngram"), CPU_WINDOW_ROWS, cache_dir)


def _converse(
    setup: Setup, given: dict[str, Any], recorded: Sequence[Turn], context: int
) -> tuple[list[Turn], Spent, dict[str, float]]:
    """The model's own replies take the recorded ones' places. Also returns the server's metrics."""
    most = context // LIVE_SHARE
    turns: list[Turn] = []
    totals = []
    history: list[int] = []
    known = 0  # Of the recorded text.
    salt = uuid.uuid4().hex
    with deployed(setup, given) as deployment:
        for prompt, reply in recorded:
            history += prompt[known:][-most:]
            known = len(prompt) + len(reply) - 1
            count = min(len(reply), most)
            if len(history) + count > context:
                break
            fields = {"max_tokens": count, "temperature": 0.7, "seed": 0, "cache_salt": salt, "return_token_ids": True}
            began = time.perf_counter()
            answer = deployment.client.complete(history, fields)
            causes = (answer["timings"][f"{phase}_{cause}_ms"] / 1000 for phase in PHASES for cause in CAUSES)
            totals.append(Spent(time.perf_counter() - began, *causes))
            turns.append(Turn(history.copy(), answer["choices"][0]["token_ids"]))
            history += turns[-1].reply
        return turns, _sum(totals), deployment.client.counters()


def _sum(totals: Sequence[Spent]) -> Spent:
    return Spent(*map(sum, zip(*totals, strict=True)))
