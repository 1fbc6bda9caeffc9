"""Drafting with an MTP or EAGLE-3 head. Its slot i holds the KV for token i and the trunk's state at i - 1."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from engine.stage.caches import CacheArrays
from engine.stage.drafters.interface import DraftStarts, DraftTable, History, Target, head_metadata
from engine.stage.drafters.tree import Choices, Level, grow_trees, level_size
from engine.window import HEAD_SCRATCH_SLOTS, MAX_DRAFT_WIDTH, pages_for
from models.cache import HEAD_INDEX_KEYS, HEAD_KV, HEAD_STATES, HISTORY, CacheSpec, head_caches
from models.heads.autoregressive import AutoregressiveHead
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.kernels.storage import narrow, widen
from models.layers.sparse import join_pools, split_pools

POOLS = HEAD_KV, HEAD_INDEX_KEYS
MAX_PASSES = HEAD_SCRATCH_SLOTS // MAX_DRAFT_WIDTH  # Each node takes a slot.


class Pass(NamedTuple):
    """What a pass leaves for the next."""

    pools: dict[str, Pool]
    history: History
    states: Hidden  # The head's own, after each node.
    ancestors: Int[Array, "nodes branch"]


class AutoregressiveDrafter(NamedTuple):
    head: AutoregressiveHead

    @property
    def max_depth(self) -> int:
        return MAX_PASSES

    @property
    def least_room(self) -> int:
        return 1

    @property
    def scratch_pages(self) -> int:
        return pages_for(HEAD_SCRATCH_SLOTS)

    @property
    def caches(self) -> list[CacheSpec]:
        head = self.head
        return head_caches(head.kv_shape, head.layer_count, head.config.hidden_size, head.sparsity)

    def observe(
        self, cache: CacheArrays, target: Target, rows: Rows, tokens: Int[Array, "rows"], states: Hidden
    ) -> CacheArrays:
        head = self.head
        kept = cache[HEAD_STATES]
        kept = kept.at[rows.own_slots(len(kept))].set(narrow(states, kept.dtype), mode="drop")
        metadata = head_metadata(head, rows, target.kernels)
        # Only its KV is wanted here, and XLA drops the rest of the layer. A pooled key needs the row's ancestors.
        if head.layer_count == 1 and not (head.sparsity and head.sparsity.pool > 1):
            metadata = metadata.storing_only()
        context = KernelContext(target.kernels, rows.live)
        embedded = head.embed(tokens, target.trunk)
        _, pool = head(embedded, _states_before(kept, rows), join_pools(cache, *POOLS), metadata, context)
        return cache | split_pools(pool, *POOLS) | {HEAD_STATES: kept}

    def draft(self, cache: CacheArrays, target: Target, starts: DraftStarts) -> tuple[CacheArrays, DraftTable]:
        padding = ((0, level_size(starts) - len(starts.tokens)), (0, 0))
        before = Pass(
            pools={name: cache[name] for name in POOLS if name in cache},
            history=cache[HISTORY],
            states=jnp.pad(_states_before(cache[HEAD_STATES], starts.rows), padding),
            ancestors=jnp.pad(starts.rows.ancestors, padding),
        )

        def expand(last: Pass, level: Level) -> tuple[Pass, Choices]:
            return target.kernels.fused(lambda: self._expand(last, level, target, starts))

        after, table = grow_trees(starts, self.max_depth, expand, before)
        return cache | after.pools | {HISTORY: after.history}, table

    def _expand(self, last: Pass, level: Level, target: Target, starts: DraftStarts) -> tuple[Pass, Choices]:
        head = self.head
        kernels = target.kernels
        roots = starts.rows.take(level.starts, level.live)
        positions = roots.positions + level.depth
        slots = starts.first_scratch_slots[level.starts] + level.numbers
        is_own = jnp.arange(roots.ancestors.shape[1]) == (positions - roots.paged)[:, None]
        ancestors = jnp.where(is_own, slots[:, None], last.ancestors[level.parents])
        rows = roots._replace(positions=positions, ancestors=ancestors)

        history = last.history.at[rows.own_slots(len(last.history))].set(level.tokens, mode="drop")
        context = KernelContext(kernels, rows.live)
        embedded = head.embed(level.tokens, target.trunk)
        metadata = head_metadata(head, rows, kernels)
        states, pool = head(embedded, last.states[level.parents], join_pools(last.pools, *POOLS), metadata, context)
        # The lane's own settings and noise make this the token that the trunk would pick from like logits.
        sampled = kernels.sample(head.logits(states, target.trunk, context), target.lanes, history, rows)
        return Pass(split_pools(pool, *POOLS), history, states, ancestors), Choices.of(sampled)


def _states_before(states: Shaped[Array, "slots hidden"], rows: Rows) -> Hidden:
    before = jnp.maximum(rows.positions - 1, 0)
    return widen(states[rows.slots(before[:, None])[:, 0]])
