"""Builds the CPU kernels for this processor, and checks them."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jax

from models.config import KvShape
from models.kernels import cases
from models.kernels.build import BuildError, advice_for, build_for_host, native_compiler
from models.kernels.checks import find_faults
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.library import Library, open_library
from models.quant.formats import BF16, FORMATS

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
CHECKS = {
    "matmul BF16": cases.linear_case(BF16),
    "matmul Q4_K": cases.moe_case(FORMATS["Q4_K"]),
    "attention": cases.attention_case(KvShape(2, 32), "float32"),
    "sampler": cases.sampler_case,
}


def build_library(compiler: Sequence[str], cache_dir: Path) -> Library:
    return open_library(build_for_host(compiler, SOURCES / "bindings.cc", cache_dir, what="the CPU kernels"))


def native_library(cache_dir: Path) -> Library | None:
    """The kernels for this processor, or None, with a warning."""
    try:
        library = build_library(native_compiler(), cache_dir)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            faults = find_faults(CHECKS, CpuKernels(library, "bfloat16"), library.path)
        if faults:
            raise BuildError("; ".join(f"the CPU's {name} kernel {fault}" for name, fault in faults.items()))
    except (BuildError, OSError) as error:
        log.warning("%s; using the plain JAX kernels, which are several times slower%s", error, advice_for(error))
        return None
    return library
