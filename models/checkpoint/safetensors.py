"""The safetensors header. It is read here, not by the library, because a stage may hold only parts of a file."""

import dataclasses
import json
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from models.errors import ModelError

DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
LARGEST_HEADER = 100_000_000  # The format's own limit.


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # From the file's first byte.
    size: int

    def check(self, name: str, shape: tuple[int, ...], origin: str) -> None:
        if self.dtype not in DTYPES:
            raise ModelError(f"{origin}: {name} is {self.dtype}; only {', '.join(DTYPES)} are supported")
        if self.shape != shape:
            raise ModelError(f"{origin}: {name} has shape {list(self.shape)}, but the config implies {list(shape)}")
        if self.size != math.prod(shape) * DTYPES[self.dtype].itemsize:
            raise ModelError(f"{origin}: the header gives {name} the wrong number of bytes")


def read_header(file: str, read: Callable[[int, int], np.ndarray], origin: str) -> dict[str, Tensor]:
    """`read(start, size)` returns the file's bytes."""
    prefix = read(0, 8).tobytes()
    if prefix == b"version ":
        raise ModelError(f"{origin} is a Git LFS pointer, not the weights; run `git lfs pull`")
    length = int.from_bytes(prefix, "little")
    try:
        if length > LARGEST_HEADER:
            raise ValueError
        entries = json.loads(read(8, length).tobytes())
        entries.pop("__metadata__", None)
        tensors = {}
        for name, entry in entries.items():
            begin, end = entry["data_offsets"]
            tensors[name] = Tensor(file, entry["dtype"], tuple(entry["shape"]), 8 + length + begin, end - begin)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModelError(f"{origin} is not a safetensors file") from None
    return tensors
