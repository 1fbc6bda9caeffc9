"""What the compiled step asks of a head. The step finds where each lane's accepted path ends, and the head goes on."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from engine.stage.caches import CacheArrays
from models.cache import CacheSpec
from models.heads.autoregressive import AutoregressiveHead
from models.heads.dflash import DFlashHead
from models.kernels.interface import Hidden, Kernels
from models.kernels.rows import AttentionMetadata, Rows
from models.kernels.sampling import Lanes
from models.trunk import Trunk

History = Int[Array, "slots"]  # Each slot's token, for the sampler's penalties.
DraftTable = Int[Array, "nodes columns"]  # As `outputs.py` lays it out.


class Target(NamedTuple):
    """What a drafter may use of the stage that it drafts for."""

    trunk: Trunk
    kernels: Kernels
    lanes: Lanes  # Sampling with these gives a draft the target's own noise.


class DraftStarts(NamedTuple):
    """A row for each lane that drafts: the token that the model has just chosen, which the trunk has not run.

    Each row's ancestors go on into its lane's first scratch page, with one slot for each depth.
    """

    rows: Rows
    tokens: Int[Array, "rows"]
    first_scratch_slots: Int[Array, "rows"]
    # The limits of each tree, as `Segment` explains them.
    depths: Int[Array, "rows"]
    widths: Int[Array, "rows"]
    node_floors: Float[Array, "rows"]
    level_floors: Float[Array, "rows"]

    def first(self, count: int, live: Int[Array, ""]) -> "DraftStarts":
        return DraftStarts(self.rows.take(jnp.arange(count), live), *(column[:count] for column in self[1:]))

    def run(self, first: Int[Array, ""], count: int) -> "DraftStarts":
        """So many from the `first`, which is live."""
        own = jnp.minimum(first + jnp.arange(count), len(self.tokens) - 1)
        live = jnp.minimum(self.rows.live - first, count)
        return DraftStarts(self.rows.take(own, live), *(column[own] for column in self[1:]))


class Drafter(Protocol):
    """A pytree of a head's weights. Its methods are traced into the step, and so are pure.

    Its cache is kept by the trunk's slots. Slot i must depend on no token after i: then rejects, shared prefixes and
    pre-emption need nothing more of it.
    """

    @property
    def max_depth(self) -> int:
        """The greatest depth of the trees that this head drafts."""

    @property
    def least_room(self) -> int:
        """The slots that it needs at the end of a row's list of ancestors, to draft at all."""

    @property
    def scratch_pages(self) -> int:
        """The pages that each lane needs, past the pool's, for the KV of its drafts."""

    @property
    def caches(self) -> list[CacheSpec]: ...

    def observe(
        self, cache: CacheArrays, target: Target, rows: Rows, tokens: Int[Array, "rows"], states: Hidden
    ) -> CacheArrays:
        """Fills the slots of a window's rows, whether or not their lanes draft.

        `states` are the trunk's final ones; or, if the head has boundaries, its projection of the states there.
        """

    def draft(self, cache: CacheArrays, target: Target, starts: DraftStarts) -> tuple[CacheArrays, DraftTable]:
        """It may write only scratch slots, and should cost next to nothing when no row is live."""


def head_metadata(head: AutoregressiveHead | DFlashHead, rows: Rows, kernels: Kernels) -> AttentionMetadata:
    """A head has its own RoPE, and its own number of attention heads."""
    frequencies = head.config.rope_parameters.frequencies(head.config.head_dim)
    return kernels.attention_metadata(rows, frequencies, head.kv_shape, head.query_heads)
