"""Drafting with a DSpark or DFlash 2 head. One pass runs a block, and each node then scores its depth's row afresh.

A tree reads its block's logits at every level. So a few lanes at a time run their blocks and grow their whole trees.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from engine.stage.caches import CacheArrays
from engine.stage.drafters.block import BlockDrafter, BlockPass, lanes_in_a_pass, run_blocks
from engine.stage.drafters.interface import DraftStarts, DraftTable, History, Target
from engine.stage.drafters.tree import MOST_LEVEL_NODES, Choices, Level, grow_trees, level_size
from engine.stage.outputs import DRAFT_COLUMNS, NO_LANE
from models.cache import HEAD_KV, HISTORY
from models.heads.scoring import Memory, ScoringHead
from models.kernels.interface import KernelContext
from models.kernels.pool import Pool

MOST_NODES = MOST_LEVEL_NODES // 2  # In a level of one pass's lanes. Each pass adds as many lines to every output.


class Grown(NamedTuple):
    pool: Pool
    history: History
    tables: Array  # One for each pass.


class ScoringDrafter(BlockDrafter):
    head: ScoringHead

    def draft(self, cache: CacheArrays, target: Target, starts: DraftStarts) -> tuple[CacheArrays, DraftTable]:
        together = lanes_in_a_pass(self.head, starts)
        nodes = min(level_size(starts), MOST_NODES)

        def one_pass(index: Array, grown: Grown) -> Grown:
            own = starts.run(index * together, together)
            blocks = run_blocks(self.head, grown.pool, grown.history, target, own)
            table = self._grow(blocks, target, own, nodes)
            return Grown(blocks.pool, blocks.history, lax.dynamic_update_index_in_dim(grown.tables, table, index, 0))

        shape = (-(-len(starts.tokens) // together), self.max_depth * nodes, DRAFT_COLUMNS)
        nothing = Grown(cache[HEAD_KV], cache[HISTORY], jnp.full(shape, NO_LANE, jnp.int32))
        grown = lax.fori_loop(0, -(-starts.rows.live // together), one_pass, nothing)
        return cache | {HEAD_KV: grown.pool, HISTORY: grown.history}, grown.tables.reshape(-1, DRAFT_COLUMNS)

    def _grow(self, blocks: BlockPass, target: Target, starts: DraftStarts, nodes: int) -> DraftTable:
        head = self.head
        kernels = target.kernels
        prepared = head.scorer.prepare(blocks.states, blocks.logits, KernelContext(kernels, blocks.rows.live))

        def expand(memory: Memory, level: Level) -> tuple[Memory, Choices]:
            places = level.starts * head.block_size + level.depth
            lines = jax.tree.map(lambda array: array[places], prepared)
            context = KernelContext(kernels, level.live)
            logits, memory = head.scorer(lines, level.tokens, memory[level.parents], context)
            rows = blocks.rows.take(places, level.live)
            sampled = kernels.sample(head.vocabulary.spread(logits), target.lanes, blocks.history, rows)
            return memory, Choices.of(sampled)

        at_roots = jnp.zeros((nodes, head.scorer.memory_size), jnp.float32)
        return grow_trees(starts, self.max_depth, expand, at_roots, nodes)[1]
