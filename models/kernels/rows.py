"""A window's rows as the kernels see them."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from models.kernels.backend import Live
from models.limits import PAGE_SIZE


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Where each row's context lives.

    A row attends to positions 0 to its own. The first `paged` of them are in its lane's pages, and
    the others in the slots that `branch` lists, in position order. The last is the row's own slot.
    """

    live: Live
    positions: Int[Array, "rows"]
    lanes: Int[Array, "rows"]
    paged: Int[Array, "rows"]
    branch: Int[Array, "rows branch"]
    page_table: Int[Array, "lanes lane_pages"]
    # An MTP head has nothing at position 0, which has no state before it, so later rows must not attend there.
    skip_first: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def real(self) -> Bool[Array, "rows"]:
        return jnp.arange(len(self.positions)) < self.live.count

    @property
    def operands(self) -> tuple[Array, ...]:
        return self.positions, self.lanes, self.paged, self.branch, self.page_table

    def slots(self, positions: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
        """The slots that hold these positions, as each row sees them."""
        pages = self.page_table.at[self.lanes[:, None], positions // PAGE_SIZE].get(mode="clip")
        depth = positions - self.paged[:, None]
        in_branch = jnp.take_along_axis(self.branch, jnp.clip(depth, 0, self.branch.shape[1] - 1), axis=1)
        return jnp.where(depth < 0, pages * PAGE_SIZE + positions % PAGE_SIZE, in_branch)

    def own_slots(self, slots: int) -> Int[Array, "rows"]:
        """Where each row is stored. Padding points past the pool's `slots`, where writes are dropped."""
        return jnp.where(self.real, self.slots(self.positions[:, None])[:, 0], slots)

    def take(self, indices: Int[Array, "rows"], count: Int[Array, ""]) -> "Rows":
        """The rows that the first `count` indices name."""
        picked = (column[indices] for column in (self.positions, self.lanes, self.paged, self.branch))
        positions, lanes, paged, branch = picked
        return Rows(Live(count, self.live.backend), positions, lanes, paged, branch, self.page_table)
