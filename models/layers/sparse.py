"""What the layers of a model with sparse attention hand on: the KV, the indexers' keys, and the newest selection."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array

from models.kernels.interface import Kernels
from models.kernels.operands import IndexWeights
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata, Selection
from models.quant.matrix import LayerIndex


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexedPool(Pool):
    keys: Pool
    indexers_run: LayerIndex = 0  # And so the next one's layer in `keys`.
    selection: Selection | None = None

    def selecting(
        self, queries: Array, key: Array, weights: IndexWeights, metadata: AttentionMetadata, kernels: Kernels
    ) -> "IndexedPool":
        selection, keys = kernels.select(queries, key, weights, self.keys, self.indexers_run, metadata)
        return dataclasses.replace(self, keys=keys, indexers_run=self.indexers_run + 1, selection=selection)

    def narrowed(self, metadata: AttentionMetadata) -> AttentionMetadata:
        return dataclasses.replace(metadata, selection=self.selection)


def join_pools(cache: Mapping[str, Any], kv: str, keys: str) -> Pool:
    """The pool that layers take, from the caches of these names. Only a stage with an indexer has the second."""
    pool: Pool = cache[kv]
    return IndexedPool(pool.arrays, pool.shape, pool.layers, cache[keys]) if keys in cache else pool


def split_pools(pool: Pool, kv: str, keys: str) -> dict[str, Pool]:
    if isinstance(pool, IndexedPool):
        return {kv: Pool(pool.arrays, pool.shape, pool.layers), keys: pool.keys}
    return {kv: pool}
