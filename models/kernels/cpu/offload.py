"""Experts that stay in RAM and run on the CPU kernels, while the rest of their layer is on an accelerator."""

import logging
import mmap
import weakref
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, UInt32

from models.kernels import mailbox
from models.kernels.cpu import layouts
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.library import ExpertServer
from models.kernels.interface import Hidden
from models.kernels.operands import MlpWeights, Routing
from models.kernels.rows import Live
from models.kernels.storage import floats

log = logging.getLogger(__name__)


class Bus(Protocol):
    """Between RAM and a device whose kernels can read it."""

    def pin(self, block: np.ndarray, device: Any) -> int:
        """Returns the address at which the device sees it. Raises MemoryError if it cannot."""

    def unpin(self, block: np.ndarray, device: Any) -> None: ...

    def can_fetch(self, experts: MlpWeights) -> bool: ...


class Pinned(NamedTuple):
    block: np.ndarray
    device: Any
    address: int  # As the device sees it.


class RamExperts:
    """One stage's. A step refers to a layer's experts by a ticket, which `mailbox.py` describes.

    With a `bus`, a step posts up to `rows` rows in its device's mailbox. Without one, it calls back into Python.
    """

    def __init__(
        self, kernels: CpuKernels, top_k: int, bus: Bus | None = None, rows: int = 0, streams: bool = False
    ) -> None:
        self.kernels = kernels
        self.streams = streams and bus is not None  # Whether the device can fetch all the experts that are kept.
        self._top_k = top_k
        self._bus = bus
        self._rows = rows
        self._server = ExpertServer(kernels.library)
        self._kept: list[MlpWeights] = []
        self._layers = 0
        self._mailboxes: dict[Any, int] = {}
        self._pinned: dict[int, Pinned] = {}  # By the block's address on the host.
        weakref.finalize(self, _release, self._server, bus, self._pinned, self._kept).atexit = False

    @property
    def busy_seconds(self) -> float:
        """For which the CPU has multiplied rows from the mailboxes."""
        return self._server.busy_seconds()

    def keep(self, experts: MlpWeights, layers: int, device: Any) -> UInt32[np.ndarray, "layers words"]:
        matrices = *experts.gate_up, experts.down
        planes = [plane for matrix in matrices for plane in matrix.ordered_planes]
        tickets = np.zeros((layers, mailbox.FIRST_PLANE + len(planes)), np.uint64)
        tickets[:, mailbox.LAYER] = range(self._layers, self._layers + layers)
        self._layers += layers
        self._kept.append(experts)
        descriptions = [layouts.description(matrix, self.kernels.dtype) for matrix in matrices]
        operands = [operand for matrix in matrices for operand in layouts.operands(matrix)]
        for layer in range(layers):
            self._server.add_layer(descriptions, operands, experts.gating, layer * experts.down.members, self._top_k)
        if self._bus:
            tickets[:, mailbox.MAILBOX] = self._mailbox(device, hidden=experts.down.outputs)
        if self._bus and self.streams:
            try:
                if not self._bus.can_fetch(experts):
                    raise MemoryError("their sizes are not multiples of 32")
                for column, plane in enumerate(planes, mailbox.FIRST_PLANE):
                    tickets[:, column] = self._seen_at(plane, device) + np.arange(layers) * (plane.nbytes // layers)
            except MemoryError as error:
                self.stop_streaming(str(error))
        return tickets.view(np.uint32)

    def stop_streaming(self, cause: str) -> None:
        """Gives back the pins of the experts, since JAX's own transfers draw on the same quota."""
        assert self._bus
        log.warning("the experts in RAM cannot be streamed (%s), so long prompts will be slow", cause)
        self.streams = False
        for start, (block, device, address) in list(self._pinned.items()):
            if address not in self._mailboxes.values():
                self._bus.unpin(block, device)
                del self._pinned[start]

    def __call__(self, ticket: UInt32[Array, "words"], x: Hidden, routing: Routing, live: Live) -> Hidden:
        y: Array = jax.pure_callback(self._run, floats(*x.shape), ticket[2 * mailbox.LAYER], live, x, *routing)
        return y

    def _run(self, layer: Array, live: Array, *arrays: Array) -> np.ndarray:
        x, chosen, weights = map(np.ascontiguousarray, arrays)
        y = np.zeros_like(x)
        self._server.run(int(layer), x, chosen, weights, int(live), y)
        return y

    def _mailbox(self, device: Any, hidden: int) -> int:
        if device not in self._mailboxes:
            letter_bytes = mailbox.letter_bytes(hidden)
            letters = np.frombuffer(mmap.mmap(-1, self._rows * letter_bytes, flags=mmap.MAP_PRIVATE), np.uint8)
            self._mailboxes[device] = self._seen_at(letters, device)
            self._server.add_mailbox(letters, letter_bytes)
        return self._mailboxes[device]

    def _seen_at(self, array: np.ndarray, device: Any) -> int:
        """Small arrays share pages, and a page is pinned once. So this pins the whole block that the array views."""
        assert self._bus
        block = array
        while isinstance(block.base, np.ndarray):
            block = block.base
        start: int = block.ctypes.data
        if start not in self._pinned:
            self._pinned[start] = Pinned(block, device, self._bus.pin(block, device))
        return int(self._pinned[start].address + array.ctypes.data - start)


def _release(server: ExpertServer, bus: Bus | None, pinned: dict[int, Pinned], kept: list[MlpWeights]) -> None:
    """The server's thread must end before the memory that it reads is freed."""
    server.close()
    for block, device, _ in pinned.values():
        assert bus
        bus.unpin(block, device)
    kept.clear()
