"""What a window asks of recurrent layers: a *tape* of entries, which every head runs in order.

An entry advances a state by one token. It reads the state at its `source`, and leaves the result at its `target`.
Those are states of the pool, or temporaries, which last only while a head runs the tape. `NO_PLACE` is a state of zeros
as a source, and as a target it discards the result.

An entry with a `row` takes that row's inputs and gives its output, and keeps the inputs in its `record` if it has one.
An entry with no row takes them from its record. A missing row or record is -1.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int

from models.quant.matrix import STATIC


class Tape(NamedTuple):
    live: Int[Array, ""]
    entries: Int[Array, "entries 4"]  # A row, a record, a source and a target.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StatePool:
    """Layer l's state s is line l * count + s, and so for records. Each back end lays out a head's part in its way."""

    states: Any  # float32 [lines, heads, state_size]
    records: Any  # Activations [lines, heads, record_size]
    layers: int = dataclasses.field(metadata=STATIC)

    @property
    def state_count(self) -> int:
        return len(self.states) // self.layers

    @property
    def record_count(self) -> int:
        return len(self.records) // self.layers

    def holding(self, arrays: Sequence[Array]) -> "StatePool":
        return StatePool(arrays[0], arrays[1], self.layers)
