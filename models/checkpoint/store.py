"""What every kind of checkpoint offers, and what those that keep each tensor as a run of a file's bytes share."""

import dataclasses
import logging
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from models.checkpoint.fetching import Want, bring
from models.checkpoint.files import DOWNLOADS, Files, Folder, Progress, Span, read_lines, unreported
from models.checkpoint.zeros import PAGE, spread, zero_runs
from models.errors import ModelError
from models.quant.formats import Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor, float_format

log = logging.getLogger(__name__)

LEAST_SUSPECT = 1 << 20  # Zero bytes in a row. Fewer, such as a whole bias, may well belong.
MOST_IN_RUN = 16  # Rows that stand for one run of zeros.
LARGEST_WHOLE = 2 << 30  # An interrupted download of a whole file starts again, so a larger one goes by tensors.


class Store(ABC):
    """Tensors under the names and shapes that transformers' checkpoints give them."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def describe(self, name: str) -> tuple[Format, Shape, str]:
        """A tensor's format, its shape, and how a message names its file."""

    @abstractmethod
    def read(self, name: str, rows: range, columns: range) -> Tensor: ...

    @abstractmethod
    def fetch(self, names: Collection[str], progress: Progress) -> None:
        """Downloads those of these tensors that are not on this machine, or are damaged there."""

    def zeroed_rows(self, name: str) -> list[int]:
        """Rows that stand for each long run of zero bytes in a tensor, if it is on this machine."""
        return []

    def format(self, name: str, shape: Shape) -> Format:
        form, found, origin = self.describe(name)
        if found != shape:
            raise ModelError(f"{origin}: {name} has shape {list(found)}, but the config implies {list(shape)}")
        return form

    def stored_bytes(self, names: Collection[str]) -> int:
        """What these tensors take on disk."""
        return sum(form.bytes_of(shape) for form, shape, _ in map(self.describe, names))

    def values(self, name: str) -> np.ndarray:
        shape = self.describe(name)[1]
        return self.read(name, range(shape[0]), range(math.prod(shape[1:]))).values().reshape(shape)


class Arrays(Store):
    """Tensors that are already in RAM."""

    def __init__(self, tensors: Mapping[str, np.ndarray], origin: str) -> None:
        self._tensors = tensors
        self._origin = origin

    def has(self, name: str) -> bool:
        return name in self._tensors

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        if name not in self._tensors:
            raise ModelError(f"{self._origin} has no tensor {name}")
        return float_format(self._tensors[name].dtype), self._tensors[name].shape, self._origin

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        return Tensor.of(self._tensors[name][rows.start : rows.stop]).columns(columns)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        """There is nothing to bring."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a file keeps a tensor."""

    file: str
    dtype: str
    shape: Shape
    start: int  # From the file's first byte.
    size: int

    def lines(self, files: Files, rows: range, columns: range | None = None) -> np.ndarray:
        """The bytes of some rows, or those of them in a range of columns."""
        line = self.size // (self.shape[0] if self.shape else 1)
        path, start = files.locate(
            self.file, (self.start, self.size), (self.start + rows.start * line, len(rows) * line)
        )
        return read_lines(path, start, len(rows), line, columns or range(line))

    def zero_runs(self, files: Files) -> list[list[int]]:
        """None are found in a tensor that has not been downloaded."""
        span = self.start, self.size
        if not self.size or files.missing(self.file, [span], unreported):
            return []
        path, start = files.locate(self.file, span, span)
        return zero_runs(path, (start, self.size))


def zeroed_rows_of(files: Files, entries: Iterable[Entry], outputs: int) -> list[int]:
    """For a matrix that these entries hold between them.

    An entry that is laid out by outputs has a row's bytes in proportion to its number. In one that is laid out by
    inputs, as AWQ's are, a long run crosses every row, so that any will do.
    """
    rows: set[int] = set()
    for entry in entries:
        for run in entry.zero_runs(files):
            rows.update(outputs * offset // entry.size for offset in spread(run, MOST_IN_RUN))
    return sorted(rows)


def fetch_entries(files: Files, entries: Mapping[str, Entry], every: Iterable[Entry], progress: Progress) -> None:
    """`every` has all the entries of the files that `entries` are in."""
    held = _spans_by_file(every)
    wanted = {}
    for file, spans in _spans_by_file(entries.values()).items():
        whole = spans == held[file] and sum(size for _, size in spans) <= LARGEST_WHOLE
        wanted[file] = Want(spans, end=max(map(sum, held[file])), whole=whole)
    bring(files, wanted, progress)
    if isinstance(files, Folder):
        _warn_of_zeros(files, entries)


def _warn_of_zeros(folder: Folder, entries: Mapping[str, Entry]) -> None:
    """The user's files have no hash, and a host may have no other to compare with. Once for each file."""

    def is_suspect(name: str) -> bool:
        entry = entries[name]
        # An embedding, an output matrix or a draft head may be padded, so it must be zeros throughout.
        is_unpadded = name.startswith("model.layers.") and not re.search("embed_tokens|shared_head", name)
        least = LEAST_SUSPECT if is_unpadded else max(entry.size, LEAST_SUSPECT)
        return entry.size >= least and any(run[-1] - run[0] + PAGE >= least for run in entry.zero_runs(folder))

    names = sorted(entries, key=lambda name: (entries[name].file, entries[name].start))
    with ThreadPoolExecutor(DOWNLOADS) as threads:
        suspects = [name for name, suspect in zip(names, threads.map(is_suspect, names), strict=True) if suspect]
    for file, name in {entries[name].file: name for name in reversed(suspects)}.items():
        log.warning("%s may be damaged: %s has a long run of zeros", folder.origin(file), name)


def _spans_by_file(entries: Iterable[Entry]) -> dict[str, set[Span]]:
    spans = defaultdict(set)
    for entry in entries:
        spans[entry.file].add((entry.start, entry.size))
    return spans
