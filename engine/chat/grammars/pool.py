"""Checks each request's grammar, and compiles it again for as long as that request runs."""

import collections
import functools
import hashlib
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import psutil

from engine.chat.grammars.guidance import GrammarGuide, GrammarSpec
from engine.chat.grammars.masks import Masks
from engine.chat.grammars.process import Forker, GrammarProcess, Patience
from engine.chat.grammars.shared import SharedGrammar
from engine.chat.grammars.worker import GrammarJob, GrammarRefusal, Spelling
from engine.errors import BusyError, RequestError, StageError

LARGE = 16 << 10  # Bytes of a recipe. Larger ones are compiled apart, so that they delay no ordinary one.
LARGE_AT_ONCE = 2
MOST_LARGE_UNCHECKED = 64
SMALL_AT_ONCE = 16
UNHURRIED_AT_ONCE = max((os.cpu_count() or 1) // 4, 1)  # Checks for requests that must wait for a lane anyway.
BULKY = 20 << 20  # Bytes of a compiled grammar. Only so many larger ones run at once, and the others of them wait.
BULKY_AT_ONCE = max(psutil.virtual_memory().total >> 33, 3)  # One for each 8 GiB.
MOST_THREADS = 1024  # One for each running request whose grammar is being compiled, or whose answer is late.
MOST_CHECKED = 4096  # Grammars that are remembered to be sound.

Result = TypeVar("Result")


class GrammarSource(NamedTuple):
    """A recipe as it is kept while its request waits. Pickled, a schema takes a tenth of the memory."""

    field: str
    write: bytes

    @property
    def is_large(self) -> bool:
        return len(self.write) > LARGE

    def refusal(self, reason: object) -> RequestError:
        return RequestError(self.field, f"it cannot be enforced: {reason}")


class GrammarPool:
    """Any thread may use it. No process is started before the first grammar."""

    def __init__(
        self,
        spelling: Spelling,
        spell: Callable[[int], bytes],
        wake: Callable[[], None],
        is_alone: Callable[[], bool],
        free_lanes: Callable[[], int],
    ) -> None:
        self.masks = Masks(spelling.size, spelling.stops)
        self._spell = spell
        self._patience = Patience(is_alone)
        self._spelling = spelling
        self._wake = wake
        self._free_lanes = free_lanes
        self._forker_lock = threading.Lock()
        self._forker: Forker | None = None
        self._is_closed = False
        self._bulky_turns = threading.Semaphore(BULKY_AT_ONCE)
        self._small_checks = ThreadPoolExecutor(SMALL_AT_ONCE, thread_name_prefix="grammars")
        self._large_checks = ThreadPoolExecutor(LARGE_AT_ONCE, thread_name_prefix="grammars")
        self._unhurried_checks = ThreadPoolExecutor(UNHURRIED_AT_ONCE, thread_name_prefix="grammars")
        self._large_starts = ThreadPoolExecutor(LARGE_AT_ONCE, thread_name_prefix="grammars")
        self._readers = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="masks")
        self._lock = threading.RLock()  # For the rest.
        self._grammars = weakref.WeakKeyDictionary[GrammarSpec, SharedGrammar]()
        self._unchecked = collections.Counter[ThreadPoolExecutor]()
        # Whether each is bulky, by a hash of its tenant and its recipe. The least recently used is first.
        self._checked = collections.OrderedDict[bytes, bool]()

    def close(self) -> None:
        with self._forker_lock:
            self._is_closed = True
            if self._forker:
                self._forker.close()
        for threads in (
            self._small_checks,
            self._large_checks,
            self._unhurried_checks,
            self._large_starts,
            self._readers,
        ):
            threads.shutdown(wait=False)

    def guide(self, recipe: GrammarSpec, tenant: bytes) -> GrammarGuide:
        """Starts the grammar's check, unless another choice has. It comes before the queue, so a refusal is a 400."""
        with self._lock:
            grammar = self._grammars.get(recipe)
            if grammar is None or grammar.is_over.is_set():
                grammar = self._grammars[recipe] = self._share(
                    GrammarSource(recipe.field, pickle.dumps(recipe.write)), tenant
                )
        return GrammarGuide(grammar, self.masks, self._spell, recipe.free)

    def _share(self, source: GrammarSource, tenant: bytes) -> SharedGrammar:
        if not self._spelling.stops:
            raise source.refusal("the model has no end token, with which to end a grammar")
        grammar = SharedGrammar(functools.partial(self._start, source), self._bulky_turns, self._wake)
        key = hashlib.sha256(tenant + source.write).digest()
        if key in self._checked:
            self._checked.move_to_end(key)
            grammar.pass_check(self._checked[key], process=None)
            grammar.checked.set_result(None)
            return grammar
        starts_at_once = self._unchecked[self._small_checks] < self._free_lanes()
        threads = self._small_checks if starts_at_once else self._unhurried_checks
        if source.is_large:
            threads = self._large_checks
            if self._unchecked[threads] >= MOST_LARGE_UNCHECKED:
                raise BusyError(f"{MOST_LARGE_UNCHECKED} large grammars are waiting to be compiled")
        self._count_unchecked(threads, 1)
        grammar.checked = threads.submit(self._check, grammar, source, key, starts_at_once)
        grammar.checked.add_done_callback(lambda _: self._count_unchecked(threads, -1))
        return grammar

    def _count_unchecked(self, threads: ThreadPoolExecutor, change: int) -> None:
        with self._lock:
            self._unchecked[threads] += change

    def _check(self, grammar: SharedGrammar, source: GrammarSource, key: bytes, starts_at_once: bool) -> None:
        process, memory = self._compile(source, grammar.is_over, gives_way=source.is_large or not starts_at_once)
        is_kept = starts_at_once and self._free_lanes() > 0
        if not is_kept:
            process.kill()
        grammar.pass_check(memory > BULKY, process if is_kept else None)
        with self._lock:
            self._checked[key] = memory > BULKY
            if len(self._checked) > MOST_CHECKED:
                self._checked.popitem(last=False)

    def _start(self, source: GrammarSource, abandoned: threading.Event) -> Future[GrammarProcess]:
        """For a request that has a lane. Lanes bound how many there are, so a small grammar waits for no other."""
        threads = self._large_starts if source.is_large else self._readers
        return self._later(threads, lambda: self._compile(source, abandoned, gives_way=source.is_large)[0])

    def _later(self, threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
        future = threads.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _compile(
        self, source: GrammarSource, abandoned: threading.Event, gives_way: bool
    ) -> tuple[GrammarProcess, int]:
        try:
            link, kill = self._running_forker().fork()
        except OSError as error:
            raise BusyError(f"no process could be started for the grammar: {error.strerror}") from None
        process = GrammarProcess(link, kill, self._patience, functools.partial(self._later, self._readers))
        try:
            outcome = process.compile(pickle.dumps(GrammarJob(source.write, gives_way)), abandoned)
            if isinstance(outcome, GrammarRefusal):
                field, reason = outcome
                raise RequestError(field, reason) if field else source.refusal(reason)
        except BaseException:
            process.kill()
            raise
        return process, outcome

    def _running_forker(self) -> Forker:
        with self._forker_lock:
            if self._is_closed:
                raise StageError("the engine is closed")
            if self._forker is None or not self._forker.is_running:
                self._forker = Forker(self._spelling)
            return self._forker
