"""What proposers remember between requests. Each tenant has its own, and all of it together is bounded.

Long texts are indexed by an executor with one thread, so that no request holds up the engine's. Only that thread
touches a tenant's idle indexes, and only the engine's an index that has been built.
"""

import collections
import functools
import weakref
from array import array
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

import numpy as np

from engine.speculation.library import OutputBuffer, SpeculationLibrary, pack_integers

Result = TypeVar("Result")

HISTORY_LONGEST = 32  # The longest suffix matched in earlier replies.
TENANT_TOKENS = 50_000  # Of replies. When they are reached, the older half goes.
LONGEST_ADDITION = 4096  # Tokens that the engine's thread adds to the history's index, in about a millisecond.
WORTH_KEEPING = 1024  # Tokens of a conversation.
IDLE_TOKENS = 300_000
IDLE_INDEXES = 16
ALL_TOKENS = 500_000  # Past these, the tenant that has been away longest is forgotten.
TENANT_OVERHEAD = 100  # What a tenant counts as, in tokens, however little it has said.
BREAK = -1  # Stands between replies.
MOST_NEXT_TOKENS = 5


class SuffixIndex:
    """`csrc/suffix_index.h`."""

    def __init__(self, library: SpeculationLibrary, longest: int, handle: int | None = None) -> None:
        self._library = library
        self.longest = longest
        self.handle: int = handle or library.index_new(longest)

    def __del__(self) -> None:
        self._library.index_free(self.handle)

    @property
    def size(self) -> int:
        size: int = self._library.index_size(self.handle)
        return size

    def extend(self, tokens: Sequence[int]) -> "SuffixIndex":
        if tokens:
            self._library.index_extend(self.handle, pack_integers(tokens), len(tokens))
        return self

    def copy(self) -> "SuffixIndex":
        return SuffixIndex(self._library, self.longest, self._library.index_copy(self.handle))

    def next_tokens(self, context: Sequence[int]) -> list[tuple[int, int]]:
        """The tokens that it offers after a context, each with the length of its match."""
        out = OutputBuffer("i", 2 * MOST_NEXT_TOKENS)
        words = out.first(
            2 * self._library.index_next_tokens(self.handle, pack_integers(context), len(context), out.address)
        )
        return list(zip(words[::2], words[1::2], strict=True))


class InlineExecutor(Executor):
    """For short work, and for virtual time."""

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


INLINE = InlineExecutor()


class IdleIndex(NamedTuple):
    tokens: np.ndarray
    suffixes: SuffixIndex


