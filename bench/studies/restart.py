"""Time a long prompt's first token over the kernel's TCP: cold, and after `kill -9` of every host. It needs root."""

import collections
import statistics
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.serving.deployment import Deployment, deployed
from bench.serving.links import parse_link
from bench.serving.matrix import SMALL_MODEL, Setup
from engine.chat.prompts.corpus import read_corpus
from engine.cli import flags
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint

SETTLING_SECONDS = 2.0  # Between a reply and the kill.


def main() -> None:
    parser = flags.Parser("bench.restart", __doc__)
    add = parser.add_argument
    add("--corpus", type=flags.path, required=True, metavar="FILE", help="whose text makes the prompt")
    add("--model", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    add("--cache-dir", metavar="DIR")
    add("--before", type=flags.path, metavar="DIR", help="another checkout, to compare with at its own defaults")
    add("--tokens", type=flags.positive, default=2000, metavar="N", help="of the prompt (default: 2000)")
    add("--rtt-ms", type=float, default=25.0, metavar="MS", help="default: 25")
    add("--link", type=parse_link, default=parse_link("tcp,mbps=20"), help="default: tcp,mbps=20")
    add("--link-row-width", type=flags.positive, default=5120, metavar="N", help="default: 5120, which is GLM-4.7's")
    flags.add_fields(parser, "for every server", "quantize")
    add("--repeats", type=flags.positive, default=3, metavar="N", help="whose median counts (default: 3)")
    parser.set_defaults(concurrency=(1,))
    given = vars(parser.parse_args())
    with flags.command():
        model = Checkpoint(given["model"], flags.read(HostSettings, given).cache_dir.expanduser())
        text = "\n\n".join(message["content"] or "" for message in read_corpus(given["corpus"])[-1])
        prompt = Tokenizer(model).encode(text, False)[: given["tokens"]]
        seconds = collections.defaultdict[str, list[float]](list)
        for _ in range(given["repeats"]):
            for name, own in _first_tokens(prompt, given):
                seconds[name].append(own)
        first = statistics.median(next(iter(seconds.values())))
        print(f"| First token after {len(prompt):,} | Seconds | Speed-up |\n|---|---|---|")
        for name, each in seconds.items():
            median = statistics.median(each)
            print(f"| {name} | {median:.2f} ({min(each):.2f} to {max(each):.2f}) | {first / median:.1f} |", flush=True)


def _first_tokens(prompt: list[int], given: dict[str, Any]) -> Iterator[tuple[str, float]]:
    setup = Setup(given["model"], 2, (), given["rtt_ms"], given["link"])

    def ask(deployment: Deployment, salt: str) -> tuple[float, str]:
        reply = deployment.client.complete(prompt, {"max_tokens": 8, "temperature": 0, "cache_salt": salt})
        return reply["timings"]["prompt_ms"] / 1000, reply["choices"][0]["text"]

    if before := given.get("before"):
        with deployed(setup, given, before) as deployment:
            yield f"Cold, at {Path(before).name}", ask(deployment, uuid.uuid4().hex)[0]
    salt = uuid.uuid4().hex
    with deployed(setup, given) as deployment:
        seconds, text = ask(deployment, salt)
        yield "Cold", seconds
        time.sleep(SETTLING_SECONDS)
        for host in deployment.server, *deployment.workers:
            host.process.kill()
    with deployed(setup, given | {"wire_dtype": "compact"}) as deployment:
        yield "Cold, with `--wire-dtype compact`", ask(deployment, uuid.uuid4().hex)[0]
    with deployed(setup, given) as deployment:
        seconds, text_again = ask(deployment, salt)
        if text_again != text:
            raise SettingsError("the text after the restart is another")
        yield "After `kill -9` of both hosts", seconds
