"""Measure generated tokens per second over HTTP, by model, split, round trip, strategy, window and concurrency."""

import contextlib
import itertools
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bench.serving import matrix, report, results
from bench.serving.client import Client
from bench.serving.deployment import check_network, deployed
from bench.serving.endpoints import endpoints
from bench.serving.results import Place, ResultRow
from bench.serving.workloads import long_prompt
from engine.chat.prompts.corpus import Conversation
from engine.cli import flags
from engine.cli.client import Json
from engine.errors import SettingsError
from engine.progress import Bars

log = logging.getLogger(__name__)


class Target(NamedTuple):
    client: Client
    place: Place  # Less its workload and concurrency.
    fields: dict[str, Any]


def main() -> None:
    parser = flags.Parser("bench.run", __doc__)
    matrix.add_flags(parser)
    parser.add_argument("--compare", nargs=2, type=flags.path, metavar="FILE", help="instead, compare two results")
    given = vars(parser.parse_args())
    with flags.command():
        if "compare" not in given:
            return _benchmark(given)
        if len(sys.argv) > 4:
            raise SettingsError("--compare measures nothing, and takes no other flag")
        report.show(report.comparison(*map(results.read, given["compare"])))


def _benchmark(given: dict[str, Any]) -> None:
    workloads = matrix.workloads(given)
    setups = matrix.setups(given)
    sampling = matrix.sampling(given)
    speculations = matrix.speculations(given)
    matrix.check_turns(given)
    check_network(setups)
    others = _other_servers(given, sampling, bool(setups))
    given["out"].mkdir(parents=True, exist_ok=True)
    rows = list[ResultRow]()
    servers = list[Json]()
    long_prompts = list[Json]()
    try:
        if not setups:
            rows += _measure(others, workloads, given, "the running servers")
            long_prompts += _time_long_prompt(others, given)
        for number, setup in enumerate(setups, 1):
            link = setup.link.text if setup.link else None
            what = f"{setup.model} in {setup.stages} stages at {setup.rtt_ms:g} ms"
            log.info("server %d of %d: %s", number, len(setups), f"{what} over {link}" if link else what)
            with deployed(setup, given) as deployment:
                server = deployment.server
                place = Place(
                    model=setup.model,
                    split=server.summary.partition(" ")[0],
                    rtt_ms=setup.rtt_ms,
                    link=link,
                    row_width=int(given["link_row_width"]) if "link_row_width" in given and setup.stages > 1 else None,
                )
                targets = [
                    Target(deployment.client, place._replace(strategy=strategy, window=window), sampling | fields)
                    for (strategy, window), fields in speculations.items()
                ]
                if number == 1:  # Each other server has a link of its own, so it is measured once.
                    targets += others
                rows += _measure(targets, workloads, given, f"server {number}")
                own = {
                    "split": place.split,
                    "link": link,
                    "summary": server.summary,
                    "start_seconds": server.start_seconds,
                    "metrics": deployment.client.counters(),
                    "resident_bytes": deployment.resident_bytes(),
                }
                servers.append(setup._asdict() | own)
                long_prompts += _time_long_prompt(targets, given)
    finally:
        if rows:  # What was measured before a failure is kept.
            rows.sort(key=lambda row: list(workloads).index(row.place.workload))
            report.publish(given["out"], results.assemble(rows, servers, long_prompts, given))


def _other_servers(given: dict[str, Any], sampling: dict[str, Any], beside_ours: bool) -> list[Target]:
    """Alone, they are taken for ours if the flags name strategies."""
    targets = []
    for endpoint in endpoints(given):
        client = endpoint.connect()
        place = Place(model=client.model, server=endpoint.label)
        is_farstage = "round_trips" in client.warm_up(sampling).timings
        if beside_ours or not ("speculation" in given or given["windows"]):
            targets.append(Target(client, place._replace(strategy=endpoint.label), sampling))
            continue
        if not is_farstage:
            raise SettingsError(f"{endpoint.label} is not Farstage, and would ignore --speculation and --windows")
        for (strategy, window), fields in matrix.speculations(given).items():
            prefix = place.server if endpoint.name or len(given["url"]) > 1 else ""
            own = place._replace(strategy=f"{prefix} {strategy}".strip(), window=window)
            targets.append(Target(client, own, sampling | fields))
    return targets


def _time_long_prompt(targets: Sequence[Target], given: dict[str, Any]) -> list[Json]:
    """Once for each server, with the last of its strategies."""
    if "long_prompt" not in given:
        return []
    timed = []
    for target in {target.client: target for target in targets}.values():
        time.sleep(given["pause"])
        measurement = target.client.measure(long_prompt(given["long_prompt"]), target.fields | {"max_tokens": 1})
        place = target.place._replace(workload="long prompt")._asdict()
        timed.append(
            place | {"prompt_tokens": measurement.prompt_tokens, "first_token_seconds": measurement.first_token_seconds}
        )
    return timed


def _measure(
    targets: Sequence[Target], workloads: Mapping[str, list[Conversation]], given: dict[str, Any], who: str
) -> list[ResultRow]:
    """Every target answers a prompt before any gets the next, and they take turns at going first."""
    loads = list(itertools.product(workloads, dict.fromkeys(given["concurrency"])))
    repeats = range(given["repeats"])
    rows = {
        (name, crowd, n): ResultRow(target.place._replace(workload=name, concurrency=crowd), [[] for _ in repeats])
        for name, crowd in loads
        for n, target in enumerate(targets)
    }
    for target in targets:
        target.client.warm_up(target.fields)
    rounds = [(r, name, batch) for r in repeats for name, crowd in loads for batch in _batches(workloads[name], crowd)]
    with contextlib.closing(Bars()) as bars:
        for turn, (repeat, name, batch) in enumerate(rounds):
            bars.of(who)("measuring", turn, len(rounds))
            for n in ((turn + offset) % len(targets) for offset in range(len(targets))):
                client = targets[n].client
                row = rows[name, len(batch), n]
                fields = [targets[n].fields | {"seed": turn * len(batch) + place} for place in range(len(batch))]
                row.counts.subtract(client.counters())
                time.sleep(given["pause"])
                with ThreadPoolExecutor(len(batch)) as threads:
                    row.repeats[repeat] += threads.map(client.measure, batch, fields)
                row.counts.update(client.counters())
    return list(rows.values())


def _batches(prompts: Sequence[Conversation], crowd: int) -> list[list[Conversation]]:
    """The last is filled up from the start."""
    return [[prompts[n % len(prompts)] for n in range(start, start + crowd)] for start in range(0, len(prompts), crowd)]


if __name__ == "__main__":
    main()
