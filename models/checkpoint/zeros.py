"""Finds long runs of zero bytes in a tensor. A copy that was broken off often has its full length, and such holes.

It reads one page in each megabyte, and so costs a small part of loading.
"""

import os
from pathlib import Path

from models.checkpoint.files import Span
from models.errors import ModelError

PAGE = 4096
STRIDE = 1 << 20  # The most bytes from the start of one page that is read to the start of the next.
LEAST_STEPS = 4  # From a tensor's first page to its last.


def zero_runs(path: Path, span: Span) -> list[list[int]]:
    """For each run of neighbouring pages that hold only zeros, where their middles lie, from the span's start."""
    start, size = span
    page = min(PAGE, size)
    steps = max(-(-(size - page) // STRIDE), LEAST_STEPS)
    offsets = sorted({(size - page) * step // steps for step in range(steps + 1)})
    runs: list[list[int]] = [[]]
    try:
        with open(path, "rb", buffering=0) as file:
            for offset in offsets:
                if os.pread(file.fileno(), page, start + offset) == bytes(page):
                    runs[-1].append(offset + page // 2)
                elif runs[-1]:
                    runs.append([])
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    return [run for run in runs if run]
