"""Compare the CPU kernels as the system's compiler builds them and as zig does, in two servers that take turns.

A ratio is zig's speed over the other's, in one pair of neighbouring requests.
"""

import contextlib
import os
import shlex
import statistics
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from bench.serving.client import Client
from bench.serving.matrix import SMALL_MODEL
from bench.serving.server import Server
from bench.studies.shapes import complete, random_model
from engine.cli import flags
from engine.errors import SettingsError
from engine.stage.hardware.cores import usable_cores
from models.kernels.compilers import ZIG, BuildError, system_compiler

SHAPE, LAYERS = "glm-4.7-flash", 2
PROMPT, REPLY = 256, 32  # Tokens.


class Speeds(NamedTuple):
    """Tokens a second."""

    decoding: float
    prompt: float


def main() -> None:
    parser = flags.Parser("bench.compilers", __doc__)
    add = parser.add_argument
    add("--folder", type=flags.path, required=True, metavar="DIR", help="for the random GGUF")
    add("--threads", type=flags.positive, default=usable_cores(), metavar="N", help="default: every core")
    add("--repeats", type=flags.positive, default=8, metavar="N", help="pairs of requests for a model (default: 8)")
    given = parser.parse_args()
    with flags.command():
        system = _system_command()
        models = {
            "SmolLM2-135M, bfloat16": SMALL_MODEL,
            f"{SHAPE}, {LAYERS} layers, Q4_K_M": random_model(given.folder, SHAPE, LAYERS),
        }
        print(f"| Model | Work | `{system}`, tok/s | zig, tok/s | Median ratio | Range |\n{'|---' * 6}|")
        for name, model in models.items():
            # --threads is refused where the tuned kernels are not in use.
            arguments = [f"--model={model}", "--dtype=bfloat16", f"--threads={given.threads}", "--speculation=off"]
            arguments += "--max-batch=1", f"--max-context={2 * PROMPT}"
            theirs, zigs = _race(arguments, [system, shlex.join(ZIG)], given.repeats)
            decoding = _cells([run.decoding for run in theirs], [run.decoding for run in zigs])
            prompt = _cells([run.prompt for run in theirs], [run.prompt for run in zigs])
            print(f"| {name} | Decoding | {decoding} |\n| | A prompt of {PROMPT} | {prompt} |", flush=True)


def _system_command() -> str:
    try:
        command = system_compiler()
    except BuildError as error:
        raise SettingsError(str(error)) from None
    if not command:
        raise SettingsError("there is no compiler to compare zig with; install one, or set $CXX")
    return os.environ.get("CXX") or command[0]


def _race(arguments: Sequence[str], compilers: Sequence[str], repeats: int) -> list[list[Speeds]]:
    with contextlib.ExitStack() as servers:
        clients = [Client(servers.enter_context(Server(arguments, environment={"CXX": cxx})).url) for cxx in compilers]
        for client in clients:
            _measure(client, seed=0)  # The first request touches the weights' pages.
        runs: list[list[Speeds]] = [[] for _ in clients]
        for repeat in range(repeats):
            for client, own in list(zip(clients, runs, strict=True))[:: -1 if repeat % 2 else 1]:
                own.append(_measure(client, repeat))
    return runs


def _measure(client: Client, seed: int) -> Speeds:
    timings = complete(client, PROMPT, uuid.uuid4().hex, seed, REPLY)
    return Speeds(timings["predicted_per_second"], 1000 * PROMPT / timings["prompt_ms"])


def _cells(theirs: Sequence[float], zigs: Sequence[float]) -> str:
    ratios = [zig / other for other, zig in zip(theirs, zigs, strict=True)]
    speeds = f"{statistics.median(theirs):,.1f} | {statistics.median(zigs):,.1f}"
    return f"{speeds} | {statistics.median(ratios):.3f} | {min(ratios):.2f} to {max(ratios):.2f}"
