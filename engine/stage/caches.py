"""Every array that a stage keeps by slot, lane, state or record: those that its model, head and sampler declare."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from engine.stage.assignment import Assignment
from models.cache import ACTIVATIONS, CacheSpec, KvShape, Line
from models.kernels.interface import Kernels, slot_bytes
from models.kernels.pool import Moves
from models.limits import PAGE_SIZE

CacheArrays = dict[str, Any]  # By name: a `Pool` for attention's cache, and an array for any other.
PageArrays = dict[str, list[Any]]  # By name: one page of each of its arrays, with the layers on the first axis.


class Caches:
    """For one device. The methods that take arrays are pure, and are traced into the stage's programs."""

    def __init__(
        self, specs: Sequence[CacheSpec], kernels: Kernels, assignment: Assignment, draft_pages: int = 0
    ) -> None:
        """Each lane has so many `draft_pages` past the pool's, in the caches that hold a head's drafts."""
        self._specs = specs
        self._kernels = kernels
        self._assignment = assignment
        self._draft_pages = draft_pages
        self.by_slot = [spec for spec in specs if spec.kept_by == "slot"]
        self.by_state = [spec for spec in specs if spec.kept_by == "state"]

    def shapes(self) -> CacheArrays:
        return {spec.name: self._shape(spec) for spec in self._specs}

    def move(self, arrays: CacheArrays, moves: Moves) -> CacheArrays:
        """Copies all that is kept for one slot to another, for each pair in order."""
        moved = dict(arrays)
        for spec in self.by_slot:
            move: Any = self._kernels.move_kv if isinstance(spec.line, KvShape) else self._kernels.move_lines
            moved[spec.name] = move(arrays[spec.name], moves)
        return moved

    def read_page(self, arrays: CacheArrays, page: Int[Array, ""]) -> PageArrays:
        """Of the caches that `arrays` has. In one that is kept by state, a page is a state."""

        def read(spec: CacheSpec, array: Array) -> Array:
            return lax.dynamic_index_in_dim(self._by_page(spec, array), page, axis=1, keepdims=False)

        return {
            spec.name: [read(spec, each) for each in jax.tree.leaves(arrays[spec.name])] for spec in self._of(arrays)
        }

    def write_page(self, arrays: CacheArrays, page: Int[Array, ""], contents: PageArrays) -> CacheArrays:
        written = dict(arrays)
        for spec in self._of(arrays):
            leaves, structure = jax.tree.flatten(arrays[spec.name])
            for place, (array, content) in enumerate(zip(leaves, contents[spec.name], strict=True)):
                updated = lax.dynamic_update_index_in_dim(self._by_page(spec, array), content, page, axis=1)
                leaves[place] = updated.reshape(array.shape)
            written[spec.name] = jax.tree.unflatten(structure, leaves)
        return written

    def _of(self, arrays: CacheArrays) -> list[CacheSpec]:
        return [spec for spec in self._specs if spec.name in arrays]

    def _pages(self, spec: CacheSpec) -> int:
        return self._assignment.pages + (self._assignment.lanes * self._draft_pages if spec.holds_drafts else 0)

    def _shape(self, spec: CacheSpec) -> Any:
        assignment = self._assignment
        if isinstance(spec.line, KvShape):
            return self._kernels.pool_shapes(
                spec.line, assignment.pool_dtype, layers=len(spec.layers), pages=self._pages(spec)
            )
        counts = {"lane": assignment.lanes, "state": assignment.states, "record": assignment.records}
        lines = len(spec.layers) * counts.get(spec.kept_by, self._pages(spec) * PAGE_SIZE)
        return jax.ShapeDtypeStruct((lines, *spec.line.shape), _storage(spec.line, self._kernels))

    def _by_page(self, spec: CacheSpec, array: Array) -> Array:
        """A view whose first two axes are the layer and the page."""
        if spec.kept_by == "state":
            return jnp.reshape(array, (len(spec.layers), -1, *array.shape[1:]))
        page_shape = array.shape[1:] if isinstance(spec.line, KvShape) else (PAGE_SIZE, *array.shape[1:])
        return jnp.reshape(array, (len(spec.layers), self._pages(spec), *page_shape))


def bytes_per_slot(specs: Sequence[CacheSpec], kernels: Kernels, kv_dtype: str) -> int:
    """What these caches take for each token of context, in a back end's layout. `kv_dtype` is as the flag has it."""
    total = 0
    for spec in specs:
        if isinstance(spec.line, KvShape):
            dtype = kernels.dtype if kv_dtype == "auto" else kv_dtype
            total += len(spec.layers) * slot_bytes(kernels, spec.line, dtype)
    return total + bytes_per_line(specs, kernels, "slot")


def bytes_per_line(specs: Sequence[CacheSpec], kernels: Kernels, kept_by: str) -> int:
    """Of one slot, lane, state or record, in the plain arrays that are kept by those."""
    return sum(
        len(spec.layers) * math.prod(spec.line.shape) * _storage(spec.line, kernels).itemsize
        for spec in specs
        if isinstance(spec.line, Line) and spec.kept_by == kept_by
    )


def _storage(line: Line, kernels: Kernels) -> np.dtype:
    return np.dtype(kernels.storage(kernels.dtype) if line.dtype == ACTIVATIONS else line.dtype)
