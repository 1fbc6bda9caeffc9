"""The server's end of the grammar processes: starts them, asks them for masks, and kills them."""

import contextlib
import itertools
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from engine.chat.grammars.worker import (
    COMMAND,
    MAX_MEMORY,
    MAX_SECONDS,
    GrammarRefusal,
    MaskAnswer,
    MaskQuestion,
    Spelling,
)
from engine.waiting import wait_until

GAVE_UP = f"it takes over {MAX_SECONDS:.0f} s or {MAX_MEMORY >> 20} MiB, or is nested too deep"

# A mask mostly comes within a fraction of a millisecond. Waiting for it lets guesses go with the window being built.
WAIT_ALONE_SECONDS = 0.25  # When there is no other request to delay.
WAIT_BURST_SECONDS = 0.01  # Otherwise, at a stretch, for all grammars together;
WAIT_SHARE = 0.1  # and this share of the time in the long run.

Later = Callable[[Callable[[], MaskAnswer]], Future[MaskAnswer]]  # Waits for an answer on another thread.


class Patience:
    """How long the engine's thread may wait for masks."""

    def __init__(self, is_alone: Callable[[], bool]) -> None:
        self._is_alone = is_alone
        self._saved = WAIT_BURST_SECONDS
        self._counted_at = time.monotonic()

    def wait(self, has_come: Callable[[float], bool]) -> bool:
        if self._is_alone():
            return has_come(WAIT_ALONE_SECONDS)
        began = time.monotonic()
        self._saved = min(self._saved + WAIT_SHARE * (began - self._counted_at), WAIT_BURST_SECONDS)
        came = has_come(max(self._saved, 0.0))
        self._counted_at = time.monotonic()
        self._saved -= self._counted_at - began
        return came


class GrammarProcess:
    """One compiled grammar. It takes one question at a time."""

    def __init__(self, link: socket.socket, kill: Callable[[], None], patience: Patience, later: Later) -> None:
        self._link = link
        self._incoming = link.makefile("rb")
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        self._patience = patience
        self._later = later
        self._late: Future[MaskAnswer] | None = None
        self._kill = weakref.finalize(self, kill)
        weakref.finalize(self, self._incoming.close)
        weakref.finalize(self, link.close)

    def kill(self) -> None:
        self._kill()

    def compile(self, job: bytes, abandoned: threading.Event) -> GrammarRefusal | int:
        """Returns the bytes that the grammar takes."""
        try:
            self._link.sendall(job)
            wait_until(self._has_come, abandoned)
            outcome: GrammarRefusal | int = pickle.load(self._incoming)
        except (OSError, EOFError, pickle.UnpicklingError):
            return GrammarRefusal(None, GAVE_UP)
        return outcome

    @property
    def is_busy(self) -> bool:
        return self._late is not None and not self._late.done()

    def ask(self, question: MaskQuestion) -> MaskAnswer | Future[MaskAnswer]:
        """For the engine's thread, while it is not busy. A late answer wakes the engine."""
        with contextlib.suppress(OSError):  # It has died, which reading will show.
            self._link.sendall(pickle.dumps(question))
        if self._patience.wait(self._has_come):
            return self._receive()
        self._late = self._later(self._receive)
        return self._late

    def _has_come(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def _receive(self) -> MaskAnswer:
        try:
            answer: MaskAnswer = pickle.load(self._incoming)
        except (OSError, EOFError, pickle.UnpicklingError):
            return MaskAnswer(fault=GAVE_UP)
        return answer


class Forker:
    """The process that holds the vocabulary. It ends, with its children, when its socket closes."""

    def __init__(self, spelling: Spelling) -> None:
        self._numbers = itertools.count()
        self._control, theirs = socket.socketpair()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment |= {
            "TOKENIZERS_PARALLELISM": "false",
            "OPENBLAS_NUM_THREADS": "1",
        }  # Threads do not survive a fork.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.chat.grammars.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the server.
            )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump(spelling, pipe)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> tuple[socket.socket, Callable[[], None]]:
        """The link to a new child, and how to kill it."""
        command = COMMAND.pack(next(self._numbers))
        link, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [command], [theirs.fileno()])

        def kill() -> None:
            with contextlib.suppress(OSError):
                self._control.sendall(command)

        return link, kill

    def close(self) -> None:
        self._control.close()
        self._process.wait()
