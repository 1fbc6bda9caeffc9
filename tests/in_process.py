"""Spares a test the two slow parts of starting: a new process, and buckets that the test is not about."""

import contextlib
import io
import logging
import signal
import subprocess
import sys
from unittest import mock

from engine.window import CPU_WINDOW_ROWS

LOGGERS = "engine", "models", "bench", "__main__"


@contextlib.contextmanager
def buckets(*smaller):
    """Stages of this process have these and the largest. Each must be both loaded and run within it."""
    sizes = (*smaller, CPU_WINDOW_ROWS)
    with mock.patch("engine.stage.input_batch.BUCKETS", sizes):
        yield


def run_main(main, *arguments):
    """Like `run_module`, but blind to what native libraries print."""
    argv, stderr, status = ["", *map(str, arguments)], io.StringIO(), 0
    with _restoring_logs_and_signals(), mock.patch.object(sys, "argv", argv), contextlib.redirect_stderr(stderr):
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
    if isinstance(status, str):
        print(status, file=stderr)
        status = 1
    return subprocess.CompletedProcess(argv, status, stderr=stderr.getvalue())


@contextlib.contextmanager
def _restoring_logs_and_signals():
    """A command sets them up as if the process were its own."""
    with contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, number, signal.getsignal(number))
        for logger in map(logging.getLogger, LOGGERS):
            stack.enter_context(mock.patch.multiple(logger, handlers=[], propagate=logger.propagate))
            stack.callback(logger.setLevel, logger.level)
        yield
