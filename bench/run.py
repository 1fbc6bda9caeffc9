"""Measure generated tokens per second over HTTP, by workload, round trip and strategy."""

import contextlib
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, get_args

from rich.console import Console
from rich.progress import track

from bench import report
from bench.client import Client
from bench.report import Row
from bench.server import Server
from bench.workloads import WORKLOADS
from engine import flags
from engine.corpus import Conversation, read_corpus
from engine.errors import SettingsError
from engine.settings import flag
from engine.speculation.config import Strategy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER_FLAGS = (
    "dtype",
    "mtp_head",
    "draft_model",
    "cache_dir",
    "threads",
    "quantize",
    "wire_dtype",
    "kv_dtype",
    "link_mbps",
)


class Target(NamedTuple):
    client: Client
    rtt_ms: float | None
    strategy: str
    fields: dict[str, Any]


def main() -> None:
    parser = flags.Parser("bench.run", __doc__)
    add = parser.add_argument
    add("--model", help=f"start this model's stages (default, unless --url is given: {DEFAULT_MODEL})")
    add("--url", action="append", default=[], metavar="[NAME=]URL", help="measure a running OpenAI server; repeatable")
    add("--rtt-ms", type=flags.list_of(float), metavar="MS,…", help="emulated round trips (default: 0,25,100)")
    add("--speculation", type=flags.list_of(str), metavar="STRATEGY,…", help="default: off,ngram")
    add("--stages", type=flags.positive, metavar="N", help="default: 2")
    add("--workloads", type=flags.list_of(str), metavar="NAME,…", help=f"default: {','.join(WORKLOADS)}")
    add("--corpus", type=Path, metavar="FILE", help="your own prompts: JSON Lines, JSON or text")
    add(
        "--prompts",
        type=flags.positive,
        default=8,
        metavar="N",
        help="the most of a workload, evenly spaced (default: 8)",
    )
    add("--repeats", type=flags.positive, default=3, metavar="N", help="default: 3")
    add("--concurrency", type=flags.positive, default=1, metavar="N", help="requests that start together (default: 1)")
    add("--max-tokens", type=flags.positive, default=128, metavar="N", help="default: 128")
    add("--temperature", type=float, default=0.0, help="default: 0")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="default: bench-results")
    for name in SERVER_FLAGS:
        add(flag(name), help="as for engine.serve")
    with flags.command():
        _benchmark(vars(parser.parse_args()))


def _benchmark(given: dict[str, Any]) -> None:
    workloads, strategies = _workloads(given), given.get("speculation", ("off", "ngram"))
    if unknown := set(strategies) - set(get_args(Strategy)):
        raise SettingsError(f"--speculation: there is no strategy {min(unknown)!r}")
    if not 0 <= given["temperature"] < math.inf:
        raise SettingsError("--temperature must be zero or more")
    starts_servers = "model" in given or not given["url"]
    if not starts_servers and (foreign := [name for name in ("rtt_ms", "stages", *SERVER_FLAGS) if name in given]):
        raise SettingsError(f"{flag(foreign[0])} applies to the stages of a --model, not to a --url")
    given["out"].mkdir(parents=True, exist_ok=True)
    sampling = {
        "max_tokens": given["max_tokens"],
        "temperature": given["temperature"],
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
    }
    others = []
    for entry in given["url"]:
        name, _, url = entry.partition("=") if "=" in entry.partition("://")[0] else ("", "", entry)
        if "speculation" in given and not starts_servers:
            others += [
                Target(Client(url), None, f"{name} {s}".strip(), sampling | {"speculation": s}) for s in strategies
            ]
        else:
            others.append(Target(Client(url), None, name or url, sampling))

    rtts = given.get("rtt_ms", (0.0, 25.0, 100.0) if given.get("stages") != 1 else (0.0,)) if starts_servers else ()
    if not all(0 <= rtt < math.inf for rtt in rtts) or (any(rtts) and given.get("stages") == 1):
        raise SettingsError("--rtt-ms: a round trip is zero or more, and above zero it needs two --stages or more")
    rows, servers = [] if starts_servers else _measure(others, workloads, given["repeats"], given["concurrency"]), []
    try:
        for rtt in rtts:
            with Server(_server_arguments(given, rtt)) as server, contextlib.closing(Client(server.url)) as client:
                ours = [Target(client, rtt, strategy, sampling | {"speculation": strategy}) for strategy in strategies]
                rows += _measure(ours + others, workloads, given["repeats"], given["concurrency"])
                others = []  # Each has a link of its own, so it is measured once, beside the first of ours.
                own = {"start_seconds": server.start_seconds, "resident_bytes": server.resident_bytes()}
                servers.append({"rtt_ms": rtt, "summary": server.summary, **own, "metrics": client.counters()})
    finally:
        if rows:  # What was measured before a failure is kept.
            summaries = report.summarise(sorted(rows, key=lambda row: list(workloads).index(row.workload)))
            Console(width=None if sys.stdout.isatty() else 160).print(report.table(summaries))
            facts: dict[str, Any] = {
                "arguments": sys.argv[1:],
                "model": given.get("model", DEFAULT_MODEL) if starts_servers else None,
            }
            facts |= {
                "stages": given.get("stages", 2),
                "link_mbps": float(given["link_mbps"]) if "link_mbps" in given else None,
                "concurrency": given["concurrency"],
                "servers": servers,
                "rows": summaries,
                "replies": report.replies(rows),
            }
            report.write(given["out"] / "driver-result.json", facts)


