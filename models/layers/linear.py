from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from models.checkpoint.holding import Care
from models.checkpoint.weights import Weights
from models.kernels.backend import Live
from models.kernels.matmul import matmul
from models.sharding import MESH_AXIS, Cut


class Linear(nnx.Module):
    """All the named projections of an input, their outputs side by side. Those of one format are one product."""

    def __init__(
        self,
        weights: Weights,
        inputs: int | Cut,
        outputs: Mapping[str, int | Cut],
        *,
        bias: bool = False,
        care: Care = "usual",
    ) -> None:
        self.matrices = nnx.data(weights.matrices([{f"{name}.weight": n for name, n in outputs.items()}], inputs, care))
        self.bias = nnx.Param(weights.vector({f"{name}.bias": n for name, n in outputs.items()})) if bias else None
        self.partial = Cut.of(inputs).partial

    def __call__(self, x: Float[Array, "rows inputs"], live: Live) -> Float[Array, "rows outputs"]:
        y = lax.psum(self.share(x, live), MESH_AXIS) if self.partial else self.share(x, live)
        return y if self.bias is None else y + self.bias[...]

    def share(self, x: Float[Array, "rows inputs"], live: Live) -> Float[Array, "rows outputs"]:
        """The product over this device's inputs alone."""
        return jnp.concatenate([matmul(x, matrix, live) for matrix in self.matrices], axis=1)


class Vocabulary(nnx.Module):
    """A vector for each token: the embedding, the head, or both."""

    def __init__(self, weights: Weights, name: str, vocab: int, hidden: int, *, is_head: bool) -> None:
        own = weights.shard.cut("vocab", vocab)
        (matrix,) = weights.matrices([{f"{name}.weight": own}], hidden, "high", table=not is_head)
        self.matrix, self.partial = nnx.data(matrix), own.partial

    def embed(self, tokens: Int[Array, "rows"]) -> Float[Array, "rows hidden"]:
        if not self.partial:
            return self.matrix.lookup(tokens)
        device, local = divmod(tokens, self.matrix.outputs)
        return lax.psum(
            jnp.where((device == lax.axis_index(MESH_AXIS))[:, None], self.matrix.lookup(local), 0), MESH_AXIS
        )

    def logits(self, states: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows vocab"]:
        logits = matmul(states, self.matrix, live)
        return lax.all_gather(logits, MESH_AXIS, axis=1, tiled=True) if self.partial else logits
