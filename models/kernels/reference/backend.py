"""The reference back end. Like the tuned ones, it reads only the chosen experts and the live pages."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.cache import KvShape
from models.kernels.interface import Hidden, Mixing, Streams
from models.kernels.operands import (
    PLAIN_GATING,
    DeltaInputs,
    DeltaWeights,
    Gating,
    IndexWeights,
    Norm,
    RouterWeights,
    Routing,
    StreamWeights,
)
from models.kernels.pool import Moves, Pool
from models.kernels.reference import attention, delta, layouts, pooled, products, sampling, sparse, streams
from models.kernels.reference.tiles import Groups
from models.kernels.rows import AttentionMetadata, Live, Rows, Selection
from models.kernels.sampling import Forbidden, Lanes, Sampled
from models.kernels.storage import as_bits, floats
from models.kernels.swiglu import swiglu
from models.kernels.tape import StatePool, Tape
from models.kernels.unfused import Heads, UnfusedKernels
from models.limits import PAGE_SIZE
from models.quant.formats import F32, NUMBERS, Format
from models.quant.matrix import LayerIndex, Layout, Matrix

TILE = 128  # The most picks that are multiplied by an expert at once.
FEW_PICKS = 64
BLOCK_PAGES = {"cpu": 8, "gpu": 64, "tpu": 64}  # What attention reads at a time.


@dataclasses.dataclass(frozen=True)
class ReferenceKernels(UnfusedKernels):
    dtype: str = "float32"
    platform: str = "cpu"  # XLA compiles some formulations well on one platform only.

    @property
    def name(self) -> str:
        return "reference"

    @property
    def in_host_memory(self) -> bool:
        return self.platform == "cpu"

    def storage(self, dtype: str) -> np.dtype:
        if self.platform == "cpu":
            return as_bits(dtype)
        return NUMBERS.get(dtype) or np.dtype(dtype)

    def weight_layout(self, form: Format) -> Layout:
        return layouts.Columns(self.storage("bfloat16"))

    def pool_shapes(self, shape: KvShape, dtype: str, *, layers: int, pages: int) -> Pool:
        slots = layers * pages, PAGE_SIZE
        arrays = [jax.ShapeDtypeStruct((*slots, shape.entries, shape.size), self.storage(dtype))]
        if dtype == "int8":
            arrays.append(floats(*slots, shape.entries))
        return Pool(tuple(arrays), shape, layers)

    def einsum(self, subscripts: str, a: Array, b: Array, exact: bool = False) -> Array:
        """On an accelerator, bfloat16 operands are what reaches the matrix units' full rate."""
        if exact or self.platform == "cpu" or self.dtype == "float32":
            return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)
        return jnp.einsum(
            subscripts, a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32
        )

    def matmul(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Live) -> Float[Array, "rows outputs"]:
        return self._product(x, matrix, 0)

    def grouped_matmul(
        self, x: Float[Array, "rows #top_k inputs"], matrix: Matrix, chosen: Int[Array, "rows top_k"], live: Live
    ) -> Float[Array, "rows top_k outputs"]:
        chosen = jnp.where((jnp.arange(len(x)) < live)[:, None], chosen, -1)
        y = self.multiply_picks(x.reshape(-1, matrix.inputs), matrix, chosen, sharing=chosen.shape[1] // x.shape[1])
        return jnp.where(chosen[..., None] < 0, 0, y.reshape(*chosen.shape, matrix.outputs))

    def multiply_picks(
        self, lines: Float[Array, "lines inputs"], matrix: Matrix, chosen: Int[Array, "rows top_k"], sharing: int
    ) -> Float[Array, "picks outputs"]:
        """`sharing` picks read each line. The result of a negative pick is arbitrary."""
        if self.platform == "gpu" and chosen.size <= FEW_PICKS:
            return products.by_pick(lines, matrix, chosen, sharing)
        groups = Groups.of(chosen, matrix.members)
        return products.by_tile(lines, matrix, groups, sharing, min(len(chosen), TILE), self._product)

    def matmul_by_head(
        self, x: Float[Array, "rows heads inputs"], matrix: Matrix, live: Live
    ) -> Float[Array, "rows heads outputs"]:
        weights = jax.vmap(lambda head: layouts.member_of(matrix, head))(jnp.arange(matrix.members))
        return self.einsum("rhi,hio->rho", x, weights)

    def rms_norm(self, x: Float[Array, "rows features"], norm: Norm, live: Live) -> Float[Array, "rows features"]:
        runs = x.reshape(len(x), -1, norm.gain.size)
        normed = runs * lax.rsqrt(jnp.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon) * norm.gain.current
        return normed.reshape(x.shape)

    def swiglu(
        self, gate_up: Float[Array, "rows ... 2*size"], live: Live, gating: Gating = PLAIN_GATING
    ) -> Float[Array, "rows ... size"]:
        return swiglu(gate_up, gating)

    def gate(
        self, x: Hidden, gates: Float[Array, "rows #hidden"], live: Live, residual: Hidden | None = None
    ) -> Hidden:
        gated = x * jax.nn.sigmoid(gates)
        return gated if residual is None else residual + gated

    def top_k_experts(self, logits: Float[Array, "rows experts"], router: RouterWeights, live: Live) -> Routing:
        if router.bias is None:
            scores = jax.nn.softmax(logits)
            _, experts = lax.top_k(logits, router.top_k)
        else:
            scores = jax.nn.sigmoid(logits)
            _, experts = lax.top_k(scores + router.bias.current, router.top_k)
        weights = jnp.take_along_axis(scores, experts, axis=1)
        if router.normalise:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return Routing(experts, weights * router.scale)

    def mix(self, x: Float[Array, "rows top_k hidden"], weights: Float[Array, "rows top_k"], live: Live) -> Hidden:
        return (x * weights[..., None]).sum(axis=1)

    def attention_metadata(self, rows: Rows, frequencies: np.ndarray, shape: KvShape, heads: int) -> AttentionMetadata:
        return AttentionMetadata(rows, attention.cos_sin(rows.positions, jnp.asarray(frequencies)))

    def paged_attention(
        self, heads: Heads, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, scale: float
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        shape = pool.shape
        count = len(heads)
        query_heads = heads.shape[1] // shape.size - shape.entries
        q, k, v = jnp.split(heads.reshape(count, -1, shape.size), [query_heads, query_heads + shape.heads], axis=1)
        q = attention.rotate(q, metadata.cos_sin) * scale
        k = attention.rotate(k, metadata.cos_sin)
        entries = k if shape.latent else jnp.stack([k, v], axis=2).reshape(count, -1, shape.size)

        first_page = layer * pool.pages
        pool = _store(pool, first_page, metadata.rows, entries)
        if metadata.selection is not None:
            return sparse.attend_selected(q, pool, first_page, metadata, self.einsum).reshape(count, -1), pool
        return self.attend(q, pool, first_page, metadata).reshape(count, -1), pool

    def select(
        self,
        queries: Float[Array, "rows heads*size"],
        key: Float[Array, "rows size+weights"],
        weights: IndexWeights,
        keys: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
    ) -> tuple[Selection, Pool]:
        live = metadata.rows.live
        sparsity = weights.sparsity
        key, others = jnp.split(key, [sparsity.size], axis=1)
        head_weights = others[:, : sparsity.heads]
        if weights.query_norm is not None:
            queries = self.rms_norm(queries, weights.query_norm, live)
        if weights.key_bias is None:
            key = self.rms_norm(key, weights.key_norm, live)
        else:
            key = (
                self.rms_norm(key - key.mean(axis=1, keepdims=True), weights.key_norm, live) + weights.key_bias.current
            )
        queries, key = (
            sparse.rotate_index(x.reshape(len(x), -1, sparsity.size), weights, metadata.cos_sin) for x in (queries, key)
        )
        first_page = layer * keys.pages
        if weights.pool_bias is None:
            keys = _store(keys, first_page, metadata.rows, key)
            return sparse.select(queries, head_weights, keys, first_page, metadata, sparsity, self.einsum), keys
        keys = _store(
            keys, first_page, metadata.rows, jnp.concatenate([key, others[:, None, sparsity.heads :]], axis=1)
        )
        keys = _store(keys, first_page, metadata.rows, pooled.entries(keys, first_page, metadata, weights))
        return pooled.select(queries, head_weights, keys, first_page, metadata, sparsity, self.einsum), keys

    def attend(
        self, q: Float[Array, "rows heads size"], pool: Pool, first_page: LayerIndex, metadata: AttentionMetadata
    ) -> Float[Array, "rows heads value_size"]:
        block_pages = BLOCK_PAGES[self.platform]
        return attention.attend(q, pool, first_page, metadata, einsum=self.einsum, block_pages=block_pages)

    def move_kv(self, pool: Pool, moves: Moves) -> Pool:
        return layouts.move_kv(pool, moves)

    def move_lines(self, lines: Array, moves: Moves) -> Array:
        return layouts.move_lines(lines, moves)

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pool: StatePool, layer: LayerIndex, tape: Tape
    ) -> tuple[Float[Array, "rows heads*value_size"], StatePool]:
        return delta.delta_rule(inputs, weights, pool, layer, tape)

    def read_streams(
        self, x: Streams, logits: Float[Array, "rows logits"], weights: StreamWeights, live: Live
    ) -> tuple[Hidden, Mixing]:
        return streams.read_streams(x, logits, weights)

    def write_streams(self, x: Streams, y: Hidden, mixing: Mixing, live: Live) -> Streams:
        return streams.write_streams(x, y, mixing)

    def sample(
        self,
        logits: Float[Array, "rows vocab"],
        lanes: Lanes,
        history: Int[Array, "slots"],
        rows: Rows,
        forbidden: Forbidden | None = None,
    ) -> Sampled:
        return sampling.sample(logits, lanes, history, rows, forbidden)

    def _product(self, x: Array, matrix: Matrix, member: Int[Array, ""] | int) -> Array:
        # XLA's CPU back end is ten times slower on one row of a narrow product than on two.
        padded = jnp.pad(x, ((0, 1), (0, 0))) if len(x) == 1 and self.platform == "cpu" else x
        return self.einsum("ri,io->ro", padded, layouts.member_of(matrix, member), exact=matrix.format == F32)[: len(x)]


def _store(pool: Pool, first_page: LayerIndex, rows: Rows, entries: Float[Array, "rows entries size"]) -> Pool:
    page, slot = divmod(rows.own_slots(len(pool.arrays[0]) * PAGE_SIZE), PAGE_SIZE)
    return layouts.write_kv(pool, first_page + page, slot, entries)
