"""Between the engine's values and the protocol's messages."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.cluster.activations import DTYPES, decode, encode, encoded_size
from engine.stage.assignment import Assignment
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.packed_window import PackedWindow, require
from engine.stage.replies import DRAFT_COLUMNS, MalformedReplyError, PackedReply, answer_columns
from engine.window import NO_HEAD, HeadCosts
from transport import stage_pb2 as pb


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


def work_frame(
    window: PackedWindow, x: np.ndarray, seconds: Sequence[float], rows: RowFormat, dtype: str = "lossless"
) -> pb.Frame:
    frame = pb.Frame()
    work = frame.work  # Filled in place, since a message that is passed to another is copied.
    work.window = window.data
    work.activations = encode(x[:, : rows.hidden], dtype)
    if x.shape[1] > rows.hidden:
        work.running_sum = encode(x[:, rows.hidden :], rows.sum_dtype)
    work.seconds.extend(seconds)
    work.dtype = dtype
    if window.masks:
        work.masks.extend(window.masks)
    return frame


def read_work(work: pb.Work, rows: RowFormat, width: int) -> tuple[PackedWindow, np.ndarray]:
    """`width` is that of a whole row. The window's numbers are still to be checked."""
    window = PackedWindow(work.window, work.masks[:])
    dtype = work.dtype
    require(dtype in DTYPES, "its activations are of no known type")
    x = _decoded(work.activations, window.count, rows.hidden, dtype)
    if width == rows.hidden:
        return window, x
    return window, np.hstack([x, _decoded(work.running_sum, window.count, width - rows.hidden, rows.sum_dtype)])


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


def _decoded(data: bytes, rows: int, width: int, dtype: str) -> np.ndarray:
    require(len(data) == encoded_size(rows, width, dtype), "its activations do not match its rows")
    return decode(data, rows, width, dtype)


def _table(data: bytes, columns: int) -> np.ndarray:
    if len(data) % (4 * columns):
        raise MalformedReplyError("its columns differ")
    return np.frombuffer(data, np.int32).reshape(-1, columns)
