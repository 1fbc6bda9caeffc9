"""The TPU back end."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from models.cache import KvShape
from models.kernels.pool import Pool
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.reference.layouts import Columns
from models.kernels.reference.tiles import Groups
from models.kernels.rows import AttentionMetadata, Live
from models.kernels.tpu import attention, products
from models.limits import PAGE_SIZE
from models.quant.formats import Format
from models.quant.matrix import LayerIndex, Layout, Matrix


@dataclasses.dataclass(frozen=True)
class TpuKernels(ReferenceKernels):
    """The Pallas kernels read the reference's layouts, so each one falls back on its own."""

    dtype: str = "bfloat16"
    platform: str = "tpu"
    failed: frozenset[str] = frozenset()  # The kernels that did not pass their check.
    interpret: bool = False  # Run the Pallas kernels on the CPU.

    @property
    def name(self) -> str:
        return "tpu"

    def weight_layout(self, form: Format) -> Layout:
        # Without the padding the TPU stores a quantised plane in another order, and copies it for the kernel.
        return Columns(multiple=8 if form.quantised else 1)

    def expert_width_unit(self, form: Format, width: int) -> int:
        return math.gcd(width, products.LANES)

    def pool_shapes(self, shape: KvShape, dtype: str, *, layers: int, pages: int) -> Pool:
        """Where a slot's sides do not fit the TPU's tiles, it is one padded line, or every step would copy the pool."""
        tiles_heads = shape.heads in (1, 2, 4) or shape.heads % 8 == 0
        if tiles_heads and shape.size % products.LANES == 0 and dtype != "int8":
            return super().pool_shapes(shape, dtype, layers=layers, pages=pages)
        storage = self.storage(dtype)
        line = shape.slot_bytes(dtype) // storage.itemsize
        line += -line % products.LANES
        return Pool((jax.ShapeDtypeStruct((layers * pages, PAGE_SIZE, line), storage),), shape, layers)

    def matmul(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Live) -> Float[Array, "rows outputs"]:
        if matrix.format.quantised and self.multiplies(matrix):
            return products.dense(x, matrix, self.interpret)
        return super().matmul(x, matrix, live)

    def multiply_picks(
        self, lines: Float[Array, "lines inputs"], matrix: Matrix, chosen: Int[Array, "rows top_k"], sharing: int
    ) -> Float[Array, "picks outputs"]:
        if self.multiplies(matrix):
            return products.grouped(lines, matrix, Groups.of(chosen, matrix.members), sharing, self.interpret)
        return super().multiply_picks(lines, matrix, chosen, sharing)

    def attend(
        self, q: Float[Array, "rows heads size"], pool: Pool, first_page: LayerIndex, metadata: AttentionMetadata
    ) -> Float[Array, "rows heads value_size"]:
        if not self._uses("attention") or not attention.takes(pool, metadata):
            return super().attend(q, pool, first_page, metadata)
        rows = metadata.rows
        branches = jnp.any(rows.real & (rows.paged <= rows.positions))
        y: Array = lax.cond(branches, super().attend, attention.attend_chains, q, pool, first_page, metadata)
        return y

    def multiplies(self, matrix: Matrix) -> bool:
        """Whether a Pallas kernel takes this matrix."""
        return products.takes(matrix) and self._uses(f"matmul {matrix.format.name}")

    def _uses(self, kernel: str) -> bool:
        return self.dtype == "bfloat16" and kernel not in self.failed
