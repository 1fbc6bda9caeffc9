"""Time a token of a model with sparse attention on this CPU, at short and long contexts, with random Q4_K weights.

Four layers are timed, of which GLM-5.3 indexes in one. They have fewer experts, but a token reads as many.
"""

import functools
import statistics
import time

import jax
import numpy as np

from bench.fixtures.kernels import cpu_kernels, random_pool
from bench.fixtures.released import DENSE, RECURRENT, RELEASED
from bench.fixtures.synthetic import RandomStore, config_of
from engine.cli import flags
from engine.window import pages_for
from models.cache import CacheSpec, KvShape
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import load
from models.kernels.cases import Row, rows_of
from models.kernels.cpu.backend import CpuKernels
from models.kernels.interface import Hidden, KernelContext
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.layers.pools import Pools
from models.trunk import Trunk

LAYERS = range(6, 10)
EXPERTS = 16
Arrays = dict[str, Pool]


def main() -> None:
    parser = flags.Parser("bench.contexts", __doc__)
    add = parser.add_argument
    add("--contexts", type=flags.list_of(int), default=(4000, 32000), metavar="N,…", help="default: 4000,32000")
    add("--repeats", type=flags.positive, default=30, metavar="N", help="default: 30")
    flags.add_fields(parser, "as for engine.serve", "cache_dir")
    given = vars(parser.parse_args())
    with flags.command():
        kernels = cpu_kernels(given)
        contexts = given["contexts"]
        print("| Model | Context | ms a token and layer | Over the first context |\n|---|---|---|---|")
        for model in sorted(RELEASED.keys() - {*DENSE, *RECURRENT}):
            layers = _Layers(model, kernels, max(contexts))
            runs = [[layers.time(context) for context in contexts] for _ in range(1 + given["repeats"])][1:]
            for place, context in enumerate(contexts):
                milliseconds = 1000 * statistics.median(run[place] for run in runs)
                ratio = statistics.median(run[place] / run[0] for run in runs)
                print(f"| {model} | {context:,} | {milliseconds:.2f} | {ratio:.2f} |", flush=True)


class _Layers:
    def __init__(self, model: str, kernels: CpuKernels, longest: int) -> None:
        self._kernels = kernels
        self._choose = np.random.default_rng(0)
        self._pages = pages_for(longest + 1)
        build = functools.partial(Trunk, config=config_of(model, EXPERTS), layers=LAYERS)
        (self._trunk,) = load(build, RandomStore("Q4_K"), [(LoadConfig(kernels), jax.devices()[0])], lambda *_: None)
        self._pools = {spec.name: self._random_pool(spec) for spec in self._trunk.caches}
        self._step = jax.jit(self._run, donate_argnums=1)

    def time(self, context: int) -> float:
        """Of one layer. Each call has a new row, and so a new selection."""
        x = self._choose.standard_normal((1, self._trunk.config.hidden_size), np.float32)
        rows = rows_of([Row(context, 0)], np.arange(self._pages, dtype=np.int32)[None], padding=0)
        inputs = jax.device_put((x, rows))
        began = time.perf_counter()
        _, self._pools = jax.block_until_ready(self._step(self._trunk, self._pools, *inputs))
        return (time.perf_counter() - began) / len(LAYERS)

    def _run(self, trunk: Trunk, pools: Arrays, x: Hidden, rows: Rows) -> tuple[Hidden, Arrays]:
        metadata = trunk.attention_metadata(rows, self._kernels)
        x, after = trunk(x, Pools.of(pools, trunk.caches), metadata, KernelContext(self._kernels, rows.live))
        return x, after.by_name()

    def _random_pool(self, spec: CacheSpec) -> Pool:
        assert isinstance(spec.line, KvShape)
        shapes = self._kernels.pool_shapes(spec.line, "bfloat16", layers=len(spec.layers), pages=self._pages)
        return random_pool(shapes, self._choose)
