"""What a benchmark's flags ask for: the servers to start, and the ways to ask each of them."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from bench.serving.links import LinkSpec, parse_link
from bench.serving.workloads import WORKLOADS
from engine.chat.prompts.corpus import Conversation, read_corpus
from engine.cli import flags
from engine.config.settings import API_KEYS, flag
from engine.config.speculation import Strategy
from engine.errors import SettingsError
from engine.window import MAX_WINDOW_DRAFTS

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER_FLAGS = (
    "dtype",
    "draft_head",
    "draft_boundaries",
    "draft_model",
    "cache_dir",
    "threads",
    "kv_disk_gib",
    "quantize",
    "wire_dtype",
    "kv_dtype",
    "residual_dtype",
    "link_mbps",
    "link_row_width",
)
LINK_FLAGS = ("wire_dtype", "link_mbps", "link_row_width")
WORKER_FLAGS = ("draft_head", "cache_dir", "threads", "kv_disk_gib")
MOST_TCP_STAGES = 64
MOST_LONG_PROMPT = 1_000_000
Given = dict[str, Any]


class Setup(NamedTuple):
    """A server to start."""

    model: str
    stages: int
    split: tuple[int, ...]
    rtt_ms: float
    link: LinkSpec | None = None  # As `--link` gave it.

    def arguments(self, given: Given, peers: Sequence[str] = ()) -> list[str]:
        """Stage 0's. With no `peers`, it starts the other stages itself."""
        arguments = [f"--model={self.model}", f"--max-batch={max(16, *given['concurrency'])}"]
        if self.split:
            arguments.append(f"--split={','.join(map(str, self.split))}")
        if peers:
            arguments.append(f"--peers={','.join(peers)}")
        else:
            arguments.append(f"--local-stages={self.stages}")
            if self.rtt_ms:
                arguments.append(f"--link-rtt-ms={self.rtt_ms}")
            if self.link and self.link.mbps:
                arguments.append(f"--link-mbps={self.link.mbps}")
        names: Sequence[str] = SERVER_FLAGS
        # Where the matrix has links elsewhere, their flags are not meant for a single stage.
        most_stages = max([1, *given.get("stages", ()), *map(len, given.get("split", ()))])
        if self.stages == 1 and most_stages > 1:
            names = [name for name in names if name not in LINK_FLAGS]
        return arguments + _passed_on(names, given)

    def worker_arguments(self, given: Given) -> list[str]:
        return [f"--model={self.model}", *_passed_on(WORKER_FLAGS, given)]

    def model_arguments(self, given: Given) -> list[str]:
        """For one stage with all the weights."""
        return [f"--model={self.model}", *_passed_on([name for name in SERVER_FLAGS if name not in LINK_FLAGS], given)]


def _passed_on(names: Sequence[str], given: Given) -> list[str]:
    return [f"{flag(name)}={given[name]}" for name in names if name in given]


def add_flags(parser: flags.Parser) -> None:
    add = parser.add_argument_group("the matrix").add_argument
    counts = flags.list_of(flags.positive)
    add("--model", action="append", help=f"start its stages; repeatable (default, with no --url: {SMALL_MODEL})")
    add("--url", action="append", default=[], metavar="[NAME=]URL", help="a running OpenAI server; repeatable")
    add("--url-model", action="append", metavar="[NAME=]MODEL", help="where a --url serves several; repeatable")
    add("--url-key", action="append", metavar="NAME=KEY", help="the API key of one --url; repeatable")
    add("--stages", type=counts, metavar="N,…", help="default: 2")
    add("--split", action="append", type=counts, metavar="N,…", help="layers per stage; repeatable (default: planned)")
    add("--rtt-ms", type=flags.list_of(float), metavar="MS,…", help="emulated round trips (default: 0,25,100)")
    add(
        "--link",
        action="append",
        type=parse_link,
        metavar="KIND[,OPTION=VALUE…]",
        help="delay (the default), or the kernel's own tcp, as in tcp,loss=0.5%%,mbps=20; repeatable",
    )
    add("--speculation", type=flags.list_of(str), metavar="STRATEGY,…", help="default: off,ngram")
    add("--windows", type=counts, default=(), metavar="N,…", help="also each strategy with these fixed windows")
    add("--concurrency", type=counts, default=(1,), metavar="N,…", help="requests that start together (default: 1)")
    add("--workloads", type=flags.list_of(str), metavar="NAME,…", help=f"default: {','.join(WORKLOADS)}")
    add("--corpus", type=flags.path, metavar="FILE", help="your own prompts: JSON Lines, JSON, CSV or text")
    add = parser.add_argument_group("each measurement").add_argument
    add(
        "--prompts",
        type=flags.positive,
        default=8,
        metavar="N",
        help="the most of a workload, evenly spaced (default: 8)",
    )
    add("--repeats", type=flags.positive, default=3, metavar="N", help="default: 3")
    add("--max-tokens", type=flags.positive, default=128, metavar="N", help="default: 128")
    add("--temperature", type=float, default=0.0, help="default: 0")
    add("--pause", type=float, default=0.0, metavar="SECONDS", help="of silence before each turn (default: 0)")
    add("--long-prompt", type=flags.positive, metavar="N", help="also time the first token after about N tokens")
    add("--api-key", metavar="KEY", help=f"for the first --url (default: ${API_KEYS})")
    add("--out", type=flags.path, default=Path("bench-results"), metavar="DIR", help="default: bench-results")
    add = parser.add_argument_group("as for engine.serve").add_argument
    for name in SERVER_FLAGS:
        add(flag(name), dest=name)


