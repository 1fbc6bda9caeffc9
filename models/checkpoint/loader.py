"""Reads tensors, a few rows at a time, into the form that the kernels use."""

import contextlib
import dataclasses
import functools
import math
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from models.checkpoint import numa
from models.checkpoint.files import Progress
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.store import Store
from models.checkpoint.weights import Source, Stack, Weights, bytes_of
from models.kernels.operands import MlpWeights
from models.quant.matrix import Matrix
from models.quant.policy import Catalogue, Shape, Slice
from models.quant.tensor import Tensor

Module = TypeVar("Module")
Device = Any
CHUNK = 1 << 22  # Weights that one thread has in hand at a time.
STAGING = 256 << 20  # Bytes that wait in RAM for an accelerator, unless one matrix is larger.
THREADS = min(os.cpu_count() or 1, 8)


def abstract_init(
    build: Callable[[Weights], Module], catalogue: Catalogue, config: LoadConfig
) -> tuple[Module, Source]:
    """The module with shapes for arrays, and the source, which has noted what it would read."""
    source = Source(catalogue, config)
    return build(Weights(source)), source


def tensors_of(build: Callable[[Weights], object], catalogue: Catalogue) -> dict[str, Shape]:
    return {part.name: part.shape for part in abstract_init(build, catalogue, LoadConfig())[1].asked}


def fetch(build: Callable[[Weights], object], store: Store, configs: Sequence[LoadConfig], progress: Progress) -> int:
    """Checks and downloads the tensors that these devices read from, and returns the bytes that they will hold."""
    builds = [abstract_init(build, store, config) for config in configs]
    store.fetch({part.name for _, source in builds for part in source.asked}, progress)
    return sum(bytes_of(module) + source.offloaded_bytes for module, source in builds)


def load(
    build: Callable[[Weights], Module], store: Store, places: Sequence[tuple[LoadConfig, Device]], progress: Progress
) -> list[Module]:
    """Builds a module on each device, from its own slices."""
    total = fetch(build, store, [config for config, _ in places], progress)
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("loading", min(done, total), total)

    threads = ThreadPoolExecutor(THREADS)
    try:
        return [build(Weights(Loader(store, *place, threads, advance))) for place in places]
    finally:
        threads.shutdown(cancel_futures=True)


def zeros_on(device: Device, shapes: Any) -> Any:
    """Given only `device=`, JAX would make each array on the default device, which has no room, and then move it."""
    with jax.default_device(device):
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=device), shapes)


def chunk_rows(shape: Shape) -> int:
    """Even chunks, because a package pads its last one; and of whole panels."""
    chunks = -(-math.prod(shape) // CHUNK)
    return min(-(-shape[0] // (64 * chunks)) * 64, shape[0])


class Loader(Source):
    def __init__(
        self,
        store: Store,
        config: LoadConfig,
        device: Device,
        threads: ThreadPoolExecutor,
        advance: Callable[[int], None],
    ) -> None:
        super().__init__(store, config)
        self._store = store
        self._device = device
        self._threads = threads
        self._advance = advance
        self._arena = Arena()

    def vector(self, stack: Stack, shape: tuple[int, ...]) -> Array:
        parts = [self._store.read(part.name, part.rows, part.columns).values() for parts in stack for part in parts]
        values = np.concatenate([part.astype(np.float32) for part in parts]).reshape(shape)
        self._advance(values.nbytes)
        return jax.device_put(values, self._device)

    def matrix(self, stack: Stack, abstract: Matrix, offloaded: bool) -> Matrix:
        planes: Any
        if offloaded or self.config.kernels.in_host_memory:
            planes = self._filled(stack, abstract, self._arena.empty)
            return dataclasses.replace(abstract, planes=planes if offloaded else jax.device_put(planes, self._device))
        planes = zeros_on(self._device, abstract.planes)
        step = max(STAGING * len(stack) // bytes_of(abstract), 1)
        for start in range(0, len(stack), step):
            staged = jax.device_put(self._filled(stack[start : start + step], abstract, np.empty), self._device)
            planes = jax.block_until_ready(_insert(planes, staged, start))
        return dataclasses.replace(abstract, planes=planes)

    def tickets(self, experts: MlpWeights, shape: tuple[int, ...]) -> Array:
        assert self.config.offload
        tickets = self.config.offload.keep(experts, math.prod(shape), self._device)
        return jax.device_put(tickets.reshape(*shape, -1), self._device)

    def _filled(self, stack: Stack, abstract: Matrix, empty: Callable[..., np.ndarray]) -> dict[str, np.ndarray]:
        planes = {name: empty((len(stack), *plane.shape[1:]), plane.dtype) for name, plane in abstract.planes.items()}

        def fill(task: tuple[int, int, Slice]) -> int:
            member, start, part = task
            tensor = self._store.read(part.name, part.rows, part.columns)
            tensor = (Tensor.of(tensor.values().T) if part.transposed else tensor).convert(abstract.format)
            for name, plane in tensor.planes.items():
                abstract.place(name, plane, planes[name][member], start)
            return sum(plane.nbytes for plane in tensor.planes.values())

        tasks = []
        for member, parts in enumerate(stack):
            start = 0
            for part in parts:
                step = len(part.rows) if part.transposed else chunk_rows(part.shape)
                chunks = range(0, len(part.rows), step)
                tasks += [(member, start + n, part._replace(rows=part.rows[n : n + step])) for n in chunks]
                start += len(part.rows)
        for size in self._threads.map(fill, tasks):
            self._advance(size)
        return planes


@functools.partial(jax.jit, donate_argnums=0)
def _insert(planes: dict[str, Array], staged: dict[str, Array], start: int) -> dict[str, Array]:
    return {name: lax.dynamic_update_slice_in_dim(plane, staged[name], start, 0) for name, plane in planes.items()}


class Arena:
    """Aligned memory, which JAX's CPU device adopts without a copy.

    Small matrices share blocks so that they too lie in huge pages: decoding streams every weight once
    a token, and would otherwise miss the TLB every 4 KiB.
    """

    BLOCK = 64 << 20

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._left):
            block = mmap.mmap(-1, max(size, self.BLOCK), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Linux only, and not every kernel.
                block.madvise(mmap.MADV_HUGEPAGE)
            self._left = np.frombuffer(block, np.uint8)
            if len(nodes := numa.own_nodes()) > 1:
                numa.interleave(self._left.ctypes.data, len(block), nodes)
        taken = self._left[:size]
        self._left = self._left[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)
