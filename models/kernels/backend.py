"""Which kernels run, and on how many of a window's rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from models.kernels.formats import NUMBERS
from models.kernels.library import Library


@dataclasses.dataclass(frozen=True)
class Backend:
    """With no library and no Pallas, each kernel's reference runs."""

    platform: str = "cpu"
    dtype: str = "float32"  # Of KV and, on an accelerator, of the operands of products.
    library: Library | None = None
    pallas: bool = False
    failed: frozenset[str] = frozenset()  # The Pallas kernels that did not pass their check.
    interpret: bool = False  # Run Pallas kernels on the CPU.

    def uses(self, platform: str, kernel: str) -> bool:
        return self.pallas and self.platform == platform and kernel not in self.failed

    def storage(self, dtype: str) -> np.dtype:
        if dtype == "bfloat16" and self.platform == "cpu":
            return np.dtype(np.uint16)
        return NUMBERS.get(dtype) or np.dtype(dtype)

    def product(self, subscripts: str, a: Array, b: Array, exact: bool = False) -> Array:
        """On an accelerator, bfloat16 operands are what reaches the matrix units' full rate."""
        if exact or self.platform == "cpu" or self.dtype == "float32":
            return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Live:
    """How many of a window's rows are real. Kernels may skip the others, whose results are then arbitrary."""

    count: Int[Array, ""]
    backend: Backend = dataclasses.field(default=Backend(), metadata={"static": True})

    @property
    def library(self) -> Library | None:
        return self.backend.library

    def call(
        self, kernel: str, results: Any, *arguments: Array, aliases: Mapping[int, int] | None = None, **attributes: Any
    ) -> Any:
        """Calls a CPU kernel. `aliases` maps an argument to the result that updates it in place."""
        assert self.library is not None
        shifted = {argument + 1: result for argument, result in (aliases or {}).items()}
        target = jax.ffi.ffi_call(self.library.prefix + kernel, results, input_output_aliases=shifted)
        return target(self.count, *arguments, **attributes)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32")
