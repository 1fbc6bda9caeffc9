"""What the streams of a residual share need cross a link only once. No value changes.

The sender fits each stream of a row to that row's earlier streams, and sends the weights and what they fail to predict.
The fit may differ between machines. The prediction may not: it is float32 products and sums in a fixed order, each
rounded by itself, of numbers that keep clear of subnormals and infinity.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32, Int16, UInt8, UInt16

from engine import activations, huffman

Rows = Float32[np.ndarray, "rows width"]
Bits = UInt16[np.ndarray, "rows width"]  # Of bfloat16 values.
Weights = Int16[np.ndarray, "rows pairs"]  # For each stream, one for each earlier stream. All 0 if it is not predicted.

WEIGHT_UNIT = 2**-10
SAMPLED_CHANNELS = 256
LEAST_GAIN = 0.25  # Bits a value. Less may be chance, and does not repay the mixing of unlike rows in a Huffman table.
TINY = 1e-30
BATCH_ROWS = 16  # So many stay in the processor's cache.
USABLE_EXPONENTS = 64, 192  # A bfloat16 with any other predicts as 0 does.

# A bfloat16's error is counted in its last place, so it is the smaller the larger the value. Each kind of error has a
# lane of bytes, and so a Huffman code. Kind 0 is not predicted. From 1, the prediction doubles with each kind.
FIRST_NARROW = 3  # From this kind on, an error mostly fits in a byte. Before it, only its high byte is worth coding.
KINDS = 9
ESCAPED, LOW, WEIGHTS, LEVELS, LANES = range(KINDS, KINDS + 5)
ESCAPE = 255
PLAIN, PREDICTED = b"\0", b"\1"


@dataclass(frozen=True)
class Streams:
    """A row starts with `count` streams of `width` values. Any columns after them are padding."""

    count: int
    width: int

    @property
    def pairs(self) -> int:
        return _pairs(self.count).start

    def columns(self, stream: int) -> slice:
        """The padding stands as one more stream."""
        return slice(stream * self.width, (stream + 1) * self.width if stream < self.count else None)

    def sample(self, x: np.ndarray) -> np.ndarray:
        """[rows, streams, some channels]"""
        streams = x[:, : self.count * self.width].reshape(len(x), self.count, self.width)
        return streams[:, :, :: max(self.width // SAMPLED_CHANNELS, 1)]

    def predict(self, x: Rows, weights: Weights, stream: int) -> Rows:
        """Reads only the earlier streams of `x`."""
        total = np.zeros((len(x), self.width), np.float32)
        for earlier, weight in enumerate(weights[:, _pairs(stream)].T):
            total += x[:, self.columns(earlier)] * (weight[:, None] * np.float32(WEIGHT_UNIT))
        return total


def is_predicted(weights: Weights, stream: int) -> np.ndarray:
    return np.asarray(weights[:, _pairs(stream)].any(axis=1, keepdims=True))


def fit(sample: np.ndarray, otherwise: np.ndarray, precision: np.ndarray | float) -> tuple[Weights, np.ndarray]:
    """The weights, and each stream's median error. They are kept where the errors take fewer bits than `otherwise`."""
    x = sample.astype(np.float64)
    rows, count, _ = x.shape
    norms = np.sqrt(np.square(x).sum(axis=1, keepdims=True))
    evened = x / (norms + _median(norms)[..., None] + TINY)  # Or a few huge channels would decide the fit.
    products = evened @ evened.transpose(0, 2, 1) + 1e-6 * np.eye(count)
    weights = np.zeros((rows, count, count))
    for stream in range(1, count):
        solved = np.linalg.solve(products[:, :stream, :stream], products[:, :stream, stream, None])
        weights[:, stream, :stream] = solved[..., 0]
    weights = np.rint(weights / WEIGHT_UNIT).clip(-(2**15), 2**15 - 1)
    errors = np.abs(x - WEIGHT_UNIT * weights @ x)
    gains = np.log2((np.abs(otherwise) + precision) / (errors + precision)).mean(axis=2)
    weights[gains < LEAST_GAIN] = 0
    return weights[:, np.tri(count, k=-1, dtype=bool)].astype("<i2"), _median(errors)


def compress(data: bytes, rows: int, streams: Streams) -> bytes:
    """For bfloat16. It is at most a byte longer than what `activations.compress` gives."""
    plain = PLAIN + activations.compress(data, "bfloat16")
    if not rows:
        return plain
    bits = np.frombuffer(data, "<u2").reshape(rows, -1)
    sample = _usable(streams.sample(bits))
    weights, medians = fit(sample, sample, precision=np.abs(sample) / 256 + TINY)
    if not weights.any():
        return plain
    levels = (medians.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)
    lanes: list[list[np.ndarray]] = [[] for _ in range(LANES)]
    lanes[WEIGHTS], lanes[LEVELS] = [weights], [levels]

    def put_wide(lane: int, errors: np.ndarray) -> None:
        lanes[lane].append((errors >> 8).astype(np.uint8))
        lanes[LOW].append(errors.astype(np.uint8))

    def put_narrow(lane: int, errors: np.ndarray) -> None:
        lanes[lane].append(np.minimum(errors, ESCAPE).astype(np.uint8))
        put_wide(ESCAPED, errors[errors >= ESCAPE])

    for piece, origins, order, counts in _pieces(bits, weights, levels, streams):
        for kind, errors in enumerate(np.split((piece - origins).ravel()[order], np.cumsum(counts)[:-1])):
            (put_narrow if kind >= FIRST_NARROW else put_wide)(kind, errors)
    parts = [b"".join(array.tobytes() for array in lane) for lane in lanes]
    sizes = np.array([len(part) for part in parts], "<u4")
    return min(plain, PREDICTED + huffman.compress([sizes.tobytes(), *parts]), key=len)