class TenantMemory:
    """Only replies are drafted from: an agent's earlier prompts are in its next one."""

    def __init__(self, library: SpeculationLibrary, executor: Executor, on_resize: Callable[[], None]) -> None:
        """Either thread calls `on_resize`, after `size` may have changed."""
        self.library = library
        self.handle: int = library.memory_new()
        self._executor = executor
        self._on_resize = on_resize
        self._replies = array("i")
        self._history: Future[SuffixIndex] | None = None
        self._unindexed = 0  # How many of the last tokens of its replies that index lacks.
        self._common = weakref.WeakValueDictionary[int, Future[SuffixIndex]]()  # By the identity of a prompt.
        self._idle: list[IdleIndex] = []  # Oldest first.
        self._idle_tokens = 0

    def __del__(self) -> None:
        self.library.memory_free(self.handle)

    @property
    def size(self) -> int:
        """In tokens. The vocabulary bounds what is kept for recycling."""
        recycled: int = self.library.memory_size(self.handle)
        return TENANT_OVERHEAD + len(self._replies) + self._idle_tokens + recycled

    def index(self, text: Sequence[int], longest: int, *, resumes: bool = False) -> Future[SuffixIndex]:
        """If it `resumes` an idle conversation, the index may also hold text that the client has since dropped."""
        if len(text) < WORTH_KEEPING // 2:  # Too short to resume one, and quicker than waking a thread.
            return INLINE.submit(self._index_afresh, text, longest)
        return self._executor.submit(self._resume if resumes else self._index_afresh, text, longest)

    def common_index(self, prompt: Sequence[int], longest: int) -> Future[SuffixIndex]:
        """One for all the choices that share this prompt. A choice adds its own tokens, so it takes a `copy_of` it."""
        index = self._common.get(id(prompt))
        if index is None:
            index = self._common[id(prompt)] = self.index(prompt, longest, resumes=True)
        return index

    def copy_of(self, index: Future[SuffixIndex]) -> Future[SuffixIndex]:
        is_short = index.done() and index.result().size < WORTH_KEEPING
        return (INLINE if is_short else self._executor).submit(lambda: index.result().copy())

    def history(self) -> Future[SuffixIndex] | None:
        """The index of its replies. It grows in place, and the matches that running requests have in it stay valid."""
        if self._unindexed and self._history and self._history.done():
            self._history.result().extend(self._replies[-self._unindexed :])
            self._unindexed = 0
        return self._history

    def add_reply(self, reply: Sequence[int]) -> None:
        added = [*reply[-TENANT_TOKENS // 2 :], BREAK]
        self._replies.extend(added)
        self._unindexed += len(added)
        is_full = len(self._replies) > TENANT_TOKENS
        if is_full:
            del self._replies[: -TENANT_TOKENS // 2]
        if is_full or self._history is None or self._unindexed > LONGEST_ADDITION:
            self._history = self.index(self._replies[:], HISTORY_LONGEST)
            self._unindexed = 0
        self._on_resize()

    def keep_idle(self, text: Sequence[int], index: Future[SuffixIndex]) -> None:
        """Keeps a conversation's index for its next turn, as the prefix cache keeps its KV."""
        if len(text) >= WORTH_KEEPING:
            self._executor.submit(self._keep_idle, text, index)

    def _index_afresh(self, text: Sequence[int], longest: int) -> SuffixIndex:
        return SuffixIndex(self.library, longest).extend(text)

    def _resume(self, text: Sequence[int], longest: int) -> SuffixIndex:
        wanted = np.array(text if self._idle else ())
        best_place = None
        best_length = 0
        for place, (tokens, suffixes) in enumerate(self._idle):
            same = tokens[: len(wanted)] == wanted[: len(tokens)]
            length = len(same) if same.all() else int(same.argmin())
            if length > best_length and suffixes.longest == longest and suffixes.size <= 2 * length:
                best_place = place
                best_length = length
        if best_place is None:
            return self._index_afresh(text, longest)
        return self._take_idle(best_place).extend(text[best_length:])

    def _keep_idle(self, text: Sequence[int], index: Future[SuffixIndex]) -> None:
        suffixes = index.result()  # It was asked for earlier, of this same thread.
        self._idle.append(IdleIndex(np.array(text), suffixes))
        self._idle_tokens += suffixes.size
        while len(self._idle) > IDLE_INDEXES or self._idle_tokens > IDLE_TOKENS:
            self._take_idle(0)
        self._on_resize()

    def _take_idle(self, place: int) -> SuffixIndex:
        suffixes = self._idle.pop(place).suffixes
        self._idle_tokens -= suffixes.size
        self._on_resize()
        return suffixes


class Memories:
    def __init__(self, library: SpeculationLibrary, executor: Executor = INLINE) -> None:
        self._library = library
        self._executor = executor
        self._tenants: collections.OrderedDict[Hashable, TenantMemory] = collections.OrderedDict()
        # A running total, since there may be thousands of tenants: each one's size as it was last counted, and the sum.
        self._sizes: dict[Hashable, int] = {}
        self._total = 0
        self._resized = collections.deque[Hashable]()  # Tenants that are to be counted again.

    def of(self, tenant: Hashable) -> TenantMemory:
        if tenant not in self._tenants:
            on_resize = functools.partial(self._resized.append, tenant)
            self._tenants[tenant] = TenantMemory(self._library, self._executor, on_resize)
        self._tenants.move_to_end(tenant)
        self._count(tenant)
        while self._resized:
            self._count(self._resized.popleft())
        while self._total > ALL_TOKENS and len(self._tenants) > 1:
            forgotten, _ = self._tenants.popitem(last=False)
            self._total -= self._sizes.pop(forgotten)
        return self._tenants[tenant]

    def _count(self, tenant: Hashable) -> None:
        if memory := self._tenants.get(tenant):
            size = memory.size
            self._total += size - self._sizes.get(tenant, 0)
            self._sizes[tenant] = size
