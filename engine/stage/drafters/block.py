"""Drafting with a DFlash head. One pass guesses every position of a block, each without regard to the others.

So all nodes of one depth have the same choices, and a lane's tree is the best paths through its block's rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from engine.stage.caches import CacheArrays
from engine.stage.drafters.interface import DraftStarts, DraftTable, History, Target, head_metadata
from engine.stage.drafters.tree import MOST_LEVEL_NODES, Choices, Level, grow_trees
from engine.stage.outputs import CHOICES
from engine.window import MAX_DRAFT_DEPTH
from models.cache import HEAD_KV, HISTORY, CacheSpec, head_caches
from models.heads.dflash import DFlashHead
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import Rows


class Blocks(NamedTuple):
    pool: Pool
    history: History
    choices: Choices  # For each row of each lane's block.


class BlockDrafter(NamedTuple):
    head: DFlashHead

    @property
    def max_depth(self) -> int:
        drafts = self.head.block_size if self.head.config.sample_from_anchor else self.head.block_size - 1
        return min(drafts, MAX_DRAFT_DEPTH)

    @property
    def least_room(self) -> int:
        return self.head.block_size

    @property
    def scratch_pages(self) -> int:
        return 1

    @property
    def caches(self) -> list[CacheSpec]:
        return head_caches(self.head.kv_shape, self.head.layer_count)

    def observe(
        self, cache: CacheArrays, target: Target, rows: Rows, tokens: Int[Array, "rows"], states: Hidden
    ) -> CacheArrays:
        metadata = head_metadata(self.head, rows, target.kernels)
        context = KernelContext(target.kernels, rows.live)
        return cache | {HEAD_KV: self.head.store_context(states, cache[HEAD_KV], metadata, context)}

    def draft(self, cache: CacheArrays, target: Target, starts: DraftStarts) -> tuple[CacheArrays, DraftTable]:
        size = self.head.block_size
        lanes = len(starts.tokens)
        together = min(lanes, MOST_LEVEL_NODES // size)  # Lanes in one pass, which bounds the memory of the logits.
        shape = (-(-lanes // together) * together * size, CHOICES)
        choices = Choices(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
        blocks = Blocks(cache[HEAD_KV], cache[HISTORY], choices)
        blocks = lax.fori_loop(
            0,
            -(-starts.rows.live // together),
            lambda index, blocks: self._run(blocks, target, starts, first=index * together, count=together),
            blocks,
        )

        def look_up(nothing: None, level: Level) -> tuple[None, Choices]:
            rows = level.starts * size + level.depth
            return None, Choices(blocks.choices.tokens[rows], blocks.choices.confidences[rows])

        _, table = grow_trees(starts, self.max_depth, look_up, None)
        return cache | {HEAD_KV: blocks.pool, HISTORY: blocks.history}, table

    def _run(self, blocks: Blocks, target: Target, starts: DraftStarts, first: Array, count: int) -> Blocks:
        """One pass, for the blocks of `count` lanes."""
        head = self.head
        kernels = target.kernels
        size = head.block_size
        own = jnp.minimum(first + jnp.arange(count), len(starts.tokens) - 1)
        live = size * jnp.minimum(starts.rows.live - first, count)
        anchors = starts.rows.take(jnp.repeat(own, size), live)
        rows = anchors._replace(positions=anchors.positions + jnp.tile(jnp.arange(size), count))

        tokens = head.block_tokens(starts.tokens[own])
        history = blocks.history.at[rows.own_slots(len(blocks.history))].set(tokens, mode="drop")
        metadata = head_metadata(head, rows, kernels)
        logits, pool = head(tokens, blocks.pool, metadata, target.trunk, KernelContext(kernels, live))
        found = Choices.of(kernels.sample(logits, target.lanes, history, rows))
        choices = Choices(
            tokens=lax.dynamic_update_slice_in_dim(blocks.choices.tokens, found.tokens, first * size, 0),
            confidences=lax.dynamic_update_slice_in_dim(blocks.choices.confidences, found.confidences, first * size, 0),
        )
        return Blocks(pool, history, choices)
