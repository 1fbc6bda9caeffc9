"""Between the engine's values and the protocol's messages. `work_frames.py` has the windows."""

import dataclasses
import math
from typing import Any

import numpy as np

from engine.stage.assignment import Assignment
from engine.stage.disk.page_file import SECRET_BYTES
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.outputs import DRAFT_COLUMNS, MalformedOutputError, PackedOutput, answer_columns
from engine.stage.packed_window import PackedWindow, require
from engine.window import NO_HEAD, HeadCosts, PageTransfer
from transport import stage_pb2 as pb


def output_frame(output: PackedOutput) -> pb.Frame:
    frame = pb.Frame()
    message = frame.output
    message.id = output.id
    message.rows = output.rows.tobytes()
    message.drafts = output.drafts.tobytes()
    message.states = output.states
    message.seconds.extend(output.seconds)
    message.draft_seconds = output.draft_seconds
    if output.draft_seconds:
        message.head_costs.extend(output.head_costs)
    return frame


def read_output(message: pb.Output, window: PackedWindow) -> PackedOutput:
    """`window` is the one that it should answer."""
    head_costs = message.head_costs[:]
    if len(head_costs) not in (0, len(NO_HEAD)):
        raise MalformedOutputError("its head's costs are not whole")
    return PackedOutput(
        id=message.id,
        rows=_table(message.rows, answer_columns(window.top_logprobs)),
        drafts=_table(message.drafts, DRAFT_COLUMNS),
        states=message.states,
        seconds=message.seconds[:],
        draft_seconds=message.draft_seconds,
        head_costs=HeadCosts(*head_costs) if head_costs else NO_HEAD,
    )


def pages_frame(transfer: PageTransfer) -> pb.Frame:
    return pb.Frame(pages=pb.Pages(**dataclasses.asdict(transfer)))


def read_pages(message: pb.Pages, pool_pages: int) -> PageTransfer:
    action: Any = message.action
    require(action in ("save", "load", "discard"), "its pages have no known purpose")
    named = 0 if action == "discard" else len(message.keys)
    is_whole = len(message.pages) == named and all(len(key) == SECRET_BYTES for key in message.keys)
    require(is_whole and 0 <= message.seconds < math.inf, "its pages and their keys do not match")
    require(max(message.pages, default=0) < pool_pages, "it names a page outside the pool")
    return PageTransfer(action, message.pages[:], message.keys[:], message.id, message.seconds)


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


def _table(data: bytes, columns: int) -> np.ndarray:
    if len(data) % (4 * columns):
        raise MalformedOutputError("its columns differ")
    return np.frombuffer(data, np.int32).reshape(-1, columns)
