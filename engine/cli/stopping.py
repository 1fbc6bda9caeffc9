"""Makes sure that SIGTERM or Ctrl-C ends a command that is still starting.

Python raises KeyboardInterrupt wherever the main thread happens to be. Inside a finaliser, or the callback that JAX
gives the garbage collector, it can only be dropped; and an import may turn it into another error, or swallow it.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

STATUS = 130  # As `flags.command` exits after an interrupt.
GRACE_SECONDS = 5.0  # For which an interrupted command may tidy up, before the process ends without it.
AGAIN_SECONDS = 0.05  # For the main thread to leave the callback that dropped the interrupt.


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Within it both signals raise KeyboardInterrupt, until the command gives them handlers of its own."""
    watcher = _Watcher()
    report_others = sys.unraisablehook

    def note_dropped(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            watcher.events.put("dropped")
        else:
            report_others(unraisable)

    sys.unraisablehook = note_dropped
    signal.signal(signal.SIGTERM, watcher.interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell sets that for a job in the background.
        signal.signal(signal.SIGINT, watcher.interrupt)
    try:
        yield
    except Exception:
        if watcher.number:
            raise KeyboardInterrupt from None
        raise
    finally:
        watcher.events.put("ended")
        sys.unraisablehook = report_others


class _Watcher:
    def __init__(self) -> None:
        self.number = 0  # Of the last signal.
        self.events: queue.SimpleQueue[str] = queue.SimpleQueue()  # Its `put` is safe in a signal's handler.
        threading.Thread(target=self._watch, name="stopping", daemon=True).start()

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        self.number = number
        self.events.put("signalled")
        raise KeyboardInterrupt

    def _watch(self) -> None:
        event = self.events.get()
        deadline = time.monotonic() + GRACE_SECONDS
        while event != "ended":
            if event == "dropped":
                time.sleep(AGAIN_SECONDS)
                signal.pthread_kill(threading.main_thread().ident or 0, self.number or signal.SIGINT)
            try:
                event = self.events.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                os._exit(STATUS)
