"""Traces a stage's functions for one bucket. It needs only shapes, and so also serves devices that are not here."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from engine.stage import step
from engine.stage.assignment import Assignment
from engine.stage.hardware.devices import Devices
from engine.stage.input_batch import BatchLayout, Update, buckets_of, empty_update
from engine.stage.step import Cache, Model, Results, Setup
from engine.window import pages_for
from models.kernels.interface import Kernels
from models.kernels.sampling import SETTINGS, Lanes
from models.kernels.storage import floats, integers
from models.limits import MAX_BIASES, PAGE_SIZE, mask_words


class Programs:
    def __init__(
        self, models: Sequence[Model], devices: Devices, kernels: Kernels, assignment: Assignment, streams: bool = False
    ) -> None:
        """`models` has one for each local device."""
        self._model = models[0]
        self._devices = devices
        self._kernels = kernels
        self._assignment = assignment
        self._streams = streams
        # Walking the modules on every call would cost more than a small model's whole step.
        self._structure = jax.tree.structure(models[0])
        self.weights = devices.join([jax.tree.leaves(model) for model in models])
        # These two are of each device.
        self.cache_shapes = jax.eval_shape(self._empty_cache)
        self.lane_shapes = jax.eval_shape(self._empty_lanes)

    def step(self, bucket: int) -> Any:
        """Takes (weights, lanes), the cache, and (batch, x, forbidden). Returns the cache, and `Results`."""
        trunk = self._model.trunk
        layout = BatchLayout(bucket, self._assignment.decode_rows)
        setup = Setup(
            self._kernels,
            self._assignment,
            layout,
            on_cpu=not self._devices.asynchronous,
            draft_widths=self._draft_widths(layout),
            streams=self._streams and layout.is_for_prompts,
        )

        def run(constants: Any, cache: Cache, inputs: Any) -> tuple[Cache, Results]:
            weights, lanes = constants
            model = jax.tree.unflatten(self._structure, weights)
            return self._kernels.captured(lambda own: step.step(model, cache, lanes, *own, setup=setup), inputs)

        x = None if trunk.first else floats(bucket, trunk.config.hidden_size + self._model.sum_widths[0])
        forbidden = integers(layout.sampled, mask_words(trunk.config.vocab_size)) if trunk.last else None
        constants = (self.weights, self._devices.join([self.lane_shapes]))
        cache = self._devices.join([self.cache_shapes])
        return self._devices.trace(run, constants, cache, (integers(layout.size), x, forbidden))

    def update(self) -> Any:
        """Takes the weights, (cache, lanes), and an `Update`. Returns (cache, lanes), and nothing."""

        def run(weights: Any, state: Any, changes: Update) -> tuple[Any, None]:
            cache, lanes = state
            model = jax.tree.unflatten(self._structure, weights)
            return self._kernels.fused(lambda: step.update(model, cache, lanes, changes, self._kernels)), None

        state = self._devices.join([(self.cache_shapes, self.lane_shapes)])
        return self._devices.trace(run, self.weights, state, empty_update())

    def _draft_widths(self, layout: BatchLayout) -> list[int]:
        """On a CPU the padding of a drafter's logits is a good part of its cost, which one request should not pay."""
        widest = min(layout.sampled, self._assignment.lanes)
        if widest > 1 and 1 in buckets_of(self._assignment) and not self._devices.asynchronous:
            return [1, widest]
        return [widest]

    def _empty_cache(self) -> Cache:
        trunk = self._model.trunk
        drafter = self._model.drafter
        assignment = self._assignment
        pool = self._kernels.pool_shapes(
            trunk.kv_shape, assignment.pool_dtype, layers=len(assignment.layers), pages=assignment.pages
        )
        block_tables = jnp.zeros((assignment.lanes, pages_for(assignment.max_context)), jnp.int32)
        cache = Cache(pool.zeros(), block_tables)
        if not trunk.last:
            return cache
        if drafter is None:
            return cache._replace(history=jnp.zeros(assignment.pages * PAGE_SIZE, jnp.int32))
        pages = assignment.pages + assignment.lanes * drafter.scratch_pages
        return cache._replace(
            history=jnp.zeros(pages * PAGE_SIZE, jnp.int32),
            successors=jnp.zeros(pages * PAGE_SIZE, jnp.int32),
            drafter=drafter.empty_cache(self._kernels, assignment, pages),
        )

    def _empty_lanes(self) -> Lanes | None:
        if not self._model.trunk.last:
            return None
        lanes = self._assignment.lanes
        return Lanes(
            settings=jnp.zeros((lanes, SETTINGS.itemsize // 4), jnp.uint32),
            bias_tokens=jnp.zeros((lanes, MAX_BIASES), jnp.int32),
            bias_values=jnp.zeros((lanes, MAX_BIASES), jnp.float32),
        )
