"""Times the scheduler of the checkout that it is run in.

`scheduler.py` runs it by its path. It reads turns as JSON, and prints what one replay of them took.
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from bench.simulator import replay
from engine import Speculation
from engine.scheduler.scheduler import Scheduler
from engine.window import HeadCosts
from transport.emulator import Link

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
            queues = scheduler.queues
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
    stopwatch = Stopwatch()
    for name in "next_window", "on_output", "cancelled_rows":
        setattr(Scheduler, name, stopwatch.timed(getattr(Scheduler, name)))
    head = HeadCosts(level=HEAD_STEP_SECONDS)
    hosts = replay.Hosts([lambda window: STAGE_SECONDS] * 2, Link(RTT_MS), ROW_BYTES, head=head)
    turns = [replay.Turn(*turn) for turn in given["turns"]]
    gc.freeze()  # As the server does once it is ready.
    outcome = replay.replay(hosts, turns, Speculation(strategy=given["strategy"]), given["requests"], True)
    result = {"microseconds": 1e6 * stopwatch.seconds / stopwatch.windows, "rows": stopwatch.rows / stopwatch.windows}
    print(json.dumps(result | {"tokens_per_trip": outcome.per_trip}))


if __name__ == "__main__":
    main()
