"""Grows every lane's tree of drafts, a level at a time, inside the step.

A *node* is a token after which the head is asked. The head answers with its first choice and its alternatives, and the
likeliest of those, by the product of the confidences on their paths, are the next level's nodes. All lanes' nodes of
one level share one pass of the head.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from engine.stage.drafters.interface import DraftStarts, DraftTable
from engine.stage.outputs import CHOICES, DRAFT_COLUMNS, NO_LANE
from engine.window import MAX_DRAFT_WIDTH
from models.kernels.sampling import Sampled

Carried = TypeVar("Carried")

MOST_LEVEL_NODES = 64  # Of all lanes together, unless there are more lanes. The sampler's scratch is planned for these.


class Level(NamedTuple):
    """The nodes of one depth, in the order of their lanes. Padding follows the `live` ones."""

    depth: Int[Array, ""]  # 0 for the roots.
    live: Int[Array, ""]
    starts: Int[Array, "nodes"]  # Each one's row of the `DraftStarts`.
    parents: Int[Array, "nodes"]  # Each one's place in the level before. A root's is its row of the starts.
    tokens: Int[Array, "nodes"]
    numbers: Int[Array, "nodes"]  # Within its lane's tree, from 0 for the root.
    origins: Int[Array, "nodes"]  # Its parent's number times CHOICES, plus its rank among the choices there.
    path_confidences: Float[Array, "nodes"]
    sizes: Int[Array, "starts"]  # Of each lane's tree, this level included.

    @property
    def real(self) -> Bool[Array, "nodes"]:
        return jnp.arange(len(self.starts)) < self.live


class Choices(NamedTuple):
    """After each row, the head's first choice and then its alternatives."""

    tokens: Int[Array, "rows choices"]
    confidences: Float[Array, "rows choices"]

    @staticmethod
    def of(sampled: Sampled) -> "Choices":
        """After non-finite logits there is no choice with any confidence."""
        tokens = jnp.column_stack([sampled.tokens, sampled.alternatives])
        confidences = jnp.column_stack([sampled.confidences, sampled.alternative_confidences])
        sound = (confidences > 0) & (confidences[:, :1] > 0)
        return Choices(jnp.where(sound, tokens, 0), jnp.where(sound, confidences, 0))


def level_size(starts: DraftStarts) -> int:
    lanes = len(starts.tokens)
    return max(min(2 * lanes, MOST_LEVEL_NODES), lanes, MAX_DRAFT_WIDTH)


def grow_trees(
    starts: DraftStarts,
    max_depth: int,
    expand: Callable[[Carried, Level], tuple[Carried, Choices]],
    carried: Carried,
    nodes: int = 0,
) -> tuple[Carried, DraftTable]:
    """`expand` is one pass of the head, and `carried` whatever it keeps from one pass to the next.

    A level has room for so many `nodes`, or else for `level_size`.
    """
    nodes = nodes or level_size(starts)

    def one_level(state: tuple[Level, Carried, Array]) -> tuple[Level, Carried, Array]:
        level, carried, table = state
        carried, choices = expand(carried, level)
        table = lax.dynamic_update_index_in_dim(table, _lines(starts, level, choices), level.depth, axis=0)
        return _next_level(starts, level, choices), carried, table

    table = jnp.full((max_depth, nodes, DRAFT_COLUMNS), NO_LANE, jnp.int32)
    _, carried, table = lax.while_loop(
        lambda state: state[0].live > 0, one_level, (_roots(starts, nodes), carried, table)
    )
    return carried, table.reshape(-1, DRAFT_COLUMNS)


def _roots(starts: DraftStarts, nodes: int) -> Level:
    lanes = len(starts.tokens)
    own = jnp.minimum(jnp.arange(nodes), lanes - 1)
    return Level(
        depth=jnp.int32(0),
        live=starts.rows.live,
        starts=own,
        parents=own,
        tokens=starts.tokens[own],
        numbers=jnp.zeros_like(own),
        origins=jnp.zeros_like(own),
        path_confidences=jnp.ones(len(own), jnp.float32),
        sizes=jnp.ones(lanes, jnp.int32),
    )


def _next_level(starts: DraftStarts, level: Level, choices: Choices) -> Level:
    """Each choice is a candidate. A lane takes its best, if together they are worth a pass."""
    nodes = len(level.starts)
    depth = level.depth + 1
    owners = jnp.repeat(level.starts, CHOICES)
    confidences = jnp.where(level.real[:, None], choices.confidences, 0)
    paths = (level.path_confidences[:, None] * confidences).ravel()
    surplus = paths - starts.node_floors[owners]
    wanted = (confidences.ravel() > 0) & (surplus >= 0) & (depth < starts.depths[owners])

    order = jnp.arange(len(paths))
    beaten_by = (paths > paths[:, None]) | ((paths == paths[:, None]) & (order < order[:, None]))
    wanted &= (beaten_by & wanted & (owners == owners[:, None])).sum(axis=1) < starts.widths[owners]
    is_owner = owners == jnp.arange(len(level.sizes))[:, None]
    gains = jnp.where(is_owner & wanted, surplus, 0).sum(axis=1)
    wanted &= (gains >= starts.level_floors)[owners]
    wanted &= (beaten_by & wanted).sum(axis=1) < nodes

    (taken,) = jnp.nonzero(wanted, size=nodes)
    added = (is_owner & wanted).sum(axis=1, dtype=jnp.int32)
    live = added.sum()
    real = jnp.arange(nodes) < live
    first_in_level = jnp.cumsum(added) - added
    numbers = jnp.arange(nodes) + (level.sizes - first_in_level)[owners[taken]]
    parents = taken // CHOICES
    return Level(
        depth=depth,
        live=live,
        starts=owners[taken],
        parents=parents,
        tokens=choices.tokens.ravel()[taken],
        numbers=jnp.where(real, numbers, 0),
        origins=level.numbers[parents] * CHOICES + taken % CHOICES,
        path_confidences=paths[taken],
        sizes=level.sizes + added,
    )


def _lines(starts: DraftStarts, level: Level, choices: Choices) -> Int[Array, "nodes columns"]:
    """As `outputs.py` lays them out."""
    lanes = jnp.where(level.real, starts.rows.lanes[level.starts], NO_LANE)
    depths = jnp.broadcast_to(level.depth, lanes.shape)
    confidences = lax.bitcast_convert_type(choices.confidences, jnp.int32)
    return jnp.column_stack([lanes, depths, level.origins, choices.tokens, confidences])
