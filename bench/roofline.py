"""Time one stage's step against this device's limits, at a released model's dimensions, with random weights."""

import contextlib
import dataclasses
import gc
import importlib.util
import logging
import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bench.fixtures.released import DENSE, fields_of
from engine.cli import flags
from engine.config.settings import HostSettings, claim_platform
from engine.errors import SettingsError
from engine.window import CPU_DECODE_ROWS, CPU_WINDOW_ROWS, PREFILL_BUCKETS, Segment, Window, pages_for
from models.cache import KV

if TYPE_CHECKING:
    from engine.stage.model_runner import ModelRunner

log = logging.getLogger(__name__)

SEQUENCES = 20
DRAFTS = 2


class Case(NamedTuple):
    name: str
    sequences: int
    rows: int  # Of each sequence.
    context: int


def main() -> None:
    parser = flags.Parser("bench.roofline", __doc__)
    add = parser.add_argument
    add("--model", dest="shape", choices=DENSE, default="minimax-m2.7")
    add("--format", default="BF16", help="of the weights: BF16 (default), FP8, or a GGUF type such as Q4_K")
    add("--layers", type=int, metavar="N", help="default: up to 4, as memory allows")
    add("--experts", type=int, metavar="N", help="fewer than the model has, for a small device")
    add("--contexts", type=flags.list_of(int), default=(1000, 32000), metavar="N,…", help="default: 1000,32000")
    add("--kv-dtype", choices=["auto", "int8"], default="auto")
    add("--tensor-parallel", type=int, default=1, metavar="N", help="devices (default: 1)")
    add("--reference", action="store_true", help="time the plain JAX kernels instead of the tuned ones")
    add("--no-transformers", action="store_true", help="do not time transformers, though PyTorch is installed")
    add("--repeats", type=int, default=7, metavar="N", help="of which the median counts (default: 7)")
    add("--device", choices=["auto", "cpu", "gpu", "tpu"])
    add("--threads", type=int, metavar="N")
    add("--cache-dir", metavar="DIR")
    given = vars(parser.parse_args())
    with flags.command():
        counts = [given[name] for name in ("layers", "experts", "tensor_parallel", "repeats") if name in given]
        if min(*counts, *given["contexts"]) < 1:
            raise SettingsError("every count must be at least 1")
        # Without a bound JAX would take the whole card at once, and leave transformers none.
        settings = flags.read(HostSettings, given | {"memory_gib": 1e6})
        claim_platform(settings)
        run(given, settings)


