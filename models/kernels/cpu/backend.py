"""The CPU back end. Every sum has one fixed order, so a row's result does not depend on its window."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from models.cache import KvShape
from models.kernels.cpu import layouts
from models.kernels.cpu.library import Library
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
from models.kernels.rows import AttentionMetadata, Live, Rows, Selection
from models.kernels.sampling import Forbidden, Lanes, Sampled
from models.kernels.storage import as_bits, floats, integers
from models.kernels.tape import StatePool, Tape
from models.kernels.unfused import Heads, UnfusedKernels
from models.limits import PAGE_SIZE
from models.quant.formats import Format
from models.quant.matrix import LayerIndex, Layout, Matrix


@dataclasses.dataclass(frozen=True)
class CpuKernels(UnfusedKernels):
    library: Library
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return "cpu"

    @property
    def in_host_memory(self) -> bool:
        return True

    def storage(self, dtype: str) -> np.dtype:
        return as_bits(dtype)

    def weight_layout(self, form: Format) -> Layout:
        return layouts.Panels(self.library.vector_width)

    def pool_shapes(self, shape: KvShape, dtype: str, *, layers: int, pages: int) -> Pool:
        return layouts.pool_shapes(shape, dtype, layers, pages)

    def matmul(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Live) -> Float[Array, "rows outputs"]:
        operands = live, x, jnp.int32(matrix.first), *layouts.operands(matrix)
        result = floats(len(x), matrix.outputs)
        return self._call("matmul", result, *operands, matrix=layouts.description(matrix, self.dtype))

    def grouped_matmul(
        self, x: Float[Array, "rows #top_k inputs"], matrix: Matrix, chosen: Int[Array, "rows top_k"], live: Live
    ) -> Float[Array, "rows top_k outputs"]:
        operands = live, x, jnp.int32(matrix.first), chosen, *layouts.operands(matrix)
        result = floats(*chosen.shape, matrix.outputs)
        return self._call("grouped_matmul", result, *operands, matrix=layouts.description(matrix, self.dtype))

    def multiply_in_ram(self, x: np.ndarray, matrix: Matrix, members: np.ndarray) -> np.ndarray:
        """`grouped_matmul` outside XLA, for a matrix of NumPy planes. `members` index the whole stack."""
        y = np.empty((*members.shape, matrix.outputs), np.float32)
        description = layouts.description(matrix, self.dtype)
        members = np.ascontiguousarray(members, np.int32)
        self.library.grouped_matmul(description, layouts.operands(matrix), np.ascontiguousarray(x), members, y)
        return y

    def matmul_by_head(
        self, x: Float[Array, "rows heads inputs"], matrix: Matrix, live: Live
    ) -> Float[Array, "rows heads outputs"]:
        return self.grouped_matmul(x, matrix, jnp.broadcast_to(jnp.arange(matrix.members), x.shape[:2]), live)

    def rms_norm(self, x: Float[Array, "rows features"], norm: Norm, live: Live) -> Float[Array, "rows features"]:
        runs = x.reshape(len(x), -1, norm.gain.size)
        y = self._call("rms_norm", floats(*runs.shape), live, runs, norm.gain.current, epsilon=np.float32(norm.epsilon))
        return y.reshape(x.shape)

    def swiglu(
        self, gate_up: Float[Array, "rows ... 2*size"], live: Live, gating: Gating = PLAIN_GATING
    ) -> Float[Array, "rows ... size"]:
        result = floats(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        return self._call("swiglu", result, live, gate_up, gating=np.array(gating, np.float32))

    def gate(
        self, x: Hidden, gates: Float[Array, "rows #hidden"], live: Live, residual: Hidden | None = None
    ) -> Hidden:
        return self._call("gate", floats(*x.shape), live, x, gates, *([] if residual is None else [residual]))

    def top_k_experts(self, logits: Float[Array, "rows experts"], router: RouterWeights, live: Live) -> Routing:
        results = integers(len(logits), router.top_k), floats(len(logits), router.top_k)
        operands = (live, logits) if router.bias is None else (live, logits, router.bias.current)
        return Routing(
            *self._call("route", results, *operands, normalise=router.normalise, scale=np.float32(router.scale))
        )

    def mix(self, x: Float[Array, "rows top_k hidden"], weights: Float[Array, "rows top_k"], live: Live) -> Hidden:
        return self._call("mix", floats(len(x), x.shape[2]), live, x, weights)

    def attention_metadata(self, rows: Rows, frequencies: np.ndarray, shape: KvShape, heads: int) -> AttentionMetadata:
        result = floats(len(rows.positions), 2, len(frequencies))
        return AttentionMetadata(rows, self._call("cos_sin", result, rows.live, rows.positions, frequencies))

    def paged_attention(
        self, heads: Heads, pool: Pool, layer: LayerIndex, metadata: AttentionMetadata, scale: float
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        shape = pool.shape
        query_heads = heads.shape[1] // shape.size - shape.entries
        operands = *metadata.rows, heads, metadata.cos_sin, jnp.int32(layer * pool.pages)
        selection = metadata.selection
        limits = _first_visible(metadata) if selection is None else [selection.blocks, selection.lengths]
        y, *arrays = self._call(
            "sparse_attention" if shape.access == "sparse" else "attention",
            (floats(len(heads), query_heads * shape.value_size), *pool.arrays),
            *operands,
            *pool.arrays,
            *limits,
            aliases={len(operands) + index: 1 + index for index in range(len(pool.arrays))},
            latent=np.int64(shape.latent),
            scale=np.float32(scale),
            block=np.int64(selection.block if selection else 0),
        )
        return y, pool.holding(arrays)

    def select(
        self,
        queries: Float[Array, "rows heads*size"],
        key: Float[Array, "rows size+weights"],
        weights: IndexWeights,
        keys: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
    ) -> tuple[Selection, Pool]:
        sparsity = weights.sparsity
        if weights.query_norm is not None:
            queries = self.rms_norm(queries, weights.query_norm, metadata.rows.live)
        gain = weights.key_norm.gain.current
        bias = jnp.zeros_like(gain) if weights.key_bias is None else weights.key_bias.current
        operands = *metadata.rows, queries, metadata.cos_sin, jnp.int32(layer * keys.pages)
        blocks, codes, scales, lengths = self._call(
            "select",
            (integers(len(key), sparsity.selections, sparsity.listed), *keys.arrays, integers(len(key))),
            *operands,
            *keys.arrays,
            key,
            gain,
            bias,
            bias if weights.pool_bias is None else weights.pool_bias.current,
            *_first_visible(metadata),
            aliases={len(operands): 1, len(operands) + 1: 2},
            top_k=np.int64(sparsity.top_k),
            pool=np.int64(sparsity.pool),
            block=np.int64(sparsity.block),
            local=np.int64(sparsity.local),
            by_head=sparsity.by_head,
            epsilon=np.float32(weights.key_norm.epsilon),
            centred=weights.key_bias is not None,
            interleaved=weights.interleaved,
        )
        return Selection(blocks, lengths, sparsity.block), keys.holding([codes, scales])

    def move_kv(self, pool: Pool, moves: Moves) -> Pool:
        sides = {"layers": pool.layers, "pages": pool.pages}
        before_slots = slice(1, 2 if pool.shape.access == "sparse" else -1)
        moved = [self._move(array, moves, runs=math.prod(array.shape[before_slots]), **sides) for array in pool.arrays]
        return pool.holding(moved)

    def move_lines(self, lines: Array, moves: Moves) -> Array:
        return self._move(lines, moves, layers=1, pages=len(lines) // PAGE_SIZE, runs=1)

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pool: StatePool, layer: LayerIndex, tape: Tape
    ) -> tuple[Float[Array, "rows heads*value_size"], StatePool]:
        vectors = weights.convolution, weights.log_rates, weights.decay_bias, weights.norm.gain
        operands = *tape, jnp.int32(layer), *inputs, *(vector.current for vector in vectors)
        y, *arrays = self._call(
            "delta_rule",
            (floats(*inputs.gates.shape), pool.states, pool.records),
            *operands,
            pool.states,
            pool.records,
            aliases={len(operands): 1, len(operands) + 1: 2},
            shape=np.array(weights.shape, np.int64),
            layers=np.int64(pool.layers),
            epsilon=np.float32(weights.norm.epsilon),
            lower_bound=np.float32(weights.lower_bound),
            silu_gate=weights.silu_gate,
        )
        return y, pool.holding(arrays)

    def read_streams(
        self, x: Streams, logits: Float[Array, "rows logits"], weights: StreamWeights, live: Live
    ) -> tuple[Hidden, Mixing]:
        count = weights.streams
        inputs, mixing = self._call(
            "read_streams",
            (floats(len(x), x.shape[1] // count), floats(len(x), count * (1 + count))),
            *(live, x, logits, weights.bias.current, weights.scales.current),
            iterations=np.int64(weights.iterations),
            epsilon=np.float32(weights.epsilon),
            norm_epsilon=np.float32(weights.norm_epsilon),
        )
        return inputs, mixing

    def write_streams(self, x: Streams, y: Hidden, mixing: Mixing, live: Live) -> Streams:
        return self._call("write_streams", floats(*x.shape), live, x, y, mixing)

    def sample(
        self,
        logits: Float[Array, "rows vocab"],
        lanes: Lanes,
        history: Int[Array, "slots"],
        rows: Rows,
        forbidden: Forbidden | None = None,
    ) -> Sampled:
        operands = [*rows, logits, *lanes, history]
        if forbidden is not None:
            operands.append(forbidden)
        return Sampled(*self._call("sample", list(Sampled.shapes(*logits.shape).values()), *operands))

    def _move(self, array: Array, moves: Moves, **sides: int) -> Array:
        return self._call("move", array, moves.live, moves.pairs, array, aliases={2: 0}, **sides)

    def _call(
        self, kernel: str, results: Any, *operands: Any, aliases: Mapping[int, int] | None = None, **attributes: Any
    ) -> Any:
        """`aliases` maps an operand to the result that updates it in place."""
        target = jax.ffi.ffi_call(self.library.prefix + kernel, results, input_output_aliases=dict(aliases or {}))
        return target(*operands, **attributes)


def _first_visible(metadata: AttentionMetadata) -> list[Array]:
    return [] if metadata.first_visible is None else [metadata.first_visible]
