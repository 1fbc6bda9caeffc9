from collections.abc import Mapping

from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.kernels.library import Live
from models.kernels.matmul import lookup, matmul


class Linear(nnx.Module):
    """One product for all the named projections of an input, their outputs side by side."""

    def __init__(
        self, weights: Weights, inputs: int, outputs: Mapping[str, int], *, bias: bool = False, exact: bool = False
    ) -> None:
        self.outputs = sum(outputs.values())
        self.weight = nnx.Param(weights.matrix({f"{name}.weight": n for name, n in outputs.items()}, inputs, exact))
        self.bias = nnx.Param(weights.vector({f"{name}.bias": n for name, n in outputs.items()})) if bias else None

    def __call__(self, x: Float[Array, "rows inputs"], live: Live) -> Float[Array, "rows outputs"]:
        y = matmul(x, self.weight[...], self.outputs, live)
        return y if self.bias is None else y + self.bias[...]

    def lookup(self, tokens: Int[Array, "rows"], live: Live) -> Float[Array, "rows inputs"]:
        """Uses the matrix as an embedding table."""
        return lookup(self.weight[...], tokens, live)
