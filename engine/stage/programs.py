"""Traces a stage's functions for one bucket. It needs only shapes, and so also serves devices that are not here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from engine.stage import step
from engine.stage.assignment import Assignment
from engine.stage.batching import LaneBook
from engine.stage.devices import Devices
from engine.stage.step import BRANCH, Cache, Model
from engine.window import MAX_ROWS
from models.kernels.backend import Backend, floats, integers
from models.kernels.pool import Pool
from models.limits import MAX_BRANCH, PAGE_SIZE, mask_words
from models.sharding import Shard


class Programs:
    def __init__(self, models: Sequence[Model], devices: Devices, backend: Backend, assignment: Assignment) -> None:
        """`models` has one for each local device."""
        self._model, self._devices, self._backend, self._assignment = models[0], devices, backend, assignment
        # Walking the modules on every call would cost more than a small model's whole step.
        self._structure = jax.tree.structure(models[0])
        self.weights = devices.join([jax.tree.leaves(model) for model in models])
        self.cache_shapes = jax.eval_shape(self._empty_cache)  # Of each device.
        self._tables = LaneBook(assignment, 1, lambda tables: tables).tables

    def step(self, bucket: int) -> Any:
        trunk = self._model.trunk
        x = None if trunk.first else floats(bucket, trunk.config.hidden_size)
        forbidden = integers(min(bucket, MAX_ROWS), mask_words(trunk.config.vocab_size)) if trunk.last else None
        return self._trace(step.step, bucket, x, forbidden)

    def draft(self, bucket: int) -> Any:
        return self._trace(step.draft, bucket, floats(bucket))

    def move(self) -> Any:
        cache, slots = self._devices.join([self.cache_shapes]), (integers(), integers(MAX_ROWS, 2))
        return self._devices.trace(lambda _, cache, slots: (step.move(cache, *slots), ()), (), cache, slots)

    def _trace(self, function: Callable[..., Any], bucket: int, *operands: object) -> Any:
        def flat(weights: list[jax.Array], cache: Cache, shared: Any) -> tuple[Cache, Any]:
            cache, *results = function(jax.tree.unflatten(self._structure, weights), cache, *shared, self._backend)
            return cache, results

        shared = self._tables, integers(1 + bucket, BRANCH + MAX_BRANCH), *operands
        return self._devices.trace(flat, self.weights, self._devices.join([self.cache_shapes]), shared)

    def _empty_cache(self) -> Cache:
        config, assignment, has_head = self._model.trunk.config, self._assignment, self._model.mtp is not None
        kind = config.kv_shape(Shard(0, self._devices.count)), assignment.pool_dtype, self._backend
        cache = Cache(Pool.empty(len(assignment.layers), assignment.pages, *kind))
        pages = assignment.pages + assignment.lanes * has_head
        if self._model.trunk.last:
            cache = cache._replace(history=jnp.zeros(pages * PAGE_SIZE, jnp.int32))
        if has_head:
            states = jnp.zeros((pages * PAGE_SIZE, config.hidden_size), self._backend.storage(assignment.dtype))
            cache = cache._replace(mtp_pool=Pool.empty(1, pages, *kind), states=states)
        return cache
