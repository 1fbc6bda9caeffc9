"""What a worker requires of an assignment, before it loads anything."""

from engine.cluster import codec
from engine.stage.assignment import Assignment
from engine.stage.caches import bytes_per_line, bytes_per_slot
from engine.stage.hardware.capabilities import Capabilities
from engine.window import (
    ACCELERATOR_DECODE_ROWS,
    CPU_DECODE_ROWS,
    CPU_WINDOW_ROWS,
    MAX_LANES,
    PREFILL_BUCKETS,
    STREAMING_BUCKET,
    pages_for,
)
from models.config import ModelConfig
from models.kernels.select import layouts_for
from models.limits import PAGE_SIZE
from models.quant.policy import QUANTISED
from models.sharding import Shard
from transport import stage_pb2 as pb
from transport.address import parse_address
from transport.stream import LinkError


def checked_assignment(message: pb.Assign, config: ModelConfig, capabilities: Capabilities) -> Assignment:
    assignment = codec.read_assign(message)
    is_last = assignment.layers.stop == config.num_hidden_layers
    ways_out = [is_last, bool(message.next_address), message.relayed]
    if ways_out.count(True) != 1 or not 0 < message.timeout <= 1e6 or not _can_serve(assignment, config, capabilities):
        raise LinkError("it got no valid assignment", permanent=True)
    if message.next_address:
        check_address(message.next_address)
    return assignment


def check_address(address: str) -> None:
    try:
        parse_address(address)
    except ValueError as error:
        raise LinkError(str(error), permanent=True) from None


def _can_serve(assignment: Assignment, config: ModelConfig, capabilities: Capabilities) -> bool:
    layers = assignment.layers
    conditions = [
        0 < layers.start < layers.stop <= config.num_hidden_layers and not config.shares_selection(layers.start),
        assignment.dtype in ("float32", "bfloat16"),
        assignment.kv_dtype in ("auto", "int8"),
        assignment.residual_dtype in ("float32", "bfloat16", "int8"),
        assignment.quantize in ("none", *QUANTISED),
        assignment.rows in (CPU_WINDOW_ROWS, *PREFILL_BUCKETS, STREAMING_BUCKET),
        not assignment.streamed_prompt or assignment.decode_rows < assignment.rows,
        assignment.decode_rows in (CPU_DECODE_ROWS, ACCELERATOR_DECODE_ROWS),
        assignment.decode_rows <= assignment.rows,
        0 < assignment.devices <= capabilities.devices,
        assignment.devices % capabilities.hosts == 0,
        0 < pages_for(assignment.max_context) <= assignment.pages,
        0 < assignment.lanes <= MAX_LANES,
        assignment.states >= assignment.lanes if config.delta_shape(Shard()) else not assignment.states,
    ]
    if not all(conditions):
        return False
    caches = config.caches(layers, Shard(0, assignment.devices))
    kernels = layouts_for(capabilities.platform, assignment.dtype)
    paged = assignment.pages * PAGE_SIZE * bytes_per_slot(caches, kernels, assignment.kv_dtype)
    return paged + assignment.states * bytes_per_line(caches, kernels, "state") <= capabilities.memory
