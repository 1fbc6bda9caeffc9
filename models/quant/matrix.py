"""Weights on a device: stacks of matrices or vectors, with one member for each like layer.

Kernels take the whole stack and the index of the current layer. Slicing a layer out for them would copy it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.quant.dequantise import dequantise
from models.quant.formats import Format

LayerIndex = int | Int[Array, ""]
STATIC = {"static": True}


class Layout(Protocol):
    """The order in which a back end keeps a plane's entries. A plane arrives as [outputs, entries]."""

    def __hash__(self) -> int: ...

    def plane(self, form: Format, name: str, inputs: int, outputs: int) -> jax.ShapeDtypeStruct:
        """The shape and type of one member's plane."""

    def place(self, form: Format, name: str, lines: np.ndarray, into: np.ndarray, start: int) -> None:
        """Writes the lines of outputs `start` onward into one member's plane. Threads write different lines."""

    def lines(self, form: Format, name: str, plane: Array, outputs: Int[Array, "rows"]) -> Array:
        """The inverse of `place`, for the first member of a stacked plane: [rows, entries], perhaps padded."""


@dataclasses.dataclass(frozen=True)
class RowMajor:
    """A plane as it arrives. It suits an embedding, which is only looked up."""

    def plane(self, form: Format, name: str, inputs: int, outputs: int) -> jax.ShapeDtypeStruct:
        covers, dtype = form.planes()[name]
        return jax.ShapeDtypeStruct((outputs, inputs // covers), dtype)

    def place(self, form: Format, name: str, lines: np.ndarray, into: np.ndarray, start: int) -> None:
        into[start : start + len(lines)] = lines

    def lines(self, form: Format, name: str, plane: Array, outputs: Int[Array, "rows"]) -> Array:
        return plane[0, outputs]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Matrices of one format and shape. Each plane's first axis runs over layers, and within them over members."""

    planes: Mapping[str, Array]
    format: Format = dataclasses.field(metadata=STATIC)
    inputs: int = dataclasses.field(metadata=STATIC)
    outputs: int = dataclasses.field(metadata=STATIC)
    layout: Layout = dataclasses.field(metadata=STATIC)
    members: int = dataclasses.field(metadata=STATIC)  # For each layer: one, or one for each expert or head.
    layer: LayerIndex | None = None

    @staticmethod
    def abstract(form: Format, layout: Layout, *, inputs: int, outputs: int, layers: int, members: int) -> "Matrix":
        """With shapes in place of arrays."""
        planes: dict[str, Any] = {}
        for name in form.planes():
            member = layout.plane(form, name, inputs, outputs)
            planes[name] = jax.ShapeDtypeStruct((layers * members, *member.shape), member.dtype)
        return Matrix(planes, form, inputs, outputs, layout, members)

    @property
    def first(self) -> LayerIndex:
        """Where the current layer starts in the stack."""
        return 0 if self.layer is None else self.layer * self.members

    @property
    def ordered_planes(self) -> list[Any]:
        return [self.planes[name] for name in self.format.planes()]

    def place(self, name: str, lines: np.ndarray, into: np.ndarray, start: int = 0) -> None:
        self.layout.place(self.format, name, lines, into.view(lines.dtype), start)

    def lookup(self, outputs: Int[Array, "rows"]) -> Float[Array, "rows inputs"]:
        """Rows of the matrix, in any layout, so that a tied embedding and head can be one array."""
        planes = {name: self.layout.lines(self.format, name, plane, outputs).T for name, plane in self.planes.items()}
        return self.dequantised(planes).T

    def dequantised(self, planes: Mapping[str, Array]) -> Float[Array, "inputs outputs"]:
        """From planes of [entries, outputs], whose padding is dropped."""
        used = {name: planes[name][: self.inputs // covers] for name, (covers, _) in self.format.planes().items()}
        values: Array = dequantise(self.format, used, jnp)
        return values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """A norm's gain, or a bias. `values` is [size], or [layers, size] in a stack."""

    values: Array
    layer: LayerIndex | None = None

    @property
    def size(self) -> int:
        return self.values.shape[-1]

    @property
    def current(self) -> Float[Array, "size"]:
        if self.layer is None:
            return self.values
        return lax.dynamic_index_in_dim(self.values, self.layer, keepdims=False, allow_negative_indices=False)


def is_stack(node: object) -> bool:
    return isinstance(node, Matrix | Vector)


def matrices_in(tree: object) -> list[Matrix]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_stack) if isinstance(node, Matrix)]
