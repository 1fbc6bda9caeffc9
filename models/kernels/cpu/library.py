"""The built CPU kernels, registered with XLA."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from models.kernels.operands import Gating

KERNELS = (
    *("matmul", "grouped_matmul", "rms_norm", "swiglu", "cos_sin", "route", "mix"),
    *("attention", "sparse_attention", "select", "move", "sample"),
    *("gate", "delta_rule", "read_streams", "write_streams"),
)


class Library:
    """One build of the kernels, under names of its own."""

    def __init__(self, path: Path) -> None:
        self.binary = ctypes.CDLL(str(path))
        self.path = path
        self.prefix = f"farstage_{path.stem}_"
        self.vector_width: int = self.binary.farstage_vector_width()
        for kernel in KERNELS:
            handler = jax.ffi.pycapsule(getattr(self.binary, f"farstage_{kernel}"))
            jax.ffi.register_ffi_target(self.prefix + kernel, handler, platform="cpu")

    def set_threads(self, count: int) -> None:
        self.binary.farstage_set_threads(count)

    def use_matrix_unit(self, wanted: bool) -> bool:
        """AMX or i8mm. Returns whether it is now in use."""
        self.binary.farstage_use_matrix_unit.restype = ctypes.c_bool
        return bool(self.binary.farstage_use_matrix_unit(wanted))

    def stream(self, data: np.ndarray) -> None:
        """Reads a float32 array on every thread, and does next to nothing with it."""
        self.binary.farstage_stream(ctypes.c_void_p(data.ctypes.data), ctypes.c_int64(data.size))

    def evict(self, data: np.ndarray) -> None:
        """Drops a float32 array from the processor's caches."""
        self.binary.farstage_evict(ctypes.c_void_p(data.ctypes.data), ctypes.c_int64(data.size))

    def grouped_matmul(
        self, description: np.ndarray, planes: Sequence[np.ndarray], x: np.ndarray, chosen: np.ndarray, y: np.ndarray
    ) -> None:
        """The kernel outside XLA, on contiguous arrays in RAM."""
        pointers = _pointers(description, _addresses(planes), x, chosen, y)
        self.binary.farstage_multiply_groups(*pointers, chosen.size, chosen.shape[1] // x.shape[1])


class ExpertServer:
    """As in `csrc/offload.h`. The caller keeps every array that it is given alive until it is closed."""

    def __init__(self, library: Library) -> None:
        self._binary = library.binary
        self._binary.farstage_open_experts.restype = ctypes.c_void_p
        self._binary.farstage_experts_busy_seconds.restype = ctypes.c_double
        self._handle = ctypes.c_void_p(self._binary.farstage_open_experts())

    def add_layer(
        self, descriptions: Sequence[np.ndarray], planes: Sequence[np.ndarray], gating: Gating, first: int, picks: int
    ) -> None:
        pointers = _pointers(np.stack(descriptions), _addresses(planes), np.array(gating, np.float32))
        self._binary.farstage_add_expert_layer(self._handle, *pointers, len(descriptions), first, picks)

    def add_mailbox(self, letters: np.ndarray, letter_bytes: int) -> None:
        self._binary.farstage_add_mailbox(self._handle, *_pointers(letters), letter_bytes)

    def run(self, layer: int, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray, rows: int, y: np.ndarray) -> None:
        self._binary.farstage_run_experts(self._handle, *_pointers(x, chosen, weights, y), layer, rows)

    def busy_seconds(self) -> float:
        return float(self._binary.farstage_experts_busy_seconds(self._handle))

    def close(self) -> None:
        self._binary.farstage_close_experts(self._handle)


def _addresses(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([array.ctypes.data for array in arrays], np.uintp)


def _pointers(*arrays: np.ndarray) -> list[ctypes.c_void_p]:
    """Each keeps its array alive."""
    return [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]


@functools.cache
def open_library(path: Path) -> Library:
    return Library(path)
