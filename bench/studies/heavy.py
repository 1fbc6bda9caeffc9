"""What heavy requests and greedy crowds do to everyone else. Exits non-zero if a bound is passed."""

import collections
import contextlib
import functools
import itertools
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from bench.fixtures import tiny_llama
from bench.serving.server import Server
from bench.studies.heavy_crowds import Answers, Crowd, crowds
from bench.studies.heavy_requests import HI, Heavy, heavy_requests, long_prompt
from engine.api.connections import claim_files
from engine.cli import flags
from engine.cli.client import Connection, Json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AT_ONCE = 8
STREAMS = 2
FILES = 1024
LONG_CONTEXT = 32_768
MOST_WAIT = 1.0  # Seconds, for the whole of a short request.
MOST_PAUSE = 0.2  # Seconds, between two events of a running stream.
MOST_GROWTH = 300e6  # Bytes, over the least that the server and its children have taken between two cases.
SHORT: Json = {"messages": HI, "max_tokens": 4, "temperature": 0}
SHORT_WITH_SCHEMA = SHORT | {"response_format": {"type": "json_object"}}
HEADINGS = "Heavy request", "At once", "Answers", "Longest of them, s", "Short request, s", "Pause, s", "Growth, MB"


class Case(NamedTuple):
    name: str
    size: int
    clients: Sequence[Callable[[], Answers]]  # Each runs on a thread of its own.
    expected: Sequence[str] = "200", "400", "left"
    streams: int = STREAMS
    most_pause: float = MOST_PAUSE


class Outcome(NamedTuple):
    answers: Answers
    heavy_seconds: float
    short_seconds: float
    pause_seconds: float | None
    growth: int

    def faults(self, case: Case) -> list[str]:
        checks = {
            "a heavy request failed": not self.answers.keys() <= set(case.expected),
            "a short request waited": self.short_seconds > MOST_WAIT,
            "a stream paused": (self.pause_seconds or 0) > case.most_pause,
            "memory grew": self.growth >= MOST_GROWTH,
        }
        return [f"{fault} beside {case.size} of {case.name!r}" for fault, happened in checks.items() if happened]

    def row(self, case: Case) -> str:
        answers = ", ".join(f"{status} ({count})" for status, count in sorted(self.answers.items()))
        pause = "" if self.pause_seconds is None else f"{self.pause_seconds:.3f}"
        seconds = f"{self.heavy_seconds:.2f} | {self.short_seconds:.2f} | {pause}"
        return f"| {case.name} | {case.size} | {answers} | {seconds} | {self.growth / 1e6:.0f} |"


def main() -> None:
    parser = flags.Parser("bench.heavy", __doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help=f"default: {MODEL}")
    add("--cache-dir", default="~/.cache/farstage", metavar="DIR")
    add("--kv-cache-gib", default="0.0625", metavar="N", help="small, so that one prompt can fill it (default: 0.0625)")
    add("--files", type=flags.positive, default=FILES, metavar="N", help=f"the server's limit (default: {FILES})")
    add("--only", default="", metavar="WORDS", help="only the requests whose names hold this")
    given = parser.parse_args()
    claim_files()  # For the crowds' own sockets.
    cache = f"--cache-dir={given.cache_dir}"
    with flags.command(), tempfile.TemporaryDirectory() as toy:
        with Server(
            [f"--model={given.model}", cache, f"--kv-cache-gib={given.kv_cache_gib}"], files=given.files
        ) as server:
            print(f"{given.model}, with {given.files:,} files: {server.summary}\n")
            faults = _run(server, _cases, given.only, is_first=True)
        if any(crowd.is_long and given.only in crowd.name for crowd in crowds()):
            _write_toy(Path(toy))
            with Server([f"--model={toy}", cache], files=given.files) as server:
                faults += _run(server, _long_cases, given.only, is_first=False)
                print(f"\nThe rows with no pause ran on a model of two tiny layers: {server.summary}")
        if faults:
            sys.exit(f"error: {'; '.join(faults)}")


def _cases(client: Connection) -> list[Case]:
    def together(name: str, heavies: Sequence[Heavy]) -> Case:
        return Case(name, len(heavies), [functools.partial(_send, client, heavy) for heavy in heavies])

    context = client.http.get(f"{client.url}/v1/models").json()["data"][0]["max_model_len"]
    kinds = [*heavy_requests(), long_prompt(context - 16)]
    return [
        together("none", []),
        *(together(kind.name, [kind] * count) for kind in kinds for count in (1, AT_ONCE)),
        together("each of the first eight", kinds[:AT_ONCE]),
        *(_case_of(crowd, client) for crowd in crowds() if not crowd.is_long),
    ]


