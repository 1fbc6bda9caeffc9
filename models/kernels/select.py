"""The one place where a back end is chosen. Each is imported only on its own platform."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from models.cache import KvShape
from models.errors import ModelError
from models.kernels.checks import KernelWorkload
from models.kernels.compilers import BuildError
from models.kernels.cpu import layouts as cpu_layouts
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.library import Library
from models.kernels.cpu.offload import Bus
from models.kernels.cpu.setup import native_library
from models.kernels.interface import Kernels
from models.kernels.pool import Pool
from models.kernels.reference.backend import ReferenceKernels

log = logging.getLogger(__name__)

EMULATOR = "cuda-emulator"  # A platform of ours, beside JAX's "cpu", "gpu" and "tpu".


def layouts_for(platform: str, dtype: str) -> Kernels:
    """A back end with the sizes that this platform's would have, for planning. It needs no device and no build."""
    if platform == "tpu":
        from models.kernels.tpu.backend import TpuKernels

        return TpuKernels(dtype)
    if platform in ("gpu", EMULATOR) and dtype == "bfloat16":
        from models.kernels.cuda.backend import CudaKernels

        return CudaKernels()
    if platform == "cpu":
        return _CpuSizes(dtype)
    return ReferenceKernels(dtype, "cpu" if platform == EMULATOR else platform)


class _CpuSizes(ReferenceKernels):
    """The CPU kernels' weights are as large as the reference's, but their KV has scales."""

    def pool_shapes(self, shape: KvShape, dtype: str, *, layers: int, pages: int) -> Pool:
        return cpu_layouts.pool_shapes(shape, dtype, layers, pages)


class KernelSelector:
    """One host's, whose devices are all alike."""

    def __init__(self, platform: str, devices: Sequence[Any], cache_dir: Path) -> None:
        self.platform = platform
        self._devices = devices
        self._cache_dir = cache_dir

    @functools.cached_property
    def cpu_library(self) -> Library | None:
        return native_library(self._cache_dir)

    def select(self, dtype: str, workload: Callable[[], KernelWorkload]) -> Kernels:
        """The fastest back end that passes its checks. An accelerator's are run for the stage's own `workload`."""
        if self.platform in ("gpu", EMULATOR):
            return self._cuda(dtype, workload())
        if self.platform == "tpu":
            from models.kernels.tpu.backend import TpuKernels
            from models.kernels.tpu.setup import checked

            return checked(TpuKernels(), workload()) if dtype == "bfloat16" else TpuKernels(dtype)
        return CpuKernels(self.cpu_library, dtype) if self.cpu_library else ReferenceKernels(dtype)

    def _cuda(self, dtype: str, workload: KernelWorkload) -> Kernels:
        from models.kernels.cuda.setup import checked_kernels

        try:
            return checked_kernels(self._devices, dtype, workload, self._cache_dir)
        except (BuildError, OSError) as error:
            if self.platform == EMULATOR:  # Running the kernels is all that it is for.
                raise ModelError(f"--device {EMULATOR}: {error}") from None
            log.warning("%s. Using the plain JAX kernels, which are several times slower.", error)
            return ReferenceKernels(dtype, self.platform)


def bus_of(kernels: Kernels) -> Bus | None:
    """If this back end can read RAM."""
    if kernels.name != "cuda":
        return None
    from models.kernels.cuda.bus import CudaBus

    return CudaBus()
