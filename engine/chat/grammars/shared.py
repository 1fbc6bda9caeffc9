"""The grammar that a request's choices share. It has a process only while one of them runs."""

import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from engine.chat.grammars.process import GrammarProcess
from engine.chat.grammars.worker import MaskAnswer, MaskQuestion

Compile = Callable[[threading.Event], Future[GrammarProcess]]  # Setting the event gives the compilation up.


class SharedGrammar:
    """Any thread may close a choice. Once the request is submitted, only the engine's thread does more."""

    def __init__(self, compile_: Compile, bulky_turns: threading.Semaphore, wake: Callable[[], None]) -> None:
        self._compile = compile_
        self._turns: threading.Semaphore | None = bulky_turns  # A bulky grammar's process needs one. Others have None.
        self._wake = wake
        self._lock = threading.Lock()
        self._choices = itertools.count()
        self._open: set[int] = set()
        self._running: set[int] = set()
        self._process: Future[GrammarProcess] | None = None
        self._end_process: Callable[[], object] = lambda: None
        self.checked: Future[None] = Future()  # Its pool replaces or completes this before any choice is opened.
        self.is_over = threading.Event()  # Every choice has been closed.

    def pass_check(self, is_bulky: bool, process: GrammarProcess | None) -> None:
        """With the `process` that checked it, for a request that is likely to start at once."""
        with self._lock:
            if not is_bulky:
                self._turns = None
            if process and not self.is_over.is_set() and self._take_turn():
                compiled: Future[GrammarProcess] = Future()
                compiled.set_result(process)
                self._hold(compiled, threading.Event())
            elif process:
                process.kill()

    def open_choice(self) -> int:
        choice = next(self._choices)
        self._open.add(choice)
        return choice

    def close_choice(self, choice: int) -> None:
        self._open.discard(choice)
        if not self._open:
            self.is_over.set()
            self.checked.cancel()
        self.release(choice)

    def acquire(self, choice: int) -> bool:
        with self._lock:
            if choice not in self._open:
                return False  # Its cancellation is on the way to the scheduler.
            if self._process is None:
                if not self._take_turn():
                    return False
                abandoned = threading.Event()
                self._hold(self._compile(abandoned), abandoned)
            self._running.add(choice)
            return True

    def release(self, choice: int) -> None:
        with self._lock:
            self._running.discard(choice)
            if not self._running:
                self._process = None
                self._end_process()

    @property
    def is_busy(self) -> bool:
        process = self._process
        if process is None or not process.done():
            return True
        return not process.exception() and process.result().is_busy

    def ask(self, question: MaskQuestion) -> MaskAnswer | Future[MaskAnswer]:
        process = self._process
        if process is None:
            return MaskAnswer(fault="the reply has ended")
        if error := process.exception():
            return MaskAnswer(fault=str(error))
        return process.result().ask(question)

    def _take_turn(self) -> bool:
        return self._turns is None or self._turns.acquire(blocking=False)

    def _hold(self, process: Future[GrammarProcess], abandoned: threading.Event) -> None:
        self._process = process
        # A request that is refused after its grammar was checked closes no choice, so this is a finalizer.
        self._end_process = weakref.finalize(self, _end, process, abandoned, self._turns, self._wake)


def _end(
    process: Future[GrammarProcess],
    abandoned: threading.Event,
    turns: threading.Semaphore | None,
    wake: Callable[[], None],
) -> None:
    def kill(compiled: Future[GrammarProcess]) -> None:
        if not compiled.exception():
            compiled.result().kill()
        if turns:
            turns.release()
            wake()

    abandoned.set()
    process.add_done_callback(kill)
