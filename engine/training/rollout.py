"""An MTP head run on whole stretches of text, several steps deep, as it will run when it drafts.

From origin j, step 0 pairs the trunk's h[j-1] with x[j]. Step k pairs the head's own state from step
k-1 with x[j+k]; it sees step 0's keys up to j, and its own origin's keys from the later steps.
Its target is the trunk's distribution at j+k.
"""

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from models.checkpoint.load_config import LoadConfig
from models.checkpoint.weights import Source, Stack, Weights
from models.config import ModelConfig
from models.glm.latent import LatentAttention
from models.heads.mtp import MtpHead
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import Norm
from models.kernels.reference.attention import cos_sin, rotate
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.reference.layouts import dense
from models.layers.attention import Attention, GroupedAttention
from models.layers.experts import MixtureOfExperts
from models.layers.mlp import ActOrderMlp, Mlp
from models.quant.formats import F32, Format
from models.quant.matrix import Matrix
from models.quant.policy import Shape, Slice, is_routed
from models.qwen.hybrid import GatedAttention, GatedMixture
from models.sharding import Shard

Tensors = Mapping[str, Array]
KERNELS = ReferenceKernels()  # The tuned ones have no gradients.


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
        super().__init__(Present(tensors), LoadConfig())
        self._tensors = tensors

    def vector(self, stack: Stack, shape: tuple[int, ...]) -> Array:
        return self._joined(stack[0])

    def matrix(self, stack: Stack, abstract: Matrix, offloaded: bool) -> Matrix:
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
    layer = head.layer
    length = positions.shape[1]
    kv_heads, size, latent, _ = config.kv_shape(Shard())
    frequencies = jnp.asarray(config.rope_parameters.frequencies(config.head_dim))
    states = []
    keys = []
    values = []
    for step, batch in enumerate(batches):
        context = KernelContext(KERNELS, jnp.int32(batch * length))
        token_rows = embedded[:batch, step : step + length].reshape(batch * length, -1)
        state_rows = before[:batch].reshape(batch * length, -1)
        x = head.pair(token_rows, state_rows, context)
        heads = _heads(layer.attention, x, layer.attention_norm.weights, context).reshape(len(x), -1, size)
        angles = cos_sin(positions[:batch].ravel() + step, frequencies)
        rotated = rotate(heads if latent else heads[:, :-kv_heads], angles)
        # Heads first, so that each product below is a plain batch of matrices.
        q = rotated[:, :-kv_heads].reshape(batch, length, kv_heads, -1, size).transpose(0, 2, 3, 1, 4)
        keys.append(rotated[:, -kv_heads:].reshape(batch, length, kv_heads, size).swapaxes(1, 2))
        values.append(heads[:, -kv_heads:, -latent:].reshape(batch, length, kv_heads, -1).swapaxes(1, 2))
        y = attend(q * layer.attention.scale, [k[:batch] for k in keys], [v[:batch] for v in values], visible[:batch])
        y = y.transpose(0, 3, 1, 2, 4).reshape(len(x), -1)
        if isinstance(layer.attention, LatentAttention):
            y = KERNELS.latent_values(y, layer.attention.weights, context.live)
        if isinstance(layer.attention, GatedAttention):
            y = layer.attention.gated(y, x, layer.attention_norm.weights, context)
        x = layer.attention.out(y, context, residual=x)
        x = _feed_forward(layer.mlp, x, layer.mlp_norm.weights, context)
        before = head.final_norm(x, context).reshape(batch, length, -1)
        states.append(before)
    return states


def _heads(attention: Attention, x: Hidden, norm: Norm, context: KernelContext) -> Array:
    """Queries, keys and any values, before they are rotated."""
    projected = attention.project(x, context, norm=norm)
    if isinstance(attention, LatentAttention):
        return KERNELS.latent_heads(projected, attention.weights, context.live)
    assert isinstance(attention, GroupedAttention)
    return KERNELS.grouped_heads(projected, attention.qk_norms, attention.kv_width, context.live)


def attend(
    q: Float[Array, "batch heads group length size"], keys: list[Array], values: list[Array], visible: Array
) -> Array:
    """To the first step's keys where they are visible, and to each later step's key of the same origin."""
    shared = jnp.where(visible[:, None, None], jnp.einsum("bhgqs,bhks->bhgqk", q, keys[0]), -1e30)
    own = [(q * key[:, :, None]).sum(axis=-1, keepdims=True) for key in keys[1:]]
    top = lax.stop_gradient(
        jnp.concatenate([shared.max(axis=-1, keepdims=True), *own], axis=-1).max(axis=-1, keepdims=True)
    )
    weights = jnp.exp(shared - top)
    y = jnp.einsum("bhgqk,bhks->bhgqs", weights, values[0])
    total = weights.sum(axis=-1, keepdims=True)
    for score, value in zip(own, values[1:], strict=True):
        y = y + jnp.exp(score - top) * value[:, :, None]
        total = total + jnp.exp(score - top)
    return y / total


def _feed_forward(mlp: Mlp | ActOrderMlp | MixtureOfExperts, x: Hidden, norm: Norm, context: KernelContext) -> Hidden:
    """The serving kernels loop over the experts in use, and such a loop has no gradient."""
    if isinstance(mlp, Mlp | ActOrderMlp):
        return mlp(x, norm, context, x)
    normed = KERNELS.rms_norm(x, norm, context.live)
    chosen, weights = KERNELS.route(normed, mlp.router, context.live)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=mlp.experts.count)

    def product(inputs: Array, matrix: Matrix) -> Array:
        stack = matrix.planes["codes"]
        return lax.ragged_dot(inputs.astype(stack.dtype), stack, sizes, preferred_element_type=jnp.float32)

    rows = order // chosen.shape[1]
    experts = mlp.experts.weights
    outputs = product(
        KERNELS.swiglu(product(normed[rows], experts.gate_up[0]), context.live, experts.gating), experts.down
    )
    routed = jax.ops.segment_sum(outputs * weights.ravel()[order, None], rows, len(x))
    if isinstance(mlp, GatedMixture):
        return routed + mlp.gated_shared(x, norm, context, x)
    return routed + (x if mlp.shared is None else mlp.shared(x, norm, context, x))
