"""The server's end of the grammar processes: starts them, asks them for masks, and kills them."""

import collections
import contextlib
import functools
import hashlib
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
from typing import TypeVar

import psutil

from engine.chat.grammar_worker import COMMAND, MAX_MEMORY, MAX_SECONDS, Answer, Job, Question, Refusal, Spelling
from engine.chat.guidance import GrammarGuide, Recipe
from engine.chat.masks import Masks
from engine.chat.shared_grammar import Process, SharedGrammar
from engine.errors import BusyError, RequestError, StageError
from engine.waiting import turn, wait_until

LARGE = 16 << 10  # Bytes of a recipe. Larger ones are compiled apart, so that they delay no ordinary one.
LARGE_AT_ONCE = 2
SMALL_AT_ONCE = 16
BULKY = 20 << 20  # Bytes of a compiled grammar. Only so many larger ones run at once, and the others of them wait.
BULKY_AT_ONCE = max(psutil.virtual_memory().total >> 33, 3)  # One for each 8 GiB.
MOST_THREADS = 1024  # One for each late answer, and a process has at most one.
MOST_CHECKED = 4096  # Grammars that are remembered to be sound.
GAVE_UP = f"it takes over {MAX_SECONDS:.0f} s or {MAX_MEMORY >> 20} MiB, or is nested too deep"

# A mask mostly comes within a fraction of a millisecond. Waiting for it lets guesses go with the window being built.
WAIT_ALONE_SECONDS = 0.25  # When there is no other request to delay.
WAIT_BURST_SECONDS = 0.01  # Otherwise, at a stretch, for all grammars together;
WAIT_SHARE = 0.1  # and this share of the time in the long run.

Result = TypeVar("Result")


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

    def __init__(self, link: socket.socket, kill: Callable[[], None], pool: "GrammarPool") -> None:
        self._link = link
        self._incoming = link.makefile("rb")
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        self._pool = pool
        self._late: Future[Answer] | None = None
        self._kill = weakref.finalize(self, kill)
        weakref.finalize(self, self._incoming.close)
        weakref.finalize(self, link.close)

    def kill(self) -> None:
        self._kill()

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
        has_free_lane: Callable[[], bool],
    ) -> None:
        self.masks = Masks(spelling.size, spelling.stops)
        self._spell = spell
        self.patience = Patience(is_alone)
        self._spelling = spelling
        self._wake = wake
        self._has_free_lane = has_free_lane
        self._lock = threading.Lock()
        self._forker: _Forker | None = None
        self._is_closed = False
        self._large_turns = threading.Semaphore(LARGE_AT_ONCE)
        self._small_turns = threading.Semaphore(SMALL_AT_ONCE)
        self._bulky_turns = threading.Semaphore(BULKY_AT_ONCE)
        self._readers = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="masks")
        self._grammars = weakref.WeakValueDictionary[Recipe, SharedGrammar]()
        # Whether each is bulky, by a hash of its tenant and its recipe. The least recently used is first.
        self._checked = collections.OrderedDict[bytes, bool]()
        self._checked_lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._forker:
                self._forker.close()
        self._readers.shutdown(wait=False)

    def guide(self, recipe: Recipe, tenant: bytes, abandoned: threading.Event | None = None) -> GrammarGuide:
        """Checks the grammar, unless another choice has. Raises `AbandonedError` once `abandoned` is set."""
        grammar = self._grammars.get(recipe)
        if grammar is None:
            grammar = self._grammars[recipe] = self._check(recipe, tenant, abandoned or threading.Event())
        return GrammarGuide(grammar, self.masks, self._spell, recipe.free)

    def later(self, work: Callable[[], Result]) -> Future[Result]:
        future = self._readers.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _check(self, recipe: Recipe, tenant: bytes, abandoned: threading.Event) -> SharedGrammar:
        """A grammar is compiled before its request is queued, so that a refusal can still be a 400."""
        if not self._spelling.stops:
            raise recipe.refusal("the model has no end token, with which to end a grammar")
        written = pickle.dumps(recipe.write)
        is_large = len(written) > LARGE
        key = hashlib.sha256(tenant + written).digest()
        process = None
        if (is_bulky := self._checked.get(key)) is None:
            with turn(self._large_turns if is_large else self._small_turns, abandoned):
                process, memory = self._compile(recipe, is_large, abandoned)
            is_bulky = memory > BULKY
        self._remember(key, is_bulky)
        compile_ = functools.partial(self._compile_later, recipe, is_large)
        grammar = SharedGrammar(compile_, self._bulky_turns if is_bulky else None, self._wake)
        if process and self._has_free_lane():
            grammar.adopt(process)
        elif process:
            process.kill()
        return grammar

    def _remember(self, key: bytes, is_bulky: bool) -> None:
        with self._checked_lock:
            self._checked[key] = is_bulky
            self._checked.move_to_end(key)
            if len(self._checked) > MOST_CHECKED:
                self._checked.popitem(last=False)

    def _compile_later(self, recipe: Recipe, is_large: bool, abandoned: threading.Event) -> Future[Process]:
        """For a request that has a lane. Lanes bound how many there are, so a small grammar needs no turn."""

        def work() -> Process:
            with turn(self._large_turns, abandoned) if is_large else contextlib.nullcontext():
                return self._compile(recipe, is_large, abandoned)[0]

        return self.later(work)

    def _compile(self, recipe: Recipe, is_large: bool, abandoned: threading.Event) -> tuple[GrammarProcess, int]:
        try:
            process = GrammarProcess(*self._running_forker().fork(), self)
        except OSError as error:
            raise BusyError(f"no process could be started for the grammar: {error.strerror}") from None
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
