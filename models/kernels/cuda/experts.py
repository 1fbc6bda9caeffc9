"""Adds a mixture of experts to a call."""

import numpy as np
from jaxtyping import Array, Int

from models.kernels.cuda import streaming
from models.kernels.cuda.call import Argument
from models.kernels.cuda.formats import kernel_suffix
from models.kernels.cuda.layouts import CHUNK, round_up
from models.kernels.cuda.plan import Pointer
from models.kernels.cuda.products import (
    TILE_LINES,
    Arguments,
    Lines,
    MlpSplits,
    Products,
    Tiling,
    describe_gating,
    fuses_swiglu,
)
from models.kernels.mailbox import letter_bytes
from models.kernels.operands import MlpWeights, OffloadedExperts, RouterWeights
from models.kernels.rows import Streamed

TILE_WORDS = 4  # `Tile` in the CUDA.
GROUPING_WARPS = 32
FEW_SCORED_ROWS = 8
# What a block of `ExpertsDown` has room for: its warps, each with a ring of stages, and every pick's inputs.
DOWN_WARPS = 12
DOWN_INPUTS = 14336


class Mixture:
    """One layer's, for one window."""

    def __init__(
        self,
        products: Products,
        lines: Lines,
        router: RouterWeights,
        *,
        shared: MlpWeights | None = None,
        residual: Array | None = None,
        first_expert: Int[Array, ""] | None = None,
    ) -> None:
        self._products = products
        self._call = products.call
        self._rows = products.rows
        self._lines = lines
        self._router = router
        self._shared = shared
        self._residual = residual
        self._first_expert = first_expert

    def route(self) -> tuple[Pointer, Pointer]:
        """Each row's experts, and their weights."""
        chosen, weights = self._new_picks()
        picker = self._score(self._router.matrix.outputs)
        self._call.launch(
            "pick_experts", **picker, live=self._products.live, rows=self._rows, chosen=chosen, weights=weights
        )
        return chosen, weights

    def on_card(self, experts: MlpWeights) -> Pointer:
        y = self._call.new(np.float32, self._rows, self._lines.size)
        if self._fits_one_row(experts):
            self._one_row(experts, y)
            return y
        packed = self._products.new_packed(1, self._lines.size)
        picker = self._score(experts.down.members, packed)
        picks = self._multiply_picks(experts, picker, packed)
        self._mix(picks, self._shared_outputs(experts, {"packed": packed}), y)
        return y

    def in_ram(self, experts: OffloadedExperts, streamed: Streamed | None) -> Pointer:
        """The card runs the shared expert, and any streamed rows, while the CPU has the other rows."""
        products = self._products
        hidden = self._lines.size
        y = self._call.new(np.float32, self._rows, hidden)
        packed = products.new_packed(1, hidden) if self._shared or streamed is not None else None
        picker = self._score(experts.shapes.down.members, packed)
        ticket = products.vector(experts.ticket)
        mailbox: Arguments = {
            "ticket": ticket,
            "live": products.live,
            "streamed": streamed,
            "rows": self._rows,
            "letter_bytes": letter_bytes(hidden),
        }
        self._call.launch("post_rows", **mailbox, **picker, **products.describe(self._lines))
        shared = self._shared_outputs(experts.shapes, {"packed": packed})
        if packed and streamed is not None:
            fetched = streaming.fetch(products, experts.shapes, ticket, streamed)
            self._mix(self._multiply_picks(fetched, picker, packed, streamed), shared, y, streamed)
        self._call.launch("collect_rows", **mailbox, hidden=hidden, shared=shared, residual=self._residual, y=y)
        return y

    def _score(self, held_experts: int, packed: Pointer | None = None) -> Arguments:
        """Returns the arguments of a `Picker`."""
        products = self._products
        router = self._router
        experts = router.matrix.outputs
        scored: Arguments = {
            "experts": experts,
            "scores": self._call.new(np.float32, self._rows, experts),
            "keys": self._call.new(np.uint32, self._rows, experts, 2),
        }
        block = "1x2" if self._rows == 1 else "8x2" if self._rows <= FEW_SCORED_ROWS else "8x8"
        self._call.launch(
            f"score_experts_{block}",
            **products.describe(self._lines),
            **scored,
            live=products.live,
            rows=self._rows,
            matrix=products.plane(router.matrix, "codes"),
            bias=None if router.bias is None else products.vector(router.bias),
            packed=packed,
        )
        return {
            **scored,
            "top_k": router.top_k,
            "softmax": router.bias is None,
            "normalise": router.normalise,
            "scale": router.scale,
            "first_expert": self._first_expert,
            "held_experts": held_experts,
        }

    def _new_picks(self) -> tuple[Pointer, Pointer]:
        shape = self._rows, self._router.top_k
        return self._call.new(np.int32, *shape), self._call.new(np.float32, *shape)

    def _shared_is_like(self, experts: MlpWeights) -> bool:
        """Then one row's kernels take it as one more pick."""

        def kinds(weights: MlpWeights) -> list[object]:
            matrices = *weights.gate_up, weights.down
            return [weights.gating, *((matrix.format, matrix.inputs, matrix.outputs) for matrix in matrices)]

        return self._shared is not None and kinds(self._shared) == kinds(experts)

    def _lone_picks(self, experts: MlpWeights) -> int:
        return self._router.top_k + self._shared_is_like(experts)

    def _splits(self, experts: MlpWeights) -> MlpSplits:
        return self._products.mlp_splits(experts, self._router.top_k, DOWN_WARPS // self._lone_picks(experts))

    def _shared_outputs(self, experts: MlpWeights, inputs: Arguments) -> Pointer | None:
        if self._shared is None:
            return None
        splits = self._splits(experts) if self._shared_is_like(experts) else None
        return self._products.mlp(inputs, self._shared, self._products.dense(), splits)

    def _fits_one_row(self, experts: MlpWeights) -> bool:
        picks = self._lone_picks(experts)
        has_room = picks <= DOWN_WARPS and picks * round_up(experts.down.inputs, CHUNK) <= DOWN_INPUTS
        return self._products.is_lone(self._lines.size) and fuses_swiglu(experts) and has_room

    def _one_row(self, experts: MlpWeights, y: Pointer) -> None:
        products = self._products
        like = self._shared if self._shared_is_like(experts) else None
        row = products.describe(self._lines)
        shared_outputs = None if like else self._shared_outputs(experts, row)
        picker = self._score(experts.down.members)
        picks = self._lone_picks(experts)
        activated = products.new_packed(picks, experts.down.inputs)
        splits = self._splits(experts)

        def launch(kernel: str, which: int, split: int, **more: Argument) -> None:
            matrix = (*experts.gate_up, experts.down)[which]
            shared = products.weights((*like.gate_up, like.down)[which]) if like else {}
            more |= {f"shared.{name}": value for name, value in shared.items()}
            self._call.launch(
                kernel + kernel_suffix(matrix.format),
                **{f"routed.{name}": value for name, value in products.weights(matrix).items()},
                **picker,
                split=split,
                live=products.live,
                activated=activated,
                **more,
            )

        launch("experts_up", 0, splits.gate_up, **row, **describe_gating(experts.gating))
        launch(
            "experts_down",
            1,
            splits.down,
            prefetched_chunks=products.prefetched_chunks(experts.down, picks, splits.down),
            shared_outputs=shared_outputs,
            residual=self._residual,
            y=y,
        )

    def _multiply_picks(
        self, experts: MlpWeights, picker: Arguments, packed: Pointer, streamed: Streamed | None = None
    ) -> Arguments:
        """Returns the picks and their outputs, as `MixExperts` takes them."""
        products = self._products
        top_k = self._router.top_k
        chosen, weights = self._new_picks()
        picks: Arguments = {**picker, "live": products.live, "streamed": streamed, "chosen": chosen, "weights": weights}
        if self._rows > GROUPING_WARPS:
            self._call.launch("pick_experts", **picks, rows=self._rows)

        count = self._rows * top_k
        tile_lines = self._tile_lines(count / self._router.matrix.outputs)
        # An expert has at most one tile that is not full.
        tile_count = min(count, experts.down.members + count // tile_lines)
        tiles: Arguments = {
            "tile_count": tile_count,
            "tiles": self._call.new(np.int32, tile_count, TILE_WORDS),
            "order": self._call.new(np.int32, count),
        }
        picking_warps = self._rows if self._rows <= GROUPING_WARPS else 0
        self._call.launch("group_picks", **picks, **tiles, picking_warps=picking_warps, tile_lines=tile_lines)
        outputs = products.mlp({"packed": packed}, experts, Tiling(top_k, tile_lines, tiles), self._splits(experts))
        return {"top_k": top_k, "chosen": chosen, "weights": weights, "outputs": outputs}

    def _tile_lines(self, picks_of_each_expert: float) -> int:
        tuning = self._products.tuning
        if picks_of_each_expert <= tuning.few_picks or self._rows <= TILE_LINES[0]:
            return TILE_LINES[0]
        return TILE_LINES[1] if picks_of_each_expert <= tuning.streamed_picks else TILE_LINES[2]

    def _mix(self, picks: Arguments, shared: Pointer | None, y: Pointer, streamed: Streamed | None = None) -> None:
        self._call.launch(
            "mix_experts",
            **picks,
            live=self._products.live,
            streamed=streamed,
            rows=self._rows,
            hidden=self._lines.size,
            shared=shared,
            residual=self._residual,
            y=y,
        )
