"""What a model asks of a back end: its operations, and the layouts of the weights and KV that they read.

A stage chooses its back end once, before it loads anything. The operations are coarse, and take the small steps around
them as options, so that a back end can fuse those. Activations between operations are always float32.

`live` is the number of real rows. A back end may skip the padding after them, whose results are then arbitrary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt32

from models.cache import KvShape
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
from models.kernels.tape import StatePool, Tape
from models.limits import PAGE_SIZE
from models.quant.formats import Format
from models.quant.matrix import LayerIndex, Layout, Matrix, Vector

Hidden = Float[Array, "rows hidden"]
Streams = Float[Array, "rows streams*hidden"]
Mixing = Float[Array, "rows streams*(1+streams)"]  # The output's weights, and then the matrix as [from, to].
Inputs = TypeVar("Inputs")
State = TypeVar("State")
Outputs = TypeVar("Outputs")


class Kernels(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> str:
        """`--dtype`: "float32", or "bfloat16" where a product's inputs and the KV may be rounded."""

    @property
    def in_host_memory(self) -> bool:
        """Whether the device computes from RAM, so that weights need no copy."""

    @property
    def unrolls_layers(self) -> bool:
        """Whether layers are traced one by one, with Python integers as indices, rather than as a loop."""

    # Layouts.

    def weight_layout(self, form: Format) -> Layout: ...

    def expert_width_unit(self, form: Format, width: int) -> int:
        """Tensor parallelism may cut an expert's width at multiples of this."""

    def pool_shapes(self, shape: KvShape, dtype: str, *, layers: int, pages: int) -> Pool:
        """A KV pool, with shapes in place of its arrays."""

    def storage(self, dtype: str) -> np.dtype:
        """The type of an array that JAX code indexes, and that holds values of this dtype."""

    # Whole steps.

    def fused(self, compute: Callable[[], Outputs]) -> Outputs:
        """`compute()`, in which the back end may join neighbouring operations."""

    def captured(self, step: Callable[[Inputs], tuple[State, Outputs]], inputs: Inputs) -> tuple[State, Outputs]:
        """`step(inputs)`, fused, for a program in which only those inputs and the outputs move from run to run."""

    def without_overlap(self) -> "Kernels":
        """The same back end, in which no kernel begins before the one before it has ended."""

    # Products.

    def round_residual(self, x: Hidden, dtype: str, live: Live) -> Hidden:
        """To bfloat16 or int8, as `residual.py` defines."""

    def rms_norm(self, x: Float[Array, "rows features"], norm: Norm, live: Live) -> Float[Array, "rows features"]: ...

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
        """residual + (norm(x) times each matrix, side by side, + bias). Columns of x past the inputs are ignored."""

    def mlp(
        self, x: Hidden, weights: MlpWeights, live: Live, *, norm: Norm | None = None, residual: Hidden | None = None
    ) -> Hidden: ...

    def swiglu(
        self, gate_up: Float[Array, "rows ... 2*size"], live: Live, gating: Gating = PLAIN_GATING
    ) -> Float[Array, "rows ... size"]:
        """The middle of an MLP whose products are apart."""

    def gate(
        self, x: Hidden, gates: Float[Array, "rows #hidden"], live: Live, residual: Hidden | None = None
    ) -> Hidden:
        """residual + x * sigmoid(gates)."""

    def route(self, x: Hidden, router: RouterWeights, live: Live) -> Routing: ...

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
        """residual + (the routed experts' weighted outputs + the shared expert's). Only chosen experts are read.

        With `first_expert`, this device holds only the experts from that one on, and the others add nothing.
        """

    def offloaded_moe(
        self,
        x: Hidden,
        router: RouterWeights,
        experts: OffloadedExperts,
        offload: "Offload",
        live: Live,
        *,
        norm: Norm,
        shared: MlpWeights | None = None,
        residual: Hidden | None = None,
        first_expert: Int[Array, ""] | None = None,
        streamed: Streamed | None = None,
    ) -> Hidden:
        """`moe` with the routed experts in RAM. The CPU multiplies by them, except for rows that are `streamed`."""

    # Attention.

    def attention_metadata(self, rows: Rows, frequencies: np.ndarray, shape: KvShape, heads: int) -> AttentionMetadata:
        """What all layers' attention shares, for this many query heads."""

    def grouped_attention(
        self,
        qkv: Float[Array, "rows all_heads*size"],
        norms: QkNorms | None,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        scale: float,
    ) -> tuple[Float[Array, "rows heads*size"], Pool]:
        """Normalises and rotates queries and keys, stores each row's key and value in its slot, and attends."""

    def latent_attention(
        self,
        compressed: Float[Array, "rows query_rank+rank+rotated"],
        weights: LatentWeights,
        pool: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
        scale: float,
    ) -> tuple[Float[Array, "rows heads*value_size"], Pool]:
        """The same, where a slot holds one latent and one rotated key for all heads."""

    def select(
        self,
        queries: Float[Array, "rows heads*size"],
        key: Float[Array, "rows size+weights"],
        weights: IndexWeights,
        keys: Pool,
        layer: LayerIndex,
        metadata: AttentionMetadata,
    ) -> tuple[Selection, Pool]:
        """Stores each row's index key in its slot, and selects the row's best blocks. Of equal ones, the earlier wins.

        Unless the selection is by head, each head's weight follows the key. With pooling, a gate follows those.
        """

    def move_kv(self, pool: Pool, moves: Moves) -> Pool:
        """Copies slots in every layer, one pair after another."""

    def move_lines(self, lines: Shaped[Array, "slots ..."], moves: Moves) -> Shaped[Array, "slots ..."]:
        """The same, for an array with a line for each slot."""

    # Recurrent layers, and a residual of several streams.

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pool: StatePool, layer: LayerIndex, tape: Tape
    ) -> tuple[Float[Array, "rows heads*value_size"], StatePool]:
        """Runs the tape. A row's inputs, all but its gates, are first rounded as its record would round them."""

    def read_streams(
        self, x: Streams, logits: Float[Array, "rows logits"], weights: StreamWeights, live: Live
    ) -> tuple[Hidden, Mixing]:
        """The input of half a layer, and how its output is to be written."""

    def write_streams(self, x: Streams, y: Hidden, mixing: Mixing, live: Live) -> Streams: ...

    # Sampling.

    def sample(
        self,
        logits: Float[Array, "rows vocab"],
        lanes: Lanes,
        history: Int[Array, "slots"],
        rows: Rows,
        forbidden: Forbidden | None = None,
    ) -> Sampled:
        """Chooses the token after each row. `history` holds each slot's token, for the penalties."""


class KernelContext(NamedTuple):
    """What every module needs in order to run on a window."""

    kernels: Kernels
    live: Live
    streamed: Streamed | None = None


class Offload(Protocol):
    """Experts that are kept and run away from the rest of their layer. A layer refers to them by a ticket."""

    @property
    def kernels(self) -> Kernels:
        """The back end whose layouts the experts must have."""

    def keep(self, experts: MlpWeights, layers: int, device: Any) -> UInt32[np.ndarray, "layers words"]:
        """Takes stacks of NumPy planes, and returns each layer's ticket."""

    def __call__(self, ticket: UInt32[Array, "words"], x: Hidden, routing: Routing, live: Live) -> Hidden:
        """The weighted sum of the experts' outputs. A negative expert adds nothing."""


def slot_bytes(kernels: Kernels, shape: KvShape, dtype: str) -> int:
    """What one token takes in one layer of this back end's pool."""
    page = kernels.pool_shapes(shape, dtype, layers=1, pages=1)
    return sum(array.size * array.dtype.itemsize for array in page.arrays) // PAGE_SIZE
