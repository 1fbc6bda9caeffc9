"""Experts that stay in RAM and run on the CPU kernels, while the rest of their layer is on an accelerator."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from models.kernels.backend import Backend, Live, floats
from models.kernels.library import Library
from models.kernels.matrix import Matrix


class RamExperts:
    """One stage's. The step refers to a layer's experts by a ticket, and so can be the same program on every device."""

    def __init__(self, library: Library, dtype: str) -> None:
        self.backend, self._library = Backend("cpu", dtype, library), library
        self._layers: list[tuple[Sequence[Matrix], Matrix, int]] = []

    def keep(self, gate_and_up: Sequence[Matrix], down: Matrix, layers: int) -> np.ndarray:
        """Takes stacks of NumPy planes, and returns each layer's ticket."""
        self._layers += [(gate_and_up, down, layer * down.members) for layer in range(layers)]
        return np.arange(len(self._layers) - layers, len(self._layers), dtype=np.int32)

    def __call__(
        self,
        ticket: Int[Array, ""],
        x: Float[Array, "rows hidden"],
        chosen: Int[Array, "rows picks"],
        weights: Float[Array, "rows picks"],
        live: Live,
    ) -> Float[Array, "rows hidden"]:
        y: Array = jax.pure_callback(self._run, floats(*x.shape), ticket, live.count, x, chosen, weights)
        return y

    def _run(self, *arguments: Array) -> np.ndarray:
        ticket, count, x, chosen, weights = map(np.asarray, arguments)
        (gate_and_up, down, first), rows = self._layers[int(ticket)], slice(int(count))
        members = np.where(chosen[rows] < 0, -1, first + chosen[rows]).astype(np.int32)

        def product(inputs: np.ndarray, matrix: Matrix) -> np.ndarray:
            y, inputs = np.empty((*members.shape, matrix.outputs), np.float32), np.ascontiguousarray(inputs)
            self._library.grouped_matmul(matrix.description, matrix.ordered_planes, inputs, members, y)
            return y

        both = np.concatenate([product(x[rows, None], matrix) for matrix in gate_and_up], axis=-1)
        gate, up = np.split(both, 2, axis=-1)
        y = np.zeros_like(x)
        y[rows] = np.einsum("rph,rp->rh", product(gate * (1 + np.tanh(gate / 2)) / 2 * up, down), weights[rows])
        return y
