"""The simulator's table: each workload, link and load, under each way to speculate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.serving.matrix import SMALL_MODEL
from bench.simulator import hosts
from bench.simulator.recorded_run import RecordedRun
from bench.simulator.replay import Outcome, Turn, corpus_turns, replay, result_turns
from bench.simulator.scripts import Calibrated
from bench.simulator.simulator import Hosts
from engine.config.speculation import Speculation, Strategy
from engine.errors import SettingsError
from engine.planner.estimate import Limits
from engine.window import MAX_WINDOW_DRAFTS
from models.checkpoint.checkpoint import Checkpoint
from models.quant.formats import FORMATS
from transport.emulator import Link

DEFAULT_RTTS_MS = 1, 25, 100, 200
FIXED_IN_FLIGHT = 1, 4


def table(given: dict[str, Any]) -> Iterator[str]:
    _check(given)
    like = RecordedRun(given["like"]) if "like" in given else None
    strategy = given["speculation"]
    if (like and "mtp" in strategy) or (strategy == "draft" and not (like and like.has_draft_model)):
        raise SettingsError("draft is simulated --like a run that had a --draft-model, and MTP on a released --model")
    for number, cells in enumerate(_rows(given, like)):
        if number == 0:
            yield "Simulated tok/s of each request. Ratios count all requests together.\n"
            yield f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|"
        yield f"| {' | '.join(cells.values())} |"


def _rows(given: dict[str, Any], like: RecordedRun | None) -> Iterator[dict[str, str]]:
    """Each row's cells, by heading."""
    model = Checkpoint(given.get("tokenizer") or (like.model if like else SMALL_MODEL), _cache_dir(given))
    if like and "corpus" not in given:
        workloads = result_turns(model, like.result)
    else:
        workloads = {given["corpus"].name: corpus_turns(model, given)}
    if like:
        hosts_for = functools.partial(like.hosts, hidden=model.config.hidden_size)
        defaults: dict[str, Any] = {"stages": [like.stages], "rtt_ms": like.rtts, "mbps": like.mbps}
    else:
        released = hosts.Released(given["shape"], given["format"])
        hosts_for = functools.partial(
            released.hosts,
            bandwidth=1e9 * given["bandwidth_gbs"],
            rate=1e12 * given["tflops"],
            head=given.get("head", "mtp"),
            text=given.get("text", "prose"),
            ram=Limits(1e9 * given["ram_gbs"], 1e12 * given.get("cpu_tflops", 1)) if "ram_gbs" in given else None,
        )
        defaults = {"stages": [2], "rtt_ms": DEFAULT_RTTS_MS, "mbps": None}
    given = defaults | given

    grid = itertools.product(workloads, given["stages"], given["rtt_ms"], given["concurrency"])
    for workload, stages, rtt_ms, crowd in grid:
        link = Link(rtt_ms, given["jitter_ms"], given["mbps"])
        place = hosts_for(stages, link)
        if "skill" in given:
            assert isinstance(place.stand_in, Calibrated)
            stand_in = dataclasses.replace(place.stand_in, acceptance_rate=given["skill"])
            place = dataclasses.replace(place, stand_in=stand_in)
        cells = {"workload": workload, "stages": str(stages), "RTT, ms": f"{rtt_ms:g}", "requests": str(crowd)}
        cells |= _compare(given, place, workloads[workload], crowd)
        if like:
            speeds = {} if "corpus" in given else like.speeds(workload, stages, link, crowd)
            shown = [f"{speeds[name]:.1f}" for name in ("off", given["speculation"]) if name in speeds]
            cells["measured"] = ", ".join(shown)
        yield cells


def _compare(given: dict[str, Any], place: Hosts, turns: Sequence[Turn], crowd: int) -> dict[str, str]:
    def run(strategy: Strategy, three_trip: bool = False, **knobs: Any) -> Outcome:
        speculation = Speculation(strategy=strategy, **knobs)
        return replay(
            place,
            turns,
            speculation,
            crowd,
            one_tenant="corpus" in given,
            three_trip=three_trip,
            cache_dir=_cache_dir(given),
        )

    strategy = given["speculation"]
    plain = run("off")
    ours = run(strategy)
    cells = {
        "plain": f"{plain.speed:.1f}",
        strategy: f"{ours.speed:.1f}",
        "over plain": f"{ours.together / plain.together:.2f}",
        "tokens per trip": f"{ours.per_trip:.2f}",
    }
    fixed = {}
    for window, in_flight in itertools.product(given["fixed"], [None] if strategy == "mtp" else FIXED_IN_FLIGHT):
        outcome = run(strategy, fixed_window=True, window=window, max_in_flight=in_flight)
        fixed[f"{window} x {in_flight or 1}"] = outcome.together
    if fixed:
        best = max(fixed, key=fixed.__getitem__)
        cells["best fixed"] = best
        cells["over that"] = f"{ours.together / fixed[best]:.2f}"
    if given.get("three_trip"):
        slow_rejects = run("ngram", three_trip=True, fixed_window=True, window=12, max_in_flight=1, ngram_min_match=3)
        cells["three-trip"] = f"{slow_rejects.speed:.1f}"
    return cells


def _cache_dir(given: dict[str, Any]) -> Path:
    return Path(given.get("cache_dir", "~/.cache/farstage")).expanduser()


def _check(given: dict[str, Any]) -> None:
    if "corpus" not in given and "like" not in given:
        raise SettingsError("give a --corpus of recorded conversations, or --like with a result of bench.run")
    if given["format"] not in FORMATS:
        raise SettingsError(f"--format must be one of {', '.join(FORMATS)}")
    positive = [
        *given.get("stages", ()),
        *given["concurrency"],
        *given["fixed"],
        given.get("mbps", 1),
        *(given.get(name, 1) for name in ("skill", "ram_gbs", "cpu_tflops")),
    ]
    positive += [given[name] for name in ("turns", "context", "bandwidth_gbs", "tflops")]
    times = [given["jitter_ms"], *given.get("rtt_ms", ())]
    if not all(0 < value < math.inf for value in positive) or not all(0 <= value < math.inf for value in times):
        raise SettingsError("times must be zero or more, and every other number above zero")
    if ("ram_gbs" in given and "like" in given) or ("cpu_tflops" in given and "ram_gbs" not in given):
        raise SettingsError("--ram-gbs is for a released --model, and --cpu-tflops goes with it")
    if "head" in given and "mtp" not in given["speculation"]:
        raise SettingsError("--head is for --speculation mtp or mtp-ngram")
    if "text" in given and (given.get("head") not in hosts.PUBLISHED_CHAINS or "skill" in given):
        raise SettingsError("--text sets the acceptance of --head dflash2 or dspark, and cannot go with --skill")
    if given.get("three_trip") and max(given["concurrency"]) > 1:
        raise SettingsError("--three-trip models one request at a time")
    if given.get("skill", 0) >= 1 or max(given["fixed"], default=1) > MAX_WINDOW_DRAFTS:
        raise SettingsError(f"--skill must be below 1, and --fixed at most {MAX_WINDOW_DRAFTS}")
