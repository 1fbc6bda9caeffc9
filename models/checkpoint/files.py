"""A checkpoint's files, wherever they are."""

import contextlib
import io
import json
import logging
import os
import secrets
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TypeVar

import numpy as np

from models.errors import ModelError

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # The activity, how much of it is done, and its total.
Span = tuple[int, int]  # A first byte, and a number of bytes.
Advance = Callable[[int], None]  # So many more bytes are done. It raises if the work has been abandoned.
Task = TypeVar("Task")
DOWNLOADS = 8  # Connections at once.
CHUNK = 1 << 20
CHECK_BATCH = 256 << 20  # Bytes that one thread checks before it takes more.
LEAST_SUSPECT = 1 << 20  # A smaller tensor, such as a bias, may well be all zeros.


class Files(Protocol):
    def origin(self, name: str) -> str:
        """How a message names this file."""

    def names(self) -> Collection[str]: ...

    def small(self, name: str) -> bytes | None:
        """A whole small file, or None if the checkpoint has none by that name."""

    def head(self, name: str, most: int) -> bytes:
        """The first bytes of a file, or all of a shorter one."""

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        """Where on this machine a part of a tensor starts. If the tensor is not here, only the part is fetched."""

    def missing(self, name: str, spans: Sequence[Span], advance: Advance) -> list[Span]:
        """The spans of which this machine has no sound copy."""

    def without_waiting(self) -> AbstractContextManager[None]:
        """Within it, a download that meets an outage fails at once."""

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        """Raises ModelError if a download of so many bytes would fill the disk."""

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        """Brings spans to this machine. `whole` says that they are all of the file's tensors."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._suspects: set[str] = set()

    def origin(self, name: str) -> str:
        return str(self._path / name)

    def names(self) -> Collection[str]:
        return {str(path.relative_to(self._path)) for pattern in ("*", "*/*") for path in self._path.glob(pattern)}

    def has_file(self, name: str) -> bool:
        return (self._path / name).is_file()

    def small(self, name: str) -> bytes | None:
        return self.head(name, -1) if (self._path / name).exists() else None

    def head(self, name: str, most: int) -> bytes:
        try:
            with open(self._path / name, "rb") as file:
                return file.read(most)
        except OSError as error:
            raise ModelError(f"{self.origin(name)}: {error.strerror}") from None

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        return self._path / name, part[0]

    def missing(self, name: str, spans: Sequence[Span], advance: Advance) -> list[Span]:
        path = self._path / name
        check_length(path, max(map(sum, spans)))
        # The user's files have no checksums. But a copy that was broken off often has its length, and ends in zeros.
        large = [span for span in spans if span[1] >= LEAST_SUSPECT]
        if large and name not in self._suspects and _is_zeroed(path, max(large)):
            self._suspects.add(name)
            log.warning("%s may be damaged: the whole tensor at byte %d is zeros", path, max(large)[0])
        return []

    def without_waiting(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        """A folder downloads nothing."""

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        raise AssertionError("a folder misses nothing")


def unreported(size: int) -> None:
    """The `Advance` of work too small to show."""


def read_chunks(path: Path, start: int = 0, most: int = sys.maxsize) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        while chunk := file.read(min(most, CHUNK)):
            most -= len(chunk)
            yield chunk


def _is_zeroed(path: Path, span: Span) -> bool:
    try:
        return not any(np.frombuffer(chunk, np.uint8).any() for chunk in read_chunks(path, *span))
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def check_length(path: Path, needed: int) -> None:
    try:
        if (length := path.stat().st_size) < needed:
            with open(path, "rb") as file:
                refuse_pointer(file.read(8), str(path))
            raise ModelError(f"{path} is truncated: it has {length} bytes, and needs at least {needed}")
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def refuse_pointer(start: bytes, origin: str) -> None:
    if start.startswith(b"version "):
        raise ModelError(f"{origin} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def is_inside(name: str) -> bool:
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def read_lines(path: Path, start: int, count: int, line: int, columns: range) -> np.ndarray:
    """Some bytes of each of `count` lines. No mapping outlives the call, to count as the stage's memory."""
    check_length(path, start + count * line)
    try:
        if len(columns) == line:
            return np.fromfile(path, np.uint8, count * line, offset=start).reshape(count, line)
        return np.array(np.memmap(path, np.uint8, "r", start, (count, line))[:, columns.start : columns.stop])
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def read_text(files: Files, name: str) -> str | None:
    """A text file, read as transformers reads it, with any byte-order mark dropped."""
    if (data := files.small(name)) is None:
        return None
    if data.startswith(b"version https://git-lfs"):
        refuse_pointer(data, files.origin(name))
    if b"\0" in data:
        causes = "is damaged, or is not UTF-8 text: it has zero bytes"
        raise ModelError(f"{files.origin(name)} {causes}; copy it again, or save it as UTF-8")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ModelError(f"{files.origin(name)} is not UTF-8 text; save it as UTF-8") from None


def read_json(files: Files, name: str) -> dict[str, Any]:
    return parse_json(read_text(files, name), files.origin(name))


def parse_json(text: str | None, origin: str) -> dict[str, Any]:
    """A JSON object; empty if the file is absent."""
    try:
        fields = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ModelError(f"{origin} is not a JSON object")
    return fields


def find_missing(files: Files, wanted: Mapping[str, Collection[Span]], progress: Progress) -> dict[str, list[Span]]:
    """For each file, the spans of which this machine has no sound copy, if there are any."""
    batches = [(file, batch) for file, spans in wanted.items() for batch in _batches_of(spans)]
    missing: dict[str, list[Span]] = {file: [] for file in wanted}

    def check(task: tuple[str, list[Span]], advance: Advance) -> None:
        file, batch = task
        missing[file].extend(files.missing(file, batch, advance))

    total = sum(size for spans in wanted.values() for _, size in spans)
    in_parallel(check, batches, _reporter(progress, "checking", total))
    return {file: sorted(spans) for file, spans in missing.items() if spans}


def download(files: Files, missing: Mapping[str, Sequence[Span]], whole: Collection[str], progress: Progress) -> None:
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
    """The first failure, or an interrupt, stops the other tasks when they next advance."""
    abandoned = threading.Event()

    def advance_unless_abandoned(size: int) -> None:
        if abandoned.is_set():
            raise ModelError("the download was abandoned")
        advance(size)

    threads = ThreadPoolExecutor(DOWNLOADS)
    try:
        for future in as_completed([threads.submit(work, task, advance_unless_abandoned) for task in tasks]):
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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Callable[[bytes], int]]:
    """Writes a file that takes the place of `path` at one stroke, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "wb") as file:
            yield file.write
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
