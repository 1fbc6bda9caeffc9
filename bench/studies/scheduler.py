"""Time the scheduler alone, on recorded conversations, with two simulated 3 ms stages that are 25 ms apart."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.serving.matrix import SMALL_MODEL
from engine.cli import flags
from engine.errors import SettingsError

ROOT = Path(__file__).parents[2]
TIMING = Path(__file__).with_name("scheduler_timing.py")
CASES = ("off", 1), ("ngram", 1), ("mtp-ngram", 8)  # A strategy, and how many requests run together.
TURNS = 16
PROMPT_TOKENS = 2048
REPLY_TOKENS = 160  # Every reply is cut to this, so that requests which start together stay together.


def main() -> None:
    parser = flags.Parser("bench.scheduler", __doc__)
    add = parser.add_argument
    add("--corpus", type=flags.path, required=True, metavar="FILE", help='"messages" records, with their answers')
    add("--against", type=flags.path, metavar="DIR", help="another checkout, to interleave with")
    add("--repeats", type=flags.positive, default=5, metavar="N", help="default: 5")
    given = vars(parser.parse_args())
    with flags.command():
        checkouts = [ROOT, given["against"]] if "against" in given else [ROOT]
        for line in _table(_turns(given["corpus"]), checkouts, given["repeats"]):
            print(line, flush=True)


def _turns(corpus: Path) -> list[tuple[list[int], list[int]]]:
    from bench.simulator.replay import corpus_turns
    from engine.config.settings import HostSettings
    from models.checkpoint.checkpoint import Checkpoint

    tokenizer = Checkpoint(SMALL_MODEL, HostSettings().cache_dir.expanduser())
    every = corpus_turns(tokenizer, {"corpus": corpus, "turns": 16 * TURNS, "context": PROMPT_TOKENS})
    long = [(prompt, reply[:REPLY_TOKENS]) for prompt, reply in every if len(reply) >= REPLY_TOKENS]
    if not long:
        raise SettingsError(f"{corpus} has no answer of {REPLY_TOKENS} tokens")
    return long[:: max(len(long) // TURNS, 1)][:TURNS]


def _table(turns: Sequence[object], checkouts: Sequence[Path], repeats: int) -> Iterator[str]:
    columns = ["strategy", "requests", "µs a window", "rows a window", "tokens a trip"]
    if len(checkouts) > 1:
        columns += ["µs there", "tokens a trip there", "speed-up"]
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    for strategy, requests in CASES:
        case = json.dumps({"turns": turns, "strategy": strategy, "requests": requests})
        pairs = [[_time(case, checkout) for checkout in checkouts] for _ in range(repeats)]
        medians = [statistics.median(run["microseconds"] for run in runs) for runs in zip(*pairs, strict=True)]
        ours = pairs[0][0]
        cells = [strategy, str(requests), f"{medians[0]:,.0f}", f"{ours['rows']:.1f}", f"{ours['tokens_per_trip']:.2f}"]
        if len(checkouts) > 1:
            speed_up = statistics.median(there["microseconds"] / here["microseconds"] for here, there in pairs)
            cells += [f"{medians[1]:,.0f}", f"{pairs[0][1]['tokens_per_trip']:.2f}", f"{speed_up:.1f}"]
        yield f"| {' | '.join(cells)} |"


def _time(case: str, checkout: Path) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": ".", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-P", str(TIMING)]
    done = subprocess.run(command, input=case, cwd=checkout, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SettingsError(f"the scheduler in {checkout} failed: {done.stderr.splitlines()[-1]}")
    return dict(json.loads(done.stdout))
