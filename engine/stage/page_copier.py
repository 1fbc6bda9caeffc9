"""Copies one page, or one state, of some caches between a stage's devices and bytes.

Each device has programs of its own, with no collective in them, so the hosts of a stage need not copy in step.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from engine.stage.caches import CacheArrays, Caches, PageArrays
from engine.stage.hardware.devices import Device, Devices
from engine.stage.interface import Records
from models.cache import INDEX_KEYS, KV, STATES, CacheSpec

OF_TRUNK = KV, INDEX_KEYS, STATES


class PageCopier:
    def __init__(self, caches: Caches, specs: Sequence[CacheSpec], devices: Devices, head: str) -> None:
        """`head` tells one draft head from another. Only the trunk's caches are the same with any."""
        self._devices = devices
        self._cache_names = [spec.name for spec in specs]
        shapes = self._own(caches.shapes())
        page = jax.ShapeDtypeStruct((), np.int32)
        self._page_shapes: PageArrays = jax.eval_shape(caches.read_page, shapes, page)
        self._readers = [_compile(caches.read_page, device, shapes, page) for _, device in devices.local]
        self._writers = [
            _compile(caches.write_page, device, shapes, page, self._page_shapes, donate_argnums=0)
            for _, device in devices.local
        ]
        # For each local device and cache, the names of its layers' records.
        self._record_names = [
            {
                spec.name: [
                    f"{spec.name}/{layer}/{shard.index} of {shard.count}/{'' if spec.name in OF_TRUNK else head}"
                    for layer in spec.layers
                ]
                for spec in specs
            }
            for shard, _ in devices.local
        ]
        self.record_sizes = {
            name: sum(map(_layer_bytes, self._page_shapes[cache]))
            for names in self._record_names
            for cache in names
            for name in names[cache]
        }

    def read(self, cache: CacheArrays, page: int) -> Callable[[], Records]:
        parts = zip(self._readers, self._devices.split(self._own(cache)), strict=True)
        copies = [reader(own, np.int32(page)) for reader, own in parts]
        return lambda: dict(self._records(copies))

    def write(self, cache: CacheArrays, page: int, records: Records) -> CacheArrays:
        """Like a step, it consumes `cache` and changes the arrays in place."""
        parts = zip(self._writers, self._devices.split(self._own(cache)), self._record_names, strict=True)
        written = [writer(own, np.int32(page), self._arrays(records, names)) for writer, own, names in parts]
        return cache | self._devices.join(written)

    def _own(self, cache: CacheArrays) -> CacheArrays:
        return {name: cache[name] for name in self._cache_names}

    def _records(self, copies: list[PageArrays]) -> Iterator[tuple[str, bytes]]:
        for copy, names in zip(jax.device_get(copies), self._record_names, strict=True):
            for cache, arrays in copy.items():
                for place, name in enumerate(names[cache]):
                    yield name, b"".join([array[place].tobytes() for array in arrays])

    def _arrays(self, records: Records, names: dict[str, list[str]]) -> PageArrays:
        arrays: PageArrays = {}
        for cache, shapes in self._page_shapes.items():
            arrays[cache] = []
            start = 0
            for shape in shapes:
                end = start + _layer_bytes(shape)
                data = b"".join([memoryview(records[name])[start:end] for name in names[cache]])
                arrays[cache].append(np.frombuffer(data, shape.dtype).reshape(shape.shape))
                start = end
        return arrays


class NothingToCopy:
    """For a stage that has no layer with such a cache. It saves an empty record, so that every page has a file."""

    def __init__(self) -> None:
        self.record_sizes = {"nothing": 0}

    def read(self, cache: CacheArrays, page: int) -> Callable[[], Records]:
        return lambda: dict.fromkeys(self.record_sizes, b"")

    def write(self, cache: CacheArrays, page: int, records: Records) -> CacheArrays:
        return cache


def _layer_bytes(shape: jax.ShapeDtypeStruct) -> int:
    return int(shape.size // shape.shape[0] * shape.dtype.itemsize)


def _compile(function: Callable[..., Any], device: Device, *shapes: Any, **options: Any) -> Any:
    there = SingleDeviceSharding(device)
    return jax.jit(function, in_shardings=there, out_shardings=there, **options).lower(*shapes).compile()
