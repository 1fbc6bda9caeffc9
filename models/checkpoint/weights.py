"""How a module asks for its weights: by the checkpoint's names, with the shapes that it expects."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from models.checkpoint.load_config import LoadConfig
from models.errors import ModelError
from models.kernels.interface import Kernels
from models.kernels.mailbox import FIRST_PLANE
from models.kernels.operands import MlpWeights, OffloadedExperts
from models.quant.formats import Format
from models.quant.matrix import Matrix, RowMajor, Vector, is_stack
from models.quant.policy import Catalogue, Precision, Slice
from models.sharding import Cut, Shard

Extent = int | Cut | list[Cut]  # A tensor's length along its first axis, a run of that axis, or several runs.
Parts = Mapping[str, Extent]  # Tensors to join along their first axis.
Stack = Sequence[Sequence[Slice]]  # For each member of a stack, the slices to join.
INPUT_ORDER = "input_order"  # Beside an act-order matrix: the input that each of its columns multiplies.


class Source:
    """Reads nothing: it gives shapes for arrays, and notes what was asked of it. Its subclasses give the arrays."""

    def __init__(self, catalogue: Catalogue, config: LoadConfig) -> None:
        self.catalogue = catalogue
        self.config = config
        self.asked: list[Slice] = []
        self.offloaded_bytes = 0

    def format(self, part: Slice) -> Format:
        return self.config.format(self.catalogue.format(part.name, part.shape), part)

    def vector(self, stack: Stack, shape: tuple[int, ...]) -> Any:
        return jax.ShapeDtypeStruct(shape, np.float32)

    def matrix(self, stack: Stack, abstract: Matrix, offloaded: bool) -> Matrix:
        return abstract

    def tickets(self, experts: MlpWeights, shape: tuple[int, ...]) -> Any:
        """Hands experts over to `config.offload`."""
        self.offloaded_bytes += bytes_of(experts)
        planes = sum(len(matrix.planes) for matrix in (*experts.gate_up, experts.down))
        return jax.ShapeDtypeStruct((*shape, 2 * (FIRST_PLANE + planes)), np.uint32)


def _runs(extent: Extent) -> list[Cut]:
    return extent if isinstance(extent, list) else [Cut.of(extent)]


def bytes_of(tree: object) -> int:
    return sum(int(leaf.size) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one prefix; `weights / "mlp"` goes a level down. With several prefixes, arrays are stacked."""

    source: Source
    prefixes: tuple[str, ...] = ("",)
    stacked: tuple[int, ...] = ()  # The leading axis of vectors, if they have one.
    offloads_experts: bool = False

    def __truediv__(self, name: str) -> "Weights":
        return dataclasses.replace(self, prefixes=tuple(f"{prefix}{name}." for prefix in self.prefixes))

    def stack(self, names: Sequence[str], offloads_experts: bool) -> "Weights":
        prefixes = tuple(f"{self.prefixes[0]}{name}." for name in names)
        return Weights(self.source, prefixes, stacked=(len(names),), offloads_experts=offloads_experts)

    def abstract(self) -> "Weights":
        """For seeing what a module would be, without reading anything."""
        return dataclasses.replace(self, source=Source(self.source.catalogue, self.source.config))

    @property
    def shard(self) -> Shard:
        return self.source.config.shard

    @property
    def kernels(self) -> Kernels:
        return self.source.config.kernels

    def has(self, name: str) -> bool:
        return self.source.catalogue.has(self.prefixes[0] + name)

    def has_act_order(self, module: str) -> bool:
        return self.has(f"{module}.{INPUT_ORDER}")

    def format(self, name: str, outputs: int, inputs: int) -> Format:
        return self.source.format(Slice(self.prefixes[0] + name, (outputs, inputs), range(outputs), range(inputs)))

    def vector(self, parts: Parts, offset: float = 0.0) -> Vector:
        """In float32, with `offset` added."""
        cuts = [(name, cut) for name, extent in parts.items() for cut in _runs(extent)]
        stack = [
            [Slice(prefix + name, (cut.size,), cut.span, range(1), "exact") for name, cut in cuts]
            for prefix in self.prefixes
        ]
        self._note(stack)
        values = self.source.vector(stack, (*self.stacked, sum(cut.length for _, cut in cuts)))
        return Vector(values + offset if offset and not isinstance(values, jax.ShapeDtypeStruct) else values)

    def offloaded(self, experts: MlpWeights) -> OffloadedExperts:
        shapes = jax.tree.map(lambda matrix: dataclasses.replace(matrix, planes={}), experts, is_leaf=is_stack)
        return OffloadedExperts(Vector(self.source.tickets(experts, self.stacked)), shapes)

    def matrices(
        self,
        members: Sequence[Parts],
        inputs: int | Cut,
        precision: Precision = "usual",
        *,
        lookup_only: bool = False,
        transposed: bool = False,
        offloaded: bool = False,
        reorders_inputs: bool = False,
    ) -> tuple[Matrix, ...]:
        """A stack with these members for each layer. Parts are joined as far as they have one format.

        A caller that `reorders_inputs` puts them in an act-order matrix's order. No other may have such a matrix.
        """
        for name in () if reorders_inputs else itertools.chain(*members):
            if self.has_act_order(name.removesuffix(".weight")):
                raise ModelError(
                    f"{self.prefixes[0]}{name} has act-order (g_idx), which is not supported in experts, latent "
                    "attention, fused MLPs or the output matrix; use a checkpoint made without desc_act"
                )
        columns = Cut.of(inputs)
        offload = self.source.config.offload
        kernels = offload.kernels if offloaded and offload else self.kernels

        def sliced(name: str, rows: Cut) -> Slice:
            return Slice(name, (rows.size, columns.size), rows.span, columns.span, precision, transposed)

        stack = [
            [sliced(prefix + name, run) for name, extent in parts.items() for run in _runs(extent)]
            for prefix in self.prefixes
            for parts in members
        ]
        formats = self._note(stack)
        matrices = []
        for form, neighbours in itertools.groupby(range(len(formats)), formats.__getitem__):
            places = list(neighbours)
            lines = sum(len(stack[0][place].rows) for place in places)
            abstract = Matrix.abstract(
                form,
                RowMajor() if lookup_only else kernels.weight_layout(form),
                inputs=lines if transposed else columns.length,
                outputs=columns.length if transposed else lines,
                layers=len(self.prefixes),
                members=len(members),
            )
            joined = [[parts[place] for place in places] for parts in stack]
            matrices.append(self.source.matrix(joined, abstract, offloaded))
        return tuple(matrices)

    def _note(self, stack: Stack) -> list[Format]:
        formats = [self.source.format(part) for part in stack[0]]
        for parts in stack:
            self.source.asked += parts
            for part, first, form in zip(parts, stack[0], formats, strict=True):
                if self.source.format(part) != form:
                    raise ModelError(f"{part.name} is {self.source.format(part).name}, and {first.name} is {form.name}")
        return formats
