"""Whether a card reads and writes pinned RAM rightly: narrow experts give the same there as on the card."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from engine.stage.hardware.devices import Device, Devices
from models.checkpoint.loader import Arena
from models.kernels.cases import Drawn, stacked
from models.kernels.checks import TOLERANCE
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.offload import RamExperts
from models.kernels.interface import Hidden, Kernels
from models.kernels.operands import MlpWeights, OffloadedExperts, RouterWeights
from models.kernels.select import bus_of
from models.quant.formats import F32, Format
from models.quant.matrix import Matrix, Vector, is_stack
from models.quant.random import random_tensor

LAYERS = 2
WIDTH = 64


class Agreement(NamedTuple):
    cpu_is_close: bool
    streamed_equals_card: bool
    cpu_rows_are_unchanged: bool  # By streamed rows in their window.


def check_offload(kernels: Kernels, cpu: CpuKernels, device: Device, form: Format, streams: bool = True) -> Agreement:
    with jax.default_device(device):
        return SmallExperts(kernels, cpu, device, form, hidden=256, top_k=2, rows=12, streams=streams).agreement()


class SmallExperts:
    """Two layers of narrow experts, with the same weights on the card and in RAM."""

    def __init__(
        self,
        kernels: Kernels,
        cpu: CpuKernels,
        device: Device,
        form: Format,
        *,
        hidden: int,
        top_k: int,
        rows: int,
        streams: bool,
    ) -> None:
        self._kernels = kernels
        self._devices = Devices([device])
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
        self.offload = RamExperts(cpu, top_k, bus_of(kernels), rows, streams)
        tickets = self.offload.keep(in_ram, LAYERS, device)
        self.in_ram = OffloadedExperts(Vector(jnp.asarray(tickets)), _each(in_ram, planes={}))

    def agreement(self) -> Agreement:
        """In a window whose every third row stays on the CPU."""
        streamed = np.arange(len(self._x)) % 3 > 0
        on_card = np.asarray(self.program(self._on_card, LAYERS)())
        on_cpu = np.asarray(self.program(self.in_ram, LAYERS)())
        mixed = on_cpu
        if self.offload.streams:
            mixed = np.asarray(self.program(self.in_ram, LAYERS, streamed.astype(np.int32))())
        error = np.linalg.norm(on_cpu - on_card, axis=1) / np.linalg.norm(on_card - self._x, axis=1)
        return Agreement(
            cpu_is_close=bool(np.median(error) < 2 * TOLERANCE),  # A near tie may give a row other experts.
            streamed_equals_card=self.offload.streams and np.array_equal(mixed[streamed], on_card[streamed]),
            cpu_rows_are_unchanged=np.array_equal(mixed[~streamed], on_cpu[~streamed]),
        )

    def program(self, experts: Any, layers: int, streamed: np.ndarray | None = None) -> Any:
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
