"""A softmax that takes in its positions a block at a time, for the reference and the GPU kernel alike."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

LOWEST = -1e30  # Finite, so that a query that has seen nothing yet makes no NaN.


class Running(NamedTuple):
    top: Float[Array, "..."]
    total: Float[Array, "..."]
    y: Float[Array, "... size"]

    @staticmethod
    def start(*shape: int) -> "Running":
        return Running(jnp.full(shape[:-1], LOWEST, jnp.float32), jnp.zeros(shape[:-1]), jnp.zeros(shape))

    def add(
        self, scores: Float[Array, "... n"], visible: Bool[Array, "... n"], weigh: Callable[[Array], Array]
    ) -> "Running":
        scores = jnp.where(visible, scores, LOWEST)
        top = jnp.maximum(self.top, scores.max(axis=-1))
        weights, fade = jnp.where(visible, jnp.exp(scores - top[..., None]), 0), jnp.exp(self.top - top)
        return Running(top, self.total * fade + weights.sum(axis=-1), self.y * fade[..., None] + weigh(weights))

    def finish(self) -> Float[Array, "... size"]:
        return self.y / jnp.where(self.total == 0, 1, self.total)[..., None]


def first_visible(positions: Array, skip_first: bool) -> Array:
    """The first position that rows at these positions attend to."""
    return jnp.minimum(positions, int(skip_first))
