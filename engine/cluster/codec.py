"""Between the engine's values and the protocol's messages."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.cluster.activations import DTYPES, compress, decode, decompress, encode, encoded_size, widened
from engine.config.settings import Settings
from engine.errors import SettingsError
from engine.stage.assignment import Assignment
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.packed_window import MalformedWindowError, PackedWindow, require
from engine.stage.replies import DRAFT_COLUMNS, MalformedReplyError, PackedReply, answer_columns
from engine.window import MAX_LINK_ROW_WIDTH, NO_HEAD, STREAMING_BUCKET, HeadCosts
from transport import stage_pb2 as pb

DISTANT_SECONDS = 0.005  # A worker with a shorter round trip is on a LAN, which carries bytes faster than we compress.
MISMATCH = "its activations do not match its rows"


class RowFormat(NamedTuple):
    """A row is the residual stream and then, only if a draft head needs it, a running sum in a type of its own."""

    hidden: int
    sum_dtype: str = "lossless"

    @staticmethod
    def of(assignment: Assignment, hidden: int) -> "RowFormat":
        """Rounding the sum changes drafts, and never the text. With no head it holds the states to train one on."""
        if assignment.dtype == "float32":
            return RowFormat(hidden, "lossless")
        return RowFormat(hidden, "int8" if assignment.head else "bfloat16")


class Encoding(NamedTuple):
    """How activations are written. Stage 0 chooses, and each stage sends on as it has received."""

    dtype: str = "lossless"
    compressed: bool = False
    padding: int = 0

    @staticmethod
    def of(work: pb.Work) -> "Encoding":
        return Encoding(work.dtype, work.compressed, work.padding)


EXACT = Encoding()


def choose_encoding(settings: Settings, hidden: int, round_trips: Sequence[float]) -> Encoding:
    """`round_trips` are those to the workers, in seconds."""
    width = settings.link_row_width or hidden
    if width < hidden:
        raise SettingsError(f"--link-row-width can only widen rows, and this model's have {hidden} values")
    is_distant = any(seconds > DISTANT_SECONDS for seconds in round_trips)
    return Encoding(settings.link_dtype, compressed=is_distant or bool(settings.link_mbps), padding=width - hidden)


def work_frame(
    window: PackedWindow, x: np.ndarray, seconds: Sequence[float], rows: RowFormat, encoding: Encoding = EXACT
) -> pb.Frame:
    frame = pb.Frame()
    work = frame.work  # Filled in place, since a message that is passed to another is copied.
    work.window = window.data
    work.activations = _encoded(widened(x[:, : rows.hidden], encoding.padding), encoding)
    if x.shape[1] > rows.hidden:
        work.running_sum = _encoded(x[:, rows.hidden :], encoding._replace(dtype=rows.sum_dtype))
    work.seconds.extend(seconds)
    work.dtype = encoding.dtype
    work.compressed = encoding.compressed
    work.padding = encoding.padding
    if window.masks:
        work.masks.extend(window.masks)
    return frame


def read_work(work: pb.Work, rows: RowFormat, width: int) -> tuple[PackedWindow, np.ndarray]:
    """`width` is that of a whole row. The window's numbers are still to be checked."""
    window = PackedWindow(work.window, work.masks[:])
    encoding = Encoding.of(work)
    require(encoding.dtype in DTYPES, "its activations are of no known type")
    require(encoding.padding < MAX_LINK_ROW_WIDTH and window.count <= STREAMING_BUCKET, MISMATCH)
    x = _decoded(work.activations, window.count, rows.hidden + encoding.padding, encoding)
    if encoding.padding:
        x = np.ascontiguousarray(x[:, : rows.hidden])
    if width == rows.hidden:
        return window, x
    running_sum = _decoded(work.running_sum, window.count, width - rows.hidden, encoding._replace(dtype=rows.sum_dtype))
    return window, np.hstack([x, running_sum])


def reply_frame(reply: PackedReply) -> pb.Frame:
    frame = pb.Frame()
    message = frame.reply
    message.id = reply.id
    message.rows = reply.rows.tobytes()
    message.drafts = reply.drafts.tobytes()
    message.states = reply.states
    message.seconds.extend(reply.seconds)
    message.draft_seconds = reply.draft_seconds
    if reply.draft_seconds:
        message.head_costs.extend(reply.head_costs)
    return frame


def read_reply(message: pb.Reply, window: PackedWindow) -> PackedReply:
    """`window` is the one that it should answer."""
    head_costs = message.head_costs[:]
    if len(head_costs) not in (0, len(NO_HEAD)):
        raise MalformedReplyError("its head's costs are not whole")
    return PackedReply(
        id=message.id,
        rows=_table(message.rows, answer_columns(window.top_logprobs)),
        drafts=_table(message.drafts, DRAFT_COLUMNS),
        states=message.states,
        seconds=message.seconds[:],
        draft_seconds=message.draft_seconds,
        head_costs=HeadCosts(*head_costs) if head_costs else NO_HEAD,
    )


def assign_frame(assignment: Assignment, next_address: str, timeout: float, download_only: bool = False) -> pb.Frame:
    fields = dataclasses.asdict(assignment)
    layers = fields.pop("layers")
    message = pb.Assign(
        first_layer=layers.start,
        end_layer=layers.stop,
        next_address=next_address,
        timeout=timeout,
        download_only=download_only,
        **fields,
    )
    return pb.Frame(assign=message)


def read_assign(message: pb.Assign) -> Assignment:
    names = [field.name for field in dataclasses.fields(Assignment) if field.name != "layers"]
    fields = {name: getattr(message, name) for name in names}
    fields["boundaries"] = tuple(message.boundaries)
    return Assignment(layers=range(message.first_layer, message.end_layer), **fields)


def with_purpose(opening: pb.Open, purpose: "pb.Open.Purpose.ValueType") -> pb.Open:
    copy = pb.Open.FromString(opening.SerializeToString())
    copy.purpose = purpose
    return copy


def welcome_frame(capabilities: Capabilities) -> pb.Frame:
    return pb.Frame(welcome=pb.Welcome(**dataclasses.asdict(capabilities)))


def read_welcome(message: pb.Welcome) -> Capabilities:
    return Capabilities(**{field.name: getattr(message, field.name) for field in dataclasses.fields(Capabilities)})


def _encoded(x: np.ndarray, encoding: Encoding) -> bytes:
    data = encode(x, encoding.dtype)
    return compress(data, encoding.dtype) if encoding.compressed else data


def _decoded(data: bytes, rows: int, width: int, encoding: Encoding) -> np.ndarray:
    size = encoded_size(rows, width, encoding.dtype)
    if encoding.compressed:
        try:
            data = decompress(data, size, encoding.dtype)
        except ValueError:
            raise MalformedWindowError(MISMATCH) from None
    require(len(data) == size, MISMATCH)
    return decode(data, rows, width, encoding.dtype)


def _table(data: bytes, columns: int) -> np.ndarray:
    if len(data) % (4 * columns):
        raise MalformedReplyError("its columns differ")
    return np.frombuffer(data, np.int32).reshape(-1, columns)
