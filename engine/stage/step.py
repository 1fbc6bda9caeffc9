"""The functions that a stage compiles. Each is pure: weights, cache and rows in; cache and results out."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from engine.stage import packed_window as columns
from engine.stage import paths
from engine.stage.assignment import Assignment
from engine.stage.caches import CacheArrays, Caches
from engine.stage.drafters.interface import Drafter, DraftStarts, DraftTable, Target
from engine.stage.input_batch import (
    LIVE_ENTRIES,
    LIVE_MOVES,
    LIVE_PAGE_WRITES,
    LIVE_ROWS,
    LIVE_SAMPLED,
    NOWHERE,
    Batch,
    BatchLayout,
    CacheUpdate,
)
from engine.window import pages_for
from models.cache import HISTORY, CacheSpec, Line
from models.heads.projection import RunningSum, Tap
from models.kernels.interface import Hidden, KernelContext, Kernels
from models.kernels.pool import Moves
from models.kernels.rows import AttentionMetadata, Rows, Streamed
from models.kernels.sampling import SAMPLER_CACHES, Forbidden, Lanes, Sampled
from models.kernels.tape import Tape
from models.layers.pools import Pools
from models.trunk import Trunk

BLOCK_TABLES = "block tables"


class Model(NamedTuple):
    trunk: Trunk
    drafter: Drafter | None = None
    tap: Tap | None = None

    @property
    def sum_widths(self) -> tuple[int, int]:
        """Of the running sum that it takes and that it gives, in columns after the residual stream's."""
        return (0, 0) if self.tap is None else (self.tap.width_in, self.tap.width_out)

    def caches(self, kernels: Kernels, assignment: Assignment) -> Caches:
        """All that a stage's step keeps, and changes in place."""
        table = Line((pages_for(assignment.max_context),), "int32")
        specs = [*self.trunk.caches, CacheSpec(BLOCK_TABLES, table, kept_by="lane")]
        if self.trunk.last:
            specs += SAMPLER_CACHES
        if self.drafter:
            specs += [paths.SUCCESSORS, *self.drafter.caches]
        return Caches(specs, kernels, assignment, self.drafter.scratch_pages if self.drafter else 0)


class Setup(NamedTuple):
    """What a step is compiled for."""

    kernels: Kernels
    assignment: Assignment
    caches: Caches
    layout: BatchLayout
    on_cpu: bool
    draft_widths: Sequence[int]  # The lanes that draft are padded to the first of these that holds them.
    streams: bool = False  # Whether rows may ask for their experts to be brought from RAM.


class PageWrites(NamedTuple):
    entries: Int[Array, "writes 2"]  # A lane, and a place in its table.
    pages: Int[Array, "writes"]


class Operands(NamedTuple):
    """A batch's columns, each as an array of its own, which is how the kernels take them."""

    moves: Moves
    page_writes: PageWrites
    live: Int[Array, ""]
    live_sampled: Int[Array, ""]
    positions: Int[Array, "rows"]
    lanes: Int[Array, "rows"]
    paged: Int[Array, "rows"]
    slots: Int[Array, "rows"]
    ancestors: Int[Array, "rows branch"]
    tape: Tape | None


class Results(NamedTuple):
    states: Float[Array, "rows width"]  # With any running sum after them.
    # On the last stage, the answers and then the drafts, as `outputs` lays them out. The host pays for each array read.
    words: Int[Array, "words"] | None = None


