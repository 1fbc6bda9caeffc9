"""The built CPU kernels, registered with XLA."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

KERNELS = ("matmul", "grouped_matmul", "rms_norm", "swiglu", "cos_sin", "route", "mix", "attention", "move", "sample")


class Library:
    """One build of the kernels, under names of its own."""

    def __init__(self, path: Path) -> None:
        self._binary = ctypes.CDLL(str(path))
        self.path = path
        self.prefix = f"farstage_{path.stem}_"
        self.vector_width: int = self._binary.farstage_vector_width()
        for kernel in KERNELS:
            handler = jax.ffi.pycapsule(getattr(self._binary, f"farstage_{kernel}"))
            jax.ffi.register_ffi_target(self.prefix + kernel, handler, platform="cpu")

    def set_threads(self, count: int) -> None:
        self._binary.farstage_set_threads(count)

    def stream(self, data: np.ndarray) -> None:
        """Reads a float32 array on every thread, and does next to nothing with it."""
        self._binary.farstage_stream(ctypes.c_void_p(data.ctypes.data), ctypes.c_int64(data.size))

    def evict(self, data: np.ndarray) -> None:
        """Drops a float32 array from the processor's caches."""
        self._binary.farstage_evict(ctypes.c_void_p(data.ctypes.data), ctypes.c_int64(data.size))

    def grouped_matmul(
        self, description: np.ndarray, planes: Sequence[np.ndarray], x: np.ndarray, chosen: np.ndarray, y: np.ndarray
    ) -> None:
        """The kernel outside XLA, on contiguous arrays in RAM."""
        addresses = np.array([plane.ctypes.data for plane in planes], np.uintp)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (description, addresses, x, chosen, y))
        self._binary.farstage_multiply_groups(*pointers, chosen.size, chosen.shape[1] // x.shape[1])


@functools.cache
def open_library(path: Path) -> Library:
    return Library(path)
