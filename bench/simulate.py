"""Replay recorded conversations through the real scheduler and controller, against modelled hosts and links."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from bench import hosts, results
from bench.matrix import DEFAULT_MODEL
from bench.puppet import Replay
from bench.synthetic import RELEASED
from bench.world import Hosts, World
from engine import flags
from engine.chat.messages import plain_messages
from engine.chat.template import ChatTemplate
from engine.corpus import read_answers
from engine.errors import SettingsError
from engine.scheduler.sequence import Request, Update
from engine.speculation.config import Speculation, Strategy
from engine.speculation.policy import resolve
from engine.text.tokenizer import Tokenizer
from engine.window import MAX_ROWS, LaneSettings, pages_for
from models.checkpoint.checkpoint import Checkpoint
from models.kernels.formats import FORMATS
from transport.emulator import Link


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]


class Outcome(NamedTuple):
    speed: float  # Tokens per second of each request, after its first.
    per_trip: float
    # Of all requests, from the first token of any to the last. Holding back a prompt raises `speed`, but not this.
    together: float


def main() -> None:
    parser = flags.Parser("bench.simulate", __doc__)
    add, numbers, counts = parser.add_argument_group("text").add_argument, flags.list_of(float), flags.list_of(int)
    add("--corpus", type=Path, metavar="FILE", help='conversations with their answers, as "messages" records')
    add("--turns", type=int, default=40, metavar="N", help="the most answers to replay, evenly spaced (default: 40)")
    add("--context", type=int, default=16384, metavar="TOKENS", help="keep this much of each prompt (default: 16384)")
    add("--tokenizer", metavar="MODEL", help=f"default: that of --like, or {DEFAULT_MODEL}")
    add("--cache-dir", metavar="DIR")
    add = parser.add_argument_group("hosts").add_argument
    add("--like", type=Path, metavar="FILE", help="a driver-result.json: its hosts and, with no --corpus, its replies")
    add(
        "--model",
        dest="shape",
        choices=list(RELEASED),
        default="minimax-m2.7",
        help="without --like (default: minimax-m2.7)",
    )
    add("--format", choices=list(FORMATS), default="Q4_K", help="default: Q4_K")
    add("--stages", type=counts, metavar="N,…", help="default: those of --like, or 2")
    add("--bandwidth-gbs", type=float, default=1800.0, metavar="GBS", help="that a stage reaches (default: 1800)")
    add("--tflops", type=float, default=280.0, metavar="N", help="that a stage reaches (default: 280)")
    add("--skill", type=float, default=0.65, help="how often a model's first guess is right (default: 0.65)")
    add = parser.add_argument_group("links and load").add_argument
    add("--rtt-ms", type=numbers, metavar="MS,…", help="default: those of --like, or 1,25,100,200")
    add("--jitter-ms", type=float, default=0.0, metavar="MS")
    add("--link-mbps", dest="mbps", type=float, metavar="MBPS")
    add("--concurrency", type=counts, default=(1,), metavar="N,…", help="default: 1")
    add = parser.add_argument_group("what to compare with plain decoding").add_argument
    add("--speculation", choices=get_args(Strategy)[2:], default="ngram", help="default: ngram")
    add("--fixed", type=counts, default=(), metavar="N,…", help="also these fixed windows, with 1 and 4 in flight")
    add("--three-trip", action="store_true", help="also a fixed window of 12 whose reject costs two more trips")
    with flags.command():
        for line in table(vars(parser.parse_args())):
            print(line, flush=True)


def table(given: dict[str, Any]) -> Iterator[str]:
    _check(given)
    like = _read_result(given["like"]) if "like" in given else None
    name = given.get("tokenizer") or (like["model"] if like else DEFAULT_MODEL)
    model = Checkpoint(name, Path(given.get("cache_dir", "~/.cache/farstage")).expanduser())
    workloads = {given["corpus"].name: _corpus_turns(model, given)} if "corpus" in given else _result_turns(model, like)
    drafter = like and any('model="draft"' in name for name in like["servers"][0]["metrics"])
    if (like and "mtp" in given["speculation"]) or (given["speculation"] == "draft" and not drafter):
        raise SettingsError("draft is simulated --like a run that had a --draft-model, and MTP on a released --model")
    own = like.get("stages", 2) if like else 2
    released = None if like else hosts.Released(given["shape"], given["format"])
    rtts = given.get("rtt_ms") or ([server["rtt_ms"] for server in like["servers"]] if like else (1, 25, 100, 200))
    grid = itertools.product(workloads, given.get("stages", [own]), rtts, given["concurrency"])
    for number, (workload, stages, rtt, crowd) in enumerate(grid):
        link, measured = Link(rtt, given["jitter_ms"], given.get("mbps") or (like or {}).get("link_mbps")), {}
        if released:
            place = released.hosts(stages, link, 1e9 * given["bandwidth_gbs"], 1e12 * given["tflops"])
        elif like:
            server = min(like["servers"], key=lambda server: abs(server["rtt_ms"] - rtt))
            place = hosts.measured(server["metrics"], stages, link, model.config.hidden_size, server["rtt_ms"], own)
            alike = (crowd, stages, link) == (
                like["concurrency"],
                own,
                Link(rtt, 0, like.get("link_mbps")),
            ) and "corpus" not in given
            wanted = {"workload": workload, "rtt_ms": rtt, "model": like["model"], "concurrency": crowd, "window": None}
            rows = [row for row in like["rows"] if alike and row.items() >= wanted.items()]
            rows = [row for row in rows if row["split"] == server["summary"].partition(" ")[0]]
            measured = {row["strategy"]: f"{row['tokens_per_second']:.1f}" for row in rows}
        cells = {"workload": workload, "stages": str(stages), "RTT, ms": f"{rtt:g}", "requests": str(crowd)}
        cells |= _compare(given, dataclasses.replace(place, skill=given["skill"]), workloads[workload], crowd)
        if like:
            cells["measured"] = ", ".join(measured[name] for name in ("off", given["speculation"]) if name in measured)
        if not number:
            yield f"Simulated tok/s of each request.\n\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|"
        yield f"| {' | '.join(cells.values())} |"


def _compare(given: dict[str, Any], place: Hosts, turns: Sequence[Turn], crowd: int) -> dict[str, str]:
    def run(strategy: Strategy, three_trip: bool = False, **knobs: Any) -> Outcome:
        return replay(place, turns, Speculation(strategy=strategy, **knobs), crowd, "corpus" in given, three_trip)

    strategy = given["speculation"]
    plain, ours = run("off"), run(strategy)
    cells = {
        "plain": f"{plain.speed:.1f}",
        strategy: f"{ours.speed:.1f}",
        "over plain": f"{ours.together / plain.together:.2f}",
    }
    cells["tokens per trip"] = f"{ours.per_trip:.2f}"
    shapes = itertools.product(given["fixed"], [None] if strategy == "mtp" else [1, 4])
    if fixed := [(run(strategy, fixed_window=True, window=w, max_in_flight=n).together, w, n or 1) for w, n in shapes]:
        cells |= {
            "best fixed": "{1} x {2}".format(*max(fixed)),
            "over that": f"{ours.together / max(fixed)[0]:.2f}",
        }
    if given.get("three_trip"):
        old = run("ngram", True, fixed_window=True, window=12, max_in_flight=1, ngram_min_match=3)
        cells["three-trip"] = f"{old.speed:.1f}"
    return cells


def replay(
    place: Hosts,
    turns: Sequence[Turn],
    speculation: Speculation,
    crowd: int,
    one_tenant: bool,
    three_trip: bool = False,
) -> Outcome:
    """`crowd` requests start together, as `bench.run` starts them; and the next when all have ended."""
    turns = [turns[n % len(turns)] for n in range(-(-len(turns) // crowd) * crowd)]
    pages = crowd * (pages_for(max(len(prompt) + len(reply) for prompt, reply in turns)) + 4 * MAX_ROWS)
    world = World(place, Replay([[*prompt, *reply] for prompt, reply in turns]), crowd, pages)
    policy, firsts, spans, trips = (
        resolve(Speculation(draft_model="modelled"), True, speculation),
        dict[Request, float](),
        [],
        [],
    )
    drafted: dict[Request, int] = {}
    ends: list[float] = []

    def note(update: Update) -> None:
        accepted = sum(token.source is not None for token in update.tokens)
        if three_trip and not update.finish and accepted < update.drafted - drafted.get(update.request, 0):
            costs = world.scheduler.costs  # One trip restores the stages, and one runs the accepted rows again.
            world.wait(costs.link + costs.latency(1 + accepted, (1 + accepted) * len(update.request.prompt)))
        drafted[update.request] = update.drafted
        if update.tokens:
            firsts.setdefault(update.request, world.now)
        if update.finish:
            spans.append(world.now - firsts[update.request])
            trips.append(update.trips)
            ends.append(world.now)

    world.on_update, elapsed = note, 0.0
    for start in range(0, len(turns), crowd):
        for key, (prompt, reply) in enumerate(turns[start : start + crowd], start):
            tenant = key % crowd if one_tenant else key
            world.scheduler.submit(
                Request(prompt, len(reply), frozenset(), LaneSettings(key=key), policy, tenant=tenant)
            )
        while world.step():
            pass
        elapsed += ends[-1] - min(firsts.values())
        firsts.clear()
    tokens = sum(len(reply) - 1 for _, reply in turns)
    return Outcome(tokens / sum(spans), tokens / sum(trips), tokens / elapsed)


def _check(given: dict[str, Any]) -> None:
    if "corpus" not in given and "like" not in given:
        raise SettingsError("give a --corpus of recorded conversations, or --like with a result of bench.run")
    positive = [*given.get("stages", ()), *given["concurrency"], *given["fixed"], given.get("mbps", 1)]
    positive += [given[name] for name in ("turns", "context", "bandwidth_gbs", "tflops", "skill")]
    if not all(0 < value < math.inf for value in positive) or not all(
        0 <= value < math.inf for value in (given["jitter_ms"], *given.get("rtt_ms", ()))
    ):
        raise SettingsError("times must be zero or more, and every other number above zero")
    if given.get("three_trip") and max(given["concurrency"]) > 1:
        raise SettingsError("--three-trip models one request at a time")
    if given["skill"] >= 1 or max(given["fixed"], default=1) >= MAX_ROWS:
        raise SettingsError(f"--skill must be below 1, and --fixed below {MAX_ROWS}")


def _read_result(path: Path) -> dict[str, Any]:
    if (result := results.read(path))["servers"] and result.get("replies") and result.get("model"):
        first = [server for server in result["servers"] if server.get("model", result["model"]) == result["model"]]
        return result | {"servers": [server for server in first if server.get("stages") == first[0].get("stages")]}
    raise SettingsError(f"{path} is not a result of bench.run with a --model and recorded replies")


def _result_turns(model: Checkpoint, result: Any) -> dict[str, list[Turn]]:
    tokenizer, template = Tokenizer(model), ChatTemplate(model)

    def turn(messages: Any, reply: str) -> Turn:
        return Turn(tokenizer.encode(template.render(messages, {}), False), [*tokenizer.encode(reply, False), 0])

    return {name: [turn(**entry) for entry in entries if entry["reply"]] for name, entries in result["replies"].items()}


def _corpus_turns(model: Checkpoint, given: dict[str, Any]) -> list[Turn]:
    """Messages become plain text, with a call's string arguments raw, as GLM and MiniMax write them."""
    tokenizer, answers = Tokenizer(model), read_answers(given["corpus"])
    encode: Callable[[str], list[int]] = functools.cache(lambda text: tokenizer.encode(text, False))

    def text_of(message: dict[str, Any]) -> str:
        parts = [str(message.get("reasoning_content", "")), message["content"]]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].get("name"), call["function"]["arguments"]
            pairs = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
            values = (
                f"<{key}>{value if isinstance(value, str) else json.dumps(value)}</{key}>\n" for key, value in pairs
            )
            parts.append(f"\n<call>{name}\n{''.join(values)}</call>")
        return "".join(parts) + "\n"

    turns, count = [], min(given["turns"], len(answers))
    for *before, answer in (plain_messages(answers[n * len(answers) // count]) for n in range(count)):
        prompt = [token for message in before for token in encode(f"{message['role']}:\n") + encode(text_of(message))]
        turns.append(Turn([*prompt, *encode("assistant:\n")][-given["context"] :], [*encode(text_of(answer)), 0]))
    return turns


if __name__ == "__main__":
    main()
