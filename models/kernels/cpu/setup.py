"""Builds the CPU kernels for this processor, and checks them."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from models.cache import DeltaShape, KvShape, Sparsity
from models.kernels import cases, recurrent_cases
from models.kernels.build import build_for_host
from models.kernels.checks import find_faults
from models.kernels.compilers import BuildError, native_compiler
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.library import Library, open_library
from models.quant.formats import BF16, FORMATS
from models.quant.random import random_tensor

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
CHECKS = {
    "matmul BF16": cases.linear_case(BF16),
    "matmul Q4_K": cases.moe_case(FORMATS["Q4_K"]),
    "attention": cases.attention_case(KvShape(2, 32), "float32"),
    "attention in 16 bits": cases.attention_case(KvShape(1, 44, 36), "bfloat16"),
    "sparse attention": cases.attention_case(
        KvShape(1, 44, 36, "sparse"), "bfloat16", sparsity=Sparsity(heads=3, size=16, top_k=20)
    ),
    "delta rule": recurrent_cases.delta_case(DeltaShape(2, 1, 16, 32, taps=4, by_channel=True)),
    "sampler": cases.sampler_case,
}
RACED = "Q4_K", "Q6_K"  # They have one group in a block, and two.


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
        log.warning("%s; using the plain JAX kernels, which are several times slower", error)
        return None
    library.use_matrix_unit(library.use_matrix_unit(True) and _matrix_unit_pays(library))
    return library


def _matrix_unit_pays(library: Library) -> bool:
    """Its speed differs much between processors, and so it must show here that it gives the same bits sooner."""
    kernels = CpuKernels(library, "bfloat16")
    generator = np.random.default_rng(0)
    matrices = [cases.stacked(kernels, [random_tensor(FORMATS[name], 256, 1024, generator)]) for name in RACED]
    x = generator.standard_normal((48, 1, 1024), np.float32)
    members = np.zeros((len(x), 1), np.int32)
    seconds = {False: math.inf, True: math.inf}
    results = {}
    for wanted in [False, True] * 8:
        library.use_matrix_unit(wanted)
        start = time.perf_counter()
        results[wanted] = [kernels.multiply_in_ram(x, matrix, members) for matrix in matrices]
        seconds[wanted] = min(seconds[wanted], time.perf_counter() - start)
    return np.array_equal(results[False], results[True]) and seconds[True] < seconds[False]
