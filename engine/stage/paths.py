"""Inside the step, the last stage follows each lane's accepted path, to know where its drafter should go on from.

A row is *accepted* if it is committed, or if its parent is accepted and the model chose the row's token after it. The
parent may have come in an earlier window, so the stage keeps each slot's *successor*: the token chosen after it if its
row was accepted. Successors are kept by slot, and so a move takes them home with the KV.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from engine.stage import packed_window as columns
from engine.stage.assignment import Assignment
from engine.stage.drafters.interface import Drafter, DraftStarts
from engine.stage.input_batch import Batch
from models.cache import CacheSpec, Line
from models.kernels.rows import Rows
from models.limits import MAX_BRANCH, PAGE_SIZE

NO_SUCCESSOR = -1
Successors = Int[Array, "slots"]
SUCCESSORS = CacheSpec("successors", Line((), "int32"), holds_drafts=True)


class Paths(NamedTuple):
    successors: Successors
    chosen: Int[Array, "rows"]  # The token after each row; NO_SUCCESSOR if it is not sampled.
    ends: Bool[Array, "rows"]  # The last accepted row of each lane.


def follow(successors: Successors, batch: Batch, rows: Rows, wanted: Rows, tokens: Int[Array, "sampled"]) -> Paths:
    """`wanted` are the sampled rows, and `tokens` what the model chose after them."""
    lines = batch.rows
    count = len(lines)
    each = jnp.arange(count)
    places = jnp.where(wanted.real, batch.sampled, count)
    chosen = jnp.full(count, NO_SUCCESSOR, jnp.int32).at[places].set(tokens, mode="drop")

    committed = lines[:, columns.COMMITTED] != 0
    parents = jnp.where(committed, each, each - lines[:, columns.PARENT_DISTANCE])
    # Without the conditional XLA fuses this read into the write below, and for that copies all of `successors`.
    earlier = lax.cond(
        wanted.live > 0, lambda: successors[lines[:, columns.PARENT_SLOT]], lambda: jnp.zeros(count, jnp.int32)
    )
    expected = jnp.where(parents == each, earlier, chosen[parents])
    accepted = (lines[:, columns.SAMPLED] != 0) & (committed | (lines[:, columns.TOKEN] == expected))
    # Each round doubles the number of ancestors that a row has been held against. The barriers keep XLA from
    # fusing the rounds, which would repeat each one's gathers in every later one.
    for _ in range((len(tokens) - 1).bit_length()):
        accepted = lax.optimization_barrier(accepted & accepted[parents])
        parents = lax.optimization_barrier(parents[parents])

    slots = jnp.where(rows.real, lines[:, columns.SLOT], len(successors))
    successors = successors.at[slots].set(jnp.where(accepted, chosen, NO_SUCCESSOR), mode="drop")
    last = jnp.full(len(rows.block_tables), -1).at[rows.lanes].max(jnp.where(accepted, each, -1))
    return Paths(successors, chosen, ends=last[rows.lanes] == each)


def draft_starts(
    paths: Paths, batch: Batch, rows: Rows, assignment: Assignment, drafter: Drafter, width: int
) -> DraftStarts:
    """The rows after the paths' ends, for the lanes that want drafts and have room for them, padded to `width`."""
    lines = batch.rows
    branch_lengths = lines[:, columns.BRANCH_LENGTH]
    branch_room = MAX_BRANCH - branch_lengths
    room = jnp.minimum(branch_room, assignment.max_context - 1 - rows.positions)
    depths = jnp.minimum(jnp.minimum(lines[:, columns.DRAFT_DEPTH], drafter.max_depth), room)
    drafting = paths.ends & (depths > 0) & (branch_room >= drafter.least_room)
    (indices,) = jnp.nonzero(drafting, size=width)
    ends = rows.take(indices, drafting.sum(dtype=jnp.int32))

    def padded(values: Array) -> Array:
        return jnp.where(ends.real, values, 0)

    past_branch = jnp.arange(MAX_BRANCH) - branch_lengths[indices, None]
    first_scratch_slots = (assignment.pages + ends.lanes * drafter.scratch_pages) * PAGE_SIZE
    scratch_slots = first_scratch_slots[:, None] + jnp.minimum(past_branch, PAGE_SIZE - 1)
    after = ends._replace(
        positions=padded(ends.positions + 1),
        paged=padded(ends.paged),
        ancestors=jnp.where(past_branch < 0, ends.ancestors, scratch_slots),
    )
    return DraftStarts(
        rows=after,
        tokens=padded(paths.chosen[indices]),
        first_scratch_slots=first_scratch_slots,
        depths=padded(depths[indices]),
        widths=lines[indices, columns.DRAFT_WIDTH],
        node_floors=lax.bitcast_convert_type(lines[indices, columns.DRAFT_FLOOR], jnp.float32),
        level_floors=lax.bitcast_convert_type(lines[indices, columns.DRAFT_LEVEL_FLOOR], jnp.float32),
    )
