"""What a model, a draft head or the sampler keeps from one window to the next. It is only declared here.

A stage allocates, moves, sizes and saves every cache from its declaration, in `engine/stage/caches.py`.
"""

import dataclasses
from typing import NamedTuple

# The names of the caches.
KV = "kv"
HEAD_KV = "head kv"
HEAD_STATES = "head states"  # The trunk's state at each slot, from which a head drafts after any row.
HISTORY = "history"  # Each slot's token, for the sampler's penalties.

ACTIVATIONS = "activations"  # As a line's dtype, it stands for the stage's `--dtype`.


class KvShape(NamedTuple):
    """What attention keeps in one slot of one layer. Each back end lays a page of these out in its own way."""

    heads: int
    size: int
    latent: int = 0  # If not zero there are no values: the last so many features of a key serve as its value.

    @property
    def entries(self) -> int:
        return self.heads if self.latent else 2 * self.heads

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    def slot_bytes(self, dtype: str) -> int:
        """Before any padding by a back end. Each int8 entry has a float32 scale."""
        entry = {"float32": 4 * self.size, "bfloat16": 2 * self.size, "int8": self.size + 4}[dtype]
        return self.entries * entry


class Line(NamedTuple):
    """One line of a plain array, which has a line for each slot or for each lane."""

    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    name: str
    line: KvShape | Line
    layers: range = range(1)  # Only attention's caches have several.
    by_lane: bool = False  # One state for each running sequence, in place of a line for each of its positions.
    holds_drafts: bool = False  # It has slots past the pool's, in which a head keeps its own drafts.


def head_caches(shape: KvShape, layers: int, state_size: int = 0) -> list[CacheSpec]:
    """A draft head's. Only a head that drafts token by token has a `state_size`."""
    specs = [CacheSpec(HEAD_KV, shape, range(layers), holds_drafts=True)]
    if state_size:
        specs.append(CacheSpec(HEAD_STATES, Line((state_size,), ACTIVATIONS), holds_drafts=True))
    return specs
