"""In what format a device holds each tensor."""

import dataclasses
from typing import Literal, NamedTuple, Protocol

from models.errors import ModelError
from models.kernels.backend import Backend
from models.kernels.formats import BF16, F32, FORMATS, WORD, Format
from models.kernels.ram import RamExperts
from models.sharding import Shard

Shape = tuple[int, ...]
# "exact" is float32. "high" is never quantised below eight bits, and "as stored" is never quantised.
Care = Literal["usual", "high", "as stored", "exact"]
QUANTISED = {"int8": FORMATS["Q8_0"], "int4": FORMATS["Q4_1"]}


class Slice(NamedTuple):
    """Part of a checkpoint's tensor."""

    name: str
    shape: Shape  # Of the whole tensor.
    rows: range
    columns: range
    care: Care = "usual"
    transposed: bool = False


def is_routed(name: str) -> bool:
    """Whether a tensor belongs to an expert that rows choose."""
    return ".experts." in name


class Catalogue(Protocol):
    def has(self, name: str) -> bool: ...

    def format(self, name: str, shape: Shape) -> Format:
        """As it is stored. Raises ModelError if there is no such tensor of that shape."""


@dataclasses.dataclass(frozen=True)
class Holding:
    backend: Backend = dataclasses.field(default_factory=Backend)
    quantize: str = "none"
    shard: Shard = dataclasses.field(default_factory=Shard)
    ram_layers: int = 0  # The first so many layers with experts keep those in `ram`.
    ram: RamExperts | None = None

    def format(self, stored: Format, part: Slice) -> Format:
        if part.care == "exact":
            return F32
        if not stored.quantised or not part.transposed:
            if self.quantize != "none" and part.care != "as stored" and part.shape[1] % WORD == 0:
                smaller = QUANTISED["int8" if part.care == "high" else self.quantize]
                stored = smaller if smaller.bits < stored.bits else stored
            if stored.quantised and len(part.columns) % WORD:
                cut = f"cannot be cut into runs of {len(part.columns)} inputs"
                raise ModelError(f"{part.name} is {stored.name}, and {cut}; lower --tensor-parallel")
            if stored != F32:
                return stored.cut(len(part.columns))
        return BF16 if self.backend.dtype == "bfloat16" else F32
