"""Finds runs of zero bytes in a tensor. A copy that was broken off often has its full length, and such holes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from models.checkpoint.files import Span, read_chunks
from models.errors import ModelError

Item = TypeVar("Item")
SECTOR = 512  # A disk loses at least this much.
PAGE = 4096
STRIDE = 1 << 20  # The most bytes from the start of one page that is read to the start of the next.
LEAST_STEPS = 4  # From a tensor's first page to its last.


def zero_runs(path: Path, span: Span) -> list[list[int]]:
    """For each run of neighbouring pages that hold only zeros, where their middles lie, from the span's start.

    It reads one page in each megabyte, and so costs a small part of loading.
    """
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


def zeroed_sectors(path: Path, span: Span) -> list[int]:
    """Where each starts, from the span's start. A last, shorter sector counts only if it is the only one."""
    start, size = span
    if size < SECTOR:
        return [] if not size or any(b"".join(read_chunks(path, start, size))) else [0]
    zeroed = []
    for chunk in read_chunks(path, start, size - size % SECTOR):
        zeroed.append(~np.frombuffer(chunk, np.uint64).reshape(-1, SECTOR // 8).any(axis=1))
    return [int(sector) * SECTOR for sector in np.flatnonzero(np.concatenate(zeroed))]


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Evenly spaced, with the first and the last."""
    return [items[place] for place in np.linspace(0, len(items) - 1, min(len(items), most), dtype=int)]
