"""How a module asks for its weights: by the checkpoint's names, with the shapes that it expects."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jaxtyping import Array

Parts = Mapping[str, int]  # Tensors to join along their first axis, each with its length there.


class Source(Protocol):
    def vector(self, parts: Parts) -> Array: ...

    def matrix(self, parts: Parts, inputs: int, exact: bool) -> Array: ...

    def matrices(self, stack: Sequence[Parts], inputs: int) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one prefix; `weights / "mlp"` goes a level down."""

    source: Source
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self.source, f"{self.prefix}{name}.")

    def vector(self, parts: Parts) -> Array:
        """In float32."""
        return self.source.vector(self._named(parts))

    def matrix(self, parts: Parts, inputs: int, exact: bool = False) -> Array:
        """In the layout that `matmul` reads. An exact matrix is float32 whatever the stage's dtype."""
        return self.source.matrix(self._named(parts), inputs, exact)

    def matrices(self, count: int, parts: Parts, inputs: int) -> Array:
        """One matrix for each of the numbered experts under this prefix."""
        return self.source.matrices([(self / str(index))._named(parts) for index in range(count)], inputs)

    def _named(self, parts: Parts) -> Parts:
        return {self.prefix + name: size for name, size in parts.items()}


class Listing:
    """A source that reads nothing, and notes what was asked of it."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def vector(self, parts: Parts) -> Any:
        self.shapes |= {name: (size,) for name, size in parts.items()}

    def matrix(self, parts: Parts, inputs: int, exact: bool) -> Any:
        self.shapes |= {name: (outputs, inputs) for name, outputs in parts.items()}

    def matrices(self, stack: Sequence[Parts], inputs: int) -> Any:
        for parts in stack:
            self.matrix(parts, inputs, exact=False)
