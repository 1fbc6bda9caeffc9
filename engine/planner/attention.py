"""What attention costs a run of layers, by the length of the context."""

from typing import NamedTuple

from engine.speculation.cost_model import Selectivity
from models.config import ModelConfig
from models.sharding import Shard


def attended_features(config: ModelConfig, shard: Shard) -> int:
    """Of one row in one layer: its queries and its outputs."""
    shape = config.kv_shape(shard)
    return config.query_heads(shard) * (shape.size + shape.value_size)


class AttentionCost(NamedTuple):
    """Products are for one row and one position. Dense attention and indexers scan every position."""

    scanned_products: int = 0
    selected_products: int = 0
    selected_bytes: int = 0  # Of each slot, those that are read only where a row has selected them.
    most_selected: int = 0  # Positions.

    @staticmethod
    def of(config: ModelConfig, shard: Shard, layers: range, kv_slot: int) -> "AttentionCost":
        """`kv_slot` is the bytes of one layer's KV for one position."""
        attending = attended_features(config, shard)
        count = len(layers) - sum(map(config.is_recurrent, layers))
        if not (sparsity := config.sparsity(shard)):
            return AttentionCost(count * attending)
        sparse = sum(map(config.is_sparse, layers))
        indexing = sum(map(config.has_indexer, layers)) * sparsity.heads * sparsity.size // sparsity.pool
        scanned = (count - sparse) * attending + indexing
        return AttentionCost(scanned, sparse * attending, sparse * kv_slot, sparsity.positions)

    def products(self, rows: float, context: float) -> float:
        return rows * (context * self.scanned_products + min(context, self.most_selected) * self.selected_products)

    def bytes_read(self, rows: float, context: float, slot: int) -> float:
        """By one request's rows, of caches with `slot` bytes for each position. Rows may all select other positions."""
        return context * (slot - self.selected_bytes) + min(context, rows * self.most_selected) * self.selected_bytes


def selectivity_of(config: ModelConfig) -> Selectivity:
    cost = AttentionCost.of(config, Shard(), range(config.num_hidden_layers), kv_slot=0)
    return Selectivity(
        cost.most_selected, cost.selected_products / max(cost.selected_products + cost.scanned_products, 1)
    )
