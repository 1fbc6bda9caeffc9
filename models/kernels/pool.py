"""A stage's KV, in pages. Layer l's page p is entry l * pages + p of each array."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels.backend import Backend
from models.kernels.storage import narrow, widen
from models.limits import PAGE_SIZE


class KvShape(NamedTuple):
    """What one slot holds for one layer."""

    heads: int
    size: int
    latent: int = 0  # If not zero there are no values: the last so many features of a key serve as its value.

    @property
    def entries(self) -> int:
        return self.heads * (1 if self.latent else 2)

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    def slot_bytes(self, dtype: str, platform: str = "cpu") -> int:
        item = {"float32": 4, "bfloat16": 2, "int8": 1}[dtype]
        return item * (self.line(dtype, platform) or self.entries * (self.size + 4 * (dtype == "int8")))

    def line(self, dtype: str, platform: str) -> int:
        """The length of a slot, if it is to be kept as one line, and otherwise zero."""
        if platform != "tpu" or (
            self.size % 128 == 0 and dtype != "int8" and (self.heads in (1, 2, 4) or self.heads % 8 == 0)
        ):
            return 0
        return -(-self.entries * (self.size + 4 * (dtype == "int8")) // 128) * 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """The plain layout is one array of [pages, page, entries, size], with each head's key and then its value.
    Where those sides do not fit a TPU's tiles, a slot's entries and scales are one padded line: otherwise
    the TPU would store the array in another order, and copy all of it at every step.

    The CPU kernels keep keys as [pages, heads, size, page], so that one vector scores many positions,
    and values as [pages, heads, page, size]. An int8 pool ends with its scales, [pages, page, entries].
    """

    arrays: tuple[Array, ...]
    shape: KvShape = dataclasses.field(metadata={"static": True})
    layers: int = dataclasses.field(metadata={"static": True})
    slot_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def empty(layers: int, pages: int, shape: KvShape, dtype: str, backend: Backend) -> "Pool":
        heads, size, storage = shape.heads, shape.size, backend.storage(dtype)
        forms: Sequence[tuple[tuple[int, ...], int]] = [((PAGE_SIZE, shape.entries, size), 1)]
        if line := shape.line(dtype, backend.platform):
            forms = [((PAGE_SIZE, line), 1)]
        if backend.library:
            forms = [((heads, size, PAGE_SIZE), 3), ((heads, PAGE_SIZE, size), 2)][: 1 if shape.latent else 2]
        arrays = [jnp.zeros((layers * pages, *form), storage) for form, _ in forms]
        arrays += [jnp.zeros((layers * pages, PAGE_SIZE, shape.entries)) for _ in range(dtype == "int8" and not line)]
        return Pool(tuple(arrays), shape, layers, (*(axis for _, axis in forms), 1)[: len(arrays)])

    @property
    def pages(self) -> int:
        return len(self.arrays[0]) // self.layers

    @property
    def scaled(self) -> bool:
        return self.arrays[0].dtype == jnp.int8

    def move(self, source: Int[Array, ""], target: Int[Array, ""]) -> "Pool":
        """Copies one slot to another, in every layer."""

        def copy(layer: Array, array: Array, axis: int) -> Array:
            def corner(slot: Array) -> list[Array | int]:
                within = [slot % PAGE_SIZE if other == axis else 0 for other in range(1, array.ndim)]
                return [layer * self.pages + slot // PAGE_SIZE, *within]

            sizes = [1 if other in (0, axis) else size for other, size in enumerate(array.shape)]
            return lax.dynamic_update_slice(array, lax.dynamic_slice(array, corner(source), sizes), corner(target))

        def in_layer(layer: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
            return tuple(copy(layer, *pair) for pair in zip(arrays, self.slot_axes, strict=True))

        return dataclasses.replace(self, arrays=lax.fori_loop(0, self.layers, in_layer, self.arrays))

    def write(self, pages: Int[Array, "n"], slots: Int[Array, "n"], entries: Float[Array, "n entries size"]) -> "Pool":
        """In the plain layout. Writes past the end are dropped."""
        if self.scaled:
            scales = jnp.abs(entries).max(axis=-1) / 127
            stored = [jnp.round(entries / jnp.where(scales > 0, scales, 1)[..., None]).astype(jnp.int8), scales]
        else:
            stored = [narrow(entries, self.arrays[0].dtype)]
        if self.arrays[0].ndim == 3:
            parts = (lax.bitcast_convert_type(part, self.arrays[0].dtype).reshape(len(entries), -1) for part in stored)
            lines = jnp.concatenate(list(parts), axis=1)
            stored = [jnp.pad(lines, ((0, 0), (0, self.arrays[0].shape[2] - lines.shape[1])))]
        pairs = zip(self.arrays, stored, strict=True)
        return dataclasses.replace(self, arrays=tuple(a.at[pages, slots].set(new, mode="drop") for a, new in pairs))

    def read(self, *where: Int[Array, "..."]) -> tuple[Float[Array, "n heads size"], Float[Array, "n heads _"]]:
        """The keys and values of these pages, or of these slots of them, in the plain layout."""
        count, size = self.shape.entries, self.shape.size
        held = self.arrays[0][where]
        entries = widen(held[..., : count * size]).reshape(-1, count, size)
        if self.scaled and len(self.arrays) == 1:
            scales = held[..., count * size : count * (size + 4)].reshape(-1, count, 1, 4)
            entries *= lax.bitcast_convert_type(scales, jnp.float32)
        elif self.scaled:
            entries *= self.arrays[1][where].reshape(-1, count, 1)
        if self.shape.latent:
            return entries, entries[..., -self.shape.latent :]
        return entries[:, 0::2], entries[:, 1::2]
