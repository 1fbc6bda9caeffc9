"""What a model, a draft head or the sampler keeps from one window to the next. It is only declared here.

A stage allocates, moves, sizes and saves every cache from its declaration, in `engine/stage/caches.py`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

# The names of the caches.
KV = "kv"
INDEX_KEYS = "index keys"  # What sparse attention scores in order to select positions.
STATES = "states"  # Of recurrent layers.
RECORDS = "records"  # The inputs that recurrent layers had from rows that are not yet folded into a state.
HEAD_KV = "head kv"
HEAD_INDEX_KEYS = "head index keys"
HEAD_STATES = "head states"  # The trunk's state at each slot, from which a head drafts after any row.
HISTORY = "history"  # Each slot's token, for the sampler's penalties.

ACTIVATIONS = "activations"  # As a line's dtype, it stands for the stage's `--dtype`.


class KvShape(NamedTuple):
    """What attention keeps in one slot of one layer. Each back end lays a page of these out in its own way."""

    heads: int
    size: int
    latent: int = 0  # If not zero there are no values: the last so many features of a key serve as its value.
    # How it is read: every position by attention, only the selected ones, or every position by an indexer.
    access: Literal["dense", "sparse", "index"] = "dense"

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


class Sparsity(NamedTuple):
    """An indexer scores one key for each position, and a row attends only to the `top_k` best blocks of positions."""

    heads: int  # Of the indexer's queries, on one device.
    size: int  # Of each query, and of the key.
    top_k: int
    block: int = 1  # Positions. A block has the best of their scores.
    # The newest blocks, which are always among the best. At least one, if a block has several positions.
    local: int = 0
    # Whether each KV head has an index head and a selection of its own. Otherwise there is one selection, and a score
    # is a weighted sum over the heads of their products, each clipped at zero.
    by_head: bool = False
    # If more than 1, each group of so many positions is scored by one key, a weighted mean of theirs. A row attends to
    # the best whole groups, `top_k` positions in all, and to its unfinished group. `block` is then 1, and has no RoPE.
    pool: int = 1

    @property
    def key_shape(self) -> KvShape:
        """With pooling a slot has a key and then a gate, and the last slot of a group has the group's key."""
        return KvShape(2 if self.pool > 1 else 1, self.size, latent=self.size, access="index")

    @property
    def listed(self) -> int:
        """The most blocks in a selection."""
        return self.top_k + self.pool - 1

    @property
    def selections(self) -> int:
        """For each row."""
        return self.heads if self.by_head else 1

    @property
    def positions(self) -> int:
        """The most that a row attends to."""
        return self.listed * self.block


class DeltaShape(NamedTuple):
    """A layer of the gated delta rule, on one device. Each head has a state of [key_size, value_size]."""

    heads: int
    key_heads: int  # Several heads may share their queries and keys.
    key_size: int
    value_size: int
    taps: int  # Of the short convolution.
    by_channel: bool  # Whether each feature of a key has a decay of its own, as in KDA. Otherwise a head has one.
    tiled: bool = False  # Whether head h reads key head h % key_heads, as in GGUF. Otherwise neighbours share one.

    @property
    def channels(self) -> int:
        """Of one head's convolution: its query, key and value."""
        return 2 * self.key_size + self.value_size

    @property
    def decays(self) -> int:
        return self.key_size if self.by_channel else 1

    @property
    def state_size(self) -> int:
        """A head's matrix, and the last inputs of its convolution. Heads share nothing, so none waits for another."""
        return self.key_size * self.value_size + (self.taps - 1) * self.channels

    @property
    def record_size(self) -> int:
        """A head's channels, its decays and its beta, padded to whole vectors."""
        return -(-(self.channels + self.decays + 1) // 16) * 16

    def caches(self, layers: Sequence[int]) -> list["CacheSpec"]:
        return [
            CacheSpec(STATES, Line((self.heads, self.state_size), "float32"), layers, kept_by="state"),
            CacheSpec(RECORDS, Line((self.heads, self.record_size), ACTIVATIONS), layers, kept_by="record"),
        ]


class Line(NamedTuple):
    """One line of a plain array, which has one for each slot, lane, state or record of each layer."""

    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    name: str
    line: KvShape | Line
    layers: Sequence[int] = range(1)  # Only attention's caches and those of recurrent layers have several.
    kept_by: Literal["slot", "lane", "state", "record"] = "slot"
    holds_drafts: bool = False  # It has slots past the pool's, in which a head keeps its own drafts.


def head_caches(shape: KvShape, layers: int, state_size: int = 0, sparsity: Sparsity | None = None) -> list[CacheSpec]:
    """A draft head's. Only a head that drafts token by token has a `state_size`."""
    specs = [CacheSpec(HEAD_KV, shape, range(layers), holds_drafts=True)]
    if sparsity:
        specs.append(CacheSpec(HEAD_INDEX_KEYS, sparsity.key_shape, range(layers), holds_drafts=True))
    if state_size:
        specs.append(CacheSpec(HEAD_STATES, Line((state_size,), ACTIVATIONS), holds_drafts=True))
    return specs