def step(
    model: Model,
    cache: CacheArrays,
    words: Int[Array, "words"],
    x: Hidden | None,
    forbidden: Forbidden | None,
    *,
    setup: Setup,
) -> tuple[CacheArrays, Results]:
    """Makes a window's moves and page writes, runs its rows, and on the last stage samples and drafts."""
    trunk = model.trunk
    kernels = setup.kernels
    batch = setup.layout.split(words)
    operands = _operands_at_once(words, setup.layout, cache) if setup.on_cpu else _operands(batch, cache)
    cache = setup.caches.move(cache, operands.moves)
    cache = _write_pages(cache, operands.page_writes)
    rows = Rows(
        live=operands.live,
        positions=operands.positions,
        lanes=operands.lanes,
        paged=operands.paged,
        ancestors=operands.ancestors,
        block_tables=cache[BLOCK_TABLES],
    )
    tokens = batch.rows[:, columns.TOKEN]
    if x is None:
        x = trunk.residual_of(tokens)
    streamed = batch.rows[:, columns.STREAMED] if setup.streams else None
    metadata = dataclasses.replace(trunk.attention_metadata(rows, kernels), tape=operands.tape)
    x, running_sum, pools = _run_layers(model, x, Pools.of(cache, trunk.caches), metadata, streamed, setup)
    cache = cache | pools.by_name()
    # A head takes the sum. Otherwise it goes on: to the next stage, or to stage 0 for training.
    states = x if running_sum is None or model.drafter else jnp.concatenate([x, running_sum], axis=1)
    if not trunk.last:
        return cache, Results(states)

    history = cache[HISTORY].at[operands.slots].set(tokens, mode="drop")
    cache = cache | {HISTORY: history}
    lanes = Lanes._make(cache[name] for name in Lanes._fields)
    wanted = rows.take(batch.sampled, operands.live_sampled)
    logits = trunk.logits(x[batch.sampled], KernelContext(kernels, wanted.live))
    sampled = kernels.sample(logits, lanes, history, wanted, forbidden)
    answers = _answers(batch, sampled)
    if model.drafter is None:
        return cache, Results(states, answers.ravel())

    target = Target(trunk, kernels, lanes)
    followed = paths.follow(cache[paths.SUCCESSORS.name], batch, rows, wanted, sampled.tokens)
    head_inputs = x if model.tap is None or running_sum is None else model.tap.finish(running_sum)
    cache = model.drafter.observe(cache, target, rows, tokens, head_inputs)
    cache = cache | {paths.SUCCESSORS.name: followed.successors}
    starts = paths.draft_starts(followed, batch, rows, setup.assignment, model.drafter, width=setup.draft_widths[-1])
    cache, drafts = _draft(model.drafter, cache, target, starts, setup.draft_widths)
    return cache, Results(states, jnp.concatenate([answers.ravel(), drafts.ravel()]))


def update(caches: Caches, cache: CacheArrays, changes: CacheUpdate) -> CacheArrays:
    cache = caches.move(cache, Moves(changes.live_moves, changes.moves))
    cache = _write_pages(cache, _page_writes(changes.live_page_writes, changes.page_writes, cache))
    of_sampler = [name for name in Lanes._fields if name in cache]
    return cache | {name: cache[name].at[changes.lane].set(getattr(changes, name), mode="drop") for name in of_sampler}


def _run_layers(
    model: Model,
    inputs: Float[Array, "rows width"],
    pools: Pools,
    metadata: AttentionMetadata,
    streamed: Streamed | None,
    setup: Setup,
) -> tuple[Hidden, RunningSum | None, Pools]:
    trunk = model.trunk
    tap = model.tap
    context = KernelContext(setup.kernels, metadata.rows.live, streamed)
    residual_dtype = setup.assignment.residual_dtype
    if tap is None or not tap.width_out:
        x, pools = trunk(inputs, pools, metadata, context, residual_dtype)
        return x, None, pools
    size = trunk.config.residual_size
    running_sum = inputs[:, size:] if tap.width_in else jnp.zeros((len(inputs), tap.width), jnp.float32)
    x, pools, states = trunk.with_states(
        inputs[:, :size], pools, metadata, context, tap.boundaries, residual_dtype, tap.normed_end
    )
    return x, tap.add(running_sum, states, context), pools


