"""Traces a stage's functions for one bucket. It needs only shapes, and so also serves devices that are not here."""

from collections.abc import Sequence
from typing import Any

import jax

from engine.stage import step
from engine.stage.assignment import Assignment
from engine.stage.caches import CacheArrays
from engine.stage.hardware.devices import Devices
from engine.stage.input_batch import BatchLayout, CacheUpdate, buckets_of, empty_update
from engine.stage.step import Model, Results, Setup
from models.kernels.interface import Kernels
from models.kernels.storage import floats, integers
from models.limits import mask_words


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
        self.caches = self._model.caches(kernels, assignment)
        self.cache_shapes = self.caches.shapes()  # On each device.

    def step(self, bucket: int) -> Any:
        """Takes the weights, the cache, and (batch, x, forbidden). Returns the cache, and `Results`."""
        trunk = self._model.trunk
        layout = BatchLayout(bucket, self._assignment.decode_rows, self._assignment.records)
        setup = Setup(
            self._kernels,
            self._assignment,
            self.caches,
            layout,
            on_cpu=not self._devices.asynchronous,
            draft_widths=self._draft_widths(layout),
            streams=self._streams and layout.is_for_prompts,
        )

        def run(weights: Any, cache: CacheArrays, inputs: Any) -> tuple[CacheArrays, Results]:
            model = jax.tree.unflatten(self._structure, weights)
            return self._kernels.captured(lambda own: step.step(model, cache, *own, setup=setup), inputs)

        x = None if trunk.first else floats(bucket, trunk.config.residual_size + self._model.sum_widths[0])
        forbidden = integers(layout.sampled, mask_words(trunk.config.vocab_size)) if trunk.last else None
        cache = self._devices.join([self.cache_shapes])
        return self._devices.trace(run, self.weights, cache, (integers(layout.size), x, forbidden))

    def update(self) -> Any:
        """Takes no weights, the cache, and an `CacheUpdate`. Returns the cache, and nothing."""

        def run(_: None, cache: CacheArrays, changes: CacheUpdate) -> tuple[CacheArrays, None]:
            return self._kernels.fused(lambda: step.update(self.caches, cache, changes)), None

        return self._devices.trace(run, None, self._devices.join([self.cache_shapes]), empty_update())

    def _draft_widths(self, layout: BatchLayout) -> list[int]:
        """On a CPU the padding of a drafter's logits is a good part of its cost, which one request should not pay."""
        widest = min(layout.sampled, self._assignment.lanes)
        if widest > 1 and 1 in buckets_of(self._assignment) and not self._devices.asynchronous:
            return [1, widest]
        return [widest]
