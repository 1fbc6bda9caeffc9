"""A checkpoint's files, wherever they are."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from models.errors import ModelError

Progress = Callable[[str, int, int], None]  # The activity, how much of it is done, and its total.
Span = tuple[int, int]  # A first byte, and a number of bytes.


class Files(Protocol):
    def origin(self, name: str) -> str:
        """How a message names this file."""

    def small(self, name: str) -> bytes | None:
        """A whole small file, or None if the checkpoint has none by that name."""

    def read(self, name: str, start: int, size: int) -> np.ndarray: ...

    def missing(self, name: str, spans: Sequence[Span]) -> list[Span]:
        """The spans that are not on this machine."""

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Callable[[int], None]) -> None:
        """Brings spans to this machine. `whole` says that they are all of the file's tensors."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def origin(self, name: str) -> str:
        return str(self._path / name)

    def small(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ModelError(f"{self.origin(name)}: {error.strerror}") from None

    def read(self, name: str, start: int, size: int) -> np.ndarray:
        return read_span(self._path / name, start, size)

    def missing(self, name: str, spans: Sequence[Span]) -> list[Span]:
        return []

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Callable[[int], None]) -> None:
        raise AssertionError("a folder misses nothing")


def read_span(path: Path, start: int, size: int) -> np.ndarray:
    """Reads, rather than maps, so that the file never counts toward the stage's memory."""
    try:
        if (length := path.stat().st_size) < start + size:
            raise ModelError(f"{path} is truncated: it has {length} bytes, and needs at least {start + size}")
        return np.fromfile(path, np.uint8, size, offset=start)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
