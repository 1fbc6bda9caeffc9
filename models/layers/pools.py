"""What a run of layers keeps, as the layers hand it on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from models.cache import INDEX_KEYS, KV, RECORDS, STATES, CacheSpec
from models.kernels.pool import Pool
from models.kernels.tape import StatePool
from models.layers.sparse import join_pools, split_pools


class Pools(NamedTuple):
    """Each is None in a run that has no layer of its kind."""

    attention: Pool | None
    recurrent: StatePool | None = None

    @staticmethod
    def of(cache: Mapping[str, Any], specs: Sequence[CacheSpec]) -> "Pools":
        """From the arrays of a trunk's caches, by name."""
        layers = {spec.name: len(spec.layers) for spec in specs}
        return Pools(
            attention=join_pools(cache, KV, INDEX_KEYS) if KV in layers else None,
            recurrent=StatePool(cache[STATES], cache[RECORDS], layers[STATES]) if STATES in layers else None,
        )

    def by_name(self) -> dict[str, Any]:
        arrays: dict[str, Any] = split_pools(self.attention, KV, INDEX_KEYS) if self.attention else {}
        if self.recurrent:
            arrays |= {STATES: self.recurrent.states, RECORDS: self.recurrent.records}
        return arrays
