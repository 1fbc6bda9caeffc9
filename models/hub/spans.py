"""Downloads spans of one file over several connections.

A large span comes as blocks, each of which is kept like any other span until all are here, and then joined.
So a restart resumes inside a tensor, and processes that share a cache need no lock: every file appears whole.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from models.checkpoint import checksums
from models.checkpoint.fetching import in_parallel
from models.checkpoint.files import DOWNLOADS, Advance, Span, read_chunks
from models.errors import ModelError
from models.hub.file import FileRange, HubFile

BLOCK = 16 << 20
SHORTEST_RUN = 4 << 20  # Fewer bytes are not worth a connection of their own.
LONGEST_RUN = 256 << 20  # The hub limits the rate of requests, so each asks for much.
ABANDONED_SECONDS = 24 * 3600


class SpanDownload:
    def __init__(self, file: HubFile, spans: Sequence[Span]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._span_of = {block: span for span in spans for block in _blocks_of(span)}
        self._awaited = {span: set(_blocks_of(span)) for span in spans}

    def run(self, advance: Advance) -> None:
        _remove_abandoned(self._file.folder)
        missing = []
        for block in self._span_of:
            if self._file.find_own(FileRange.of(block)):
                advance(block[1])
                self._arrived(block)
            else:
                missing.append(block)
        share = sum(size for _, size in missing) // DOWNLOADS
        runs = _runs_of(missing, most=min(max(share, SHORTEST_RUN), LONGEST_RUN))
        in_parallel(self._fetch_run, runs, advance)

    def _fetch_run(self, run: list[Span], advance: Advance) -> None:
        """One request for adjacent blocks."""
        with contextlib.closing(self._file.read(range(run[0][0], sum(run[-1])), advance)) as chunks:
            body = _Body(chunks, self._file.origin)
            for block in run:
                self._file.keep(FileRange.of(block), body.take(block[1]))
                self._arrived(block)
            next(chunks, None)

    def _arrived(self, block: Span) -> None:
        span = self._span_of[block]
        with self._lock:
            self._awaited[span].remove(block)
            complete = not self._awaited[span]
        if complete and block != span:
            self._join(span)

    def _join(self, span: Span) -> None:
        paths = [self._file.folder / FileRange.of(block).name for block in _blocks_of(span)]
        try:
            self._file.keep(FileRange.of(span), itertools.chain.from_iterable(map(read_chunks, paths)))
        except FileNotFoundError:
            if not self._file.find_own(FileRange.of(span)):  # Or else another process has joined them first.
                raise
        for path in paths:
            checksums.remove(path)


class _Body:
    """Cuts a response into files."""

    def __init__(self, chunks: Iterator[bytes], origin: str) -> None:
        self._chunks = chunks
        self._origin = origin
        self._rest = b""

    def take(self, size: int) -> Iterator[bytes]:
        while size:
            chunk = self._rest or next(self._chunks, None)
            if chunk is None:
                raise ModelError(f"{self._origin} is truncated on Hugging Face: it ends inside a tensor")
            taken = chunk[:size]
            self._rest = chunk[size:]
            size -= len(taken)
            yield taken


def _blocks_of(span: Span) -> list[Span]:
    end = sum(span)
    return [(start, min(BLOCK, end - start)) for start in range(span[0], end, BLOCK)] or [span]


def _runs_of(blocks: Sequence[Span], most: int) -> list[list[Span]]:
    """Adjacent blocks, until they have `most` bytes."""
    runs: list[list[Span]] = []
    for block in sorted(blocks):
        if runs and sum(runs[-1][-1]) == block[0] and block[0] - runs[-1][0][0] < most:
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs


def _remove_abandoned(folder: Path) -> None:
    """A process that is killed leaves the files that it was writing."""
    for path in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()
