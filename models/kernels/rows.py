"""A window's rows as the kernels see them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from models.cache import Sparsity
from models.kernels.tape import Tape
from models.limits import PAGE_SIZE
from models.quant.matrix import STATIC

Live = Int[Array, ""]  # How many of a window's rows are real.
Streamed = Int[Array, "rows"]  # Not zero for the rows whose experts come from RAM to the card.


class Rows(NamedTuple):
    """Where each row's context lives.

    A row attends to positions 0 to its own. The first `paged` of them are in its lane's pages, and
    the others in the slots that `ancestors` lists, in position order. The last is the row's own slot.
    """

    live: Live
    positions: Int[Array, "rows"]
    lanes: Int[Array, "rows"]
    paged: Int[Array, "rows"]
    ancestors: Int[Array, "rows branch"]
    block_tables: Int[Array, "lanes lane_pages"]

    @property
    def real(self) -> Bool[Array, "rows"]:
        return jnp.arange(len(self.positions)) < self.live

    def slots(self, positions: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
        """The slots that hold these positions, as each row sees them."""
        pages = self.block_tables.at[self.lanes[:, None], positions // PAGE_SIZE].get(mode="clip")
        depth = positions - self.paged[:, None]
        on_branch = jnp.take_along_axis(self.ancestors, jnp.clip(depth, 0, self.ancestors.shape[1] - 1), axis=1)
        return jnp.where(depth < 0, pages * PAGE_SIZE + positions % PAGE_SIZE, on_branch)

    def own_slots(self, slots: int) -> Int[Array, "rows"]:
        """Where each row is stored. Padding points past the pool's `slots`, where writes are dropped."""
        return jnp.where(self.real, self.slots(self.positions[:, None])[:, 0], slots)

    def take(self, indices: Int[Array, "rows"], live: Live) -> "Rows":
        """The rows that the first `live` indices name."""
        return Rows(
            live=live,
            positions=self.positions[indices],
            lanes=self.lanes[indices],
            paged=self.paged[indices],
            ancestors=self.ancestors[indices],
            block_tables=self.block_tables,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """The positions that each row attends to: the first `lengths` of those in its blocks, which ascend.

    A position's *rank* is its place among them.
    """

    blocks: Int[Array, "rows #kv_heads top_k"]
    lengths: Int[Array, "rows"]
    block: int = dataclasses.field(metadata=STATIC)  # Positions in each.

    @staticmethod
    def empty(rows: int, sparsity: Sparsity) -> "Selection":
        blocks = jnp.zeros((rows, sparsity.selections, sparsity.listed), jnp.int32)
        return Selection(blocks, jnp.zeros(rows, jnp.int32), sparsity.block)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMetadata:
    """Worked out once for a window, and read by every layer."""

    rows: Rows
    cos_sin: Float[Array, "rows 2 pairs"]  # RoPE's, for each row's position.
    tiles: Int[Array, "tiles fields"] | None = None  # For a back end that shares the queries out in advance.
    # Each row's first position to attend to, if that is not 0: a draft head may have a sliding window, or no KV at 0.
    first_visible: Int[Array, "rows"] | None = None
    selection: Selection | None = None  # A sparse layer adds its own, which has taken `first_visible` into account.
    tape: Tape | None = None  # For recurrent layers.

    def storing_only(self) -> "AttentionMetadata":
        """Each row's KV goes to its slot as before, but the row attends only to itself, which costs next to nothing."""
        rows = self.rows
        zeros = jnp.zeros_like(rows.positions)
        own_slots = jnp.broadcast_to(rows.slots(rows.positions[:, None]), rows.ancestors.shape)
        alone = rows._replace(positions=zeros, paged=zeros, ancestors=own_slots)
        return dataclasses.replace(self, rows=alone, first_visible=None)
