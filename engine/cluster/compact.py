"""`--wire-dtype compact`: each row is rounded to a grid of its own, and its codes take about five bits each.

A row's step is a quarter of its median magnitude, so its values depend on nothing else in its window. The codes are
then written without loss, which may learn from earlier rows: both ends of a link keep each channel's mean and spread,
in integers. A channel's mean is taken off, and channels of like spread share a Huffman code. Where a row has
several streams, a prediction from the earlier ones takes the mean's place if it comes nearer.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float32

from engine import huffman
from engine.cluster.streams import Streams, Weights, fit, is_predicted

Rows = Float32[np.ndarray, "rows width"]

STEPS_IN_MEDIAN = 4
LARGEST_CODE = 2**20  # A row whose largest value is more steps than this gets a coarser grid.
LEAST_STEP = 1e-30
ESCAPES = -128, 127  # Either stands for a code that follows in 32 bits.
VALUES_FOR_A_TABLE = 4096  # Fewer do not repay a Huffman table of their own.
MOST_TABLES = 8
FEWEST_ROWS = 8  # Between two updates of what has been learnt,
MOST_ROWS = 128  # and the most.
SAMPLED_ROWS = 32  # Of each batch of rows.
REMEMBERED_ROWS = 512
LARGEST_LEARNT = 1024  # A sequence's first row has a few huge values, which must not move the means.


def to_grid(x: Rows) -> tuple[Rows, Float32[np.ndarray, "rows 1"]]:
    """The codes, which are whole numbers, and each row's step. That of a row that is not finite is NaN."""
    middle = x.shape[1] // 2
    magnitudes = np.abs(x)
    magnitudes.partition(middle, axis=1)
    largest = magnitudes[:, middle:].max(axis=1, keepdims=True)
    steps = np.maximum(magnitudes[:, middle : middle + 1] / STEPS_IN_MEDIAN, largest / LARGEST_CODE + LEAST_STEP)
    is_faulty = ~np.isfinite(largest[:, 0])
    steps[is_faulty] = np.nan
    codes = np.rint(np.divide(x, steps, out=magnitudes), out=magnitudes)
    codes[is_faulty] = 0
    return codes, steps


class CompactCoder:
    """One end of one link. It either encodes every window of an epoch, in order, or decodes them."""

    def __init__(self, width: int, streams: Streams | None = None) -> None:
        self._width = width
        self._streams = streams
        self._means = np.zeros(width, np.float32)
        self._by_spread = np.arange(width)  # The channels, in the order in which they are written.
        self._places = np.arange(width)  # Of each channel in that order.
        self._sums = np.zeros(width, np.int64)
        self._squares = np.zeros(width, np.int64)
        self._errors = np.zeros(width, np.int64)  # With streams, a channel's spread is that of what was written.
        self._sampled = 0
        self._interval = FEWEST_ROWS
        self._until_update = FEWEST_ROWS

    def encode(self, x: Rows) -> bytes:
        return huffman.compress(list(self._parts(x)))

    def decode(self, data: bytes, rows: int) -> Rows:
        """Raises ValueError unless `data` holds so many rows."""
        pairs = self._streams.pairs if self._streams else 0
        plain = huffman.decompress(data, rows * (4 + 2 * pairs + 5 * self._width))
        x = np.empty((rows, self._width), np.float32)
        read = 0

        def take(dtype: str, count: int) -> np.ndarray:
            nonlocal read
            values = np.frombuffer(plain, dtype, count, read)
            read += values.nbytes
            return values

        for batch in self._batches(rows):
            codes = x[batch]
            steps = take("<f4", len(codes))
            small = np.ascontiguousarray(take("i1", codes.size).reshape(self._width, -1)[self._places].T)
            escaped = _escaped(small)
            codes[:] = small
            codes.ravel()[escaped] = take("<i4", len(escaped))
            if self._streams:
                weights = take("<i2", len(codes) * pairs).reshape(len(codes), pairs)
                for columns, expected in self._expected(self._streams, codes, weights):
                    codes[:, columns] += expected
            else:
                codes += self._means
            self._learn(codes, small)
            with np.errstate(all="ignore"):
                codes *= steps[:, None]
        if read != len(plain):
            raise ValueError("the wrong number of values")
        return x

    def _parts(self, x: Rows) -> Iterator[bytes]:
        """For each batch: its steps, its codes by channel, the codes that have escaped, and any streams' weights."""
        for batch in self._batches(len(x)):
            codes, steps = to_grid(x[batch])
            centred = codes - self._means
            if self._streams:
                weights, _ = fit(self._streams.sample(codes), self._streams.sample(centred), precision=0.5)
                for columns, expected in self._expected(self._streams, codes, weights):
                    centred[:, columns] = codes[:, columns] - expected
            small = np.clip(centred, *ESCAPES).astype(np.int8)
            yield steps.astype("<f4").tobytes()
            tables = min(max(small.size // VALUES_FOR_A_TABLE, 1), MOST_TABLES)
            for channels in np.array_split(small.T[self._by_spread], tables):
                yield channels.tobytes()
            yield centred.ravel()[_escaped(small)].astype("<i4").tobytes()
            if self._streams:
                yield weights.tobytes()
            self._learn(codes, small)

    def _expected(self, streams: Streams, codes: Rows, weights: Weights) -> Iterator[tuple[slice, np.ndarray]]:
        """Whole numbers, stream by stream. Each stream's codes must be filled in before the next is asked for."""
        for stream in range(streams.count + 1):
            columns = streams.columns(stream)
            expected = self._means[columns]
            if stream < streams.count and (is_used := is_predicted(weights, stream)).any():
                guess = np.rint(streams.predict(codes, weights, stream)).clip(-LARGEST_CODE, LARGEST_CODE)
                expected = np.where(is_used, guess, expected)
            yield columns, expected

    def _batches(self, rows: int) -> Iterator[slice]:
        """Each must be learnt from before the next is asked for."""
        start = 0
        while start < rows:
            end = min(start + self._interval, rows)
            yield slice(start, end)
            start = end

    def _learn(self, codes: Rows, written: np.ndarray) -> None:
        sample = np.clip(codes[:: -(-len(codes) // SAMPLED_ROWS)], -LARGEST_LEARNT, LARGEST_LEARNT).astype(np.int32)
        self._sums += sample.sum(axis=0, dtype=np.int32)
        self._squares += np.square(sample).sum(axis=0, dtype=np.int32)
        if self._streams:
            self._errors += np.abs(written, dtype=np.int16).sum(axis=0, dtype=np.int32)
        self._sampled += len(sample)
        self._until_update -= len(codes)
        if self._until_update > 0:
            return
        count = self._sampled
        self._means = ((self._sums + count // 2) // count).astype(np.float32)
        spreads = self._errors if self._streams else count * self._squares - self._sums**2
        self._by_spread = np.argsort(spreads, kind="stable")
        if self._streams:
            self._errors //= 2  # The first rows were written before any mean was known.
        self._places[self._by_spread] = np.arange(self._width)
        self._until_update = self._interval = min(2 * self._interval, MOST_ROWS)
        if count > REMEMBERED_ROWS:
            self._sums //= 2
            self._squares //= 2
            self._sampled //= 2


def _escaped(small: np.ndarray) -> np.ndarray:
    """Adding 129 wraps both escapes round to 0 and 1."""
    return np.flatnonzero(small.view(np.uint8) + np.uint8(129) < 2)
