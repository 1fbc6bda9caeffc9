"""How a module asks for its weights: by the checkpoint's names, with the shapes that it expects."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from models.checkpoint.holding import Care, Catalogue, Holding, Slice
from models.errors import ModelError
from models.kernels.formats import Format
from models.kernels.matrix import Matrix
from models.sharding import Cut, Shard

Parts = Mapping[str, int | Cut]  # Tensors to join along their first axis, each with its length there.
Stack = Sequence[Sequence[Slice]]  # For each member of a stack, the slices to join.


class Source:
    """Reads nothing: it gives shapes for arrays, and notes what was asked of it. Its subclasses give the arrays."""

    def __init__(self, catalogue: Catalogue, holding: Holding) -> None:
        self.catalogue, self.holding = catalogue, holding
        self.asked: list[Slice] = []
        self.ram_bytes = 0

    def format(self, part: Slice) -> Format:
        return self.holding.format(self.catalogue.format(part.name, part.shape), part)

    def vector(self, stack: Stack, shape: tuple[int, ...]) -> Any:
        return jax.ShapeDtypeStruct(shape, np.float32)

    def matrix(self, stack: Stack, abstract: Matrix, in_ram: bool) -> Matrix:
        return abstract

    def tickets(self, gate_and_up: Sequence[Matrix], down: Matrix, shape: tuple[int, ...]) -> Any:
        """Hands experts over to `holding.ram`."""
        self.ram_bytes += bytes_of((gate_and_up, down))
        return jax.ShapeDtypeStruct(shape, np.int32)


def bytes_of(tree: object) -> int:
    return sum(int(leaf.size) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one prefix; `weights / "mlp"` goes a level down. With several prefixes, arrays are stacked."""

    source: Source
    prefixes: tuple[str, ...] = ("",)
    stacked: tuple[int, ...] = ()  # The leading axis of vectors, if they have one.
    in_ram: bool = False  # Routed experts are to stay in RAM.

    def __truediv__(self, name: str) -> "Weights":
        return dataclasses.replace(self, prefixes=tuple(f"{prefix}{name}." for prefix in self.prefixes))

    def stack(self, names: Sequence[str], in_ram: bool) -> "Weights":
        return Weights(self.source, tuple(f"{self.prefixes[0]}{name}." for name in names), (len(names),), in_ram)

    def unread(self) -> "Weights":
        """For seeing what a module would be."""
        return dataclasses.replace(self, source=Source(self.source.catalogue, self.source.holding))

    @property
    def shard(self) -> Shard:
        return self.source.holding.shard

    def has(self, name: str) -> bool:
        return self.source.catalogue.has(self.prefixes[0] + name)

    def format(self, name: str, outputs: int, inputs: int) -> Format:
        return self.source.format(Slice(self.prefixes[0] + name, (outputs, inputs), range(outputs), range(inputs)))

    def vector(self, parts: Parts) -> Array:
        """In float32."""
        cuts = {name: Cut.of(extent) for name, extent in parts.items()}
        stack = [
            [Slice(prefix + name, (cut.size,), cut.span, range(1), "exact") for name, cut in cuts.items()]
            for prefix in self.prefixes
        ]
        self._note(stack)
        vector: Array = self.source.vector(stack, (*self.stacked, sum(cut.length for cut in cuts.values())))
        return vector

    def matrices(
        self,
        members: Sequence[Parts],
        inputs: int | Cut,
        care: Care = "usual",
        *,
        table: bool = False,
        transposed: bool = False,
        in_ram: bool = False,
    ) -> tuple[Matrix, ...]:
        """A stack with these members for each layer. Parts are joined as far as they have one format."""
        columns, holding = Cut.of(inputs), self.source.holding

        def sliced(name: str, rows: Cut) -> Slice:
            return Slice(name, (rows.size, columns.size), rows.span, columns.span, care, transposed)

        stack = [
            [sliced(prefix + name, Cut.of(extent)) for name, extent in parts.items()]
            for prefix in self.prefixes
            for parts in members
        ]
        formats = self._note(stack)
        backend, matrices = holding.ram.backend if in_ram and holding.ram else holding.backend, []
        for form, group in itertools.groupby(range(len(formats)), formats.__getitem__):
            places = list(group)
            sides = columns.length, sum(len(stack[0][place].rows) for place in places)
            width, height = reversed(sides) if transposed else sides
            abstract = Matrix.abstract(form, len(stack), len(members), width, height, backend, table)
            matrices.append(self.source.matrix([[parts[n] for n in places] for parts in stack], abstract, in_ram))
        return tuple(matrices)

    def _note(self, stack: Stack) -> list[Format]:
        formats = [self.source.format(part) for part in stack[0]]
        for parts in stack:
            self.source.asked += parts
            for part, first, form in zip(parts, stack[0], formats, strict=True):
                if self.source.format(part) != form:
                    raise ModelError(f"{part.name} is {self.source.format(part).name}, and {first.name} is {form.name}")
        return formats
