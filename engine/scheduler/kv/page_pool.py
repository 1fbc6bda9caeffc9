"""The KV pool's pages: who holds each, and which prefix it is known to hold. That knowledge is the prefix cache.

A page's *key* is a hash of its tenant and of every token up to its end. A page that has a key is full, and is
never written again. When no one holds it, it lies idle until it is wanted for its key, or is the oldest there is.
"""

import array
import collections
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from models.limits import PAGE_SIZE


class CacheEntry(NamedTuple):
    key: bytes
    window: int  # The page is whole on a stage once that has run this window.


class PageKeys:
    """One sequence's, worked out as they are wanted."""

    def __init__(self, tenant: Hashable, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._keys = [hashlib.sha256(repr(tenant).encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        for next_page in range(len(self._keys) - 1, page + 1):
            tokens = array.array("q", self._tokens[next_page * PAGE_SIZE : (next_page + 1) * PAGE_SIZE])
            self._keys.append(hashlib.sha256(self._keys[-1] + tokens.tobytes()).digest())
        return self._keys[page + 1]


class PagePool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # Least recently used first.
        self._by_key: dict[bytes, int] = {}
        self._entries: dict[int, CacheEntry] = {}
        self.in_draft_cache: set[int] = set()  # Keyed pages that the draft model has filled too.

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def is_shared(self, page: int) -> bool:
        return page in self._entries

    def take(self) -> int:
        if not self._blank:
            self._forget(next(iter(self._idle)))
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._entries:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def share(self, page: int, key: bytes, window: int) -> None:
        if key not in self._by_key:
            self._by_key[key] = page
            self._entries[page] = CacheEntry(key, window)

    def touch(self, key: bytes) -> None:
        if (page := self._by_key.get(key)) is not None and page in self._idle:
            self._idle.move_to_end(page)

    def evict(self, key: bytes) -> None:
        """Unless someone holds its page."""
        if (page := self._by_key.get(key)) is not None and page in self._idle:
            self._forget(page)

    def forget_after(self, window: int) -> None:
        """Forgets the pages that needed a later window."""
        for page in [page for page, entry in self._entries.items() if entry.window > window]:
            self._forget(page)

    def check_invariants(self, holders: Mapping[int, int]) -> None:
        """`holders` says how many sequences hold each page."""
        assert self._holders == [holders.get(page, 0) for page in range(self.count)]
        assert sorted([*self._blank, *self._idle, *holders]) == list(range(self.count))
        assert self._by_key == {entry.key: page for page, entry in self._entries.items()}
        assert self._idle.keys() <= self._entries.keys() and not self._entries.keys() & self._blank

    def _forget(self, page: int) -> None:
        del self._by_key[self._entries.pop(page).key]
        self.in_draft_cache.discard(page)
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
