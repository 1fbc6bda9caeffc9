"""Adds products to a call: dense, by head, and by expert."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from models.kernels.cuda.call import Argument, Call, Pointer, byte_offset
from models.kernels.cuda.layouts import CHUNK, PANEL, RUN, ceil_div, round_up
from models.kernels.cuda.tuning import Tuning
from models.kernels.operands import MlpWeights, Norm
from models.kernels.rows import Live
from models.quant.formats import Format
from models.quant.grids import codebook
from models.quant.matrix import Matrix, Vector

Arguments = Mapping[str, Argument]
TILE_LINES = 8, 32, 64  # The kernels for the first two stream the weights, and the last is for prompts.
BLOCK_WARPS = 8
LONGEST_FUSED_LINE = 16384  # That a block has room to pack for itself.


@dataclasses.dataclass(frozen=True)
class Lines:
    """Float32 inputs, and what is done to them first. A line is a row, or a row's share for one head or one pick."""

    x: Array | Pointer
    size: int
    row_stride: int
    lines_per_row: int = 1
    line_stride: int = 0
    norm: Norm | None = None
    gated: bool = False  # A line has a gate's `size` values and then an up projection's, for SwiGLU.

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
        return self.call.read(plane).plus(byte_offset(plane, matrix.first))

    def describe(self, lines: Lines) -> Arguments:
        return {
            "x": lines.x,
            "size": lines.size,
            "row_stride": lines.row_stride,
            "lines_per_row": lines.lines_per_row,
            "line_stride": lines.line_stride,
            "gain": self.vector(lines.norm.gain) if lines.norm else None,
            "epsilon": lines.norm.epsilon if lines.norm else None,
            "gated": lines.gated,
        }

    def new_packed(self, lines_per_row: int, size: int) -> Pointer:
        return self.call.new(np.uint16, self.rows * lines_per_row, round_up(size, CHUNK))

    def inputs(self, lines: Lines) -> Arguments:
        """The lines as a product takes them."""
        if self.rows <= self.tuning.fused_rows and lines.size <= LONGEST_FUSED_LINE:
            return self.describe(lines)
        packed = self.new_packed(lines.lines_per_row, lines.size)
        self.call.launch("prepare_lines", **self.describe(lines), live=self.live, rows=self.rows, packed=packed)
        return {"packed": packed}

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
                most_parts=BLOCK_WARPS,
                sharing=sharing,
                y=y,
                y_stride=outputs,
                y_column=column,
                bias=self.vector(bias) if bias else None,
                residual=residual,
            )
            column += matrix.outputs
        return y

    def mlp(self, inputs: Arguments, weights: MlpWeights, tiling: Tiling, residual: Array | None = None) -> Pointer:
        """All the lines of a row have the same input."""
        count = tiling.lines_per_row
        width = weights.down.inputs
        if len(weights.gate_up) == 1 and width % RUN == 0:
            packed = self.new_packed(count, width)
            # A block needs a gate's panel and an up panel for SwiGLU, and so has half its warps for each.
            self._launch(inputs, weights.gate_up[0], tiling, BLOCK_WARPS // 2, sharing=count, activated=packed)
            activated: Arguments = {"packed": packed}
        else:
            gate_up = self.linear(inputs, weights.gate_up, tiling, sharing=count)
            lines = Lines.side_by_side(gate_up, count=count, stride=2 * width, size=width)
            activated = self.inputs(dataclasses.replace(lines, gated=True))
        return self.linear(activated, [weights.down], tiling, residual=residual)

    def _launch(self, inputs: Arguments, matrix: Matrix, tiling: Tiling, most_parts: int, **more: Argument) -> None:
        self.call.launch(
            f"product_{decoder_name(matrix.format)}_{tiling.tile_lines}",
            **{name: self.plane(matrix, name) for name in matrix.format.planes()},
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            **format_arguments(matrix.format),
            split=self._split(matrix, tiling.lines_per_row, most_parts),
            **inputs,
            **tiling.arguments,
            **more,
        )

    def _split(self, matrix: Matrix, lines_per_row: int, most_parts: int) -> int:
        """The parts that a sum over the inputs is cut into. It must not depend on the window."""
        warps = ceil_div(matrix.outputs, PANEL) * lines_per_row
        most_parts = min(most_parts, ceil_div(matrix.inputs, CHUNK))
        split = 1
        while warps * split < self.tuning.warps and 2 * split <= most_parts:
            split *= 2
        return split


def decoder_name(form: Format) -> str:
    """As `csrc/bindings.cu` lists it."""
    if form.grid:
        return f"grid{form.grid.width}"
    return f"integer{form.bits}" if form.kind == "integer" else form.kind


def format_arguments(form: Format) -> Arguments:
    """The fields of `Weights` in the CUDA that a format decides."""
    arguments: dict[str, Argument] = {
        "zero": form.zero,
        "block": form.block,
        "group": form.group,
        "bfloat16_scales": form.scale_type == "bfloat16",
    }
    if form.table:
        words = (np.array(form.table) + 128).astype(np.uint8).view("<u4")
        arguments |= {f"table{index}": int(word) for index, word in enumerate(words)}
    if grid := form.grid:
        arguments |= {"codebook": codebook(grid), "top_bits": grid.top_bits, "subscale_unit": 1 / grid.divisor}
    return arguments