def setups(given: Given) -> list[Setup]:
    for name in "api_key", "url_key", "url_model":
        if name in given and not given["url"]:
            raise SettingsError(f"{flag(name)} is for a --url")
    if given["url"] and "model" not in given:
        if foreign := [name for name in ("rtt_ms", "link", "stages", "split", *SERVER_FLAGS) if name in given]:
            raise SettingsError(f"{flag(foreign[0])} applies to the stages of a --model, not to a --url")
        return []
    shapes = [(count, ()) for count in given.get("stages", () if "split" in given else (2,))]
    shapes += [(len(split), split) for split in given.get("split", ())]
    rtts = given.get("rtt_ms", (0.0, 25.0, 100.0))
    linked = any(count > 1 for count, _ in shapes)
    if not all(0 <= rtt < math.inf for rtt in rtts) or (any(given.get("rtt_ms", ())) and not linked):
        raise SettingsError("--rtt-ms: a round trip is zero or more, and above zero it needs two --stages or more")
    if "link" in given and not 1 < max(count for count, _ in shapes) <= MOST_TCP_STAGES:
        raise SettingsError(f"--link joins 2 to {MOST_TCP_STAGES} --stages")
    if "link" in given and "link_mbps" in given:
        raise SettingsError("with --link, each link has its own rate, as in tcp,mbps=20; leave out --link-mbps")
    found = []
    models = given.get("model", [SMALL_MODEL])
    for model, (stages, split), link, rtt in itertools.product(models, shapes, given.get("link", [None]), rtts):
        found.append(Setup(model, stages, split, rtt, link) if stages > 1 else Setup(model, stages, split, rtt_ms=0.0))
    return list(dict.fromkeys(found))


def speculations(given: Given) -> dict[tuple[str, int | None], Given]:
    """By strategy and fixed window, the request's field."""
    strategies = given.get("speculation", ("off", "ngram"))
    windows = given["windows"]
    if unknown := set(strategies) - set(get_args(Strategy)):
        raise SettingsError(f"--speculation: there is no strategy {min(unknown)!r}")
    if windows and (max(windows) > MAX_WINDOW_DRAFTS or set(strategies) == {"off"}):
        raise SettingsError(f"--windows are 1 to {MAX_WINDOW_DRAFTS} drafts, for a --speculation other than off")
    fields: dict[tuple[str, int | None], Given] = {}
    for name in strategies:
        fields[name, None] = {"speculation": name}
        if name == "off":
            continue
        for window in windows:
            fields[name, window] = {"speculation": {"strategy": name, "window": window, "fixed_window": True}}
    return fields


def sampling(given: Given) -> Given:
    if not 0 <= given["temperature"] < math.inf:
        raise SettingsError("--temperature must be zero or more")
    return {"max_tokens": given["max_tokens"], "temperature": given["temperature"], "top_p": 1, "top_k": 0, "min_p": 0}


def check_turns(given: Given) -> None:
    if not 0 <= given["pause"] <= 3600:
        raise SettingsError("--pause is 0 to 3600 seconds")
    if given.get("long_prompt", 0) > MOST_LONG_PROMPT:
        raise SettingsError(f"--long-prompt is at most {MOST_LONG_PROMPT:,} tokens")


def workloads(given: Given) -> dict[str, list[Conversation]]:
    names = given.get("workloads", () if "corpus" in given else tuple(WORKLOADS))
    if unknown := set(names) - set(WORKLOADS):
        raise SettingsError(f"--workloads: {min(unknown)!r} is not one of {', '.join(WORKLOADS)}")
    chosen = {name: WORKLOADS[name] for name in names}
    if "corpus" in given:
        chosen[given["corpus"].name] = read_corpus(given["corpus"])
    counts = {name: min(given["prompts"], len(prompts)) for name, prompts in chosen.items()}
    return {name: [own[n * len(own) // counts[name]] for n in range(counts[name])] for name, own in chosen.items()}
