"""Random weights in any format, for the start-up checks and the benchmarks."""

import math

import numpy as np

from models.quant.formats import E8M0, NUMBERS, Format
from models.quant.tensor import Tensor

SUBSCALE_LIMIT = 64
ZERO_LIMIT = 16


def holds_floats(form: Format, plane: str) -> bool:
    return plane in ("scales", "minimums") or not form.quantised


def float_type(form: Format) -> np.dtype:
    """The type of a float format's values, or of a quantised format's scales."""
    if form.scale_type == "e8m0":
        return E8M0
    return NUMBERS[form.scale_type if form.quantised else form.kind]


def integer_limit(plane: str, dtype: np.dtype) -> int:
    """What a plane of integers stays below. Packed ones may have any bits."""
    if plane == "zeros":
        return ZERO_LIMIT
    return SUBSCALE_LIMIT if dtype == np.int8 else 256**dtype.itemsize


def random_tensor(form: Format, outputs: int, inputs: int, generator: np.random.Generator, gain: float = 1.0) -> Tensor:
    """Any bits for the codes. Inputs of unit spread give outputs with a spread of about `gain`."""
    planes: dict[str, np.ndarray] = {}
    floats: dict[str, np.ndarray] = {}
    for name, (covers, dtype) in form.planes().items():
        shape = outputs, inputs // covers
        if holds_floats(form, name):
            drawn = generator.standard_normal(shape, np.float32)
            floats[name] = 1 + np.abs(drawn) if float_type(form) == E8M0 else drawn  # E8M0 has no sign and no zero.
        else:
            planes[name] = generator.integers(0, integer_limit(name, dtype), shape, dtype)

    def scaled(factor: float, lines: int) -> Tensor:
        held = {name: plane[:lines] for name, plane in planes.items()}
        for name, plane in floats.items():
            held[name] = (plane[:lines] * factor).astype(float_type(form)).view(form.planes()[name][1])
        return Tensor(form, inputs, held)

    spread = float(scaled(1.0, 16).values().astype(np.float32).std())
    return scaled(gain / math.sqrt(inputs) / spread, outputs)
