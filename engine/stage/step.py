"""The functions that a stage compiles. Each is pure: weights, cache and rows in; cache and results out."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from engine.window import MAX_DRAFT_DEPTH, MAX_ROWS
from models.kernels.backend import Backend, Live
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.kernels.sampling import Forbidden, Lanes, sample
from models.kernels.storage import narrow, widen
from models.limits import RUNNERS_UP
from models.mtp import DraftVocabulary, MtpHead
from models.trunk import Trunk

# A batch is one int32 array, so that a window costs one transfer. Its first line holds the two counts.
TOKEN, POSITION, LANE, PAGED, EXTRA, BRANCH = range(6)
Batch = Int[Array, "1+rows columns"]


class Model(NamedTuple):
    trunk: Trunk
    mtp: MtpHead | None = None
    draft_vocabulary: DraftVocabulary | None = None


class Cache(NamedTuple):
    """What a stage keeps by slot. With an MTP head, each lane has one more page, for chained drafts."""

    pool: Pool
    history: Int[Array, "slots"] | None = None  # Each slot's token, for the sampler's penalties.
    mtp_pool: Pool | None = None
    states: Shaped[Array, "slots hidden"] | None = None  # The trunk's, which the head pairs with the next token.


class Tables(NamedTuple):
    pages: Int[Array, "lanes lane_pages"]
    lanes: Lanes


def step(
    model: Model,
    cache: Cache,
    tables: Tables,
    batch: Batch,
    x: Float[Array, "rows hidden"] | None,
    forbidden: Forbidden | None,
    backend: Backend,
) -> tuple[Cache, Float[Array, "rows hidden"], Int[Array, "rows words"] | None]:
    """Runs a window. EXTRA lists the rows to sample."""
    trunk, rows, tokens = model.trunk, _rows(batch, tables, backend), batch[1:, TOKEN]
    x, pool = trunk(trunk.embed(tokens) if x is None else x, cache.pool, rows)
    cache = cache._replace(pool=pool)
    if cache.history is None:
        return cache, x, None
    slots = rows.own_slots(len(cache.history))
    history = cache.history.at[slots].set(tokens, mode="drop")
    cache = cache._replace(history=history)
    if cache.states is not None:
        cache = cache._replace(states=cache.states.at[slots].set(narrow(x, cache.states.dtype), mode="drop"))
        # Only the head's KV is wanted here, and XLA drops the rest of its layer.
        cache, _ = _through_head(model, cache, rows, tokens, _states_before(cache, rows))
    indices = batch[1 : 1 + MAX_ROWS, EXTRA]
    wanted = rows.take(indices, batch[0, 1])
    return cache, x, sample(trunk.logits(x[indices], wanted.live), tables.lanes, history, wanted, forbidden).packed()


def draft(
    model: Model, cache: Cache, tables: Tables, batch: Batch, floors: Float[Array, "rows"], backend: Backend
) -> tuple[Cache, Int[Array, "rows depth choices"], Float[Array, "rows depth choices"]]:
    """Chains the MTP head from each row, EXTRA steps deep or until its confidence is below its floor.

    Past the end of a row's chain the confidences are zero.
    """
    first, depths = _rows(batch, tables, backend), batch[1:, EXTRA]
    State = tuple[Array, Cache, Array, Array, Array, Array, Array]

    def guess(carried: State) -> State:
        depth, cache, tokens, before, going, drafts, confidences = carried
        rows = dataclasses.replace(first, positions=first.positions + jnp.clip(depths - 1, 0, depth))
        assert cache.history is not None
        history = cache.history.at[rows.own_slots(len(cache.history))].set(tokens, mode="drop")
        cache, state = _through_head(model, cache._replace(history=history), rows, tokens, before)
        # The lane's own settings and noise make this the token that the trunk would pick from like logits.
        sampled = sample((model.draft_vocabulary or model.trunk.logits)(state, rows.live), tables.lanes, history, rows)
        drafts = drafts.at[:, depth].set(jnp.column_stack([sampled.tokens, sampled.runners]))
        shares = jnp.column_stack([sampled.confidences, sampled.runner_confidences])
        confidences = confidences.at[:, depth].set(jnp.where(going[:, None], shares, 0))
        reach = jnp.where(jnp.arange(MAX_DRAFT_DEPTH) <= depth, confidences[..., 0], 1).prod(axis=1)
        going &= (depth + 1 < depths) & (reach >= floors)
        return depth + 1, cache, jnp.where(going, sampled.tokens, 0), state, going, drafts, confidences

    empty = jnp.zeros((len(depths), MAX_DRAFT_DEPTH, 1 + RUNNERS_UP))
    start = (
        jnp.int32(0),
        cache,
        batch[1:, TOKEN],
        _states_before(cache, first),
        first.real,
        empty.astype(jnp.int32),
        empty,
    )
    _, cache, *_, drafts, confidences = lax.while_loop(lambda carried: carried[4].any(), guess, start)
    return cache, drafts, confidences


def move(cache: Cache, count: Int[Array, ""], pairs: Int[Array, "moves 2"]) -> Cache:
    """Copies all that is kept for one slot to another, for the first `count` pairs in order."""
    moved: Cache = lax.fori_loop(0, count, lambda index, cache: _move(cache, *pairs[index]), cache)
    return moved


def _move(cache: Cache, source: Int[Array, ""], target: Int[Array, ""]) -> Cache:
    history, states = (
        None if kept is None else kept.at[target].set(kept[source]) for kept in (cache.history, cache.states)
    )
    mtp_pool = None if cache.mtp_pool is None else cache.mtp_pool.move(source, target)
    return Cache(cache.pool.move(source, target), history, mtp_pool, states)


def _rows(batch: Batch, tables: Tables, backend: Backend) -> Rows:
    live, lines = Live(batch[0, 0], backend), batch[1:]
    return Rows(live, lines[:, POSITION], lines[:, LANE], lines[:, PAGED], lines[:, BRANCH:], tables.pages)


def _states_before(cache: Cache, rows: Rows) -> Float[Array, "rows hidden"]:
    assert cache.states is not None
    return widen(cache.states[rows.slots(jnp.maximum(rows.positions - 1, 0)[:, None])[:, 0]])


def _through_head(
    model: Model, cache: Cache, rows: Rows, tokens: Int[Array, "rows"], before: Float[Array, "rows hidden"]
) -> tuple[Cache, Float[Array, "rows hidden"]]:
    assert model.mtp is not None and cache.mtp_pool is not None
    state, pool = model.mtp(model.trunk.embed(tokens), before, model.trunk.turns(rows), cache.mtp_pool, rows)
    return cache._replace(mtp_pool=pool), state
