"""What we ask of NVIDIA's driver that JAX does not offer: a card's free memory, and RAM that the card can read."""

import contextlib
import ctypes
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

LIBRARY = "libcuda.so.1"
PORTABLE_AND_MAPPED = 3  # Flags of `cuMemHostRegister`.


class DriverError(Exception):
    pass


class CardMemory(NamedTuple):
    free: int  # With this process's context already made.
    total: int


def library() -> Any:
    """Raises OSError if there is no driver."""
    return ctypes.CDLL(LIBRARY)


def cuda_version() -> int:
    """The newest that the driver supports, with 13.0 as 13000."""
    return ask("cuDriverGetVersion", ctypes.c_int)


def card_memories() -> list[CardMemory]:
    """Of each card that this process can see."""
    _call("cuInit", 0)
    memories = []
    for ordinal in range(ask("cuDeviceGetCount", ctypes.c_int)):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with context(ordinal):
            _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        memories.append(CardMemory(free.value, total.value))
    return memories


def pin(block: np.ndarray, ordinal: int) -> int:
    """Returns the address at which the card sees it. JAX must have started, since it keeps the card's context alive."""
    with context(ordinal):
        _call("cuMemHostRegister_v2", _address(block), ctypes.c_size_t(block.nbytes), PORTABLE_AND_MAPPED)
        return ask("cuMemHostGetDevicePointer_v2", ctypes.c_uint64, _address(block), 0)


def unpin(block: np.ndarray, ordinal: int) -> None:
    with contextlib.suppress(DriverError), context(ordinal):  # A card that has failed refuses everything.
        _call("cuMemHostUnregister", _address(block))


def copy_bandwidth(block: np.ndarray, ordinal: int, target: int) -> float:
    """Bytes per second from pinned RAM to the card, which has room for the block at `target`."""
    times = []
    pin(block, ordinal)
    try:
        with context(ordinal):
            for _ in range(4):
                start = time.perf_counter()
                _call("cuMemcpyHtoD_v2", ctypes.c_uint64(target), _address(block), ctypes.c_size_t(block.nbytes))
                times.append(time.perf_counter() - start)
    finally:
        unpin(block, ordinal)
    return block.nbytes / min(times)


@contextlib.contextmanager
def context(ordinal: int) -> Iterator[None]:
    """The card's primary one, which JAX uses too."""
    device = ask("cuDeviceGet", ctypes.c_int, ordinal)
    handle = ctypes.c_void_p(ask("cuDevicePrimaryCtxRetain", ctypes.c_void_p, device))
    try:
        _call("cuCtxPushCurrent_v2", handle)
        try:
            yield
        finally:
            ask("cuCtxPopCurrent_v2", ctypes.c_void_p)
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


def _address(block: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(block.ctypes.data)


def ask(function: str, kind: Any, *arguments: object) -> int:
    """For a function whose first argument receives its answer."""
    answer = kind()
    _call(function, ctypes.byref(answer), *arguments)
    return int(answer.value or 0)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} gave {(name.value or str(status).encode()).decode()}")
