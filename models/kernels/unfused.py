"""The interface's operations as sequences of small kernels, for the back ends that do not fuse them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.kernels.interface import Hidden, Inputs, Offload, Outputs, State
from models.kernels.operands import (
    PLAIN_GATING,
    Gating,
    LatentWeights,
    MlpWeights,
    Norm,
    OffloadedExperts,
    QkNorms,
    RouterWeights,
    Routing,
)
from models.kernels.pool import Pool
from models.kernels.residual import round_residual
from models.kernels.rows import AttentionMetadata, Live, Streamed
from models.quant.formats import Format
from models.quant.matrix import LayerIndex, Matrix, Vector

Heads = Float[Array, "rows all_heads*size"]  # Query heads, then key heads, then any value heads.


class UnfusedKernels(ABC):
    @abstractmethod
    def matmul(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Live) -> Float[Array, "rows outputs"]: ...

    @abstractmethod
    def grouped_matmul(
        self, x: Float[Array, "rows #top_k inputs"], matrix: Matrix, chosen: Int[Array, "rows top_k"], live: Live
    ) -> Float[Array, "rows top_k outputs"]:
        """Reads only the experts of live rows. A row's picks may share one input, and a negative pick gives zeros."""

    @abstractmethod
    def matmul_by_head(
        self, x: Float[Array, "rows heads inputs"], matrix: Matrix, live: Live
    ) -> Float[Array, "rows heads outputs"]: ...

    @abstractmethod
    def rms_norm(self, x: Float[Array, "rows features"], norm: Norm, live: Live) -> Float[Array, "rows features"]: ...

    @abstractmethod
    def swiglu(
        self, gate_up: Float[Array, "rows ... 2*size"], live: Live, gating: Gating = PLAIN_GATING
    ) -> Float[Array, "rows ... size"]: ...

    @abstractmethod
    def top_k_experts(self, logits: Float[Array, "rows experts"], router: RouterWeights, live: Live) -> Routing: ...

    @abstractmethod
    def mix(self, x: Float[Array, "rows top_k hidden"], weights: Float[Array, "rows top_k"], live: Live) -> Hidden: ...

    @abstractmethod
    def paged_attention(
        self, heads: Heads, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, scale: float
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        """Rotates the first features of each query and key, stores each row's entries, and attends."""

    @property
    def unrolls_layers(self) -> bool:
        return False

    def expert_width_unit(self, form: Format, width: int) -> int:
        return form.unit if form.quantised else math.gcd(width, 128)

    def fused(self, compute: Callable[[], Outputs]) -> Outputs:
        return compute()

    def captured(self, step: Callable[[Inputs], tuple[State, Outputs]], inputs: Inputs) -> tuple[State, Outputs]:
        return step(inputs)

    def without_overlap(self) -> Self:
        return self

    def round_residual(self, x: Hidden, dtype: str, live: Live) -> Hidden:
        return round_residual(x, dtype)

    def linear(
        self,
        x: Float[Array, "rows inputs"],
        matrices: Sequence[Matrix],
        live: Live,
        *,
        norm: Norm | None = None,
        bias: Vector | None = None,
        residual: Float[Array, "rows outputs"] | None = None,
    ) -> Float[Array, "rows outputs"]:
        x = x[:, : matrices[0].inputs]
        if norm is not None:
            x = self.rms_norm(x, norm, live)
        y = jnp.concatenate([self.matmul(x, matrix, live) for matrix in matrices], axis=1)
        if bias is not None:
            y = y + bias.current
        return y if residual is None else residual + y

    def mlp(
        self, x: Hidden, weights: MlpWeights, live: Live, *, norm: Norm | None = None, residual: Hidden | None = None
    ) -> Hidden:
        gate_up = self.linear(x, weights.gate_up, live, norm=norm)
        return self.linear(self.swiglu(gate_up, live, weights.gating), [weights.down], live, residual=residual)

    def route(self, x: Hidden, router: RouterWeights, live: Live) -> Routing:
        return self.top_k_experts(self.matmul(x, router.matrix, live), router, live)

    def moe(
        self,
        x: Hidden,
        router: RouterWeights,
        experts: MlpWeights,
        live: Live,
        *,
        norm: Norm,
        shared: MlpWeights | None = None,
        residual: Hidden | None = None,
        first_expert: Int[Array, ""] | None = None,
    ) -> Hidden:
        x = self.rms_norm(x, norm, live)
        routing = self.route(x, router, live)
        if first_expert is not None:
            routing = routing.among(first_expert, experts.down.members)
        products = [self.grouped_matmul(x[:, None], matrix, routing.experts, live) for matrix in experts.gate_up]
        activated = self.swiglu(jnp.concatenate(products, axis=2), live, experts.gating)
        y = self.mix(self.grouped_matmul(activated, experts.down, routing.experts, live), routing.weights, live)
        if shared is not None:
            y = y + self.mlp(x, shared, live)
        return y if residual is None else residual + y

    def offloaded_moe(
        self,
        x: Hidden,
        router: RouterWeights,
        experts: OffloadedExperts,
        offload: Offload,
        live: Live,
        *,
        norm: Norm,
        shared: MlpWeights | None = None,
        residual: Hidden | None = None,
        first_expert: Int[Array, ""] | None = None,
        streamed: Streamed | None = None,
    ) -> Hidden:
        assert streamed is None, "only the CUDA kernels fetch experts"
        x = self.rms_norm(x, norm, live)
        routing = self.route(x, router, live)
        if first_expert is not None:
            routing = routing.among(first_expert, experts.shapes.down.members)
        y = offload(experts.ticket.current, x, routing, live)
        if shared is not None:
            y = y + self.mlp(x, shared, live)
        return y if residual is None else residual + y

    def grouped_attention(
        self,
        qkv: Heads,
        norms: QkNorms | None,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        scale: float,
    ) -> tuple[Float[Array, "rows heads*size"], Pool]:
        heads = self.grouped_heads(qkv, norms, pool.shape.heads * pool.shape.size, metadata.rows.live)
        return self.paged_attention(heads, pool, layer, metadata, scale)

    def latent_attention(
        self,
        compressed: Float[Array, "rows query_rank+rank+rotated"],
        weights: LatentWeights,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        scale: float,
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        live = metadata.rows.live
        attended, pool = self.paged_attention(
            self.latent_heads(compressed, weights, live), pool, layer, metadata, scale
        )
        return self.latent_values(attended, weights, live), pool

    def grouped_heads(self, qkv: Heads, norms: QkNorms | None, kv_width: int, live: Live) -> Heads:
        if norms is None:
            return qkv
        q_width = qkv.shape[1] - 2 * kv_width
        q, k, v = jnp.split(qkv, [q_width, q_width + kv_width], axis=1)
        return jnp.concatenate([self.rms_norm(q, norms.queries, live), self.rms_norm(k, norms.keys, live), v], axis=1)

    def latent_heads(self, compressed: Array, weights: LatentWeights, live: Live) -> Heads:
        """Each head is its rotated features and then a latent. A head's key matrix is applied to its query."""
        rows = len(compressed)
        query_rank = weights.queries.inputs
        plain = weights.keys.inputs
        q, latent, key = jnp.split(compressed, [query_rank, query_rank + weights.keys.outputs], axis=1)
        q = self.linear(q, [weights.queries], live, norm=weights.query_norm).reshape(rows, weights.keys.members, -1)
        absorbed = self.matmul_by_head(q[..., :plain], weights.keys, live)
        latents = jnp.concatenate([absorbed, self.rms_norm(latent, weights.latent_norm, live)[:, None]], axis=1)
        rotated = jnp.concatenate([q[..., plain:], key[:, None]], axis=1)
        # The checkpoint pairs neighbours, and the kernel pairs halves. Scores do not depend on the order.
        return jnp.concatenate([rotated[..., 0::2], rotated[..., 1::2], latents], axis=2).reshape(rows, -1)

    def latent_values(self, attended: Float[Array, "rows heads*rank"], weights: LatentWeights, live: Live) -> Array:
        by_head = attended.reshape(len(attended), weights.values.members, -1)
        return self.matmul_by_head(by_head, weights.values, live).reshape(len(attended), -1)
