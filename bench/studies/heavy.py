"""What heavy requests do to everyone else, one at a time and eight at once. Exits non-zero if a bound is passed."""

import collections
import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import httpx
import psutil

from bench.serving.server import Server
from bench.studies.heavy_requests import HI, Heavy, heavy_requests, long_prompt
from engine.cli import flags
from engine.cli.client import Connection, Json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AT_ONCE = 8
STREAMS = 2
MOST_WAIT = 1.0  # Seconds, for the whole of a short request.
MOST_PAUSE = 0.2  # Seconds, between two events of a running stream.
MOST_GROWTH = 300e6  # Bytes, over what the server and its children took before any heavy request or schema.
SHORT: Json = {"messages": HI, "max_tokens": 4, "temperature": 0}
SHORT_WITH_SCHEMA = SHORT | {"response_format": {"type": "json_object"}}
HEADINGS = "Heavy request", "At once", "Answers", "Longest of them, s", "Short request, s", "Pause, s", "Growth, MB"


class Outcome(NamedTuple):
    answers: collections.Counter[str]  # Statuses of the heavy requests.
    heavy_seconds: float
    short_seconds: float
    pause_seconds: float
    memory: int

    def faults(self, memory_before: int) -> list[str]:
        checks = {
            "a heavy request failed": not self.answers.keys() <= {"200", "400", "left"},
            "a short request waited": self.short_seconds > MOST_WAIT,
            "a stream paused": self.pause_seconds > MOST_PAUSE,
            "memory grew": self.memory - memory_before >= MOST_GROWTH,
        }
        return [fault for fault, happened in checks.items() if happened]


def main() -> None:
    parser = flags.Parser("bench.heavy", __doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help=f"default: {MODEL}")
    add("--cache-dir", default="~/.cache/farstage", metavar="DIR")
    add("--kv-cache-gib", default="0.0625", metavar="N", help="small, so that one prompt can fill it (default: 0.0625)")
    add("--only", default="", metavar="WORDS", help="only the requests whose names hold this")
    given = parser.parse_args()
    arguments = [f"--model={given.model}", f"--cache-dir={given.cache_dir}", f"--kv-cache-gib={given.kv_cache_gib}"]
    with flags.command(), Server(arguments) as server, contextlib.closing(Connection(server.url)) as client:
        print(f"{given.model}: {server.summary}\n")
        if faults := _run(server, client, given.only):
            sys.exit(f"error: {'; '.join(faults)}")


def _run(server: Server, client: Connection, only: str) -> list[str]:
    process = psutil.Process(server.process.pid)
    _time_short(client, SHORT)
    memory_before = _memory(process)
    print(
        f"The first schema, which starts the grammars' process, took {_time_short(client, SHORT_WITH_SCHEMA):.2f} s.\n"
    )

    context = client.http.get(f"{client.url}/v1/models").json()["data"][0]["max_model_len"]
    kinds = [*heavy_requests(), long_prompt(context - 16)]
    cases: list[tuple[str, list[Heavy]]] = [("none", [])]
    cases += [(kind.name, [kind] * count) for kind in kinds for count in (1, AT_ONCE)]
    cases.append(("each of the first eight", kinds[:AT_ONCE]))
    print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
    faults = []
    for name, heavies in cases:
        if only not in name:
            continue
        outcome = _measure(client, process, heavies)
        answers = ", ".join(f"{status} ({count})" for status, count in sorted(outcome.answers.items()))
        seconds = f"{outcome.heavy_seconds:.2f} | {outcome.short_seconds:.2f} | {outcome.pause_seconds:.3f}"
        growth = (outcome.memory - memory_before) / 1e6
        print(f"| {name} | {len(heavies)} | {answers} | {seconds} | {growth:.0f} |", flush=True)
        faults += [f"{fault} beside {len(heavies)} of {name!r}" for fault in outcome.faults(memory_before)]
    return faults


def _measure(client: Connection, process: psutil.Process, heavies: Sequence[Heavy]) -> Outcome:
    """Short requests, with and without a schema, follow one another for as long as any heavy one is open."""
    over = threading.Event()
    with ThreadPoolExecutor(STREAMS + 1 + len(heavies)) as threads:
        try:
            pauses = [_start_stream(threads, client, over) for _ in range(STREAMS)]
            memory = threads.submit(_peak_memory, process, over)
            sent = [threads.submit(_send, client, heavy) for heavy in heavies]
            waits: list[float] = []
            for body in itertools.cycle([SHORT, SHORT_WITH_SCHEMA]):
                if len(waits) >= 3 and all(future.done() for future in sent):
                    break
                waits.append(_time_short(client, body))
        finally:
            over.set()
    results = [future.result() for future in sent]
    return Outcome(
        answers=collections.Counter(status for status, _ in results),
        heavy_seconds=max((seconds for _, seconds in results), default=0.0),
        short_seconds=max(waits),
        pause_seconds=max(future.result() for future in pauses),
        memory=memory.result(),
    )


def _start_stream(threads: ThreadPoolExecutor, client: Connection, over: threading.Event) -> Future[float]:
    """Returns once it has its first token. The result is its longest pause."""
    chunks = client.chat({"messages": HI, "ignore_eos": True, "temperature": 0, "speculation": "off"})
    next(chunks)

    def longest_pause() -> float:
        times = [time.perf_counter()]
        for _ in chunks:
            times.append(time.perf_counter())
            if over.is_set():
                break
        chunks.close()
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    return threads.submit(longest_pause)


def _time_short(client: Connection, body: Json) -> float:
    start = time.perf_counter()
    collections.deque(client.chat(body), maxlen=0)
    return time.perf_counter() - start


def _send(client: Connection, heavy: Heavy) -> tuple[str, float]:
    start = time.perf_counter()
    timeout = httpx.Timeout(60, read=heavy.leaves_after or 60)
    try:
        status = str(client.http.post(client.url + heavy.route, content=heavy.data, timeout=timeout).status_code)
    except httpx.TransportError as error:
        has_left = heavy.leaves_after and isinstance(error, httpx.ReadTimeout)
        status = "left" if has_left else type(error).__name__
    return status, time.perf_counter() - start


def _peak_memory(process: psutil.Process, over: threading.Event) -> int:
    peak = _memory(process)
    while not over.wait(0.1):
        peak = max(peak, _memory(process))
    return peak


def _memory(process: psutil.Process) -> int:
    """A grammar's process counts only for the pages that it does not share with the one that forked it."""
    total: int = process.memory_info().rss
    children = process.children()
    for descendant in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += descendant.memory_info().rss if descendant in children else descendant.memory_full_info().uss
    return total