def run(given: dict[str, Any], settings: HostSettings) -> None:
    from bench.fixtures import synthetic
    from engine.planner.sharing import touched_evenly
    from engine.planner.sizes import Sizes
    from engine.stage.assignment import Assignment
    from engine.stage.hardware import speed
    from engine.stage.hardware.machine import Machine
    from models.checkpoint.load_config import LoadConfig
    from models.kernels.checks import KernelWorkload
    from models.kernels.reference.backend import ReferenceKernels
    from models.quant.formats import FORMATS
    from models.sharding import Shard

    if given["format"] not in FORMATS:
        raise SettingsError(f"--format takes {', '.join(FORMATS)}")
    machine = Machine(settings)
    count = given["tensor_parallel"]
    if count > len(machine.local):
        raise SettingsError(f"--tensor-parallel {count}: this host has {len(machine.local)} devices")
    config = synthetic.config_of(given["shape"], given.get("experts"))
    store = synthetic.RandomStore(given["format"])
    shard = Shard(0, count)
    shape = config.kv_shape(shard)
    kv_dtype = "int8" if given["kv_dtype"] == "int8" else "bfloat16"
    workload = KernelWorkload(
        [FORMATS[given["format"]]], shape, kv_dtype, group=config.query_heads(shard) // shape.heads
    )
    if given.get("reference"):
        kernels: Any = ReferenceKernels("bfloat16", machine.local[0].platform)
    else:
        kernels = machine.selector.select("bfloat16", lambda: workload)
    bandwidth = (
        speed.ram_bandwidth(machine.library, 1 << 30) / count
        if machine.platform == "cpu"
        else speed.bandwidth(machine.local[0])
    )
    rate = speed.matrix_rate(machine.local[0], machine.library) / (count if machine.platform == "cpu" else 1)

    chunk = CPU_WINDOW_ROWS if machine.platform == "cpu" else PREFILL_BUCKETS[-1]
    kinds = [("1 row", 1, 1)]
    kinds += [(f"{rows} rows", 1, rows) for rows in (2, 4, 8, 16, 32, CPU_DECODE_ROWS)]
    kinds += [(f"{SEQUENCES} sequences of {1 + DRAFTS} rows", SEQUENCES, 1 + DRAFTS), (f"prefill of {chunk}", 1, chunk)]
    cases = [Case(name, sequences, rows, context) for context in given["contexts"] for name, sequences, rows in kinds]
    longest = max(given["contexts"]) + chunk
    first = next(n for n in range(1, 9) if config.has_experts(n))
    own = Assignment(
        layers=range(first),
        dtype="bfloat16",
        pages=SEQUENCES * pages_for(longest),
        lanes=SEQUENCES,
        max_context=longest,
        kv_dtype=given["kv_dtype"],
        devices=count,
        rows=chunk,
    )
    layer = Sizes(config, store, LoadConfig(kernels, shard=shard)).layer(first)
    slot = shape.slot_bytes(own.pool_dtype)
    fit = int(0.8 * machine.memory / (layer.held + SEQUENCES * longest * slot))
    depth = given.get("layers", min(fit, 4))
    if not 0 < depth <= min(fit, config.num_hidden_layers - first - 1):
        raise SettingsError(f"the device has room for {fit} such layers; lower --layers, --experts or --contexts")

    print(
        f"{given['shape']} in {given['format']}, {depth} layers of {config.routing[1]} experts, "
        f"on {count} {machine.local[0].device_kind}, with the {kernels.name} kernels"
    )
    print(f"measured for each device: {bandwidth / 1e9:,.1f} GB/s, {rate / 1e12:,.3f} TFLOP/s", flush=True)
    stage = _load(config, store, machine, kernels, dataclasses.replace(own, layers=range(first, first + depth)))
    ours = {case: _time(stage, case, given["repeats"]) for case in cases}
    del stage
    gc.collect()
    theirs: dict[Case, float] = {}
    if (
        not given.get("no_transformers")
        and machine.platform != "tpu"
        and all(map(importlib.util.find_spec, ("torch", "transformers")))
    ):
        from bench.transformers_baseline import time_transformers

        alone = [case for case in cases if case.sequences == 1 and case.rows in (1, 8, chunk)]
        fields = fields_of(given["shape"], given.get("experts"))
        each = time_transformers(
            fields, machine.platform, [(case.rows, case.context) for case in alone], given["repeats"]
        )
        theirs = {case: depth * seconds for case, seconds in zip(alone, each, strict=True)}

    print("\n| window | context | ms | MB read | GB/s | of bandwidth | of matrix rate | transformers, ms | speed-up |")
    print("|---" * 9 + "|")
    for case, seconds in ours.items():
        rows = case.sequences * case.rows
        seen = case.context + case.rows / 2
        read = depth * (
            layer.dense + touched_evenly(config.routing, rows) * layer.experts + case.sequences * seen * slot
        )
        scoring = seen * config.num_attention_heads * (shape.size + shape.value_size) / count
        operations = 2 * depth * rows * (layer.weights + scoring)
        cells = [
            case.name,
            f"{case.context:,}",
            f"{1e3 * seconds:,.2f}",
            f"{read / 1e6:,.0f}",
            f"{read / seconds / 1e9:,.1f}",
        ]
        cells += [f"{read / seconds / bandwidth:.0%}", f"{operations / seconds / rate:.0%}"]
        cells += [f"{1e3 * theirs[case]:,.2f}", f"{theirs[case] / seconds:.1f}"] if case in theirs else ["", ""]
        print(f"| {' | '.join(cells)} |")


def _load(config: Any, store: Any, machine: Any, kernels: Any, assignment: Any) -> "ModelRunner":
    import jax
    import jax.numpy as jnp

    from engine.progress import Bars
    from engine.stage.model_runner import ModelRunner
    from engine.stage.step import Model
    from models.checkpoint.load_config import LoadConfig
    from models.checkpoint.loader import load
    from models.kernels.storage import narrow
    from models.trunk import Trunk

    def noise(array: jax.Array) -> jax.Array:
        """Zeros can be faster to multiply than real values."""
        index = sum(
            jax.lax.broadcasted_iota(jnp.int32, array.shape, axis) * (2 * axis + 7) for axis in range(array.ndim)
        )
        return array + narrow(jnp.asarray(index) % 61 / 30 - 1, array.dtype)  # The array is zeros, and is reused.

    devices = machine.devices(assignment.devices)
    places = [(LoadConfig(kernels, shard=shard), device) for shard, device in devices.local]
    with contextlib.closing(Bars()) as bars:
        trunks = load(lambda weights: Trunk(weights, config, assignment.layers), store, places, bars.of("stage"))
        models = [Model(trunk) for trunk in trunks]
        stage = ModelRunner(models, devices, kernels, assignment, bars.of("stage"))
    stage.cache[KV] = jax.jit(lambda pool: jax.tree.map(noise, pool), donate_argnums=0)(stage.cache[KV])
    return stage


def _time(stage: "ModelRunner", case: Case, repeats: int) -> float:
    """Each repeat has new activations, and so chooses other experts."""
    pages = stage.assignment.pages // SEQUENCES
    choose = np.random.default_rng(0)
    tables = [range(lane * pages, (lane + 1) * pages) for lane in range(case.sequences)]
    segments = [
        Segment.chain(lane, [0] * case.rows, case.context, table, sampled=0, pages=table)
        for lane, table in enumerate(tables)
    ]
    window = Window(0, segments)
    inputs = (choose.standard_normal((window.rows, stage.config.residual_size), np.float32) for _ in range(1 + repeats))
    return statistics.median([stage.time_step(window, x) for x in inputs][1:])


if __name__ == "__main__":
    main()
