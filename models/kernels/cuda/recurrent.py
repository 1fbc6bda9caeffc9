"""Adds the delta rule, gates and hyper-connections to a call. Each is one launch."""

import numpy as np
from jaxtyping import Array

from models.kernels.cuda.call import byte_offset
from models.kernels.cuda.products import Arguments, Products
from models.kernels.interface import Hidden, Mixing, Streams
from models.kernels.operands import DeltaInputs, DeltaWeights, StreamWeights
from models.kernels.tape import StatePool, Tape
from models.limits import TEMPORARIES
from models.quant.matrix import LayerIndex


def delta_rule(
    products: Products, inputs: DeltaInputs, weights: DeltaWeights, pool: StatePool, layer: LayerIndex, tape: Tape
) -> tuple[Array, StatePool]:
    call = products.call
    shape = weights.shape
    states = call.update(pool.states).plus(byte_offset(pool.states, layer * pool.state_count))
    records = call.update(pool.records).plus(byte_offset(pool.records, layer * pool.record_count))
    y = call.new(np.float32, products.rows, shape.heads * shape.value_size)
    call.launch(
        "delta_rule",
        **shape._asdict(),
        state_size=shape.state_size,
        record_size=shape.record_size,
        **tape._asdict(),
        **inputs._asdict(),
        convolution=products.vector(weights.convolution),
        log_rates=products.vector(weights.log_rates),
        decay_bias=products.vector(weights.decay_bias),
        gain=products.vector(weights.norm.gain),
        epsilon=weights.norm.epsilon,
        lower_bound=weights.lower_bound,
        silu_gate=weights.silu_gate,
        states=states,
        temporaries=call.new(np.float32, TEMPORARIES, shape.heads, shape.state_size),
        records=records,
        y=y,
    )
    result, *arrays = call.run(y, states, records)
    return result, pool.holding(arrays)


def gate(products: Products, x: Hidden, gates: Array, residual: Hidden | None) -> Hidden:
    call = products.call
    y = call.new(np.float32, *x.shape)
    call.launch(
        "gate", **_window(products, x.shape[1]), x=x, gates=gates, by_row=gates.shape[1] == 1, residual=residual, y=y
    )
    return call.run(y)[0]


def read_streams(products: Products, x: Streams, logits: Array, weights: StreamWeights) -> tuple[Hidden, Mixing]:
    call = products.call
    streams = weights.streams
    hidden = x.shape[1] // streams
    y = call.new(np.float32, products.rows, hidden)
    mixing = call.new(np.float32, products.rows, streams * (1 + streams))
    call.launch(
        "read_streams",
        **_window(products, hidden),
        streams=streams,
        x=x,
        logits=logits,
        bias=products.vector(weights.bias),
        scales=products.vector(weights.scales),
        iterations=weights.iterations,
        epsilon=weights.epsilon,
        norm_epsilon=weights.norm_epsilon,
        y=y,
        mixing=mixing,
    )
    results = call.run(y, mixing)
    return results[0], results[1]


def write_streams(products: Products, x: Streams, y: Hidden, mixing: Mixing) -> Streams:
    call = products.call
    hidden = y.shape[1]
    mixed = call.new(np.float32, *x.shape)
    call.launch(
        "write_streams", **_window(products, hidden), streams=x.shape[1] // hidden, x=x, y=y, mixing=mixing, mixed=mixed
    )
    return call.run(mixed)[0]


def _window(products: Products, hidden: int) -> Arguments:
    return {"live": products.live, "rows": products.rows, "hidden": hidden}
