"""The residual stream as it crosses a link: its types, their compression, and padding that stands for a wider model."""

import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from engine import huffman
from models.limits import RESIDUAL_GROUP as GROUP
from transport.emulator import Link

DTYPES = "lossless", "bfloat16", "int8"  # `compact` has a coder of its own.
# What a value takes once it is compressed, as `bench.perplexity` measures.
COMPRESSED_BITS = {"lossless": 27.0, "bfloat16": 11.0, "int8": 7.5, "compact": 4.8}
# A link that is nearer and faster than these carries bytes faster than we compress them.
NEAR_MS = 5.0
FAST_MBPS = 400.0
FLOATS = {"lossless": np.dtype("<f4"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


def link_dtype(wire_dtype: str, residual_dtype: str) -> str:
    """The narrowest type that loses nothing, unless `wire_dtype` names one."""
    return residual_dtype if wire_dtype == "lossless" and residual_dtype != "float32" else wire_dtype


def sum_dtype_of(dtype: str, has_head: bool, link_dtype: str) -> str:
    """Of a draft head's running sum. Rounding it changes drafts, and never the text. With no head it trains one."""
    if dtype == "float32":
        return "lossless"
    if not has_head:
        return "bfloat16"
    return "compact" if link_dtype == "compact" else "int8"


def is_worth_compressing(links: Sequence[Link]) -> bool:
    return any(link.rtt_ms > NEAR_MS or (link.mbps or FAST_MBPS) < FAST_MBPS for link in links)


def typical_row_bytes(hidden: int, dtype: str, compressed: bool) -> int:
    if compressed or dtype == "compact":
        return round(hidden * COMPRESSED_BITS[dtype] / 8)
    return encoded_size(1, hidden, dtype)


def encoded_size(rows: int, hidden: int, dtype: str) -> int:
    if dtype in FLOATS:
        return rows * hidden * FLOATS[dtype].itemsize
    groups = -(-hidden // GROUP)
    return rows * groups * (GROUP + 2)


def encode(x: np.ndarray, dtype: str) -> bytes:
    if dtype in FLOATS:
        return x.astype(FLOATS[dtype], copy=False).tobytes()
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(-1, GROUP)
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype(ml_dtypes.bfloat16)
    with np.errstate(divide="ignore", invalid="ignore"):  # A scale that is not finite carries the fault across.
        codes = np.nan_to_num(np.rint(groups / scales.astype(np.float32))).clip(-127, 127)
    return scales.tobytes() + codes.astype(np.int8).tobytes()


def decode(data: bytes, rows: int, hidden: int, dtype: str) -> np.ndarray:
    if dtype in FLOATS:
        values = np.frombuffer(data, FLOATS[dtype])
        return values.astype(np.float32, copy=False).reshape(rows, hidden)
    count = len(data) // (GROUP + 2)
    scales = np.frombuffer(data, ml_dtypes.bfloat16, count).astype(np.float32)
    groups = np.frombuffer(data, np.int8, offset=2 * count).reshape(count, GROUP) * scales[:, None]
    return np.ascontiguousarray(groups.reshape(rows, hidden + -hidden % GROUP)[:, :hidden])


def compress(data: bytes, dtype: str) -> bytes:
    """Huffman codes for the byte of each value that holds its sign and magnitude. The others are as good as random.

    Those go first, as they are. No sequence of values repeats, so none is looked for.
    """
    planes = np.frombuffer(data, np.uint8).reshape(-1, _value_bytes(dtype)).T
    return planes[:-1].tobytes() + huffman.compress([planes[-1].tobytes()])


def decompress(data: bytes, size: int, dtype: str) -> bytes:
    """Raises ValueError unless they come to `size` bytes."""
    value_bytes = _value_bytes(dtype)
    count = size // value_bytes
    uncoded = size - count
    highest = huffman.decompress(memoryview(data)[uncoded:], count)
    if len(highest) != count:
        raise ValueError("the wrong number of values")
    values = np.empty((count, value_bytes), np.uint8)
    values[:, -1] = np.frombuffer(highest, np.uint8)
    for place in range(value_bytes - 1):
        values[:, place] = np.frombuffer(data, np.uint8, count, offset=place * count)
    return values.tobytes()


def widened(x: np.ndarray, padding: int) -> np.ndarray:
    """With more columns, which are a row's own values again, each scaled a little so that none repeats.

    They have the magnitudes of the real ones, and so compress no better.
    """
    if not padding:
        return x
    sources, factors = _padding_columns(x.shape[1], padding)
    wide = np.take(x, sources, axis=1)
    with np.errstate(over="ignore"):
        wide *= factors
    return wide


@functools.lru_cache(maxsize=4)
def _padding_columns(hidden: int, padding: int) -> tuple[np.ndarray, np.ndarray]:
    """For each column of a widened row, the real one that it comes from, and its factor."""
    generator = np.random.default_rng(0)
    groups = np.arange(padding + -padding % GROUP).reshape(-1, GROUP)
    # Shuffled within each group, so that int8 has the same scales and the magnitudes have no period.
    sources = generator.permuted(groups, axis=1).ravel()[:padding] % hidden
    factors = generator.choice([-1, 1], padding) * generator.uniform(0.9, 1.1, padding)
    return np.concatenate([np.arange(hidden), sources]), np.concatenate([np.ones(hidden), factors]).astype(np.float32)


def _value_bytes(dtype: str) -> int:
    return FLOATS[dtype].itemsize if dtype in FLOATS else 1
