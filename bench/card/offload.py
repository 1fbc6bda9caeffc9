"""Experts in RAM: whether they give what experts on the card give, and what a hand-over to them costs."""

import ctypes
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bench.card.layers import CardLayers
from bench.card.scale import MINIMAX, Scale, Shape
from bench.fixtures.synthetic import config_of
from engine.planner.sharing import touched_evenly
from engine.stage.hardware.machine import Machine
from engine.stage.hardware.offload_check import SmallExperts, check_offload
from models.families import parse_config
from models.kernels import mailbox
from models.kernels.cases import stacked
from models.kernels.compilers import BuildError
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.offload import RamExperts
from models.kernels.cuda.bus import CudaBus
from models.kernels.interface import Kernels
from models.kernels.operands import MlpWeights
from models.kernels.select import bus_of
from models.quant.formats import FORMATS, Format
from models.quant.random import random_tensor

POSTED, COUNT, ANSWERED, CHOSEN = 0, 2, 32, 64  # Among the words of a `Letter`.


def agreement(machine: Machine, kernels: Kernels, form: Format) -> dict[str, bool]:
    return check_offload(kernels, _cpu(machine), machine.local[0], form)._asdict()


def timings(machine: Machine, kernels: Kernels, scale: Scale) -> Iterator[dict[str, Any]]:
    """At MiniMax's dimensions. A host with little RAM gets fewer experts."""
    yield {"what": "the host's half of a hand-over", **_hosts_half(_cpu(machine))}
    own = machine.capabilities
    devices = machine.devices(1)
    form = scale.main_formats[0]
    config = parse_config(dict(scale.models[MINIMAX]), MINIMAX)
    top_k = config.routing[0]
    card = machine.local[0]
    small = SmallExperts(
        kernels, _cpu(machine), card, FORMATS[form], hidden=config.hidden_size, top_k=top_k, rows=1, streams=False
    )
    yield {"what": "a hand-over", "microseconds": 1e6 * _hand_over_seconds(small, scale.hand_overs, scale.repeats)}
    del small

    offload = RamExperts(_cpu(machine), top_k, bus_of(kernels), scale.streamed_rows[-1], streams=True)
    room = min(own.ram, scale.depth * machine.memory) // 2
    layers = CardLayers(scale.models[MINIMAX], form, kernels, devices, room, scale, offload)
    which = {"what": "a layer", "model": MINIMAX, "format": form, "experts": layers.config.routing[1]}
    for rows in *scale.decode_rows[:2], *scale.streamed_rows:
        seconds = layers.seconds(Shape(rows, scale.short_context))
        if rows in scale.streamed_rows:
            share = {"of_copy_bandwidth": layers.size.experts / seconds / own.copy_bandwidth}
        else:
            read = touched_evenly(layers.config.routing, rows) * layers.size.experts
            share = {"of_ram_bandwidth": read / seconds / own.ram_bandwidth}
        yield which | {"rows": rows, "microseconds": 1e6 * seconds} | share


def _hosts_half(cpu: CpuKernels, trips: int = 2000) -> dict[str, float]:
    """For one row of MiniMax in Q4_K. This thread plays the card, and picks no expert.

    The experts' own work is then only what surrounds their products: rounding the inputs, SwiGLU and the sum.
    """
    config = config_of(MINIMAX)
    hidden, width, top_k = config.hidden_size, config.intermediate_size, config.routing[0]
    generator = np.random.default_rng(0)
    gate_up, down = (
        stacked(cpu, [random_tensor(FORMATS["Q4_K"], outputs, inputs, generator)])
        for outputs, inputs in ((2 * width, hidden), (hidden, width))
    )
    offload = RamExperts(cpu, top_k, CudaBus(), rows=1)
    (ticket,) = offload.keep(MlpWeights((gate_up,), down), 1, jax.devices("cpu")[0]).view(np.uint64)
    memory = (ctypes.c_char * mailbox.letter_bytes(hidden)).from_address(int(ticket[mailbox.MAILBOX]))
    header = memoryview(memory).cast("B").cast("i")
    row = np.frombuffer(memoryview(memory), np.float32, hidden, mailbox.LETTER_HEADER_BYTES)
    np.asarray(header)[CHOSEN : CHOSEN + top_k] = -1
    header[COUNT] = 1
    x = generator.standard_normal(hidden, np.float32)
    times = []
    for _ in range(trips):
        row[:] = x
        busy = offload.busy_seconds
        start = time.perf_counter()
        header[POSTED] = 1
        while not header[ANSWERED]:
            pass
        seconds = time.perf_counter() - start
        busy = offload.busy_seconds - busy
        times.append((seconds - busy, busy))
        header[ANSWERED] = 0
    handing, around = np.median(times, axis=0).tolist()
    return {"microseconds": 1e6 * handing, "microseconds_around_products": 1e6 * around}


def _cpu(machine: Machine) -> CpuKernels:
    if not machine.library:
        raise BuildError("the CPU kernels could not be built")
    return CpuKernels(machine.library, "bfloat16")


def _hand_over_seconds(small: SmallExperts, layers: int, repeats: int) -> float:
    """All of a layer's mixture but the CPU's products: the router, both copies, both waits and the sum."""
    run = small.program(small.in_ram, layers)
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter() - small.offload.busy_seconds
        jax.block_until_ready(run())
        times.append(time.perf_counter() - small.offload.busy_seconds - start)
    return statistics.median(times[2:]) / layers
