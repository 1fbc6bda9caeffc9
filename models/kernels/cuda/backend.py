"""The CUDA back end. Each operation is a plan of a few launches, and every sum has one fixed order."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Array, Float, Int

from models.cache import KvShape
from models.kernels.cuda import attention, fusion, indexer, layouts, recurrent
from models.kernels.cuda.call import Call
from models.kernels.cuda.experts import Mixture
from models.kernels.cuda.plan import Pointer
from models.kernels.cuda.products import Lines, Products
from models.kernels.cuda.tuning import Tuning
from models.kernels.interface import Hidden, Inputs, Mixing, Offload, Outputs, State, Streams
from models.kernels.operands import (
    PLAIN_GATING,
    DeltaInputs,
    DeltaWeights,
    Gating,
    IndexWeights,
    LatentWeights,
    MlpWeights,
    Norm,
    OffloadedExperts,
    QkNorms,
    RouterWeights,
    Routing,
    StreamWeights,
)
from models.kernels.pool import Moves, Pool
from models.kernels.rows import AttentionMetadata, Live, Rows, Selection, Streamed
from models.kernels.sampling import Forbidden, Lanes, Sampled
from models.kernels.storage import as_bits
from models.kernels.swiglu import swiglu
from models.kernels.tape import StatePool, Tape
from models.limits import PAGE_SIZE
from models.quant.formats import F32, WORD, Format
from models.quant.matrix import LayerIndex, Layout, Matrix, RowMajor, Vector


@dataclasses.dataclass(frozen=True)
class CudaKernels:
    target: str = "farstage_cuda"  # A built library's name in XLA. Planning and lowering need none.
    can_overlap: bool = False  # Whether the card can begin a launch before the one before it ends.
    tuning: Tuning = dataclasses.field(default_factory=Tuning)

    @property
    def name(self) -> str:
        return "cuda"

    @property
    def dtype(self) -> str:
        return "bfloat16"

    @property
    def in_host_memory(self) -> bool:
        return False

    @property
    def unrolls_layers(self) -> bool:
        return True  # A loop in a CUDA graph costs a launch for its counter and another for its condition.

    def storage(self, dtype: str) -> np.dtype:
        return as_bits(dtype)

    def weight_layout(self, form: Format) -> Layout:
        return RowMajor() if form == F32 else layouts.Fragments()  # Only routers are float32.

    def expert_width_unit(self, form: Format, width: int) -> int:
        return math.gcd(width, max(WORD, form.unit))

    def pool_shapes(self, shape: KvShape, dtype: str, *, layers: int, pages: int) -> Pool:
        return layouts.pool_shapes(shape, dtype, layers, pages)

    def fused(self, compute: Callable[[], Outputs]) -> Outputs:
        return fusion.fused(compute)

    def captured(self, step: Callable[[Inputs], tuple[State, Outputs]], inputs: Inputs) -> tuple[State, Outputs]:
        return fusion.captured(self._call, step, inputs)

    def without_overlap(self) -> "CudaKernels":
        return dataclasses.replace(self, can_overlap=False)

    def round_residual(self, x: Hidden, dtype: str, live: Live) -> Hidden:
        call = self._call()
        y = call.new(np.float32, *x.shape)
        call.launch("round_residual", x=x, live=live, rows=len(x), hidden=x.shape[1], to_int8=dtype == "int8", y=y)
        return call.run(y)[0]

    def rms_norm(self, x: Float[Array, "rows features"], norm: Norm, live: Live) -> Float[Array, "rows features"]:
        products = self._products(len(x), live)
        size = norm.gain.size
        lines = dataclasses.replace(Lines.side_by_side(x, count=x.shape[1] // size, stride=size, size=size), norm=norm)
        y = products.call.new(np.float32, *x.shape)
        products.call.launch("prepare_lines", **products.describe(lines), live=live, rows=len(x), y=y)
        return products.call.run(y)[0]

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
        products = self._products(len(x), live)
        inputs = products.inputs(Lines(x, size=matrices[0].inputs, row_stride=x.shape[1], norm=norm))
        return products.call.run(products.linear(inputs, matrices, products.dense(), bias=bias, residual=residual))[0]

    def mlp(
        self, x: Hidden, weights: MlpWeights, live: Live, *, norm: Norm | None = None, residual: Hidden | None = None
    ) -> Hidden:
        products = self._products(len(x), live)
        inputs = products.inputs(Lines.of(x, norm))
        return products.call.run(products.mlp(inputs, weights, products.dense(), residual=residual))[0]

    def swiglu(
        self, gate_up: Float[Array, "rows ... 2*size"], live: Live, gating: Gating = PLAIN_GATING
    ) -> Float[Array, "rows ... size"]:
        """Left to XLA. The usual MLP has it inside a product."""
        return swiglu(gate_up, gating)

    def gate(
        self, x: Hidden, gates: Float[Array, "rows #hidden"], live: Live, residual: Hidden | None = None
    ) -> Hidden:
        return recurrent.gate(self._products(len(x), live), x, gates, residual)

    def route(self, x: Hidden, router: RouterWeights, live: Live) -> Routing:
        products = self._products(len(x), live)
        return Routing(*products.call.run(*Mixture(products, Lines.of(x), router).route()))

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
        products = self._products(len(x), live)
        mixture = Mixture(
            products, Lines.of(x, norm), router, shared=shared, residual=residual, first_expert=first_expert
        )
        return products.call.run(mixture.on_card(experts))[0]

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
        products = self._products(len(x), live)
        mixture = Mixture(
            products, Lines.of(x, norm), router, shared=shared, residual=residual, first_expert=first_expert
        )
        return products.call.run(mixture.in_ram(experts, streamed))[0]

    def attention_metadata(self, rows: Rows, frequencies: np.ndarray, shape: KvShape, heads: int) -> AttentionMetadata:
        return attention.plan_attention(self._call(), rows, frequencies, shape, heads)

    def grouped_attention(
        self,
        qkv: Float[Array, "rows all_heads*size"],
        norms: QkNorms | None,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        scale: float,
    ) -> tuple[Float[Array, "rows heads*size"], Pool]:
        products = self._products(len(qkv), metadata.rows.live)
        return attention.LayerAttention(products, pool, layer, metadata, scale).grouped(qkv, norms)

    def latent_attention(
        self,
        compressed: Float[Array, "rows query_rank+rank+rotated"],
        weights: LatentWeights,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        scale: float,
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        products = self._products(len(compressed), metadata.rows.live)
        return attention.LayerAttention(products, pool, layer, metadata, scale).latent(compressed, weights)

    def select(
        self,
        queries: Float[Array, "rows heads*size"],
        key: Float[Array, "rows size+weights"],
        weights: IndexWeights,
        keys: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
    ) -> tuple[Selection, Pool]:
        products = self._products(len(key), metadata.rows.live)
        return indexer.select(products, queries, key, weights, keys, layer, metadata)

    def move_kv(self, pool: Pool, moves: Moves) -> Pool:
        call = self._call()
        moved = [_move(call, array, moves, layers=pool.layers, slots=pool.pages * PAGE_SIZE) for array in pool.arrays]
        return pool.holding(call.run(*moved))

    def move_lines(self, lines: Array, moves: Moves) -> Array:
        call = self._call()
        return call.run(_move(call, lines, moves, layers=1, slots=len(lines)))[0]

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pool: StatePool, layer: LayerIndex, tape: Tape
    ) -> tuple[Float[Array, "rows heads*value_size"], StatePool]:
        return recurrent.delta_rule(self._products(len(inputs.qkv), tape.live), inputs, weights, pool, layer, tape)

    def read_streams(
        self, x: Streams, logits: Float[Array, "rows logits"], weights: StreamWeights, live: Live
    ) -> tuple[Hidden, Mixing]:
        return recurrent.read_streams(self._products(len(x), live), x, logits, weights)

    def write_streams(self, x: Streams, y: Hidden, mixing: Mixing, live: Live) -> Streams:
        return recurrent.write_streams(self._products(len(x), live), x, y, mixing)

    def sample(
        self,
        logits: Float[Array, "rows vocab"],
        lanes: Lanes,
        history: Int[Array, "slots"],
        rows: Rows,
        forbidden: Forbidden | None = None,
    ) -> Sampled:
        call = self._call()
        shapes = Sampled.shapes(*logits.shape)
        results = {name: call.new(field.dtype, *field.shape) for name, field in shapes.items()}
        call.launch(
            "sample",
            **attention.describe_rows(rows),
            **lanes._asdict(),
            logits=logits,
            vocabulary=logits.shape[1],
            most_biases=lanes.bias_tokens.shape[1],
            history=history,
            forbidden=forbidden,
            scores=call.new(np.float32, *logits.shape),
            room=call.new(np.int32, *logits.shape),
            most_top=shapes["top_tokens"].shape[1],
            **results,
        )
        return Sampled(*call.run(*results.values()))

    def _call(self) -> Call:
        return Call(self.target, overlap=self.can_overlap and self.tuning.overlap)

    def _products(self, rows: int, live: Live) -> Products:
        return Products(self._call(), self.tuning, rows, live)


def _move(call: Call, array: Array, moves: Moves, *, layers: int, slots: int) -> Pointer:
    moved = call.update(array)
    words = array.size * array.dtype.itemsize // (4 * layers * slots)
    call.launch("move_slots", live=moves.live, pairs=moves.pairs, array=moved, layers=layers, slots=slots, words=words)
    return moved