def _long_cases(client: Connection) -> list[Case]:
    """No stream runs beside them: on so small a model it would fill its context within seconds."""
    return [_case_of(crowd, client)._replace(streams=0) for crowd in crowds() if crowd.is_long]


def _case_of(crowd: Crowd, client: Connection) -> Case:
    """A crowd fills every window, so a stream beside it may pause for as long as a short request may take."""
    act = functools.partial(crowd.act, httpx.URL(client.url), crowd.size)
    return Case(crowd.name, crowd.size, [act], crowd.expected, most_pause=MOST_WAIT)


def _write_toy(folder: Path) -> None:
    tiny_llama.write(folder)
    (folder / "config.json").write_text(json.dumps(tiny_llama.CONFIG | {"max_position_embeddings": LONG_CONTEXT}))


def _run(server: Server, cases_for: Callable[[Connection], list[Case]], only: str, is_first: bool) -> list[str]:
    """Prints a row for each case, and returns the faults."""
    process = psutil.Process(server.process.pid)
    faults = []
    with contextlib.closing(Connection(server.url)) as client:
        client.http.headers["Connection"] = "close"  # So each request must get in as a newcomer's would.
        _time_short(client, SHORT)
        memory_before = _memory(process)
        first_schema_seconds = _time_short(client, SHORT_WITH_SCHEMA)
        if is_first:
            print(f"The first schema, which starts the grammars' process, took {first_schema_seconds:.2f} s.\n")
            print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
        for case in cases_for(client):
            if only in case.name:
                memory_before = min(memory_before, _memory(process))  # What it frees must not hide growth.
                outcome = _measure(client, process, case, memory_before)
                print(outcome.row(case), flush=True)
                faults += outcome.faults(case)
    return faults


def _measure(client: Connection, process: psutil.Process, case: Case, memory_before: int) -> Outcome:
    """Short requests, with and without a schema, follow one another for as long as any heavy one is open."""
    over = threading.Event()
    with ThreadPoolExecutor(case.streams + 1 + len(case.clients)) as threads:
        try:
            pauses = [_start_stream(threads, client, over) for _ in range(case.streams)]
            memory = threads.submit(_peak_memory, process, over)
            sent = [threads.submit(_timed, each) for each in case.clients]
            waits: list[float] = []
            for body in itertools.cycle([SHORT, SHORT_WITH_SCHEMA]):
                if len(waits) >= 3 and all(future.done() for future in sent):
                    break
                waits.append(_time_short(client, body))
        finally:
            over.set()
    results = [future.result() for future in sent]
    return Outcome(
        answers=sum((answers for answers, _ in results), Answers()),
        heavy_seconds=max((seconds for _, seconds in results), default=0.0),
        short_seconds=max(waits),
        pause_seconds=max((future.result() for future in pauses), default=None),
        growth=memory.result() - memory_before,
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


def _timed(act: Callable[[], Answers]) -> tuple[Answers, float]:
    start = time.perf_counter()
    return act(), time.perf_counter() - start


def _send(client: Connection, heavy: Heavy) -> Answers:
    timeout = httpx.Timeout(60, read=heavy.leaves_after or 60)
    try:
        status = str(client.http.post(client.url + heavy.route, content=heavy.data, timeout=timeout).status_code)
    except httpx.TransportError as error:
        has_left = heavy.leaves_after and isinstance(error, httpx.ReadTimeout)
        status = "left" if has_left else type(error).__name__
    return Answers([status])


def _peak_memory(process: psutil.Process, over: threading.Event) -> int:
    """Looking at many processes is slow, and must not take a core from the server."""
    peak = 0
    while True:
        start = time.thread_time()
        peak = max(peak, _memory(process))
        if over.wait(max(0.1, 10 * (time.thread_time() - start))):
            return peak


def _memory(process: psutil.Process) -> int:
    """A grammar's process counts only for the pages that it does not share with the one that forked it."""
    total: int = process.memory_info().rss
    children = process.children()
    for descendant in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += descendant.memory_info().rss if descendant in children else descendant.memory_full_info().uss
    return total
