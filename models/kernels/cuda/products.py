"""Adds products to a call: dense, by head, and by expert."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from models.kernels.cuda.call import Argument, Call, byte_offset
from models.kernels.cuda.formats import format_arguments, kernel_suffix
from models.kernels.cuda.layouts import CHUNK, PANEL, RUN, ceil_div, round_up
from models.kernels.cuda.plan import Pointer
from models.kernels.cuda.tuning import Tuning
from models.kernels.operands import PLAIN_GATING, Gating, MlpWeights, Norm
from models.kernels.rows import Live
from models.quant.matrix import Matrix, Vector

Arguments = Mapping[str, Argument]
TILE_LINES = 8, 32, 64  # The kernels for the first two stream the weights, and the last is for prompts.
BLOCK_WARPS = 8
LONGEST_LONE_LINE = 16384  # That a block has room to pack for itself.


@dataclasses.dataclass(frozen=True)
class Lines:
    """Float32 inputs, and what is done to them first. A line is a row, or a row's share for one head or one pick."""

    x: Array | Pointer
    size: int
    row_stride: int
    lines_per_row: int = 1
    line_stride: int = 0
    norm: Norm | None = None
    gating: Gating | None = None  # With one, a line has a gate's `size` values and then an up projection's.

    @staticmethod
    def of(x: Array, norm: Norm | None = None) -> "Lines":
        return Lines(x, size=x.shape[1], row_stride=x.shape[1], norm=norm)

    @staticmethod
    def side_by_side(x: Array | Pointer, *, count: int, stride: int, size: int) -> "Lines":
        return Lines(x, size=size, row_stride=count * stride, lines_per_row=count, line_stride=stride)


class Tiling(NamedTuple):
    """How a product's lines are cut into tiles. All the lines of a tile are multiplied by the same member."""

    lines_per_row: int
    tile_lines: int
    arguments: Arguments

    @property
    def is_by_expert(self) -> bool:
        return "tiles" in self.arguments


class MlpSplits(NamedTuple):
    """The parts that the sums of an MLP's two products are cut into."""

    gate_up: int
    down: int


