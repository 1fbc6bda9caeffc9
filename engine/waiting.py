"""Waits that end when the client for whom they are made has left."""

import contextlib
import threading
from collections.abc import Callable, Iterator

LOOK_SECONDS = 0.05  # How soon a wait notices that.


class AbandonedError(Exception):
    """The client has left."""


def wait_until(has_come: Callable[[float], bool], abandoned: threading.Event) -> None:
    """`has_come` waits for at most so many seconds."""
    while not abandoned.is_set():
        if has_come(LOOK_SECONDS):
            return
    raise AbandonedError


@contextlib.contextmanager
def turn(turns: threading.Semaphore, abandoned: threading.Event) -> Iterator[None]:
    wait_until(lambda seconds: turns.acquire(timeout=seconds), abandoned)
    try:
        yield
    finally:
        turns.release()
