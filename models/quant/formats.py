"""How weights are held in memory: floats, or small codes with shared scales. Every device reads these same forms.

A matrix is a few *planes*, each with one line for each output. A weight is

    (code - zero) * scale * subscale - minimum * subminimum

with the terms that its format has. Codes are packed in 32-bit words, so that one vector of words
holds the same inputs of many outputs. Three-, five- and six-bit codes keep their top bits in a second plane.
In a "table" format, a code stands for an entry of a table of sixteen. A "grid" format stores indexes into a codebook
of such codes, as `grids.py` explains.
"""

import dataclasses
import math
from typing import Any, Literal

import ml_dtypes
import numpy as np

from models.quant.grids import Grid

# `Kind` in the C++, in this order. Only scales are "e8m0": a byte e for 2^(e - 127), and we take an e of 0 for zero.
Kind = Literal["float32", "bfloat16", "float16", "fp8", "integer", "table", "grid", "e8m0"]
WORD = 32  # Quantised matrices have a multiple of this many inputs.
NUMBERS: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    kind: Kind
    bits: int
    zero: int = 0
    block: int = 0  # The inputs that share a scale.
    by_row: bool = False  # Whether a matrix's block is its whole row, however long. `cut` gives it that block.
    group: int = 0  # The inputs that share a subscale.
    minimums: bool = False
    zeros: bool = False  # Whether each block has a zero point of its own.
    scale_type: Kind = "float16"
    subscale_type: Kind = "integer"  # Or "fp8".
    subscale_bits: int = 8  # With four, a byte holds two groups' subscales, the first in its low half.
    table: tuple[int, ...] = ()
    grid: Grid | None = None

    @property
    def quantised(self) -> bool:
        return self.kind not in NUMBERS

    @property
    def low_bits(self) -> int:
        """How many of a code's bits are in the first plane."""
        return 1 << (self.bits.bit_length() - 1)

    @property
    def unit(self) -> int:
        """A matrix can be cut at any multiple of so many inputs."""
        return max(WORD, self.group * 8 // self.subscale_bits) if self.quantised else 1

    def cut(self, inputs: int) -> "Format":
        """The format of a slice of so many inputs. A block that the slice divides has its scale repeated."""
        block = inputs if self.by_row else math.gcd(self.block, inputs)
        return dataclasses.replace(self, block=block) if self.quantised else self

    def planes(self) -> dict[str, tuple[int, np.dtype]]:
        """For each plane, the inputs that one entry covers, and its type. 16-bit floats are held as their bits."""
        if not self.quantised:
            return {"codes": (1, np.dtype(np.float32 if self.bits == 32 else np.uint16))}
        planes = self._code_planes() | self._factor_planes()
        return {name: (covers, np.dtype(dtype)) for name, (covers, dtype) in planes.items()}

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        outputs = shape[0]
        inputs = math.prod(shape[1:])
        return outputs * sum(inputs // covers * dtype.itemsize for covers, dtype in self.planes().values())

    def _code_planes(self) -> dict[str, tuple[int, Any]]:
        if self.grid:
            return self.grid.planes()
        planes = {"codes": (WORD // self.low_bits, np.uint32)}
        if self.bits > self.low_bits:
            planes["high"] = WORD // (self.bits - self.low_bits), np.uint32
        return planes

    def _factor_planes(self) -> dict[str, tuple[int, Any]]:
        planes: dict[str, tuple[int, Any]] = {}
        planes["scales"] = self.block, {"float32": np.float32, "e8m0": np.uint8}.get(self.scale_type, np.uint16)
        if self.minimums:
            planes["minimums"] = self.block, np.uint16
        if self.zeros:
            planes["zeros"] = self.block, np.int8
        if self.group:
            is_signed = self.subscale_bits == 8 and self.subscale_type == "integer"
            planes["subscales"] = self.group * 8 // self.subscale_bits, np.int8 if is_signed else np.uint8
            if self.minimums:
                planes["subminimums"] = planes["subscales"]
        return planes


def _grid_format(name: str, grid: Grid, *, bits: int, group: int) -> Format:
    return Format(name, "grid", bits, block=256, group=group, subscale_bits=4, table=grid.table, grid=grid)


_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Twice the values of E2M1.
_IQ1_GRID = Grid("IQ1_S", levels=(-9, -7, -1, 1, 7, 9), width=8, top_bits=4, signed=False, divisor=8)
_IQ2_LEVELS = 8, 25, 43

F32 = Format("F32", "float32", 32)
BF16 = Format("BF16", "bfloat16", 16)
F16 = Format("F16", "float16", 16)
FP8 = Format("FP8", "fp8", 8, block=128, scale_type="float32")
MXFP8 = Format("MXFP8", "fp8", 8, block=32, scale_type="e8m0")
# A checkpoint has one scale for a whole tensor. Each row has a copy, so that tensors can be joined and stacked.
NVFP4 = Format(
    "NVFP4", "table", 4, block=256, by_row=True, group=16, scale_type="float32", subscale_type="fp8", table=_FP4_TABLE
)
# AWQ, GPTQ and compressed-tensors. The checkpoint gives the block.
INT4 = Format("INT4", "integer", 4, block=128, zeros=True)
INT4_BF16 = Format("INT4_BF16", "integer", 4, block=128, zeros=True, scale_type="bfloat16")
FORMATS = {
    form.name: form
    for form in (
        F32,
        F16,
        BF16,
        FP8,
        MXFP8,
        NVFP4,
        INT4,
        INT4_BF16,
        Format("Q8_0", "integer", 8, zero=128, block=32),
        Format("Q4_0", "integer", 4, zero=8, block=32),
        Format("Q4_1", "integer", 4, block=32, minimums=True),
        Format("Q5_0", "integer", 5, zero=16, block=32),
        Format("Q5_1", "integer", 5, block=32, minimums=True),
        Format("Q2_K", "integer", 2, block=256, group=16, minimums=True, subscale_bits=4),
        Format("Q3_K", "integer", 3, zero=4, block=256, group=16),
        Format("Q4_K", "integer", 4, block=256, group=32, minimums=True),
        Format("Q5_K", "integer", 5, block=256, group=32, minimums=True),
        Format("Q6_K", "integer", 6, zero=32, block=256, group=16),
        Format("IQ4_NL", "table", 4, block=32, table=_IQ4_TABLE),
        Format("IQ4_XS", "table", 4, block=256, group=32, table=_IQ4_TABLE),
        Format("MXFP4", "table", 4, block=32, table=_FP4_TABLE, scale_type="bfloat16"),
        _grid_format("IQ1_S", _IQ1_GRID, bits=1, group=32),
        _grid_format("IQ1_M", _IQ1_GRID, bits=1, group=16),
        _grid_format("IQ2_XXS", Grid("IQ2_XXS", _IQ2_LEVELS, width=8, top_bits=0, divisor=8), bits=2, group=32),
        _grid_format("IQ2_XS", Grid("IQ2_XS", _IQ2_LEVELS, width=8, top_bits=2, divisor=8), bits=2, group=16),
        _grid_format("IQ2_S", Grid("IQ2_S", _IQ2_LEVELS, width=8, top_bits=2, divisor=8), bits=2, group=16),
        _grid_format(
            "IQ3_XXS",
            Grid("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), width=4, top_bits=0, divisor=4),
            bits=3,
            group=32,
        ),
        _grid_format(
            "IQ3_S", Grid("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), width=4, top_bits=1, divisor=1), bits=3, group=32
        ),
    )
}


def pack_codes(codes: np.ndarray, bits: int) -> dict[str, np.ndarray]:
    """The planes of uint8 [outputs, inputs] codes. Code j of a word is in byte j % 4, as dot-product units read it."""

    def words(part: np.ndarray, width: int) -> np.ndarray:
        quads = np.ascontiguousarray(part).view(np.uint32).reshape(len(part), -1, 8 // width)
        packed = quads[..., 0].copy()
        for place in range(1, 8 // width):
            packed |= quads[..., place] << np.uint32(place * width)
        return packed

    low_bits = 1 << (bits.bit_length() - 1)
    if bits == low_bits:
        return {"codes": words(codes, bits)}
    return {"codes": words(codes & (2**low_bits - 1), low_bits), "high": words(codes >> low_bits, bits - low_bits)}
