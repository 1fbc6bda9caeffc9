"""A stage's KV, in pages. Each back end lays a page out in its own way."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from models.cache import KvShape
from models.quant.matrix import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Layer l's page p is entry l * pages + p of each array."""

    arrays: tuple[Any, ...]
    shape: KvShape = dataclasses.field(metadata=STATIC)
    layers: int = dataclasses.field(metadata=STATIC)

    @property
    def pages(self) -> int:
        return len(self.arrays[0]) // self.layers

    @property
    def scaled(self) -> bool:
        """Whether it holds int8 codes, with a scale for each key and each value."""
        return bool(self.arrays[0].dtype == jnp.int8)

    def holding(self, arrays: Sequence[Array]) -> "Pool":
        return dataclasses.replace(self, arrays=tuple(arrays))

    def zeros(self) -> "Pool":
        return self.holding([jnp.zeros(array.shape, array.dtype) for array in self.arrays])


class Moves(NamedTuple):
    """Slots to copy. Only the first `live` pairs are real."""

    live: Any  # An int32 scalar.
    pairs: Any  # int32 [moves, 2]: a source and a target.
