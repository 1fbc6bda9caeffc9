"""Which format each tensor is held in, given how it is stored and what the user asked for."""

from typing import Literal, NamedTuple, Protocol

from models.errors import ModelError
from models.quant.formats import BF16, F32, FORMATS, WORD, Format

Shape = tuple[int, ...]
# "exact" is float32. "high" is never quantised below eight bits, and "as stored" is never quantised.
Precision = Literal["usual", "high", "as stored", "exact"]
QUANTISED = {"int8": FORMATS["Q8_0"], "int4": FORMATS["Q4_1"]}


class Slice(NamedTuple):
    """Part of a checkpoint's tensor."""

    name: str
    shape: Shape  # Of the whole tensor.
    rows: range
    columns: range
    precision: Precision = "usual"
    transposed: bool = False


class Catalogue(Protocol):
    def has(self, name: str) -> bool: ...

    def format(self, name: str, shape: Shape) -> Format:
        """As it is stored. Raises ModelError if there is no such tensor of that shape."""


def is_routed(name: str) -> bool:
    """Whether a tensor belongs to an expert that rows choose."""
    return ".experts." in name


def held_format(stored: Format, part: Slice, *, dtype: str, quantize: str) -> Format:
    if part.precision == "exact":
        return F32
    floats = BF16 if dtype == "bfloat16" else F32
    if stored.quantised and part.transposed:  # Its blocks would run along the wrong axis.
        return floats

    held = stored
    if quantize != "none" and part.precision != "as stored" and part.shape[1] % WORD == 0:
        smaller = QUANTISED["int8" if part.precision == "high" else quantize]
        if smaller.bits < stored.bits:
            held = smaller
    if len(part.columns) % held.unit:
        cut = f"cannot be cut into runs of {len(part.columns)} inputs"
        raise ModelError(f"{part.name} is {held.name}, and {cut}; lower --tensor-parallel")
    return floats if held == F32 else held.cut(len(part.columns))
