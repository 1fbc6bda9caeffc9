"""A checkpoint's files, wherever they are."""

import contextlib
import io
import json
import os
import secrets
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np

from models.errors import DownloadError, ModelError

Progress = Callable[[str, int, int], None]  # The activity, how much of it is done, and its total.
Span = tuple[int, int]  # A first byte, and a number of bytes.
Advance = Callable[[int], None]  # So many more bytes are done. It raises if the work has been abandoned.
DOWNLOADS = 8  # Connections at once.
CHUNK = 1 << 20


class Files(Protocol):
    commit: str  # On the hub. Empty for a folder.

    def origin(self, name: str) -> str:
        """How a message names this file."""

    def names(self) -> Collection[str]: ...

    def stamp(self, names: Sequence[str]) -> str:
        """Changes whenever these files do."""

    def small(self, name: str) -> bytes | None:
        """A whole small file, or None if the checkpoint has none by that name."""

    def head(self, name: str, most: int) -> bytes:
        """The first bytes of a file, or all of a shorter one."""

    def header(self, name: str, span: Span) -> bytes:
        """Bytes that say how to read the rest. Like `head`'s, they are used before the file can be verified."""

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        """Where on this machine a part of a tensor starts. If the tensor is not here, only the part is fetched."""

    def missing(self, name: str, spans: Sequence[Span], advance: Advance) -> list[Span]:
        """The spans of which this machine has no sound copy."""

    def without_waiting(self) -> AbstractContextManager[None]:
        """Within it, a download of this thread's that meets an outage fails at once."""

    def afresh(self) -> AbstractContextManager[None]:
        """Within it, this thread's `locate` downloads again a part that no hash has verified."""

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        """Raises ModelError if a download of so many bytes would fill the disk."""

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        """Brings spans to this machine. `whole` says that they are all of the file's tensors."""

    def cost_to_verify(self, name: str, spans: Collection[Span], end: int) -> int | None:
        """The bytes before `end` that `verify` would read from the hub. None if there is nothing to verify."""

    def verify(self, name: str, spans: Collection[Span], waits: bool, advance: Advance) -> bool:
        """Holds spans that are here against the file's published hash. If they fail, they are deleted."""

    def forget(self, name: str, spans: Collection[Span] = ()) -> None:
        """Deletes the downloads of the file's header and of these spans, unless a hash has verified them."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.commit = ""

    def origin(self, name: str) -> str:
        return str(self._path / name)

    def names(self) -> Collection[str]:
        return {str(path.relative_to(self._path)) for pattern in ("*", "*/*") for path in self._path.glob(pattern)}

    def stamp(self, names: Sequence[str]) -> str:
        found = [(self._path / name).stat() for name in names if self.has_file(name)]
        return repr([(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in found])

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

    def header(self, name: str, span: Span) -> bytes:
        return read_lines(self._path / name, span[0], 1, span[1], range(span[1])).tobytes()

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        return self._path / name, part[0]

    def missing(self, name: str, spans: Sequence[Span], advance: Advance) -> list[Span]:
        check_length(self._path / name, max(map(sum, spans)))
        return []

    def without_waiting(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def afresh(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        """A folder downloads nothing."""

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        raise AssertionError("a folder misses nothing")

    def cost_to_verify(self, name: str, spans: Collection[Span], end: int) -> int | None:
        return None

    def verify(self, name: str, spans: Collection[Span], waits: bool, advance: Advance) -> bool:
        raise AssertionError("a folder has no hashes")

    def forget(self, name: str, spans: Collection[Span] = ()) -> None:
        """The user's files are never changed."""


@contextlib.contextmanager
def doubting_headers(files: Files, names: Collection[str]) -> Iterator[None]:
    """A header that makes no sense may have been damaged on its way here, so the next try downloads it again."""
    try:
        yield
    except ModelError as error:
        if not isinstance(error, DownloadError):
            for name in names:
                files.forget(name)
        raise


def unreported(size: int) -> None:
    """The `Advance` of work too small to show."""


def read_chunks(path: Path, start: int = 0, most: int = sys.maxsize) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        while chunk := file.read(min(most, CHUNK)):
            most -= len(chunk)
            yield chunk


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
