"""A stack of matrices of one format and shape: a matrix for each like layer, or for each of their experts.

Kernels take the whole stack and an index. Slicing a layer out for them would copy it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels.backend import Backend
from models.kernels.formats import BF16, FORMATS, NUMBERS, Format, Kind, dequantise

# A plane with n entries for each output is stacked as
#   columns   [stack, n, outputs]           for accelerators and the reference,
#   panels    [stack, panels, n, panel]     for the CPU kernels, a panel being two vectors of outputs,
#   table     [stack, outputs, n]           for an embedding that is only looked up.
Layout = Literal["columns", "panels", "table"]


STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    planes: Mapping[str, Array]
    format: Format = dataclasses.field(metadata=STATIC)
    inputs: int = dataclasses.field(metadata=STATIC)
    outputs: int = dataclasses.field(metadata=STATIC)
    layout: Layout = dataclasses.field(metadata=STATIC)
    members: int = dataclasses.field(metadata=STATIC)  # Matrices for each layer.
    layer: Int[Array, ""] | None = None
    rounds: bool = dataclasses.field(default=False, metadata=STATIC)  # The CPU kernels may round its inputs.

    @staticmethod
    def abstract(
        form: Format, stack: int, members: int, inputs: int, outputs: int, backend: Backend, table: bool = False
    ) -> "Matrix":
        """With shapes in place of arrays."""
        panel = 2 * backend.library.vector_width if backend.library else 0
        layout: Layout = "table" if table else "panels" if panel else "columns"
        planes: dict[str, Any] = {}
        for name, (covers, dtype) in form.planes().items():
            n = inputs // covers
            if backend.platform == "tpu" and form.quantised and not table:
                n += -n % 8  # Otherwise the TPU stores the plane in another order, and copies it for the kernel.
            shape = (outputs, n) if table else (-(-outputs // panel), n, panel) if panel else (n, outputs)
            planes[name] = jax.ShapeDtypeStruct((stack, *shape), backend.storage("bfloat16") if form == BF16 else dtype)
        rounds = layout == "panels" and form.kind in ("integer", "bfloat16") and backend.dtype != "float32"
        return Matrix(planes, form, inputs, outputs, layout, members, rounds=rounds)

    @property
    def first(self) -> Int[Array, ""]:
        """Where the current layer starts in the stack."""
        return jnp.int32(0) if self.layer is None else self.layer * self.members

    @property
    def ordered_planes(self) -> list[Any]:
        return [self.planes[name] for name in self.format.planes()]

    @property
    def description(self) -> np.ndarray:
        """`Description` in the C++."""
        form = self.format
        fields = get_args(Kind).index(form.kind), form.bits, form.zero, form.block, form.group, form.minimums
        return np.array([*fields, self.inputs, self.outputs, self.rounds], np.int64)

    def member(self, index: Int[Array, ""] | int) -> Float[Array, "inputs outputs"]:
        """One of the layer's matrices, for XLA to fuse into whatever reads it."""
        assert self.layout == "columns"
        at = self.first + index
        planes = {name: lax.dynamic_index_in_dim(plane, at, keepdims=False) for name, plane in self.planes.items()}
        return self._dequantised(planes)

    def lookup(self, indices: Int[Array, "rows"]) -> Float[Array, "rows inputs"]:
        """Rows of the matrix, in any layout, so that a tied embedding and head can be one array."""

        def lines(plane: Array) -> Array:
            if self.layout != "panels":
                return plane[0, indices] if self.layout == "table" else plane[0, :, indices]
            panel, column = divmod(indices, plane.shape[-1])
            if self.format == BF16:
                column = column % (plane.shape[-1] // 2) * 2 + column // (plane.shape[-1] // 2)
            return plane[0, panel, :, column]

        return self._dequantised({name: lines(plane).T for name, plane in self.planes.items()}).T

    def place(self, plane: np.ndarray, into: np.ndarray, start: int = 0) -> None:
        """Writes the [outputs, n] lines of outputs `start` onward into one member of a plane of this layout."""
        into = into.view(plane.dtype)
        if self.layout == "table":
            into[start : start + len(plane)] = plane
            return
        # A panel at a time, even for columns: transposing more at once is many times slower.
        width = into.shape[-1] if self.layout == "panels" else 64
        for first in range(start - start % width, start + len(plane), width):
            low, high = max(first, start), min(first + width, start + len(plane))
            lines = plane[low - start : high - start].T
            if self.layout == "columns":
                into[: len(lines), low:high] = lines
            elif self.format != BF16:
                into[first // width, :, low - first : high - first] = lines
            else:
                # A word holds a value of each of the panel's two vectors, so one load and two masks widen both.
                for vector, offset in enumerate((first, first + width // 2)):
                    a, b = max(low, offset), min(high, offset + width // 2)
                    if a < b:
                        columns = slice(2 * (a - offset) + vector, 2 * (b - offset), 2)
                        into[first // width, :, columns] = lines[:, a - low : b - low]

    def _dequantised(self, planes: Mapping[str, Array]) -> Float[Array, "inputs outputs"]:
        used = {name: planes[name][: self.inputs // covers] for name, (covers, _) in self.format.planes().items()}
        values: Array = dequantise(self.format, used, jnp)
        return values


def dense(values: Float[Array, "stack outputs inputs"]) -> Matrix:
    """Float matrices that are already on the device, as one layer's."""
    stack, outputs, inputs = values.shape
    form = next(form for form in FORMATS.values() if not form.quantised and NUMBERS[form.kind] == values.dtype)
    return Matrix({"codes": values.swapaxes(1, 2)}, form, inputs, outputs, "columns", stack)
