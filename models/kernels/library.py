"""The built kernels, as JAX calls them."""

import ctypes
import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array, Int

from models.kernels.build import BuildError, build, native_compiler

log = logging.getLogger(__name__)

KERNELS = ("matmul", "grouped_matmul", "rms_norm", "swiglu", "rotary_turns", "route", "mix", "attention", "sample")


class Library:
    """One build of the kernels, registered with XLA under names of its own."""

    def __init__(self, path: Path) -> None:
        self._binary = ctypes.CDLL(str(path))
        self.prefix = f"farstage_{path.stem}_"
        self.vector_width: int = self._binary.farstage_vector_width()
        for kernel in KERNELS:
            handler = jax.ffi.pycapsule(getattr(self._binary, f"farstage_{kernel}"))
            jax.ffi.register_ffi_target(self.prefix + kernel, handler, platform="cpu")

    def set_threads(self, count: int) -> None:
        self._binary.farstage_set_threads(count)


@functools.cache
def open_library(path: Path) -> Library:
    return Library(path)


def native_library(cache_dir: Path) -> Library | None:
    """The kernels for this processor, or None, with a warning, where they cannot be built."""
    try:
        return open_library(build(native_compiler(), cache_dir))
    except (BuildError, OSError) as error:
        log.warning("%s; using the plain JAX kernels, which are several times slower. Install GCC or clang.", error)
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Live:
    """How many of a window's rows are real, and which kernels compute them.

    The tuned kernels skip the other rows, whose results are then arbitrary. With no library, each
    kernel's reference runs.
    """

    count: Int[Array, ""]
    library: Library | None = dataclasses.field(metadata={"static": True})

    def call(
        self, kernel: str, results: Any, *arguments: Array, aliases: Mapping[int, int] | None = None, **attributes: Any
    ) -> Any:
        """Calls a tuned kernel. `aliases` maps an argument to the result that updates it in place."""
        assert self.library is not None
        shifted = {argument + 1: result for argument, result in (aliases or {}).items()}
        target = jax.ffi.ffi_call(self.library.prefix + kernel, results, input_output_aliases=shifted)
        return target(self.count, *arguments, **attributes)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32")