class Products:
    """For one window."""

    def __init__(self, call: Call, tuning: Tuning, rows: int, live: Live) -> None:
        self.call = call
        self.tuning = tuning
        self.rows = rows
        self.live = live

    def vector(self, vector: Vector) -> Pointer:
        return self.call.read(vector.values).plus(byte_offset(vector.values, vector.layer))

    def plane(self, matrix: Matrix, name: str) -> Pointer:
        plane = matrix.planes[name]
        if isinstance(plane, Pointer):  # It has been fetched from RAM.
            return plane
        return self.call.read(plane).plus(byte_offset(plane, matrix.first))

    def weights(self, matrix: Matrix) -> Arguments:
        """`Weights` in the CUDA."""
        planes = {name: self.plane(matrix, name) for name in matrix.format.planes()}
        return {**planes, "inputs": matrix.inputs, "outputs": matrix.outputs, **format_arguments(matrix.format)}

    def describe(self, lines: Lines) -> Arguments:
        return {
            "x": lines.x,
            "size": lines.size,
            "row_stride": lines.row_stride,
            "lines_per_row": lines.lines_per_row,
            "line_stride": lines.line_stride,
            "gain": self.vector(lines.norm.gain) if lines.norm else None,
            "epsilon": lines.norm.epsilon if lines.norm else None,
            "gated": lines.gating is not None,
            **describe_gating(lines.gating or PLAIN_GATING, "line_gating"),
        }

    def new_packed(self, lines_per_row: int, size: int) -> Pointer:
        return self.call.new(np.uint16, self.rows * lines_per_row, round_up(size, CHUNK))

    def is_lone(self, size: int) -> bool:
        """Whether a line of this size goes to the kernels for one row."""
        return self.rows <= self.tuning.fused_rows and size <= LONGEST_LONE_LINE

    def inputs(self, lines: Lines) -> Arguments:
        """The lines as a dense product takes them."""
        return self.describe(lines) if self.is_lone(lines.size) else self._packed(lines)

    def dense(self, heads: int = 0) -> Tiling:
        """A line for each row; or for each of its heads, which each have their own member."""
        if self.rows <= TILE_LINES[0]:
            tile_lines = TILE_LINES[0]
        else:
            tile_lines = TILE_LINES[1] if self.rows <= self.tuning.streamed_rows else TILE_LINES[2]
        arguments: Arguments = {"live": self.live, "tile_count": ceil_div(self.rows, tile_lines), "heads": heads}
        return Tiling(max(heads, 1), tile_lines, arguments)

    def linear(
        self,
        inputs: Arguments,
        matrices: Sequence[Matrix],
        tiling: Tiling,
        *,
        split: int | None = None,
        sharing: int = 1,
        bias: Vector | None = None,
        residual: Array | None = None,
    ) -> Pointer:
        """Each line's products side by side, in float32. `sharing` lines in a row have the same input."""
        outputs = sum(matrix.outputs for matrix in matrices)
        y = self.call.new(np.float32, self.rows, tiling.lines_per_row * outputs)
        column = 0
        for matrix in matrices:
            self._launch(
                inputs,
                matrix,
                tiling,
                split=split or self.split(matrix, tiling.lines_per_row),
                sharing=sharing,
                y=y,
                y_stride=outputs,
                y_column=column,
                bias=self.vector(bias) if bias else None,
                residual=residual,
            )
            column += matrix.outputs
        return y

    def mlp(
        self,
        inputs: Arguments,
        weights: MlpWeights,
        tiling: Tiling,
        splits: MlpSplits | None = None,
        residual: Array | None = None,
    ) -> Pointer:
        """All the lines of a row have the same input."""
        count = tiling.lines_per_row
        width = weights.down.inputs
        splits = splits or self.mlp_splits(weights, count)
        if fuses_swiglu(weights):
            packed = self.new_packed(count, width)
            gating = describe_gating(weights.gating)
            self._launch(inputs, weights.gate_up[0], tiling, splits.gate_up, sharing=count, activated=packed, **gating)
            activated: Arguments = {"packed": packed}
        else:
            gate_up = self.linear(inputs, weights.gate_up, tiling, split=splits.gate_up, sharing=count)
            lines = Lines.side_by_side(gate_up, count=count, stride=2 * width, size=width)
            lines = dataclasses.replace(lines, gating=weights.gating)
            activated = self._packed(lines) if tiling.is_by_expert else self.inputs(lines)
        if tiling.is_by_expert and tiling.tile_lines < TILE_LINES[2]:
            tiling = tiling._replace(arguments={**tiling.arguments, "early_tiles": True})
        return self.linear(activated, [weights.down], tiling, split=splits.down, residual=residual)

    def mlp_splits(self, weights: MlpWeights, lines_per_row: int, most_down_parts: int = BLOCK_WARPS) -> MlpSplits:
        # A block needs a gate's panel and an up panel for SwiGLU, and so has half its warps for each.
        gate_up = self.split(weights.gate_up[0], lines_per_row, BLOCK_WARPS // 2)
        return MlpSplits(gate_up, self.split(weights.down, lines_per_row, most_down_parts))

    def split(self, matrix: Matrix, lines_per_row: int, most_parts: int = BLOCK_WARPS) -> int:
        """The parts that a sum over the inputs is cut into. It must not depend on the window."""
        warps = ceil_div(matrix.outputs, PANEL) * lines_per_row
        most_parts = min(most_parts, BLOCK_WARPS, ceil_div(matrix.inputs, CHUNK))
        split = 1
        while warps * split < self.tuning.warps and 2 * split <= most_parts:
            split *= 2
        return split

    def prefetched_chunks(self, matrix: Matrix, members: int, split: int) -> int:
        """That each warp asks L2 for while the launch before it runs."""
        size = members * split * matrix.format.bytes_of((matrix.outputs, matrix.inputs))
        return (self.tuning.prefetched_mib << 20) * ceil_div(matrix.inputs, CHUNK) // size if self.call.overlap else 0

    def _packed(self, lines: Lines) -> Arguments:
        packed = self.new_packed(lines.lines_per_row, lines.size)
        self.call.launch("prepare_lines", **self.describe(lines), live=self.live, rows=self.rows, packed=packed)
        return {"packed": packed}

    def _launch(self, inputs: Arguments, matrix: Matrix, tiling: Tiling, split: int, **more: Argument) -> None:
        tile_lines = 1 if self.is_lone(matrix.inputs) and not tiling.is_by_expert else tiling.tile_lines
        if tile_lines < TILE_LINES[2] and not tiling.is_by_expert:
            more["prefetched_chunks"] = self.prefetched_chunks(matrix, tiling.lines_per_row, split)
        kernel = f"product_{tile_lines}{kernel_suffix(matrix.format)}"
        self.call.launch(kernel, **self.weights(matrix), split=split, **inputs, **tiling.arguments, **more)


def fuses_swiglu(weights: MlpWeights) -> bool:
    return len(weights.gate_up) == 1 and weights.down.inputs % RUN == 0


def describe_gating(gating: Gating, field: str = "gating") -> Arguments:
    if gating == PLAIN_GATING:
        return {}
    finite = gating._replace(limit=min(gating.limit, float(np.finfo(np.float32).max)))  # A plan has no infinity.
    return {f"{field}.{name}": value for name, value in finite._asdict().items()}
