"""Waits that end when the client for whom they are made has left."""

import threading
from collections.abc import Callable

LOOK_SECONDS = 0.05  # How soon a wait notices that.


class AbandonedError(Exception):
    """The client has left."""


def wait_until(has_come: Callable[[float], bool], abandoned: threading.Event) -> None:
    """`has_come` waits for at most so many seconds."""
    while not abandoned.is_set():
        if has_come(LOOK_SECONDS):
            return
    raise AbandonedError
