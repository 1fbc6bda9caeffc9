"""Times the scheduler of the checkout that it is run in, which may be release 0.2.0.

`scheduler.py` runs it by its path. It reads turns as JSON, and prints what one replay of them took.
"""

import gc
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STAGE_SECONDS = 0.003
HEAD_STEP_SECONDS = 0.0003
RTT_MS = 25
ROW_BYTES = 4 * 3072


class Stopwatch:
    """Counts only while every request is decoding."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.windows = 0
        self.rows = 0

    def timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(scheduler: Any, *arguments: Any) -> Any:
            queues = getattr(scheduler, "roster", None) or scheduler.queues
            counts = not queues.waiting and all(sequence.decoding for sequence in queues.running)
            start = time.perf_counter()
            result = method(scheduler, *arguments)
            if counts:
                self.seconds += time.perf_counter() - start
            if counts and result and method.__name__ == "next_window":
                self.windows += 1
                self.rows += result.rows
            return result

        return wrapper


def main() -> None:
    given = json.load(sys.stdin)
    is_release = Path("bench/world.py").exists()
    replay = importlib.import_module("bench.replay" if is_release else "bench.simulator.replay")
    scheduler = importlib.import_module("engine.scheduler.scheduler").Scheduler
    from engine import Speculation
    from transport.emulator import Link

    stopwatch = Stopwatch()
    for name in "next_window", "on_reply", "notice" if is_release else "cancelled_rows":
        setattr(scheduler, name, stopwatch.timed(getattr(scheduler, name)))
    if is_release:
        head: dict[str, Any] = {"mtp_step": HEAD_STEP_SECONDS}
    else:
        head = {"head": importlib.import_module("engine.window").HeadCosts(level=HEAD_STEP_SECONDS)}
    hosts = replay.Hosts([lambda window: STAGE_SECONDS] * 2, Link(RTT_MS), ROW_BYTES, **head)
    turns = [replay.Turn(*turn) for turn in given["turns"]]
    gc.freeze()  # As the server does once it is ready.
    outcome = replay.replay(hosts, turns, Speculation(strategy=given["strategy"]), given["requests"], True)
    result = {"microseconds": 1e6 * stopwatch.seconds / stopwatch.windows, "rows": stopwatch.rows / stopwatch.windows}
    print(json.dumps(result | {"tokens_per_trip": outcome.per_trip}))


if __name__ == "__main__":
    main()
