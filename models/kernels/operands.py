"""The weights of each operation, as the layers hand them to the kernels."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.cache import DeltaShape, Sparsity
from models.quant.matrix import STATIC, Matrix, Vector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm over each run of `gain.size` features of a row."""

    gain: Vector
    epsilon: float = dataclasses.field(metadata=STATIC)


class QkNorms(NamedTuple):
    """Each covers one head or the whole projection, as the size of its gain says."""

    queries: Norm
    keys: Norm


class Gating(NamedTuple):
    """SwiGLU is gate * sigmoid(alpha * gate) * (up + up_offset), with the gate and up first clamped to a limit."""

    alpha: float = 1.0
    limit: float = math.inf  # The gate is clamped only from above.
    up_offset: float = 0.0


PLAIN_GATING = Gating()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MlpWeights:
    """A SwiGLU MLP, or one for each expert."""

    gate_up: tuple[Matrix, ...]  # One matrix with the gate's outputs first; or two, if their formats differ.
    down: Matrix
    gating: Gating = dataclasses.field(default=PLAIN_GATING, metadata=STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RouterWeights:
    """Picks `top_k` experts, and weighs them by their scores.

    With a bias, a score is a logit's sigmoid, and experts are picked by score plus bias. Without one, the scores are
    the logits' softmax. `normalise` makes the picks' scores add up to one.
    """

    matrix: Matrix  # Always float32: experts are often near a tie, and rounding would choose others.
    bias: Vector | None
    top_k: int = dataclasses.field(metadata=STATIC)
    normalise: bool = dataclasses.field(default=True, metadata=STATIC)
    scale: float = dataclasses.field(default=1.0, metadata=STATIC)


class OffloadedExperts(NamedTuple):
    """A layer's experts that are in RAM."""

    ticket: Vector  # `mailbox.py` describes it.
    shapes: MlpWeights  # With no planes.


class Routing(NamedTuple):
    experts: Int[Array, "rows top_k"]
    weights: Float[Array, "rows top_k"]

    def among(self, first: Int[Array, ""], count: int) -> "Routing":
        """Numbered within a run of experts, with -1 for those outside it."""
        own = self.experts - first
        return Routing(jnp.where((own >= 0) & (own < count), own, -1), self.weights)


class LatentWeights(NamedTuple):
    """Multi-head latent attention, between its first projection and its last."""

    query_norm: Norm
    queries: Matrix  # From the query's latent to each head's plain features and then its rotated ones.
    latent_norm: Norm
    keys: Matrix  # For each head, from a query's plain features to the latent.
    values: Matrix  # For each head, from the latent to a value.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexWeights:
    """An indexer, after its projections. Queries and the key are normalised, and then their first features rotated."""

    query_norm: Norm | None  # Over each head.
    key_norm: Norm
    key_bias: Vector | None  # With one, the key's norm is a LayerNorm.
    sparsity: Sparsity = dataclasses.field(metadata=STATIC)
    interleaved: bool = dataclasses.field(metadata=STATIC)  # Whether RoPE pairs neighbours, and not halves.
    # With pooling, [pool * size]: a key's weight in its group is the softmax of its gate plus this bias for its place.
    pool_bias: Vector | None = None


class DeltaInputs(NamedTuple):
    """A window's projections for the gated delta rule."""

    qkv: Float[Array, "rows channels"]  # The key heads' queries, then their keys, then every head's values.
    decays: Float[Array, "rows heads*decays"]
    betas: Float[Array, "rows heads"]
    gates: Float[Array, "rows heads*value_size"]  # Of the output.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaWeights:
    """The gated delta rule, between its projections. With a head's state S, and its row's inputs after a causal
    convolution and SiLU, of which q and k are scaled to length 1:

        S = decay * S;  S += k (sigmoid(beta) * (v - k S));  y = norm(q S / sqrt(key_size)) * sigmoid(gate)

    With g = the decay's input + `decay_bias` and a rate of exp(`log_rates`), the decay's logarithm is
    `lower_bound` * sigmoid(rate * g), or without a bound -rate * softplus(g).
    """

    convolution: Vector  # [channels * taps]. A channel's last tap is for the row's own input.
    log_rates: Vector  # [heads]
    decay_bias: Vector  # [heads * decays]
    norm: Norm
    shape: DeltaShape = dataclasses.field(metadata=STATIC)
    lower_bound: float = dataclasses.field(default=0.0, metadata=STATIC)
    silu_gate: bool = dataclasses.field(default=False, metadata=STATIC)  # Whether y is also multiplied by the gate.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StreamWeights:
    """Hyper-connections (mHC) around half a layer. A row's logits, over the RMS of all its streams, give three things:
    each stream's weight in the half's input, the weight of its output in each stream, and a matrix that mixes them.
    """

    bias: Vector  # [streams * (2 + streams)]
    scales: Vector  # [3], one for the logits of each of the three.
    streams: int = dataclasses.field(metadata=STATIC)
    iterations: int = dataclasses.field(metadata=STATIC)  # Of Sinkhorn's, which make the matrix doubly stochastic.
    epsilon: float = dataclasses.field(metadata=STATIC)
    norm_epsilon: float = dataclasses.field(metadata=STATIC)
