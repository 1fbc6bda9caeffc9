"""Race other engines' `llama-bench` on this CPU, at a released model's dimensions, with random weights in Q4_K_M.

Every figure is what two more layers add, since llama.cpp skips its last layer's experts for a prompt.
"""

import collections
import functools
import json
import random
import shlex
import statistics
import subprocess
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.fixtures import random_gguf
from bench.serving.client import Client
from bench.serving.server import Server
from engine.cli import flags
from engine.errors import SettingsError
from engine.stage.hardware.cores import usable_cores

LAYERS = 2, 4
SHORT = 16  # Tokens of context.
REPLY = 128
OURS = "Farstage"


class Event(NamedTuple):
    is_prompt: bool
    context: int

    def __str__(self) -> str:
        return f"{'A prompt of' if self.is_prompt else 'Decoding after'} {self.context:,}"


Seconds = dict[Event, float]  # For each token.
Racer = Callable[[Path, Sequence[Event]], Seconds]


def main() -> None:
    parser = flags.Parser("bench.shapes", __doc__)
    add = parser.add_argument
    add("--shape", choices=list(random_gguf.ARCHITECTURES), required=True)
    add("--folder", type=flags.path, required=True, metavar="DIR", help="for the GGUFs, of up to 14 GB together")
    add("--peer", action="append", default=[], metavar="NAME=COMMAND", help="repeatable; of one name, the best counts")
    add(
        "--contexts",
        type=flags.list_of(int),
        default=(8192,),
        metavar="N,…",
        help="besides a short one (default: 8192)",
    )
    add("--threads", type=flags.positive, default=usable_cores(), metavar="N", help="default: every core")
    add("--repeats", type=flags.positive, default=3, metavar="N", help="of which the fastest counts (default: 3)")
    given = vars(parser.parse_args())
    with flags.command():
        racers: list[tuple[str, Racer]] = [(OURS, functools.partial(_ours, given["threads"]))]
        for peer in given["peer"]:
            name, _, command = peer.partition("=")
            if not command:
                raise SettingsError(f"--peer {peer}: give a name, `=`, and the command of a llama-bench")
            racers.append((name, functools.partial(_peer, [*shlex.split(command), "-t", str(given["threads"])])))
        events = [Event(False, SHORT), *(Event(kind, size) for size in given["contexts"] for kind in (True, False))]
        files = [_file(given["folder"], given["shape"], layers) for layers in LAYERS]
        for line in _table(_race(racers, files, events, given["repeats"]), events):
            print(line, flush=True)


def _file(folder: Path, shape: str, layers: int) -> Path:
    path = folder / f"{shape}-{layers}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        random_gguf.write(path.with_suffix(".part"), shape, layers)
        path.with_suffix(".part").rename(path)
    return path


def _race(
    racers: Sequence[tuple[str, Racer]], files: Sequence[Path], events: Sequence[Event], repeats: int
) -> dict[str, Seconds]:
    """The seconds of one layer. A difference doubles the noise, which only adds, so each side of it is the least."""
    runs = collections.defaultdict[tuple[int, Path], list[Seconds]](list)
    for repeat in range(repeats):
        for file in files:
            for number, (_, racer) in list(enumerate(racers))[:: -1 if repeat % 2 else 1]:
                runs[number, file].append(racer(file, events))
    best: dict[str, Seconds] = {}
    for number, (name, _) in enumerate(racers):
        for event in events:
            fewer, more = (min(run[event] for run in runs[number, file]) for file in files)
            seconds = (more - fewer) / (LAYERS[1] - LAYERS[0])
            best.setdefault(name, {})[event] = min(seconds, best.get(name, {}).get(event, seconds))
    return best


def _table(results: dict[str, Seconds], events: Sequence[Event]) -> Iterator[str]:
    peers = [name for name in results if name != OURS]
    headings = ["", f"{OURS}, µs a token and layer", *(text for name in peers for text in (name, "Speed-up"))]
    yield f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|"
    for event in events:
        ours = results[OURS][event]
        cells = [str(event), f"{1e6 * ours:,.0f}"]
        for name in peers:
            cells += f"{1e6 * results[name][event]:,.0f}", f"{results[name][event] / ours:.2f}"
        yield f"| {' | '.join(cells)} |"


def _ours(threads: int, file: Path, events: Sequence[Event]) -> Seconds:
    context = max(event.context for event in events) + 2 * REPLY
    arguments = [f"--model={file}", "--speculation=off", f"--threads={threads}", f"--max-context={context}"]
    with Server([*arguments, "--max-batch=1"]) as server:
        client = Client(server.url)
        seconds = {}
        for event in events:
            if event.is_prompt:
                continue
            salt = uuid.uuid4().hex
            replies = [_complete(client, event.context, salt, seed) for seed in range(3)]  # The first reads the prompt.
            seconds[Event(True, event.context)] = replies[0]["prompt_ms"] / 1000 / event.context
            seconds[event] = 1 / statistics.median(reply["predicted_per_second"] for reply in replies)
    return seconds


def _complete(client: Client, context: int, salt: str, seed: int) -> dict[str, Any]:
    """The reply's tokens are nearly random, as `llama-bench`'s are."""
    prompt = random.Random(0).choices(range(random_gguf.SMALL_VOCABULARY - 1), k=context)
    body = {"model": client.model, "prompt": prompt, "max_tokens": REPLY, "ignore_eos": True, "cache_salt": salt}
    response = client.http.post(
        f"{client.url}/v1/completions", json=body | {"temperature": 2, "seed": seed}, timeout=None
    )
    if response.is_error:
        raise SettingsError(f"our server failed: {response.text[:300]}")
    return dict(response.json()["timings"])


def _peer(command: Sequence[str], file: Path, events: Sequence[Event]) -> Seconds:
    usage = subprocess.run([command[0], "--help"], capture_output=True, text=True).stdout
    has_depth = "--n-depth" in usage  # llama.cpp's has. ik_llama.cpp's has `-gp`.
    seconds = {}
    for event in events:
        repeats = 1 if event.is_prompt or not (has_depth or event.context == SHORT) else 3
        if event.is_prompt:
            test = ["-p", event.context, "-n", 0]
        elif has_depth:
            test = ["-p", 0, "-n", REPLY, "-d", event.context]
        else:
            test = ["-p", 0, "-n", 0, "-gp", f"{event.context},{REPLY}"]
        arguments = ["-m", file, *test, "-r", repeats, "-o", "json", *(["--no-warmup"] if has_depth else ["-w", 0])]
        done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise SettingsError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
        (result,) = json.loads(done.stdout[done.stdout.index("[\n") : done.stdout.rindex("]") + 1])
        seconds[event] = 1 / statistics.median(result["samples_ts"])
    return seconds