def _measure(
    targets: Sequence[Target], workloads: Mapping[str, list[Conversation]], repeats: int, crowd: int
) -> list[Row]:
    """Every target answers a prompt before any gets the next, and they take turns at going first."""
    rows = {(name, n): Row(name, t.rtt_ms, t.strategy) for name in workloads for n, t in enumerate(targets)}
    for row in rows.values():
        row.repeats = [[] for _ in range(repeats)]
    for target in targets:
        target.client.measure([{"role": "user", "content": "Hello"}], target.fields | {"max_tokens": 8})
    batches = {
        name: list(zip(*[itertools.islice(itertools.cycle(all), -(-len(all) // crowd) * crowd)] * crowd, strict=True))
        for name, all in workloads.items()
    }
    rounds = [(repeat, name, batch) for repeat in range(repeats) for name in workloads for batch in batches[name]]
    shown = {
        "console": Console(stderr=True),
        "transient": True,
        "auto_refresh": False,
        "disable": not sys.stderr.isatty(),
    }
    for turn, (repeat, name, batch) in enumerate(track(rounds, "measuring", **shown)):  # type: ignore[arg-type]
        for n in ((turn + offset) % len(targets) for offset in range(len(targets))):
            fields = [targets[n].fields | {"seed": turn * crowd + place} for place in range(crowd)]
            with ThreadPoolExecutor(crowd) as threads:
                rows[name, n].repeats[repeat] += threads.map(targets[n].client.measure, batch, fields)
    return list(rows.values())


def _workloads(given: dict[str, Any]) -> dict[str, list[Conversation]]:
    names = given.get("workloads", () if "corpus" in given else tuple(WORKLOADS))
    if unknown := set(names) - set(WORKLOADS):
        raise SettingsError(f"--workloads: {min(unknown)!r} is not one of {', '.join(WORKLOADS)}")
    workloads = {name: WORKLOADS[name] for name in names}
    if "corpus" in given:
        workloads[given["corpus"].name] = read_corpus(given["corpus"])
    counts = {name: min(given["prompts"], len(prompts)) for name, prompts in workloads.items()}
    return {name: [all[n * len(all) // counts[name]] for n in range(counts[name])] for name, all in workloads.items()}


def _server_arguments(given: dict[str, Any], rtt: float) -> list[str]:
    arguments = ["--model", given.get("model", DEFAULT_MODEL), "--local-stages", str(given.get("stages", 2))]
    arguments += ["--link-rtt-ms", str(rtt)] if rtt else []
    return arguments + [f"{flag(name)}={given[name]}" for name in SERVER_FLAGS if name in given]


if __name__ == "__main__":
    main()
