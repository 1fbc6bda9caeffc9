"""Brings what a stage needs of some files to this machine: looks for it, downloads the rest, and verifies it."""

import contextvars
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple, TypeVar

from models.checkpoint.files import CHUNK, DOWNLOADS, Advance, Files, Progress, Span
from models.errors import DownloadError

Task = TypeVar("Task")
CHECK_BATCH = 256 << 20  # Bytes that one thread checks before it takes more.
TRIES = 2  # At a file whose bytes fail its hash.
# A hash covers a whole file, so verifying part of one means reading the rest. From a mirror a stage always does. The
# hub itself is vouched for by TLS, and there a stage reads at most this many extra bytes for each of its own: enough
# for the shards at the ends of its layers, and not for the whole model.
HUB = "https://huggingface.co"
EXTRA_SHARE = 0.25
PADDING = 4096  # A file that is here but for so few bytes is always verified.


class Want(NamedTuple):
    """What is needed of one file."""

    spans: Collection[Span]
    end: int  # Of the file's last tensor.
    whole: bool  # The spans are all of its tensors, and it is small enough to download in one piece.


def bring(files: Files, wanted: Mapping[str, Want], progress: Progress) -> set[str]:
    """Returns the files from which it has downloaded."""
    downloaded: set[str] = set()
    for _ in range(TRIES):
        missing = _find_missing(files, {file: want.spans for file, want in wanted.items()}, progress)
        whole = {
            file for file, spans in missing.items() if wanted[file].whole and len(spans) == len(wanted[file].spans)
        }
        _download(files, missing, whole, progress)
        downloaded.update(missing)
        failed = _verify(files, wanted, downloaded, progress)
        if not failed:
            return downloaded
    raise failed_hash(files.origin(min(failed)))


def failed_hash(origin: str) -> DownloadError:
    cure = "nothing of it is kept; try later, or without the mirror or proxy that sends it"
    return DownloadError(f"{origin} does not match its published hash, in {TRIES} downloads; {cure}")


class CountedOnce:
    """An `Advance` for work that may start again. Only bytes beyond the furthest attempt's are passed on."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._lock = threading.Lock()
        self._done = 0
        self._furthest = 0

    def __call__(self, size: int) -> None:
        with self._lock:
            self._done += size
            new = max(self._done - self._furthest, 0)
            self._furthest += new
        self._advance(new)

    def restart(self) -> None:
        self._done = 0


def _verify(files: Files, wanted: Mapping[str, Want], downloaded: Collection[str], progress: Progress) -> list[str]:
    """Returns the files that fail."""
    from huggingface_hub import constants  # A model in a folder needs no client of the hub.

    affordable = _affordable(wanted) if constants.ENDPOINT == HUB else wanted.keys()
    costs = {file: files.cost_to_verify(file, want.spans, want.end) for file, want in wanted.items()}
    chosen = [file for file, cost in costs.items() if cost is not None and (file in affordable or cost <= PADDING)]
    failed = []

    def verify(file: str, advance: Advance) -> None:
        if not files.verify(file, wanted[file].spans, waits=file in downloaded, advance=advance):
            failed.append(file)

    in_parallel(verify, chosen, _reporter(progress, "verifying", sum(wanted[file].end for file in chosen)))
    return failed


def _affordable(wanted: Mapping[str, Want]) -> set[str]:
    """The files whose rest is worth reading. It ignores what is cached, so that a second start finds nothing to do."""
    own = {file: sum(size for _, size in want.spans) for file, want in wanted.items()}
    allowance = EXTRA_SHARE * sum(own.values())
    files = set()
    for rest, file in sorted((want.end - own[file], file) for file, want in wanted.items()):
        allowance -= rest
        if allowance >= 0:
            files.add(file)
    return files


def _find_missing(files: Files, wanted: Mapping[str, Collection[Span]], progress: Progress) -> dict[str, list[Span]]:
    """For each file, the spans of which this machine has no sound copy, if there are any."""
    batches = [(file, batch) for file, spans in wanted.items() for batch in _batches_of(spans)]
    missing: dict[str, list[Span]] = {file: [] for file in wanted}

    def check(task: tuple[str, list[Span]], advance: Advance) -> None:
        file, batch = task
        missing[file].extend(files.missing(file, batch, advance))

    total = sum(size for spans in wanted.values() for _, size in spans)
    in_parallel(check, batches, _reporter(progress, "checking", total))
    return {file: sorted(spans) for file, spans in missing.items() if spans}


def _download(files: Files, missing: Mapping[str, Sequence[Span]], whole: Collection[str], progress: Progress) -> None:
    """Whole files come several at a time. Any other has all the connections to itself."""
    sizes = {file: sum(size for _, size in spans) for file, spans in missing.items()}
    total = sum(sizes.values())
    in_whole = sum(sizes[file] for file in whole)
    files.check_room(in_whole, total - in_whole)

    def fetch(file: str, advance: Advance) -> None:
        files.fetch(file, missing[file], whole=file in whole, advance=advance)

    advance = _reporter(progress, "downloading", total)
    in_parallel(fetch, whole, advance)
    for file in missing:
        if file not in whole:
            fetch(file, advance)


def in_parallel(work: Callable[[Task, Advance], None], tasks: Iterable[Task], advance: Advance) -> None:
    """The first failure, or an interrupt, stops the other tasks when they next advance.

    Each task runs in a copy of the caller's context, which says whether its downloads may wait.
    """
    abandoned = threading.Event()

    def advance_unless_abandoned(size: int) -> None:
        if abandoned.is_set():
            raise DownloadError("the download was abandoned")
        advance(size)

    threads = ThreadPoolExecutor(DOWNLOADS)
    try:
        for future in as_completed(
            [threads.submit(contextvars.copy_context().run, work, task, advance_unless_abandoned) for task in tasks]
        ):
            future.result()
    finally:
        abandoned.set()
        threads.shutdown(cancel_futures=True)


def _reporter(progress: Progress, activity: str, total: int) -> Advance:
    """Reports about each megabyte: bytes arrive a few kilobytes at a time. Waiting is not progress."""
    done = 0
    reported = 0
    lock = threading.Lock()

    def advance(size: int) -> None:
        nonlocal done, reported
        with lock:
            done += size
            if size and (done - reported >= min(total // 1000, CHUNK) or done >= total):
                reported = done
                progress(activity, min(done, total), total)

    return advance


def _batches_of(spans: Collection[Span]) -> list[list[Span]]:
    batches: list[list[Span]] = []
    held = CHECK_BATCH
    for span in sorted(spans):
        if held >= CHECK_BATCH:
            batches.append([])
            held = 0
        batches[-1].append(span)
        held += span[1]
    return batches
