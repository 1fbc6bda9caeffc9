"""A few of a released model's layers on the card, run straight through the kernels."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bench.card.scale import Scale, Shape
from bench.card.weights import build_random, random_floats
from bench.fixtures.released import with_experts
from bench.fixtures.synthetic import RandomStore
from engine.planner.sharing import touched_evenly
from engine.planner.sizes import Size, Sizes
from engine.stage.hardware.devices import Devices
from engine.window import pages_for
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.families import family_of, parse_config
from models.kernels.cases import Row, rows_of
from models.kernels.interface import Hidden, KernelContext, Kernels, Offload
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.layers.pools import Pools
from models.layers.stack import Layers

MEMORY_SHARE = 0.6
WARM_UPS = 2  # XLA captures a graph in its second run.


class CardLayers:
    """With experts, in one format. On a small card they have fewer experts than the model."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        form: str,
        kernels: Kernels,
        devices: Devices,
        memory: int,
        scale: Scale,
        offload: Offload | None = None,
    ) -> None:
        """With `offload`, the experts are in RAM, which is then the `memory`; and a prompt streams them."""
        self._streams = offload is not None
        self._kernels = kernels
        self._devices = devices
        self._scale = scale
        store = RandomStore(form)
        load_config = LoadConfig(kernels)
        self.config, self.size = _fitting(fields, store, load_config, MEMORY_SHARE * memory / scale.depth)
        load_config = dataclasses.replace(load_config, offloaded_layers=scale.depth if offload else 0, offload=offload)
        end = self.config.num_hidden_layers

        def build(weights: Weights) -> Layers:
            return Layers(weights, self.config, range(end - scale.depth, end), family_of(self.config).build_layer)

        self._layers = build_random(build, store, load_config)
        self._kv_shape = self.config.kv_shape(load_config.shard)
        self._pages = pages_for(scale.long_context + scale.streamed_rows[-1])
        self.spare_page = self._pages  # For a tree's branches.
        shapes = kernels.pool_shapes(self._kv_shape, "bfloat16", layers=scale.depth, pages=self._pages + 1)
        self._pool = _random_pool(shapes)
        self._compiled: dict[tuple[Kernels, tuple[int, ...]], Any] = {}

    def run(self, x: Float[np.ndarray, "live hidden"], window: Sequence[Row], bucket: int) -> np.ndarray:
        """The live rows' results."""
        padded = np.pad(x, ((0, bucket - len(x)), (0, 0)))
        rows = self._rows(window, bucket)
        (y,), self._pool = self._program(self._kernels, [padded], rows)(self._layers, self._pool, [padded], rows)
        return np.asarray(y)[: len(x)]

    def seconds(self, shape: Shape, kernels: Kernels | None = None) -> float:
        """Of one layer: the median of several runs of a graph that has many."""
        passes = self._scale.passes if shape.rows < self._scale.prompt_rows else 1
        inputs = np.random.default_rng(0).standard_normal((passes, shape.rows, self.config.hidden_size), np.float32)
        window = [Row(shape.context + row, lane=0) for row in range(shape.rows)]
        operands = jax.device_put((list(inputs), self._rows(window, shape.rows)))
        program = self._program(kernels or self._kernels, *operands)
        times = []
        for _ in range(WARM_UPS + self._scale.repeats):
            start = time.perf_counter()
            _, self._pool = jax.block_until_ready(program(self._layers, self._pool, *operands))
            times.append(time.perf_counter() - start)
        return statistics.median(times[WARM_UPS:]) / (passes * self._scale.depth)

    def bytes_read(self, shape: Shape) -> float:
        """By one layer, at the least, if its rows choose experts evenly."""
        kv = (shape.context + shape.rows) * self._kv_shape.slot_bytes("bfloat16")
        return self.size.dense + touched_evenly(self.config.routing, shape.rows) * self.size.experts + kv

    def operations(self, shape: Shape) -> float:
        features = self.config.num_attention_heads * (self._kv_shape.size + self._kv_shape.value_size)
        return 2 * shape.rows * (self.size.weights + (shape.context + shape.rows / 2) * features)

    def _rows(self, window: Sequence[Row], bucket: int) -> Rows:
        return rows_of(window, np.arange(self._pages, dtype=np.int32)[None], padding=bucket - len(window))

    def _program(self, kernels: Kernels, inputs: Any, rows: Rows) -> Any:
        key = kernels, (len(inputs), len(inputs[0]))
        if key not in self._compiled:
            function = jax.jit(functools.partial(self._passes, kernels), donate_argnums=1)
            self._compiled[key] = self._devices.compile(function.lower(self._layers, self._pool, inputs, rows))
        return self._compiled[key]

    def _passes(
        self, kernels: Kernels, layers: Layers, pool: Pool, inputs: Sequence[Hidden], rows: Rows
    ) -> tuple[list[Hidden], Pool]:
        frequencies = self.config.rope_parameters.frequencies(self.config.head_dim)
        metadata = kernels.attention_metadata(rows, frequencies, self._kv_shape, self.config.num_attention_heads)
        streams = self._streams and len(rows.positions) >= self._scale.prompt_rows
        context = KernelContext(kernels, rows.live, jnp.ones_like(rows.positions) if streams else None)

        def all_passes() -> tuple[list[Hidden], Pool]:
            results = []
            own = Pools(pool)
            for x in inputs:  # New rows choose new experts.
                y, own, _ = layers(x, own, metadata, context)
                results.append(y)
            assert own.attention
            return results, own.attention

        return kernels.fused(all_passes)


def _fitting(
    fields: Mapping[str, Any], store: RandomStore, load_config: LoadConfig, room: float
) -> tuple[ModelConfig, Size]:
    """The config, with its experts halved until a layer fits, and that layer's size."""
    while True:
        config = parse_config(dict(fields), "the benchmark's model")
        size = Sizes(config, store, load_config).layer(config.num_hidden_layers - 1)
        top_k, experts = config.routing
        if size.held <= room or experts < 2 * top_k:
            return config, size
        fields = with_experts(fields, experts // 2)


def _random_pool(shapes: Pool) -> Pool:
    """Zeros take less power to multiply than real values, and so can be faster."""
    (array,) = shapes.arrays
    draw = jax.jit(lambda seed: random_floats(seed, array.shape, jnp.bfloat16, spread=1.0))
    return shapes.holding([draw(np.uint32(1))])
