"""A window and its activations as a `Work` frame. Each end of a link has a coder, which lasts for the epoch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine import activations
from engine.cluster import streams
from engine.cluster.compact import CompactCoder
from engine.config.settings import Settings
from engine.errors import SettingsError
from engine.stage.assignment import Assignment
from engine.stage.packed_window import MalformedWindowError, PackedWindow, require
from engine.window import MAX_LINK_ROW_WIDTH, STREAMING_BUCKET
from transport import stage_pb2 as pb
from transport.emulator import Link

MISMATCH = "its activations do not match its rows"


class RowFormat(NamedTuple):
    """A row is the residual stream and then, only if a draft head needs it, a running sum in a type of its own."""

    hidden: int
    stage_dtype: str = "float32"
    has_head: bool = False
    streams: int = 1  # Of equal width, one after another. `hidden` counts the values of them all.

    @staticmethod
    def of(assignment: Assignment, hidden: int, streams: int = 1) -> "RowFormat":
        return RowFormat(hidden, assignment.dtype, bool(assignment.head), streams)


class Encoding(NamedTuple):
    """How activations are written. Stage 0 chooses, and each stage sends on as it has received."""

    dtype: str = "lossless"
    compressed: bool = False
    padding: int = 0

    @staticmethod
    def of(work: pb.Work) -> "Encoding":
        return Encoding(work.dtype, work.compressed, work.padding)

    def rounding(self, residual_dtype: str) -> str:
        """Names how it changes a residual stream of that type. Empty if it does not."""
        return "" if self.dtype in ("lossless", residual_dtype) else f"{self.dtype} with padding {self.padding}"


EXACT = Encoding()


def choose_encoding(settings: Settings, assignment: Assignment, hidden: int, links: Sequence[Link]) -> Encoding:
    width = settings.link_row_width or hidden
    if width < hidden:
        raise SettingsError(f"--link-row-width can only widen rows, and this model's have {hidden} values")
    dtype = activations.link_dtype(settings.wire_dtype, assignment.residual_dtype)
    return Encoding(dtype, activations.is_worth_compressing(links), padding=width - hidden)


class WorkCoder:
    """Writes the frames that go out on one link, or reads those that come in on one. `compact` learns as it goes."""

    def __init__(self, rows: RowFormat) -> None:
        self._rows = rows
        layout = streams.Streams(rows.streams, rows.hidden // rows.streams) if rows.streams > 1 else None
        self._residual = RowCoder(layout)
        self._sum = RowCoder()

    def write(
        self, window: PackedWindow, x: np.ndarray, seconds: Sequence[float], encoding: Encoding = EXACT
    ) -> pb.Frame:
        hidden = self._rows.hidden
        frame = pb.Frame()
        work = frame.work  # Filled in place, since a message that is passed to another is copied.
        work.window = window.data
        work.activations = self._residual.encode(activations.widened(x[:, :hidden], encoding.padding), encoding)
        if x.shape[1] > hidden:
            work.running_sum = self._sum.encode(x[:, hidden:], self._of_sum(encoding))
        work.seconds.extend(seconds)
        work.dtype = encoding.dtype
        work.compressed = encoding.compressed
        work.padding = encoding.padding
        if window.masks:
            work.masks.extend(window.masks)
        return frame

    def read(self, work: pb.Work, width: int) -> tuple[PackedWindow, np.ndarray]:
        """`width` is that of a whole row. The window's numbers are still to be checked."""
        hidden = self._rows.hidden
        window = PackedWindow(work.window, work.masks[:])
        encoding = Encoding.of(work)
        require(encoding.dtype in activations.COMPRESSED_BITS, "its activations are of no known type")
        require(encoding.padding < MAX_LINK_ROW_WIDTH and window.count <= STREAMING_BUCKET, MISMATCH)
        x = self._residual.decode(work.activations, (window.count, hidden + encoding.padding), encoding)
        if encoding.padding:
            x = np.ascontiguousarray(x[:, :hidden])
        if width == hidden:
            return window, x
        shape = window.count, width - hidden
        return window, np.hstack([x, self._sum.decode(work.running_sum, shape, self._of_sum(encoding))])

    def _of_sum(self, encoding: Encoding) -> Encoding:
        return encoding._replace(
            dtype=activations.sum_dtype_of(self._rows.stage_dtype, self._rows.has_head, encoding.dtype)
        )


class RowCoder:
    """One end of a link, for one kind of row."""

    def __init__(self, layout: streams.Streams | None = None) -> None:
        self._layout = layout
        self._compact = functools.lru_cache(maxsize=1)(CompactCoder)  # By width, which no epoch changes.

    def encode(self, x: np.ndarray, encoding: Encoding) -> bytes:
        if encoding.dtype == "compact":
            return self._compact(x.shape[1], self._layout).encode(x)
        data = activations.encode(x, encoding.dtype)
        if self._layout and encoding.compressed and encoding.dtype == "bfloat16":
            return streams.compress(data, len(x), self._layout)
        return activations.compress(data, encoding.dtype) if encoding.compressed else data

    def decode(self, data: bytes, shape: tuple[int, int], encoding: Encoding) -> np.ndarray:
        rows, width = shape
        try:
            if encoding.dtype == "compact":
                return self._compact(width, self._layout).decode(data, rows)
            size = activations.encoded_size(rows, width, encoding.dtype)
            if self._layout and encoding.compressed and encoding.dtype == "bfloat16":
                data = streams.decompress(data, shape, self._layout)
            elif encoding.compressed:
                data = activations.decompress(data, size, encoding.dtype)
        except ValueError:
            raise MalformedWindowError(MISMATCH) from None
        require(len(data) == size, MISMATCH)
        return activations.decode(data, rows, width, encoding.dtype)