def decompress(data: bytes, shape: tuple[int, int], streams: Streams) -> bytes:
    """Raises ValueError unless `data` holds bfloat16 values of that shape."""
    rows, width = shape
    if data[:1] == PLAIN:
        return activations.decompress(data[1:], 2 * rows * width, "bfloat16")
    if data[:1] != PREDICTED:
        raise ValueError("no known layout")
    most = 4 * LANES + rows * (2 * streams.pairs + streams.count + 3 * width)
    plain = huffman.decompress(memoryview(data)[1:], most)
    ends = np.cumsum(np.frombuffer(plain, "<u4", LANES), dtype=np.int64)
    lanes = np.split(np.frombuffer(plain, np.uint8, offset=4 * LANES), ends)

    def take(lane: int, count: int) -> np.ndarray:
        if count > len(lanes[lane]):
            raise ValueError("too few values")
        taken, lanes[lane] = lanes[lane][:count], lanes[lane][count:]
        return taken

    def take_wide(lane: int, count: int) -> np.ndarray:
        return take(lane, count).astype(np.uint16) << 8 | take(LOW, count)

    def take_narrow(lane: int, count: int) -> np.ndarray:
        errors = take(lane, count).astype(np.uint16)
        escaped = np.flatnonzero(errors == ESCAPE)
        errors[escaped] = take_wide(ESCAPED, len(escaped))
        return errors

    weights = take(WEIGHTS, 2 * rows * streams.pairs).view("<i2").reshape(rows, streams.pairs)
    levels = take(LEVELS, rows * streams.count).reshape(rows, streams.count)
    bits = np.empty(shape, "<u2")
    for piece, origins, order, counts in _pieces(bits, weights, levels, streams):
        errors = np.empty(piece.size, np.uint16)
        errors[order] = np.concatenate(
            [(take_narrow if kind >= FIRST_NARROW else take_wide)(kind, count) for kind, count in enumerate(counts)]
        )
        piece[:] = origins + errors.reshape(piece.shape)
    if any(map(len, lanes)) or 4 * LANES + ends[-1] != len(plain):
        raise ValueError("the wrong number of values")
    return bits.tobytes()


def _pieces(
    bits: Bits, weights: Weights, levels: UInt8[np.ndarray, "rows streams"], streams: Streams
) -> Iterator[tuple[Bits, Bits | np.uint16, np.ndarray | slice, list[int]]]:
    """For each stream of each batch: its bits, what its errors count from, their order by kind, and how many of each.

    A level is the exponent of a stream's typical error. Each piece must be filled in before the next is asked for.
    """
    for start in range(0, len(bits), BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        x = np.empty((len(bits[batch]), streams.count * streams.width), np.float32)
        for stream in range(streams.count + 1):
            piece = bits[batch, streams.columns(stream)]
            if stream in (0, streams.count):
                yield piece, np.uint16(0), slice(None), [piece.size]
                continue
            x[:, streams.columns(stream - 1)] = _usable(bits[batch, streams.columns(stream - 1)])
            guess = ((streams.predict(x, weights[batch], stream).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
            level = levels[batch, stream, None].astype(np.uint16)
            magnitudes = np.maximum(guess & 0x7FFF, level << 7)  # One under the typical error tells only of the sign.
            is_used = is_predicted(weights[batch], stream)
            kinds = (np.clip((magnitudes >> 7) - level, 1, KINDS - 1) * is_used).astype(np.uint8).ravel()
            origins = ((guess & 0x8000 | magnitudes) - 128) * is_used
            yield piece, origins, np.argsort(kinds, kind="stable"), np.bincount(kinds).tolist()


def _usable(bits: np.ndarray) -> np.ndarray:
    exponents = bits >> 7 & 0xFF
    kept = bits * ((exponents >= USABLE_EXPONENTS[0]) & (exponents < USABLE_EXPONENTS[1]))
    return (kept.astype(np.uint32) << 16).view(np.float32)


def _median(x: np.ndarray) -> np.ndarray:
    middle = x.shape[-1] // 2
    return np.partition(x, middle)[..., middle]


def _pairs(stream: int) -> slice:
    """Where its weights lie."""
    return slice(stream * (stream - 1) // 2, stream * (stream + 1) // 2)
