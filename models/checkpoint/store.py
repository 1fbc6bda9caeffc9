"""What every kind of checkpoint offers, and what those that keep each tensor as a run of a file's bytes share."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from models.checkpoint.files import Files, Progress, Span, download, find_missing, read_lines
from models.errors import ModelError
from models.quant.formats import Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor, float_format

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


def fetch_entries(files: Files, entries: Iterable[Entry], counts: Mapping[str, int], progress: Progress) -> None:
    """`counts` has the number of entries in each file: a file that is wanted whole is fetched whole."""
    wanted: dict[str, set[Span]] = defaultdict(set)
    for entry in entries:
        wanted[entry.file].add((entry.start, entry.size))
    missing = find_missing(files, wanted, progress)
    small = {file for file, spans in missing.items() if sum(size for _, size in spans) <= LARGEST_WHOLE}
    download(files, missing, {file for file in small if len(missing[file]) == counts[file]}, progress)
