"""A device's two limits, measured: how fast it reads its memory, and how fast it multiplies."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from engine.stage.hardware.devices import Device
from models.checkpoint.loader import Arena
from models.kernels.cases import stacked
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.library import Library
from models.kernels.cuda import driver
from models.quant.formats import FORMATS
from models.quant.random import random_tensor
from models.quant.tensor import Tensor


def fastest(run: Callable[[], object], repeats: int = 3, prepare: Callable[[], None] = lambda: None) -> float:
    """Seconds. Noise only ever adds. `prepare` comes before each run, and is not timed."""
    times = []
    for _ in range(repeats + 1):
        prepare()
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times[1:])


def ram_bandwidth(library: Library | None, size: int = 128 << 20) -> float:
    """Bytes per second that the kernels' threads can read; without the kernels, that one thread can."""
    data = Arena().empty((size // 4,), np.dtype(np.float32))
    data[:] = 1
    if not library:
        return size / fastest(data.max)
    # A server's last cache holds hundreds of megabytes, and would otherwise be what is measured.
    return size / fastest(lambda: library.stream(data), prepare=lambda: library.evict(data))


def ram_rates(library: Library | None, side: int) -> tuple[float, float, float]:
    """The bandwidth, and the matrix rates on floats and on integer codes.

    A shared machine slows down for tenths of a second at a time, so the products are timed on both sides of the rest.
    """

    def matrix_rates() -> list[float]:
        return [ram_matrix_rate(library, side, quantised=quantised) for quantised in (False, True)]

    before = matrix_rates()
    bytes_per_second = ram_bandwidth(library)
    floats, integers = map(max, before, matrix_rates())
    return bytes_per_second, floats, integers


def bandwidth(device: Device, size: int = 1 << 30) -> float:
    """Bytes per second on an accelerator, read and written, over a copy."""
    size = min(size, (device.memory_stats() or {}).get("bytes_limit", 2 * size) // 2)
    held = [
        jax.jit(lambda start: start + jnp.arange(size // 4, dtype=jnp.uint32))(jax.device_put(np.uint32(1), device))
    ]
    advance = jax.jit(lambda data: data * 3 + 1, donate_argnums=0)

    def passes() -> jax.Array:
        for _ in range(8):
            held.append(advance(held.pop()))
        return held[0]

    return 8 * 2 * size / fastest(passes)


def copy_bandwidth(card: Device, size: int = 128 << 20) -> float:
    """Bytes per second from pinned RAM to an NVIDIA card, or 0 if its driver pins none."""
    block = Arena().empty((size,), np.dtype(np.uint8))
    block[:] = 1
    target = jax.block_until_ready(jax.device_put(block, card))
    try:
        return driver.copy_bandwidth(block, card.local_hardware_id, target.unsafe_buffer_pointer())
    except (OSError, driver.DriverError):
        return 0.0


def matrix_rate(device: Device, library: Library | None = None) -> float:
    """Floating-point operations per second of a large product: XLA's, or on a CPU ours if that is faster."""
    side = 2048 if device.platform == "cpu" else 8192
    choose = np.random.default_rng(0)
    values = choose.standard_normal((side, side), np.float32)
    square = jax.device_put(values if device.platform == "cpu" else values.astype(jnp.bfloat16), device)
    multiply = jax.jit(lambda a: a @ a)
    rate = 2 * side**3 / fastest(lambda: multiply(square))
    if library and device.platform == "cpu":
        rate = max(rate, ram_matrix_rate(library, side))
    return rate


def ram_matrix_rate(library: Library | None, side: int, rows: int = 60, quantised: bool = False) -> float:
    """The same of the CPU kernels on a window's rows, or without them of NumPy. It takes milliseconds."""
    values = np.ones((side, side), np.float32)
    operations = 2 * rows * side**2
    if not library:
        return operations / fastest(lambda: values[:rows] @ values)
    kernels = CpuKernels(library, "bfloat16")
    if quantised:
        matrix = stacked(kernels, [random_tensor(FORMATS["Q4_K"], side, side, np.random.default_rng(0))])
    else:
        matrix = stacked(kernels, [Tensor.of(values.astype(jnp.bfloat16))])
    members = np.zeros((rows, 1), np.int32)
    return operations / fastest(lambda: kernels.multiply_in_ram(values[:rows, None], matrix, members), repeats=30)
