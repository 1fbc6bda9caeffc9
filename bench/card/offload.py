"""Experts in RAM: whether they give what experts on the card give, and what a hand-over to them costs."""

import ctypes
import dataclasses
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.card.layers import CardLayers
from bench.card.scale import MINIMAX, Scale, Shape
from bench.fixtures.synthetic import config_of
from engine.planner.sharing import touched_evenly
from engine.stage.hardware.devices import Devices
from engine.stage.hardware.machine import Machine
from models.checkpoint.loader import Arena
from models.families import parse_config
from models.kernels import mailbox
from models.kernels.build import BuildError
from models.kernels.cases import Drawn, stacked
from models.kernels.checks import TOLERANCE
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.offload import RamExperts
from models.kernels.cuda.bus import CudaBus
from models.kernels.interface import Hidden, Kernels
from models.kernels.operands import MlpWeights, OffloadedExperts, RouterWeights
from models.kernels.select import bus_of
from models.quant.formats import F32, FORMATS, Format
from models.quant.matrix import Matrix, Vector, is_stack
from models.quant.random import random_tensor

LAYERS = 2
WIDTH = 64
POSTED, COUNT, ANSWERED, CHOSEN = 0, 2, 32, 64  # Among the words of a `Letter`.


def agreement(machine: Machine, kernels: Kernels, form: Format) -> dict[str, bool]:
    return SmallExperts(kernels, _cpu(machine), machine.devices(1), form, hidden=256, top_k=2, rows=12).agrees()


def timings(machine: Machine, kernels: Kernels, scale: Scale) -> Iterator[dict[str, Any]]:
    """At MiniMax's dimensions. A host with little RAM gets fewer experts."""
    yield {"what": "the host's half of a hand-over", **_hosts_half(_cpu(machine))}
    own = machine.capabilities
    devices = machine.devices(1)
    form = scale.main_formats[0]
    config = parse_config(dict(scale.models[MINIMAX]), MINIMAX)
    top_k = config.routing[0]
    small = SmallExperts(kernels, _cpu(machine), devices, FORMATS[form], hidden=config.hidden_size, top_k=top_k, rows=1)
    yield {"what": "a hand-over", "microseconds": 1e6 * small.hand_over_seconds(scale.hand_overs, scale.repeats)}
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
    row = np.frombuffer(memory, np.float32, hidden, mailbox.LETTER_HEADER_BYTES)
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


class SmallExperts:
    """Two layers of narrow experts, with the same weights on the card and in RAM."""

    def __init__(
        self, kernels: Kernels, cpu: CpuKernels, devices: Devices, form: Format, *, hidden: int, top_k: int, rows: int
    ) -> None:
        self._kernels = kernels
        self._devices = devices
        count = 2 * top_k
        drawn = Drawn(kernels)
        self._router = RouterWeights(drawn.matrix(F32, hidden, count), drawn.vector(count), top_k=top_k)
        self._norm = drawn.norm(hidden)
        self._x = drawn.normal(rows, hidden)
        tensors = [
            [random_tensor(form.cut(inputs), outputs, inputs, drawn.generator, gain=0.5) for _ in range(LAYERS * count)]
            for outputs, inputs in ((2 * WIDTH, hidden), (hidden, WIDTH))
        ]
        gate_up, down = (stacked(kernels, members, count) for members in tensors)
        self._on_card = MlpWeights((gate_up,), down)
        arena = Arena()
        gate_up, down = (_in_arena(stacked(cpu, members, count), arena) for members in tensors)
        in_ram = MlpWeights((gate_up,), down)
        self.offload = RamExperts(cpu, top_k, bus_of(kernels), rows, streams=True)
        tickets = self.offload.keep(in_ram, LAYERS, devices.local[0][1])
        self._in_ram = OffloadedExperts(Vector(jnp.asarray(tickets)), _each(in_ram, planes={}))

    def agrees(self) -> dict[str, bool]:
        """In a window whose every third row stays on the CPU."""
        streamed = np.arange(len(self._x)) % 3 > 0
        on_card = np.asarray(self._program(self._on_card, LAYERS)())
        on_cpu = np.asarray(self._program(self._in_ram, LAYERS)())
        mixed = np.asarray(self._program(self._in_ram, LAYERS, streamed.astype(np.int32))())
        error = np.linalg.norm(on_cpu - on_card, axis=1) / np.linalg.norm(on_card - self._x, axis=1)
        return {
            "cpu_is_close": bool(np.median(error) < 2 * TOLERANCE),  # A near tie may give a row other experts.
            "streamed_equals_card": self.offload.streams and np.array_equal(mixed[streamed], on_card[streamed]),
            "cpu_rows_are_unchanged": np.array_equal(mixed[~streamed], on_cpu[~streamed]),
        }

    def hand_over_seconds(self, layers: int, repeats: int) -> float:
        """All of a layer's mixture but the CPU's products: the router, both copies, both waits and the sum."""
        run = self._program(self._in_ram, layers)
        times = []
        for _ in range(2 + repeats):
            start = time.perf_counter() - self.offload.busy_seconds
            jax.block_until_ready(run())
            times.append(time.perf_counter() - self.offload.busy_seconds - start)
        return statistics.median(times[2:]) / layers

    def _program(self, experts: Any, layers: int, streamed: np.ndarray | None = None) -> Any:
        kernels = self._kernels
        router = self._router

        def one_layer(x: Hidden, own: Any, live: jax.Array, streamed: Any) -> Hidden:
            if isinstance(own, MlpWeights):
                return kernels.moe(x, router, own, live, norm=self._norm, residual=x)
            return kernels.offloaded_moe(
                x, router, own, self.offload, live, norm=self._norm, residual=x, streamed=streamed
            )

        def all_layers(x: Hidden, stacks: Any, live: jax.Array, streamed: Any) -> Hidden:
            for layer in range(layers):
                x = one_layer(x, _each(stacks, layer=layer % LAYERS), live, streamed)
            return x

        operands = jax.device_put((self._x, experts, np.int32(len(self._x)), streamed))
        program = self._devices.compile(jax.jit(lambda *own: kernels.fused(lambda: all_layers(*own))).lower(*operands))
        return lambda: program(*operands)


def _each(stacks: Any, **changes: Any) -> Any:
    return jax.tree.map(lambda stack: dataclasses.replace(stack, **changes), stacks, is_leaf=is_stack)


def _in_arena(matrix: Matrix, arena: Arena) -> Matrix:
    """Only whole pages can be pinned."""
    planes: dict[str, Any] = {name: arena.empty(plane.shape, plane.dtype) for name, plane in matrix.planes.items()}
    for name, plane in planes.items():
        plane[:] = matrix.planes[name]
    return dataclasses.replace(matrix, planes=planes)
