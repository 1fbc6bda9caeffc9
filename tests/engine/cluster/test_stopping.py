"""A signal ends a worker that is starting, wherever Python happens to raise it."""

import subprocess
import sys

import pytest

from tests.helpers import PATIENCE, ROOT

WORKER = """
import gc, signal, sys, time
from engine.cli import serve, stopping

place, number = sys.argv[1], signal.Signals[sys.argv[2]]
signal.signal(signal.SIGINT, signal.default_int_handler)


def collecting(phase, info):
    gc.callbacks.remove(collecting)
    signal.raise_signal(number)


def start(settings):
    try:
        if place == "collector":
            gc.callbacks.append(collecting)
            gc.collect()
        else:
            try:
                signal.raise_signal(number)
            except KeyboardInterrupt:
                if place == "import":
                    raise ImportError("initialization failed")
        time.sleep(3600)
    finally:
        print("tidied")


stopping.GRACE_SECONDS = 0.1 if place == "swallowed" else 3600
serve.claim_platform = start
sys.argv[1:] = "--listen", "127.0.0.1:0"
serve.main()
"""


@pytest.mark.parametrize(
    ("place", "number"),
    [("collector", "SIGTERM"), ("collector", "SIGINT"), ("import", "SIGTERM"), ("swallowed", "SIGTERM")],
)
def test_a_signal_is_never_lost_while_a_worker_starts(place, number):
    command = [sys.executable, "-c", WORKER, place, number]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (130, "")
    assert ("tidied" in done.stdout) == (place != "swallowed")
