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
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from engine.chat.grammar_worker import COMMAND, MAX_MEMORY, MAX_SECONDS, Answer, Job, Question, Refusal, Spelling
from engine.chat.guidance import GrammarGuide, Recipe
from engine.chat.masks import Masks
from engine.errors import RequestError, StageError
from engine.waiting import turn, wait_until

LARGE = 16 << 10  # Bytes of a recipe. Larger ones are compiled apart, so that they delay no ordinary one.
LARGE_AT_ONCE = 2
SMALL_AT_ONCE = 16
BULKY = 20 << 20  # Bytes of a compiled grammar. Only so many larger ones exist at once, and the others of them wait.
BULKY_AT_ONCE = max(psutil.virtual_memory().total >> 33, 3)  # One for each 8 GiB.
MOST_THREADS = 1024  # One for each late answer, and a process has at most one.
GAVE_UP = f"it takes over {MAX_SECONDS:.0f} s or {MAX_MEMORY >> 20} MiB, or is nested too deep"

# A mask mostly comes within a fraction of a millisecond. Waiting for it lets guesses go with the window being built.
WAIT_ALONE_SECONDS = 0.25  # When there is no other request to delay.
WAIT_BURST_SECONDS = 0.01  # Otherwise, at a stretch, for all grammars together;
WAIT_SHARE = 0.1  # and this share of the time in the long run.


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
    """One compiled grammar, which all the choices of a request share. It takes one question at a time."""

    def __init__(self, link: socket.socket, kill: Callable[[], None], pool: "GrammarPool") -> None:
        self._link = link
        self._incoming = link.makefile("rb")
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        self._pool = pool
        self._late: Future[Answer] | None = None
        self._choices = itertools.count()
        self._open_choices: set[int] = set()
        self.on_end = contextlib.ExitStack()
        self.on_end.callback(kill)
        self.kill = weakref.finalize(self, self.on_end.close)
        weakref.finalize(self, self._incoming.close)
        weakref.finalize(self, link.close)

    def open_choice(self) -> int:
        choice = next(self._choices)
        self._open_choices.add(choice)
        return choice

    def close_choice(self, choice: int) -> None:
        self._open_choices.discard(choice)
        if not self._open_choices:
            self.kill()

    def compile(self, job: bytes, abandoned: threading.Event) -> Refusal | int:
        """Returns the bytes that the grammar takes."""
        try:
            self._link.sendall(job)
            wait_until(self._has_come, abandoned)
            outcome: Refusal | int = pickle.load(self._incoming)
        except (OSError, EOFError, pickle.UnpicklingError):
            return Refusal(None, GAVE_UP)
        return outcome

    @property
    def is_busy(self) -> bool:
        return self._late is not None and not self._late.done()

    def ask(self, question: Question) -> Answer | Future[Answer]:
        """For the engine's thread, while it is not busy. A late answer wakes the engine."""
        with contextlib.suppress(OSError):  # It has died, which reading will show.
            self._link.sendall(pickle.dumps(question))
        if self._pool.patience.wait(self._has_come):
            return self._receive()
        self._late = self._pool.later(self._receive)
        return self._late

    def _has_come(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def _receive(self) -> Answer:
        try:
            answer: Answer = pickle.load(self._incoming)
        except (OSError, EOFError, pickle.UnpicklingError):
            return Answer(fault=GAVE_UP)
        return answer


class GrammarPool:
    """Any thread may use it. No process is started before the first grammar."""

    def __init__(
        self,
        spelling: Spelling,
        spell: Callable[[int], bytes],
        wake: Callable[[], None],
        is_alone: Callable[[], bool],
    ) -> None:
        self.masks = Masks(spelling.size, spelling.stops)
        self._spell = spell
        self.patience = Patience(is_alone)
        self._spelling = spelling
        self._wake = wake
        self._lock = threading.Lock()
        self._forker: _Forker | None = None
        self._is_closed = False
        self._large_turns = threading.Semaphore(LARGE_AT_ONCE)
        self._small_turns = threading.Semaphore(SMALL_AT_ONCE)
        self._bulky_turns = threading.Semaphore(BULKY_AT_ONCE)
        self._readers = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="masks")
        self._processes = weakref.WeakValueDictionary[Recipe, GrammarProcess]()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._forker:
                self._forker.close()
        self._readers.shutdown(wait=False)

    def guide(self, recipe: Recipe, abandoned: threading.Event | None = None) -> GrammarGuide:
        """Compiles the grammar, unless another choice has. Raises `AbandonedError` once `abandoned` is set."""
        process = self._processes.get(recipe)
        if process is None or not process.kill.alive:
            process = self._start(recipe, abandoned or threading.Event())
            self._processes[recipe] = process
        return GrammarGuide(process, self.masks, self._spell, recipe.free)

    def later(self, receive: Callable[[], Answer]) -> Future[Answer]:
        future = self._readers.submit(receive)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _start(self, recipe: Recipe, abandoned: threading.Event) -> GrammarProcess:
        if not self._spelling.stops:
            raise recipe.refusal("the model has no end token, with which to end a grammar")
        process, memory = self._compile(recipe, abandoned)
        if memory <= BULKY:
            return process
        with contextlib.ExitStack() as held:
            if self._bulky_turns.acquire(blocking=False):
                held.callback(self._bulky_turns.release)
            else:  # It must not keep its memory while it waits.
                process.kill()
                held.enter_context(turn(self._bulky_turns, abandoned))
                process, _ = self._compile(recipe, abandoned)
            process.on_end.push(held.pop_all())
        return process

    def _compile(self, recipe: Recipe, abandoned: threading.Event) -> tuple[GrammarProcess, int]:
        is_large = len(pickle.dumps(recipe.write)) > LARGE
        with turn(self._large_turns if is_large else self._small_turns, abandoned):
            process = GrammarProcess(*self._running_forker().fork(), self)
            try:
                outcome = process.compile(pickle.dumps(Job(recipe.write, is_large)), abandoned)
                if isinstance(outcome, Refusal):
                    field, reason = outcome
                    raise RequestError(field, reason) if field else recipe.refusal(reason)
            except BaseException:
                process.kill()
                raise
        return process, outcome

    def _running_forker(self) -> "_Forker":
        with self._lock:
            if self._is_closed:
                raise StageError("the engine is closed")
            if self._forker is None or not self._forker.is_running:
                self._forker = _Forker(self._spelling)
            return self._forker


class _Forker:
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
                [sys.executable, "-P", "-m", "engine.chat.grammar_worker", str(theirs.fileno())],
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
