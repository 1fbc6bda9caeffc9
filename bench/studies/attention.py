"""Time the CPU kernels' attention at a long context: on one thread and on all, and a tree beside a chain."""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bench.fixtures.kernels import cpu_kernels, random_pool
from bench.fixtures.released import DENSE
from bench.fixtures.synthetic import config_of
from engine.cli import flags
from engine.stage.hardware.cores import usable_cores
from engine.window import pages_for
from models.kernels.cases import Row, rows_of
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.limits import PAGE_SIZE
from models.sharding import Shard

ROWS = 16
LAYERS = 8  # Taken in turn, so that the context comes from memory and not from the processor's cache.


def main() -> None:
    parser = flags.Parser("bench.attention", __doc__)
    parser.add_argument("--shape", choices=DENSE, default="glm-4.7-flash", help="default: glm-4.7-flash")
    parser.add_argument("--context", type=flags.positive, default=32000, metavar="TOKENS", help="default: 32000")
    parser.add_argument("--repeats", type=flags.positive, default=12, metavar="N", help="default: 12")
    flags.add_fields(parser, "as for engine.serve", "cache_dir", "kv_dtype")
    given = vars(parser.parse_args())
    with flags.command():
        cores = usable_cores()
        context = given["context"]
        chain = [Row(context + depth, 0) for depth in range(ROWS)]
        cases = {
            "One row, on one thread": (chain[:1], 1),
            f"One row, on {cores}": (chain[:1], cores),
            f"A chain of {ROWS}": (chain, cores),
            f"A tree of {ROWS}": (_tree(context), cores),
        }
        layer = _Layer(given)
        seconds = [[layer.time(*case) for case in cases.values()] for _ in range(1 + given["repeats"])][1:]
        print("| | ms | Speed over the line above |\n|---|---|---|")
        for place, name in enumerate(cases):
            ratio = f"{statistics.median(run[place - 1] / run[place] for run in seconds):.2f}" if place % 2 else ""
            print(f"| {name} | {1000 * statistics.median(run[place] for run in seconds):.2f} | {ratio} |")


def _tree(context: int) -> list[Row]:
    """A root, and three branches of five. The first is at home, and the others in a page past the context."""
    scratch = pages_for(context + ROWS) * PAGE_SIZE
    rows = [Row(context + depth, 0) for depth in range(6)]
    for first in scratch, scratch + 5:
        rows += [Row(context + depth, 0, tuple(range(first, first + depth))) for depth in range(1, 6)]
    return rows


class _Layer:
    def __init__(self, given: dict[str, Any]) -> None:
        kernels = cpu_kernels(given)
        self._library = kernels.library
        config = config_of(given["shape"])
        shape = config.kv_shape(Shard())
        heads = config.num_attention_heads
        pages = pages_for(given["context"] + ROWS) + 1
        self._table = np.arange(pages, dtype=np.int32)[None]
        choose = np.random.default_rng(0)
        self._heads = choose.standard_normal((ROWS, (heads + shape.entries) * shape.size), np.float32)
        dtype = "int8" if given.get("kv_dtype") == "int8" else "bfloat16"
        self._pool = random_pool(kernels.pool_shapes(shape, dtype, layers=LAYERS, pages=pages), choose)

        @functools.partial(jax.jit, donate_argnums=0)
        def attend(pool: Pool, x: jax.Array, rows: Rows, layer: int) -> tuple[jax.Array, Pool]:
            metadata = kernels.attention_metadata(rows, np.ones(32, np.float32), shape, heads)
            return kernels.paged_attention(x, pool, layer, metadata, shape.size**-0.5)

        self._attend = attend

    def time(self, window: Sequence[Row], threads: int) -> float:
        """The mean over every layer."""
        self._library.set_threads(threads)
        inputs = jax.device_put((self._heads[: len(window)], rows_of(window, self._table, padding=0)))
        began = time.perf_counter()
        for layer in range(LAYERS):
            y, self._pool = self._attend(self._pool, *inputs, layer)
            y.block_until_ready()
        return (time.perf_counter() - began) / LAYERS
