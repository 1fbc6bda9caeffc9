"""Hold the planner's predictions against local stages, on this machine's speeds as start-up measures them."""

import contextlib
import dataclasses
import statistics
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.serving.client import Client
from bench.serving.server import Server
from bench.serving.workloads import WORKLOADS
from bench.studies.shapes import complete
from engine.cli import flags
from engine.cli.client import Json
from engine.config.settings import Settings, claim_platform
from engine.errors import SettingsError
from engine.stage.hardware.capabilities import Capabilities
from transport.emulator import Link

MESSAGES = WORKLOADS["copying"][2]
HEADINGS = (
    *("RTT, ms", "Predicted tok/s", "Measured", "Error"),
    *("Prompt", "Predicted first token, s", "Measured", "Error"),
)


def main() -> None:
    parser = flags.Parser("bench.plan", __doc__)
    flags.add_model_flags(parser)
    add = parser.add_argument
    flags.add_fields(parser, "weights", "quantize")
    add("--rtt-ms", type=flags.list_of(float), default=(0, 25), metavar="MS,…", help="default: 0,25")
    add("--stages", type=flags.positive, default=2, metavar="N", help="default: 2")
    add("--prompt", type=flags.positive, metavar="N", help="of random tokens, for random weights (default: a chat)")
    add("--tokens", type=flags.positive, default=48, metavar="N", help="of each reply (default: 48)")
    add("--repeats", type=flags.positive, default=5, metavar="N", help="of which the median counts (default: 5)")
    add("--out", type=Path, metavar="FILE", help="also write the table there")
    given = vars(parser.parse_args())
    with flags.command(), contextlib.ExitStack() as stack:
        if given["tokens"] < 2:
            raise SettingsError("--tokens must be at least 2, since the first is not timed")
        stages = {"device": "cpu", "local_stages": given["stages"]}
        links = [{"link_rtt_ms": rtt_ms} for rtt_ms in given["rtt_ms"]] if given["stages"] > 1 else [{}]
        cases = [flags.read_settings(given | stages | link) for link in links]
        out = stack.enter_context(given["out"].open("w", encoding="utf-8")) if "out" in given else None
        for line in _table(cases, given):
            print(line, flush=True)
            if out:
                print(line, file=out)


def _table(cases: Sequence[Settings], given: dict[str, Any]) -> Iterator[str]:
    stage = _capabilities(cases[0])
    rates = f"{stage.matrix_rate / 1e9:.0f} GFLOP/s, or {stage.integer_gain:.1f} times that on integers"
    limits = f"{stage.bandwidth / 1e9:.1f} GB/s and {rates}"
    yield f"{cases[0].model}, --quantize {cases[0].quantize}, with no speculation, at {limits}.\n"
    yield f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|"
    for settings in cases:
        replies = _measure(settings, given.get("prompt", 0), tokens=given["tokens"], repeats=given["repeats"])
        yield f"| {' | '.join(_cells(settings, stage, replies))} |"


def _capabilities(settings: Settings) -> Capabilities:
    claim_platform(settings)
    from engine.stage.hardware.machine import Machine

    with contextlib.closing(Machine(settings)) as machine:
        return dataclasses.replace(machine.capabilities, memory=machine.memory // settings.stages)


def _measure(settings: Settings, prompt: int, tokens: int, repeats: int) -> list[Json]:
    """The timings of each reply."""
    arguments = [f"--model={settings.model}", f"--cache-dir={settings.cache_dir}", f"--quantize={settings.quantize}"]
    arguments += [f"--local-stages={settings.stages}", "--device=cpu", "--speculation=off"]
    if settings.revision:
        arguments.append(f"--revision={settings.revision}")
    if settings.link_rtt_ms:
        arguments.append(f"--link-rtt-ms={settings.link_rtt_ms}")
    fields = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens}
    if prompt:
        arguments += [f"--max-context={prompt + tokens}", "--max-batch=1"]
    with Server(arguments) as server, contextlib.closing(Client(server.url)) as client:
        client.complete([0, 1], {"max_tokens": 2})  # To warm it up.
        if prompt:
            return [complete(client, prompt, uuid.uuid4().hex, seed, tokens) for seed in range(repeats)]
        return [client.measure(MESSAGES, fields).timings for _ in range(repeats)]


def _cells(settings: Settings, stage: Capabilities, replies: Sequence[Json]) -> list[str]:
    """Of the replies, the prediction takes only their lengths."""
    from engine.planner.partition import Planner
    from models.checkpoint.checkpoint import Checkpoint

    prompt = replies[0]["prompt_n"]
    typical = settings.model_copy(update={"typical_context": prompt, "typical_reply": replies[0]["predicted_n"]})
    model = Checkpoint(settings.model, settings.cache_dir.expanduser(), settings.revision)
    link = settings.link or Link()
    predicted = Planner(model, typical, None).plan([stage] * settings.stages, links=[link] * settings.stages).speed
    speed = statistics.median(reply["predicted_per_second"] for reply in replies)
    first_token = statistics.median(reply["prompt_ms"] / 1000 for reply in replies)
    return [
        f"{link.rtt_ms:g}",
        f"{1 / predicted.each_token:.1f}",
        f"{speed:.1f}",
        f"{1 / predicted.each_token / speed - 1:+.0%}",
        str(prompt),
        f"{predicted.first_token:.2f}",
        f"{first_token:.2f}",
        f"{predicted.first_token / first_token - 1:+.0%}",
    ]
