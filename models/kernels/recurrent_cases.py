"""Cases, as in `cases.py`, for what the recurrent models add: the delta rule, gates and hyper-connections."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from models.cache import DeltaShape
from models.kernels.cases import Case, Drawn
from models.kernels.interface import Kernels
from models.kernels.operands import DeltaInputs, DeltaWeights, StreamWeights
from models.kernels.tape import StatePool, Tape
from models.limits import FIRST_TEMPORARY, NO_PLACE
from models.quant.matrix import Vector

FIRST, SECOND = FIRST_TEMPORARY, FIRST_TEMPORARY - 1
STATES, RECORDS = 3, 4


def delta_case(shape: DeltaShape, prompt: int = 20) -> Case:
    """In the second layer of a pool: a prompt that leaves a state behind on its way; a tree; and then a fold of one of
    its branches, a replay under a new draft, and a lane that starts from the state that was left.
    """
    first = [(row, -1, 0 if row else NO_PLACE, 0) for row in range(prompt - 2)]
    first += [(prompt - 2, -1, 0, 1), (prompt - 1, -1, 1, 1)]
    tree = [(0, -1, 1, 1), (1, 0, 1, FIRST), (3, 1, FIRST, SECOND), (4, 2, SECOND, NO_PLACE), (2, 3, FIRST, NO_PLACE)]
    third = [(-1, 0, 1, 1), (-1, 1, 1, 1), (-1, 2, 1, FIRST), (0, 0, FIRST, NO_PLACE), (1, -1, 0, 2), (2, -1, 2, 2)]

    def case(kernels: Kernels) -> Array:
        drawn = Drawn(kernels)
        heads = shape.heads
        channels = 2 * shape.key_heads * shape.key_size + heads * shape.value_size
        weights = DeltaWeights(
            convolution=drawn.vector(channels * shape.taps),
            log_rates=drawn.vector(heads),
            decay_bias=Vector(drawn.normal(2, heads * shape.decays) - 3, layer=1),
            norm=drawn.norm(shape.value_size),
            shape=shape,
            lower_bound=-5.0 if shape.by_channel else 0.0,
            silu_gate=not shape.by_channel,
        )
        records = jnp.zeros((2 * RECORDS, heads, shape.record_size), kernels.storage(kernels.dtype))
        pool = StatePool(drawn.normal(2 * STATES, heads, shape.state_size), records, layers=2)
        outputs = []
        for entries in first, tree, third:
            rows = sum(entry[0] >= 0 for entry in entries)
            widths = channels, heads * shape.decays, heads, heads * shape.value_size
            inputs = DeltaInputs(*(drawn.normal(rows + 1, width) for width in widths))
            tape = jax.lax.optimization_barrier((np.int32(len(entries)), np.array([*entries, (0, 0, 0, 0)], np.int32)))
            y, pool = kernels.delta_rule(inputs, weights, pool, 1, Tape(*tape))
            outputs.append(y[:rows])
        return jnp.concatenate(outputs)

    return case


def shrunk(shape: DeltaShape) -> DeltaShape:
    """Two of its key heads, and the heads that read them."""
    key_heads = min(shape.key_heads, 2)
    return shape._replace(heads=shape.heads // shape.key_heads * key_heads, key_heads=key_heads)


def gate_case(kernels: Kernels) -> Array:
    """A gate for each value, and one for a whole row with a residual."""
    drawn = Drawn(kernels)
    live = jnp.int32(3)
    gated = kernels.gate(drawn.normal(4, 52), drawn.normal(4, 52), live)
    return kernels.gate(drawn.normal(4, 52), drawn.normal(4, 1), live, residual=gated)[:3]


def streams_case(streams: int, hidden: int = 52) -> Case:
    def case(kernels: Kernels) -> Array:
        drawn = Drawn(kernels)
        live = jnp.int32(3)
        count = streams * (2 + streams)
        scales = Vector(1 + drawn.normal(2, 3) * 0.3, layer=1)
        weights = StreamWeights(drawn.vector(count), scales, streams, iterations=20, epsilon=1e-6, norm_epsilon=1e-5)
        x = 2 * drawn.normal(4, streams * hidden)
        inputs, mixing = kernels.read_streams(x, 2 * drawn.normal(4, count), weights, live)
        return jnp.concatenate([inputs, kernels.write_streams(x, drawn.normal(4, hidden), mixing, live)], axis=1)[:3]

    return case
