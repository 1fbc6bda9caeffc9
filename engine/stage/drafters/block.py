"""Drafting with a DFlash head. One pass guesses every position of a block, each without regard to the others.

So all nodes of one depth have the same choices, and a lane's tree is the best paths through its block's rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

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


class BlockPass(NamedTuple):
    """The blocks of a few lanes, one after another. A row's state and logits are for the position after it."""

    pool: Pool
    history: History
    rows: Rows
    states: Hidden
    logits: Float[Array, "rows draft_vocab"]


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
        together = lanes_in_a_pass(self.head, starts)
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
        ran = run_blocks(self.head, blocks.pool, blocks.history, target, starts.run(first, count))
        logits = self.head.vocabulary.spread(ran.logits)
        found = Choices.of(target.kernels.sample(logits, target.lanes, ran.history, ran.rows))
        start = first * self.head.block_size
        choices = Choices(
            tokens=lax.dynamic_update_slice_in_dim(blocks.choices.tokens, found.tokens, start, 0),
            confidences=lax.dynamic_update_slice_in_dim(blocks.choices.confidences, found.confidences, start, 0),
        )
        return Blocks(ran.pool, ran.history, choices)


def lanes_in_a_pass(head: DFlashHead, starts: DraftStarts) -> int:
    """Few enough to bound the memory of their logits."""
    return min(len(starts.tokens), MOST_LEVEL_NODES // head.block_size)


def run_blocks(head: DFlashHead, pool: Pool, history: History, target: Target, starts: DraftStarts) -> BlockPass:
    size = head.block_size
    count = len(starts.tokens)
    anchors = starts.rows.take(jnp.repeat(jnp.arange(count), size), size * starts.rows.live)
    rows = anchors._replace(positions=anchors.positions + jnp.tile(jnp.arange(size), count))
    tokens = head.block_tokens(starts.tokens)
    history = history.at[rows.own_slots(len(history))].set(tokens, mode="drop")
    context = KernelContext(target.kernels, rows.live)
    states, pool = head(tokens, pool, head_metadata(head, rows, target.kernels), target.trunk, context)
    return BlockPass(pool, history, rows, states, head.draft_logits(states, target.trunk, context))
