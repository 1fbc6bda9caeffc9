"""Gives freed memory back to the system. glibc otherwise keeps each thread's peak for good."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    if _TRIM:
        _TRIM(0)
