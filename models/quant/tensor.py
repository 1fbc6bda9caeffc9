"""A matrix in RAM, in any format, on its way from a file to a device."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from models.quant.dequantise import dequantise
from models.quant.formats import BF16, F16, F32, NUMBERS, Format, pack_codes

REFINEMENTS = 3  # Of a four-bit block's scale and minimum.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Each plane has a line for each output. A vector is a matrix with one input."""

    format: Format
    inputs: int
    planes: Mapping[str, np.ndarray]

    @staticmethod
    def of(values: np.ndarray) -> "Tensor":
        form = float_format(values.dtype)
        lines = values.reshape(len(values), -1).astype(NUMBERS[form.kind], copy=False)
        return Tensor(form, lines.shape[1], {"codes": lines.view(form.planes()["codes"][1])})

    def values(self) -> np.ndarray:
        """[outputs, inputs], exactly: in its own type if it holds floats, and otherwise in float32."""
        if not self.format.quantised:
            return self.planes["codes"].view(NUMBERS[self.format.kind])
        values: np.ndarray = dequantise(self.format, {name: plane.T for name, plane in self.planes.items()}, np)
        return values.T

    def columns(self, span: range) -> "Tensor":
        if len(span) == self.inputs:
            return self
        form = self.format.cut(len(span))
        planes = {}
        for name, (covers, _) in form.planes().items():
            before = self.format.planes()[name][0]
            planes[name] = self.planes[name][:, np.arange(span.start, span.stop, covers) // before]
        return Tensor(form, len(span), planes)

    def convert(self, form: Format) -> "Tensor":
        if form == self.format:
            return self
        if not form.quantised:
            return Tensor.of(self.values().astype(NUMBERS[form.kind]))
        blocks = np.ascontiguousarray(self.values(), np.float32).reshape(-1, self.inputs // form.block, form.block)
        codes, factors = {"Q8_0": _eight_bits, "Q4_1": _four_bits}[form.name](blocks)
        planes = {name: factor[..., 0].astype(np.float16).view(np.uint16) for name, factor in factors.items()}
        return Tensor(
            form, self.inputs, pack_codes(codes.astype(np.uint8).reshape(len(blocks), -1), form.bits) | planes
        )


def float_format(dtype: np.dtype) -> Format:
    return next((form for form in (BF16, F16) if NUMBERS[form.kind] == dtype), F32)


def _stored(factor: np.ndarray) -> np.ndarray:
    return factor.astype(np.float16).astype(np.float32)


def _inverse(scale: np.ndarray) -> np.ndarray:
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)


def _eight_bits(blocks: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    scale = _stored(np.abs(blocks).max(axis=-1, keepdims=True) / 127)
    return np.rint(blocks * _inverse(scale)).clip(-127, 127) + 128, {"scales": scale}


def _four_bits(blocks: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Starts from each block's range, then takes turns at rounding and at fitting a line through the codes."""

    def mean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        products: np.ndarray = np.einsum("obi,obi->ob", a, b)
        return products[..., None] / a.shape[-1]

    def rounded() -> np.ndarray:
        return np.rint((blocks - low) * _inverse(scale)).clip(0, 15)

    low = blocks.min(axis=-1, keepdims=True)
    middle = blocks.mean(axis=-1, keepdims=True)
    scale = (blocks.max(axis=-1, keepdims=True) - low) / 15
    for _ in range(REFINEMENTS):
        codes = rounded()
        centre = codes.mean(axis=-1, keepdims=True)
        scale = (mean(codes, blocks) - centre * middle) * _inverse(mean(codes, codes) - centre * centre)
        low = middle - scale * centre
    scale = _stored(scale)
    low = _stored(low)
    return rounded(), {"scales": scale, "minimums": -low}
