"""Race other engines' `llama-bench` on this CPU, at a released model's dimensions, with random weights in Q4_K_M.

Every figure is what two more layers add, since llama.cpp skips its last layer's experts for a prompt. A model with
recurrent layers repeats every four, and so gets four more. Where eight do not fit, `--layers 0` races four alone.
"""

import collections
import functools
import json
import operator
import random
import re
import shlex
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.fixtures import random_gguf, released
from bench.serving.client import Client
from bench.serving.server import Server
from engine.cli import flags
from engine.errors import SettingsError
from engine.stage.hardware.cores import usable_cores

SHORT = 16  # Tokens of context.
REPLY = 128
REPLIES = 3  # After each prompt. The fastest counts.
PERIOD = 4
OURS = "Farstage"


class Event(NamedTuple):
    is_prompt: bool
    context: int

    def __str__(self) -> str:
        return f"{'A prompt of' if self.is_prompt else 'Decoding after'} {self.context:,}"


Seconds = dict[Event, float]  # For each token.
Racer = Callable[[Path, Sequence[int]], Seconds]
Run = tuple[int, float, dict[str, Any]]  # A context, its prompt's seconds, and `llama-bench`'s result for decoding.


def main() -> None:
    parser = flags.Parser("bench.shapes", __doc__)
    add = parser.add_argument
    add("--shape", choices=random_gguf.SHAPES, required=True)
    add("--folder", type=flags.path, required=True, metavar="DIR", help="for the GGUFs, of up to 18 GB together")
    add("--peer", action="append", default=[], metavar="NAME=COMMAND", help="repeatable; of one name, the best counts")
    add(
        "--contexts",
        type=flags.list_of(int),
        default=(8192,),
        metavar="N,…",
        help="besides a short one (default: 8192)",
    )
    add("--layers", type=int, choices=range(9), metavar="N", help="to which two or four are added (default: as many)")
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
        added = PERIOD if given["shape"] in released.RECURRENT else 2
        layers = given.get("layers", added)
        if not layers and added != PERIOD:
            raise SettingsError("--layers 0 is for a model with recurrent layers")
        depths = [layers, layers + added] if layers else [added]
        files = [random_model(given["folder"], given["shape"], depth) for depth in depths]
        for line in _table(_race(racers, files, added, events, given["repeats"]), events):
            print(line, flush=True)


def random_model(folder: Path, shape: str, layers: int) -> Path:
    path = folder / f"{shape}-{layers}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        random_gguf.write(path.with_suffix(".part"), shape, layers)
        path.with_suffix(".part").rename(path)
    return path


def _race(
    racers: Sequence[tuple[str, Racer]], files: Sequence[Path], added: int, events: Sequence[Event], repeats: int
) -> dict[str, Seconds]:
    """The seconds of one layer. A difference doubles the noise, which only adds, so each side of it is the least."""
    runs = collections.defaultdict[tuple[int, Path], list[Seconds]](list)
    for repeat in range(repeats):
        for file in files:
            for number, (_, racer) in list(enumerate(racers))[:: -1 if repeat % 2 else 1]:
                runs[number, file].append(racer(file, [event.context for event in events if not event.is_prompt]))
    best: dict[str, Seconds] = {}
    for number, (name, _) in enumerate(racers):
        for event in events:
            *fewer, more = (min(run[event] for run in runs[number, file]) for file in files)
            seconds = (more - sum(fewer)) / added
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


def _ours(threads: int, file: Path, contexts: Sequence[int]) -> Seconds:
    arguments = [f"--model={file}", "--speculation=off", f"--threads={threads}", "--max-batch=1"]
    with Server([*arguments, f"--max-context={max(contexts) + 2 * REPLY}"]) as server:
        client = Client(server.url)
        seconds = {}
        for context in contexts:
            salt = uuid.uuid4().hex
            replies = [complete(client, context, salt, seed) for seed in range(REPLIES)]  # The first reads the prompt.
            seconds[Event(True, context)] = replies[0]["prompt_ms"] / 1000 / context
            seconds[Event(False, context)] = 1 / max(reply["predicted_per_second"] for reply in replies)
    return seconds


def complete(client: Client, context: int, salt: str, seed: int, tokens: int = REPLY) -> dict[str, Any]:
    """The reply's tokens are nearly random, as `llama-bench`'s are."""
    prompt = random.Random(0).choices(range(random_gguf.SMALL_VOCABULARY - 1), k=context)
    fields = {"max_tokens": tokens, "cache_salt": salt, "temperature": 2, "seed": seed}
    return dict(client.complete(prompt, fields)["timings"])


def _peer(command: Sequence[str], file: Path, contexts: Sequence[int]) -> Seconds:
    """Neither `llama-bench` reports the prompt that it decodes after, so that time is read from its log."""
    usage = subprocess.run([command[0], "--help"], capture_output=True, text=True).stdout
    runner = _llama_cpp if "--n-depth" in usage else _ik_llama_cpp
    seconds: Seconds = {}
    for context, prompt_seconds, result in runner([*command, "-m", str(file), "-p", "0", "-o", "json"], contexts):
        for event, own in (True, prompt_seconds / context), (False, 1 / max(result["samples_ts"])):
            seconds[Event(event, context)] = min(own, seconds.get(Event(event, context), own))
    return seconds


def _llama_cpp(command: Sequence[str], contexts: Sequence[int]) -> Iterator[Run]:
    depths = ",".join(map(str, contexts))
    results, log = _logged([*command, "-n", str(REPLY), "-d", depths, "-r", str(REPLIES), "--progress"])
    starts, ends = ([at for at, line in log if f"{step} run 1/" in line] for step in ("depth", ": generation"))
    return zip(contexts, map(operator.sub, ends, starts), results, strict=True)


def _ik_llama_cpp(command: Sequence[str], contexts: Sequence[int]) -> Iterator[Run]:
    """It reads the prompt again for each reply, so only the short context gets several."""
    contexts = [*[SHORT] * (REPLIES - 1), *contexts]
    tests = [word for context in contexts for word in ("-gp", f"{context},{REPLY}")]
    results, log = _logged([*command, "-n", "0", *tests, "-r", "1", "--verbose"])
    found = (re.search(r"prompt eval time = *([\d.]+) ms", line) for _, line in log)
    return zip(contexts, (float(match[1]) / 1000 for match in found if match), results, strict=True)


def _logged(command: Sequence[str]) -> tuple[list[dict[str, Any]], list[tuple[float, str]]]:
    """The results, and each line of the log with the time at which it came."""
    with tempfile.TemporaryFile("w+") as out:
        with subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True, errors="replace") as process:
            log = [(time.perf_counter(), line) for line in process.stderr or ()]
        if process.returncode:
            raise SettingsError(f"{command[0]} failed: {''.join(line for _, line in log[-3:]).strip()}")
        out.seek(0)
        text = out.read()
    return json.loads(text[text.index("[\n") : text.rindex("]") + 1]), log
