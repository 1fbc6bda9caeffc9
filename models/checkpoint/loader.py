"""Reads tensors one at a time into the form that the kernels use."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import ml_dtypes
import numpy as np
from jaxtyping import Array

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.weights import Listing, Parts, Weights
from models.kernels.library import Library
from models.kernels.matmul import pack, packed_shape
from models.kernels.storage import STORAGE

Module = TypeVar("Module")


def tensors_of(build: Callable[[Weights], object]) -> dict[str, tuple[int, ...]]:
    """The names and shapes that `build` would read."""
    listing = Listing()
    build(Weights(listing))
    return listing.shapes


def load(
    build: Callable[[Weights], Module], checkpoint: Checkpoint, dtype: str, library: Library | None, progress: Progress
) -> Module:
    """Builds a module, having downloaded and checked the tensors that it reads, and no others."""
    shapes = tensors_of(build)
    checkpoint.fetch(shapes, progress)
    total, done = sum(checkpoint.tensor(name).size for name in shapes), 0

    def read(name: str) -> np.ndarray:
        nonlocal done
        tensor = checkpoint.read(name)
        done += tensor.nbytes
        progress("loading", done, total)
        return tensor

    return build(Weights(Loader(read, STORAGE[dtype], library)))


class Loader:
    def __init__(self, read: Callable[[str], np.ndarray], storage: np.dtype, library: Library | None) -> None:
        self._read, self._storage, self._library = read, storage, library
        self._arena = Arena()

    def vector(self, parts: Parts) -> Array:
        return jax.device_put(self._joined(parts, STORAGE["float32"]))

    def matrix(self, parts: Parts, inputs: int, exact: bool) -> Array:
        return jax.device_put(self._packed([parts], inputs, STORAGE["float32"] if exact else self._storage)[0])

    def matrices(self, stack: Sequence[Parts], inputs: int) -> Array:
        return jax.device_put(self._packed(stack, inputs, self._storage))

    def _packed(self, stack: Sequence[Parts], inputs: int, storage: np.dtype) -> np.ndarray:
        shape = (len(stack), *packed_shape(sum(stack[0].values()), inputs, storage, self._library))
        packed = self._arena.empty(shape, storage)
        for parts, into in zip(stack, packed, strict=True):
            pack(self._joined(parts, storage), into, self._library)
        return packed

    def _joined(self, parts: Parts, storage: np.dtype) -> np.ndarray:
        number = ml_dtypes.bfloat16 if storage == np.uint16 else np.float32
        tensors = [self._read(name).astype(number, copy=False).view(storage) for name in parts]
        return tensors[0] if len(tensors) == 1 else np.concatenate(tensors)


class Arena:
    """Aligned memory, which JAX's CPU device adopts without a copy.

    Small matrices share blocks so that they too lie in huge pages: decoding streams every weight once
    a token, and would otherwise miss the TLB every 4 KiB.
    """

    BLOCK = 64 << 20

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._left):
            block = mmap.mmap(-1, max(size, self.BLOCK), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Linux only, and not every kernel.
                block.madvise(mmap.MADV_HUGEPAGE)
            self._left = np.frombuffer(block, np.uint8)
        taken, self._left = self._left[:size], self._left[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)