def _page_writes(live: Int[Array, ""], pairs: Int[Array, "writes 2"], cache: CacheArrays) -> PageWrites:
    lane_pages = cache[BLOCK_TABLES].shape[1]
    lanes = jnp.where(jnp.arange(len(pairs)) < live, pairs[:, 0] // lane_pages, NOWHERE)
    return PageWrites(entries=jnp.column_stack([lanes, pairs[:, 0] % lane_pages]), pages=pairs[:, 1])


def _write_pages(cache: CacheArrays, writes: PageWrites) -> CacheArrays:
    by_entry = lax.ScatterDimensionNumbers(
        update_window_dims=(), inserted_window_dims=(0, 1), scatter_dims_to_operand_dims=(0, 1)
    )
    tables = lax.scatter(cache[BLOCK_TABLES], writes.entries, writes.pages, by_entry, mode="drop")
    return cache | {BLOCK_TABLES: tables}


def _operands(batch: Batch, cache: CacheArrays) -> Operands:
    live = batch.counts[LIVE_ROWS]
    real = jnp.arange(len(batch.rows)) < live
    positions = batch.rows[:, columns.POSITION]
    return Operands(
        moves=Moves(batch.counts[LIVE_MOVES], batch.moves),
        page_writes=_page_writes(batch.counts[LIVE_PAGE_WRITES], batch.page_writes, cache),
        live=live,
        live_sampled=batch.counts[LIVE_SAMPLED],
        positions=positions,
        lanes=batch.rows[:, columns.LANE],
        paged=jnp.where(real, positions + 1 - batch.rows[:, columns.BRANCH_LENGTH], 0),
        slots=jnp.where(real, batch.rows[:, columns.SLOT], NOWHERE),
        ancestors=batch.ancestors,
        tape=Tape(batch.counts[LIVE_ENTRIES], batch.tape) if len(batch.tape) else None,
    )


def _operands_at_once(words: Int[Array, "words"], layout: BatchLayout, cache: CacheArrays) -> Operands:
    """XLA's CPU runtime hands a program to its thread pool once more than eight operations are ready together, as
    these slices would be. Waking a thread and being woken by it costs more than a small model's step. Inside a
    conditional they are one operation, and a window of one row stays on the thread that called.
    """
    batch = layout.split(words)
    shapes = jax.eval_shape(_operands, batch, cache)

    def nothing() -> Any:
        return jax.tree.map(jnp.zeros_like, shapes)

    has_work = batch.counts[LIVE_ENTRIES if len(batch.tape) else LIVE_ROWS] > 0
    operands: Operands = lax.cond(has_work, lambda: _operands(layout.split(words), cache), nothing)
    return operands


def _answers(batch: Batch, sampled: Sampled) -> Int[Array, "sampled columns"]:
    lines = batch.rows[batch.sampled]
    top = jnp.stack([sampled.top_tokens, _bits(sampled.top_logprobs)], axis=-1)
    return jnp.column_stack(
        [
            lines[:, columns.LANE],
            lines[:, columns.SLOT],
            sampled.tokens,
            _bits(sampled.logprobs),
            _bits(sampled.confidences),
            sampled.alternatives,
            _bits(sampled.alternative_confidences),
            sampled.ranks,
            top.reshape(len(lines), -1),
        ]
    )


def _draft(
    drafter: Drafter, cache: CacheArrays, target: Target, starts: DraftStarts, widths: Sequence[int]
) -> tuple[CacheArrays, DraftTable]:
    """The drafter is traced for each width, and all but one of them find no live row."""
    count = starts.rows.live
    tables = []
    narrower = 0
    for width in widths:
        live = jnp.where((narrower < count) & (count <= width), count, 0)
        cache, table = drafter.draft(cache, target, starts.first(width, live))
        tables.append(table)
        narrower = width
    return cache, jnp.concatenate(tables)


def _bits(values: Float[Array, "..."]) -> Int[Array, "..."]:
    return lax.bitcast_convert_type(values, jnp.int32)
