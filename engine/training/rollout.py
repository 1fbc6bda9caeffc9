"""The head run on whole stretches of text, several steps deep, as it will run when it drafts.

From origin j, step 0 pairs the trunk's h[j-1] with x[j]. Step k pairs the head's own state from step
k-1 with x[j+k]; it sees step 0's keys up to j, and its own origin's keys from the later steps.
Its target is the trunk's distribution at j+k.
"""

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from models.checkpoint.holding import Holding, Shape, Slice, is_routed
from models.checkpoint.weights import Source, Stack, Weights
from models.config import ModelConfig
from models.kernels.attention import rotate
from models.kernels.backend import Live
from models.kernels.formats import F32, Format
from models.kernels.matrix import Matrix, dense
from models.kernels.rowwise import swiglu
from models.layers.experts import MixtureOfExperts
from models.layers.mlp import Mlp
from models.mtp import MtpHead
from models.sharding import Shard

Tensors = Mapping[str, Array]


class Present:
    """A catalogue of tensors that are trained, all alike."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def has(self, name: str) -> bool:
        return name in self._names

    def format(self, name: str, shape: Shape) -> Format:
        return F32


class Named(Source):
    """A source of weights over arrays that are already here. Routed experts come stacked, under their first's name."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(Present(tensors), Holding())
        self._tensors = tensors

    def vector(self, stack: Stack, shape: tuple[int, ...]) -> Array:
        return self._joined(stack[0])

    def matrix(self, stack: Stack, abstract: Matrix, in_ram: bool) -> Matrix:
        if is_routed(stack[0][0].name):
            return dense(self._tensors[stack[0][0].name])
        return dense(
            jnp.stack([self._joined(parts).T if parts[0].transposed else self._joined(parts) for parts in stack])
        )

    def _joined(self, parts: Sequence[Slice]) -> Array:
        return jnp.concatenate([self._tensors[part.name][part.rows.start : part.rows.stop] for part in parts])


def build(tensors: Tensors, config: ModelConfig, width: int | None) -> MtpHead:
    return MtpHead(Weights(Named(tensors)), config, width)


def rollout(
    head: MtpHead,
    config: ModelConfig,
    embedded: Float[Array, "batch length+steps-1 hidden"],
    before: Float[Array, "batch length hidden"],
    positions: Int[Array, "batch length"],
    visible: Bool[Array, "batch length length"],
    batches: Sequence[int],
) -> list[Float[Array, "_ length hidden"]]:
    """The head's state after each step. Step k runs on only the first `batches[k]` stretches."""
    layer, length, (kv_heads, size, latent) = head.layer, positions.shape[1], config.kv_shape(Shard())
    frequencies = jnp.asarray(config.rope_parameters.frequencies(config.head_dim))
    states, keys, values = [], [], []
    for step, batch in enumerate(batches):
        live = Live(jnp.int32(batch * length))
        flat = (x.reshape(batch * length, -1) for x in (embedded[:batch, step : step + length], before[:batch]))
        x = head.pair(next(flat), next(flat), live)
        heads = layer.attention.project(layer.attention_norm(x, live), live).reshape(len(x), -1, size)
        angles = (positions[:batch].reshape(-1, 1) + step) * frequencies
        rotated = rotate(
            heads if latent else heads[:, :-kv_heads], jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
        )
        # Heads first, so that each product below is a plain batch of matrices.
        q = rotated[:, :-kv_heads].reshape(batch, length, kv_heads, -1, size).transpose(0, 2, 3, 1, 4)
        keys.append(rotated[:, -kv_heads:].reshape(batch, length, kv_heads, size).swapaxes(1, 2))
        values.append(heads[:, -kv_heads:, -latent:].reshape(batch, length, kv_heads, -1).swapaxes(1, 2))
        y = _attend(q * layer.attention.scale, [k[:batch] for k in keys], [v[:batch] for v in values], visible[:batch])
        x += layer.attention.finish(y.transpose(0, 3, 1, 2, 4).reshape(len(x), -1), live)
        x += _feed_forward(layer.mlp, layer.mlp_norm(x, live), live)
        states.append(before := head.final_norm(x, live).reshape(batch, length, -1))
    return states


def _attend(
    q: Float[Array, "batch heads group length size"], keys: list[Array], values: list[Array], visible: Array
) -> Array:
    shared = jnp.where(visible[:, None, None], jnp.einsum("bhgqs,bhks->bhgqk", q, keys[0]), -1e30)
    own = [(q * key[:, :, None]).sum(axis=-1, keepdims=True) for key in keys[1:]]
    top = lax.stop_gradient(
        jnp.concatenate([shared.max(axis=-1, keepdims=True), *own], axis=-1).max(axis=-1, keepdims=True)
    )
    weights = jnp.exp(shared - top)
    y, total = jnp.einsum("bhgqk,bhks->bhgqs", weights, values[0]), weights.sum(axis=-1, keepdims=True)
    for score, value in zip(own, values[1:], strict=True):
        y, total = y + jnp.exp(score - top) * value[:, :, None], total + jnp.exp(score - top)
    return y / total


def _feed_forward(
    mlp: Mlp | MixtureOfExperts, x: Float[Array, "rows hidden"], live: Live
) -> Float[Array, "rows hidden"]:
    """The serving kernels loop over the experts in use, and such a loop has no gradient."""
    if isinstance(mlp, Mlp):
        return mlp(x, live)
    chosen, weights = mlp.router(x, live)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=mlp.experts.count)

    def product(inputs: Array, matrix: Matrix) -> Array:
        stack = matrix.planes["codes"]
        return lax.ragged_dot(inputs.astype(stack.dtype), stack, sizes, preferred_element_type=jnp.float32)

    rows = order // chosen.shape[1]
    outputs = product(swiglu(product(x[rows], mlp.experts.gate_and_up[0]), live), mlp.experts.down)
    y = jax.ops.segment_sum(outputs * weights.ravel()[order, None], rows, len(x))
    return y if mlp.shared is None else y + mlp.shared(x, live)
