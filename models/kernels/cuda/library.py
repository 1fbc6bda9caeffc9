"""Builds the CUDA sources, for a card or for the emulator, and registers them with XLA."""

import ctypes
import functools
import importlib.util
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from models.kernels.build import build, build_for_host, run
from models.kernels.compilers import BuildError, native_compiler, system_compiler
from models.kernels.cuda.formats import kernel_suffix, macros
from models.quant.formats import F32, Format

SOURCES = Path(__file__).parent / "csrc"
BINDINGS = SOURCES / "bindings.cu"
PRODUCTS = SOURCES / "products.cu"
# With implicit fused multiply-adds, two kernels could round the same expression differently.
NVCC_FLAGS = ("-std=c++17", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-DNDEBUG", "-w")
FOR_UCONTEXT = "-D_XOPEN_SOURCE=700", "-D_DARWIN_C_SOURCE"  # A Mac's headers want them.
# A fortified `longjmp` refuses to jump between the stacks of the emulator's coroutines.
EMULATOR_FLAGS = ("-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", *FOR_UCONTEXT, "-x", "c++")
WITH_LARGE_SHARED_MEMORY = 90, 100, 103  # Data-centre cards from Hopper on: 228 kB for each multiprocessor.
MOST_BUILDS = 8  # At once.

Builder = Callable[[Path, Sequence[str], str], Path]  # From a source, its flags, and what to call it in messages.


def find_nvcc() -> Path:
    """The one from pip, which matches JAX's CUDA; or else that of `$CUDA_HOME`, or the first on the path."""
    wheels = importlib.util.find_spec("nvidia")
    toolkits = [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    if "CUDA_HOME" in os.environ:
        toolkits.append(Path(os.environ["CUDA_HOME"]))
    for command in *(str(toolkit / "bin" / "nvcc") for toolkit in toolkits), "nvcc":
        if found := shutil.which(command):
            return Path(found)
    raise BuildError("nvcc was not found; `pip install 'farstage[cuda]'` brings it")


def nvcc_command() -> list[str]:
    nvcc = find_nvcc()
    host_compiler = system_compiler()
    if not host_compiler:
        raise BuildError("nvcc cannot use zig, and no other C++ compiler was found; install g++")
    return [str(nvcc), *NVCC_FLAGS, "-ccbin", host_compiler[0], f"-L{nvcc.parents[1] / 'lib'}"]


def card_macros(architecture: int) -> list[str]:
    return ["-DLARGE_SHARED_MEMORY"] if architecture in WITH_LARGE_SHARED_MEMORY else []


def card_builder(architecture: int, cache_dir: Path) -> Builder:
    """`architecture` is as in sm_90. It gets machine code and no PTX, which a driver older than nvcc would refuse."""
    nvcc = nvcc_command()
    command = [*nvcc, f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    command += [*card_macros(architecture), "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    version = run([nvcc[0], "--version"])
    return lambda source, flags, what: build([*command, *flags], source, cache_dir, what=what, toolchain=version)


def emulator_builder(cache_dir: Path) -> Builder:
    def build_one(source: Path, flags: Sequence[str], what: str) -> Path:
        own = [f"-I{SOURCES}", *flags, *EMULATOR_FLAGS]
        return build_for_host(native_compiler(), source, cache_dir, what=f"{what} for the emulator", flags=own)

    return build_one


def build_libraries(builder: Builder, formats: Collection[Format]) -> tuple[Path, dict[str, Path]]:
    """The handler's library, and one of products for each of these formats, by the suffix of its kernels' names."""
    distinct = {kernel_suffix(form): form for form in formats if form != F32}  # Only routers are float32.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_BUILDS)) as threads:
        handler = threads.submit(builder, BINDINGS, (), "the CUDA kernels")
        products = {
            suffix: threads.submit(builder, PRODUCTS, macros(form), f"the CUDA products in {form.name}")
            for suffix, form in distinct.items()
        }
    return handler.result(), {suffix: job.result() for suffix, job in products.items()}


def register(handler: Path, platform: str, products: dict[str, Path] | None = None) -> str:
    """Returns the handler's name in XLA. Products are added to those that it has."""
    target = _register_handler(handler, platform)
    for suffix, library in (products or {}).items():
        _open(handler).farstage_add_kernels(ctypes.c_void_p(_open(library).farstage_catalogue()), suffix.encode())
    return target


def plans_run(handler: Path) -> int:
    """How often XLA has called it: to run a plan outside a graph, or to record one again."""
    return int(_open(handler).farstage_plans_run())


def load_on_cards(libraries: Collection[Path], ordinals: Sequence[int]) -> None:
    """Before anything runs. It uses a thread of its own, because it changes its thread's current device."""

    def load() -> None:
        for ordinal in ordinals:
            for library in libraries:
                if fault := _open(library).farstage_load_kernels(ordinal):
                    raise BuildError(f"the CUDA kernels cannot be loaded on card {ordinal} ({fault.decode()})")

    with ThreadPoolExecutor(1) as thread:
        thread.submit(load).result()


@functools.cache
def _open(library: Path) -> ctypes.CDLL:
    binary = ctypes.CDLL(str(library))
    binary.farstage_catalogue.restype = ctypes.c_void_p
    binary.farstage_load_kernels.restype = ctypes.c_char_p
    return binary


@functools.cache
def _register_handler(library: Path, platform: str) -> str:
    target = f"farstage_{library.stem}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(_open(library).farstage_run_plan), platform=platform)
    return target
