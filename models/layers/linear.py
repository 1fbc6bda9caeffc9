import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import INPUT_ORDER, Extent, Parts, Weights
from models.errors import ModelError
from models.kernels.interface import KernelContext
from models.kernels.operands import Norm
from models.quant.matrix import Matrix, Vector
from models.quant.policy import Precision
from models.sharding import MESH_AXIS, Cut


class ActOrderProduct(nnx.Module):
    """One projection of a layer with act-order. Its matrix has its columns sorted by group, so it sorts its inputs."""

    def __init__(self, weights: Weights, name: str, inputs: int | Cut, outputs: Extent, precision: Precision) -> None:
        if Cut.of(inputs).partial:
            raise ModelError(
                f"{weights.prefixes[0]}{name} has act-order (g_idx), so its inputs cannot be cut among devices; "
                "give --tensor-parallel 1, or use a checkpoint made without desc_act"
            )
        (matrix,) = weights.matrices([{f"{name}.weight": outputs}], inputs, precision, reorders_inputs=True)
        self.matrix: Matrix = nnx.data(matrix)
        order = weights.vector({f"{name}.{INPUT_ORDER}": inputs}) if weights.has_act_order(name) else None
        self.order: Vector | None = nnx.data(order)

    def __call__(self, x: Float[Array, "rows inputs"], context: KernelContext) -> Float[Array, "rows outputs"]:
        if self.order is not None:
            x = jnp.take(x, self.order.current.astype(jnp.int32), axis=1, mode="clip")
        return context.kernels.linear(x, [self.matrix], context.live)


class Linear(nnx.Module):
    """All the named projections of an input, their outputs side by side. Those of one format are one product."""

    def __init__(
        self,
        weights: Weights,
        inputs: int | Cut,
        outputs: Parts,
        *,
        bias: bool = False,
        precision: Precision = "usual",
    ) -> None:
        matrices = {f"{name}.weight": size for name, size in outputs.items()}
        biases = {f"{name}.bias": size for name, size in outputs.items()}
        apart = outputs if any(map(weights.has_act_order, outputs)) else {}  # Each may have an order of its own.
        self.products = nnx.List([ActOrderProduct(weights, name, inputs, apart[name], precision) for name in apart])
        self.matrices = nnx.data(() if apart else weights.matrices([matrices], inputs, precision))
        self.bias = nnx.data(weights.vector(biases) if bias else None)
        self.partial = Cut.of(inputs).partial  # Each device has only some of the inputs.

    def __call__(
        self,
        x: Float[Array, "rows inputs"],
        context: KernelContext,
        *,
        norm: Norm | None = None,
        residual: Float[Array, "rows outputs"] | None = None,
    ) -> Float[Array, "rows outputs"]:
        kernels = context.kernels
        live = context.live
        if self.products:
            x = x[:, : self.products[0].matrix.inputs]
            normed = x if norm is None else kernels.rms_norm(x, norm, live)
            y = jnp.concatenate([product(normed, context) for product in self.products], axis=1)
        elif self.partial:
            y = lax.psum(kernels.linear(x, self.matrices, live, norm=norm), MESH_AXIS)
        else:
            return kernels.linear(x, self.matrices, live, norm=norm, bias=self.bias, residual=residual)
        if self.bias is not None:
            y = y + self.bias.current
        return y if residual is None else residual + y


class Vocabulary(nnx.Module):
    """A vector for each token: the embedding, the head, or both."""

    def __init__(self, weights: Weights, name: str, vocab: int, hidden: int, *, is_head: bool) -> None:
        own = weights.shard.cut("vocab", vocab)
        (matrix,) = weights.matrices([{f"{name}.weight": own}], hidden, "high", lookup_only=not is_head)
        self.matrix = nnx.data(matrix)
        self.partial = own.partial

    def embed(self, tokens: Int[Array, "rows"]) -> Float[Array, "rows hidden"]:
        if not self.partial:
            return self.matrix.lookup(tokens)
        device, local = divmod(tokens, self.matrix.outputs)
        is_here = device == lax.axis_index(MESH_AXIS)
        return lax.psum(jnp.where(is_here[:, None], self.matrix.lookup(local), 0), MESH_AXIS)

    def logits(self, states: Float[Array, "rows hidden"], context: KernelContext) -> Float[Array, "rows vocab"]:
        logits = context.kernels.linear(states, [self.matrix], context.live)
        return lax.all_gather(logits, MESH_AXIS, axis=1, tiled=True) if self.partial else logits
