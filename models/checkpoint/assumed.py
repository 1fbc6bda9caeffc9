"""What a checkpoint holds, going by its config alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from models.checkpoint.quantization_config import Fp8, Int4, parse_quantisation
from models.quant.formats import BF16, F16, F32, FORMATS, FP8, INT4, INT4_BF16, WORD, Format
from models.quant.policy import Shape


@dataclasses.dataclass(frozen=True)
class Assumed:
    """A catalogue in which the layers' matrices have one format, and all else is floats."""

    layers: Format
    floats: Format = BF16

    @staticmethod
    def of(fields: Mapping[str, Any], dtype: str, origin: str) -> "Assumed":
        floats = {"bfloat16": BF16, "float16": F16}.get(dtype, F32)
        match parse_quantisation(fields, origin):
            case Fp8(inputs=block):
                return Assumed(dataclasses.replace(FP8, block=block), floats)
            case Int4(group=block):
                if fields.get("dtype", fields.get("torch_dtype")) == "float16":
                    return Assumed(dataclasses.replace(INT4, block=block), F16)
                return Assumed(dataclasses.replace(INT4_BF16, block=block), BF16)
        return Assumed(floats, floats)

    def has(self, name: str) -> bool:
        return False

    def format(self, name: str, shape: Shape) -> Format:
        if len(shape) < 2 or shape[1] % WORD or not name.startswith("model.layers.") or "eh_proj" in name:
            return self.floats
        if self.layers.kind == "fp8" or self.layers.zeros:
            return self.layers.cut(shape[1])
        return FORMATS["Q8_0"] if shape[1] % (self.layers.block or 1) else self.layers
