"""The CPU kernels' weights and KV."""

import dataclasses
from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Array, Int

from models.cache import KvShape
from models.kernels.pool import Pool
from models.kernels.storage import floats
from models.limits import PAGE_SIZE
from models.quant.formats import BF16, Format, Kind
from models.quant.grids import codebook
from models.quant.matrix import Matrix

# `Plane` in the C++, in this order.
PLANES = "codes", "high", "tops", "signs", "scales", "minimums", "zeros", "subscales", "subminimums", "codebook"


@dataclasses.dataclass(frozen=True)
class Panels:
    """A plane is [panels, entries, panel], a panel being two vectors of outputs.

    In bfloat16 a word holds a value of each of the two vectors, so that one load and two masks widen both.
    FP8 codes are placed two inputs at a time, not four, so that each pair fills the lane of a float16.
    """

    vector: int  # Floats in one of the processor's vectors.

    def plane(self, form: Format, name: str, inputs: int, outputs: int) -> jax.ShapeDtypeStruct:
        covers, dtype = form.planes()[name]
        panel = 2 * self.vector
        return jax.ShapeDtypeStruct((-(-outputs // panel), inputs // covers, panel), dtype)

    def place(self, form: Format, name: str, lines: np.ndarray, into: np.ndarray, start: int) -> None:
        if form.kind == "fp8" and name == "codes":
            lines = np.ascontiguousarray(lines).view(np.uint16)
            into = into.view(np.uint16).reshape(len(into), -1, 2 * self.vector)
        step = self.vector if form == BF16 else 2 * self.vector
        stride = 2 if form == BF16 else 1
        end = start + len(lines)
        for first in range(start - start % step, end, step):
            low = max(first, start)
            high = min(first + step, end)
            panel, column = self._position(form, low)
            into[panel, :, column : column + stride * (high - low) : stride] = lines[low - start : high - start].T

    def lines(self, form: Format, name: str, plane: Array, outputs: Int[Array, "rows"]) -> Array:
        panel, column = self._position(form, outputs)
        if form.kind == "fp8" and name == "codes":
            shift = (16 * (column % 2)).astype(np.uint32)[:, None]
            first_pair = plane[0, panel, :, column // 2] >> shift & 0xFFFF
            second_pair = plane[0, panel, :, self.vector + column // 2] >> shift
            words: Array = first_pair | second_pair << 16
            return words
        return plane[0, panel, :, column]

    def _position(self, form: Format, output: Any) -> tuple[Any, Any]:
        panel, column = divmod(output, 2 * self.vector)
        if form == BF16:
            column = column % self.vector * 2 + column // self.vector
        return panel, column


def description(matrix: Matrix, dtype: str) -> np.ndarray:
    """`Description` in the C++."""
    form = matrix.format
    present = [*form.planes(), "codebook"] if form.grid else list(form.planes())
    fields = {
        "kind": get_args(Kind).index(form.kind),
        "inputs": matrix.inputs,
        "outputs": matrix.outputs,
        "present": sum(1 << PLANES.index(name) for name in present),
        "rounds": dtype != "float32",
        "bits": form.bits,
        "zero": form.zero,
        "block": form.block,
        "group": form.group,
        "scale_kind": get_args(Kind).index(form.scale_type),
        "top_bits": form.grid.top_bits if form.grid else 0,
        "divisor": form.grid.divisor if form.grid else 1,
    }
    table = np.array(form.table or [0] * 16, np.int8).view(np.int64)
    return np.array([*fields.values(), *table], np.int64)


def operands(matrix: Matrix) -> list[Any]:
    """The arrays that `description` says are present, in order."""
    grid = matrix.format.grid
    return [*matrix.ordered_planes, codebook(grid)] if grid else matrix.ordered_planes


def pool_shapes(shape: KvShape, dtype: str, layers: int, pages: int) -> Pool:
    """Codes and scales, as `csrc/kv_pool.h` describes. In place of bfloat16 the codes are 16-bit integers."""
    entries = layers * pages, shape.entries
    page = (PAGE_SIZE, shape.size) if shape.access == "sparse" else (shape.size, PAGE_SIZE)
    codes = jax.ShapeDtypeStruct((*entries, *page), np.int16 if dtype == "bfloat16" else dtype)
    return Pool((codes, floats(*entries, PAGE_SIZE)), shape, layers)
