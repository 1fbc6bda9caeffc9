"""NVFP4 in safetensors. A weight is an E2M1 code, times an E4M3 scale for each 16 inputs, times one for the tensor.

|                    | Codes: U8 [outputs, inputs / 2] | [outputs, inputs / 16] | The tensor's scale                   |
| ModelOpt           | `weight`                        | `weight_scale`         | `weight_scale_2`                     |
| compressed-tensors | `weight_packed`                 | `weight_scale`         | `weight_global_scale`, which divides |

The store offers those three tensors as one, `NAME.weight`.
"""

import math
from typing import NamedTuple

import numpy as np

from models.checkpoint.safetensors import DTYPES, Safetensors
from models.checkpoint.store import Entry
from models.errors import ModelError
from models.quant.formats import F32, NVFP4, WORD, Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor

MODELOPT_SUFFIXES = "weight", "weight_scale", "weight_scale_2"
COMPRESSED_SUFFIXES = "weight_packed", "weight_scale", "weight_global_scale"
E4M3_NAN = 0x7F  # With either sign.


class Stored(NamedTuple):
    """One matrix's tensors, whose shapes have been checked."""

    codes: Entry
    subscales: Entry
    scale: Entry
    divides: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]


def scales_plane(scale: float, outputs: int, origin: str, name: str) -> np.ndarray:
    """From the factor that a whole tensor has."""
    if not abs(scale) <= np.finfo(np.float32).max:
        raise ModelError(f"{origin}: the scale of {name} is not finite, so the file is damaged")
    return np.full((outputs, 1), scale / 2, np.float32)  # Halved, as the table's values are doubled.


class Nvfp4Safetensors(Safetensors):
    """A matrix that the checkpoint has in floats or FP8 is read as it is."""

    def has(self, name: str) -> bool:
        return super().has(name) or bool(self._tensors_of(name))

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        if (stored := self._checked(name)) is None:
            return super().describe(name)
        inputs = stored.shape[1]
        return F32 if inputs % WORD else NVFP4.cut(inputs), stored.shape, self._files.origin(stored.codes.file)

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        if (stored := self._checked(name)) is None:
            return super().read(name, rows, columns)
        first = columns.start - columns.start % WORD
        end = min(columns.stop + -columns.stop % WORD, stored.shape[1])
        pairs = stored.codes.lines(self._files, rows, range(first // 2, end // 2))
        subscales = stored.subscales.lines(self._files, rows, range(first // NVFP4.group, end // NVFP4.group))
        if (subscales & E4M3_NAN == E4M3_NAN).any():
            raise ModelError(f"{self._files.origin(stored.subscales.file)}: a scale of {name} is NaN")
        scales = scales_plane(self._scale(stored), len(rows), self._files.origin(stored.scale.file), name)
        planes = {"codes": _words(pairs), "scales": scales, "subscales": subscales}
        tensor = Tensor(NVFP4.cut(end - first), end - first, planes)
        if stored.shape[1] % WORD or range(first, end) != columns:
            return Tensor.of(tensor.values()[:, columns.start - first : columns.stop - first])
        return tensor

    def _stored(self, name: str) -> list[str]:
        return [*tensors, *self._unread(name)] if (tensors := self._tensors_of(name)) else super()._stored(name)

    def _tensors_of(self, name: str) -> list[str]:
        """Those that hold an NVFP4 matrix; none for any other name."""
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and self.lists(f"{module}.weight_packed"):
            return [f"{module}.{each}" for each in COMPRESSED_SUFFIXES]
        if suffix == "weight" and self.lists(f"{module}.weight_scale_2"):
            return [f"{module}.{each}" for each in MODELOPT_SUFFIXES]
        return []

    def _checked(self, name: str) -> Stored | None:
        if not (tensors := self._tensors_of(name)):
            return None
        codes, subscales, scale = entries = [self._entry(tensor) for tensor in tensors]
        if (
            (codes.dtype, len(codes.shape), subscales.dtype, len(subscales.shape)) == ("U8", 2, "F8_E4M3", 2)
            and codes.shape == (subscales.shape[0], subscales.shape[1] * NVFP4.group // 2)
            and codes.size
            and scale.dtype in ("F32", "F16", "BF16")
            and math.prod(scale.shape) == 1
        ):
            return Stored(codes, subscales, scale, divides=tensors[0] != name)
        found = ", ".join(f"{entry.dtype} {list(entry.shape)}" for entry in entries)
        raise ModelError(
            f"{self._files.origin(codes.file)}: {name} is not an NVFP4 matrix: its codes, their scales and its own "
            f"scale are {found}"
        )

    def _scale(self, stored: Stored) -> float:
        scale = float(stored.scale.lines(self._files, range(1)).view(DTYPES[stored.scale.dtype]).item())
        if not stored.divides:
            return scale
        return 1 / scale if scale else math.inf


def _words(pairs: np.ndarray) -> np.ndarray:
    """As `pack_codes` has them, from bytes that each hold two neighbouring codes, the first in the low half."""
    words = np.ascontiguousarray(pairs).view("<u4")
    for shift, mask in (8, 0x0000FF00), (4, 0x00F000F0):  # Swaps the middle bytes, and then each half's middle codes.
        differing = (words ^ words >> shift) & mask
        words = words ^ differing ^ differing << shift
    return words
