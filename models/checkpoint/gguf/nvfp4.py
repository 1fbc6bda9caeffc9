"""In a GGUF, the scale of a whole NVFP4 matrix is a tensor of its own, `NAME.scale`, with one for each expert."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from models.checkpoint.files import Files
from models.checkpoint.nvfp4 import scales_plane
from models.checkpoint.store import Entry
from models.errors import ModelError
from models.quant.tensor import Tensor

UNREAD = ".input_scale", ".k_scale", ".v_scale"  # They are for quantising activations and KV.


class TensorScales:
    """The converter leaves out a scale of 1."""

    def __init__(self, files: Files, entries: Mapping[str, Entry]) -> None:
        """`entries` are all the model's, under GGUF's names."""
        self._files = files
        self._stored = entries
        self.entries: dict[str, Entry] = {}  # By our name for the matrix.
        self._places: dict[str, int] = {}

    def is_scale(self, name: str) -> bool:
        matrix = self._stored.get(name.removesuffix(".scale") + ".weight")
        return name.endswith(UNREAD) or (name.endswith(".scale") and matrix is not None and matrix.dtype == "NVFP4")

    def note(self, name: str, stored: Entry, matrices: Sequence[str]) -> None:
        """`matrices` are our names for what the GGUF's tensor holds, in order."""
        scale_name = name.removesuffix(".weight") + ".scale"
        if stored.dtype != "NVFP4" or (entry := self._stored.get(scale_name)) is None:
            return
        if entry.dtype != "F32" or entry.shape not in ((1,), stored.shape[:-2]):
            found = f"{entry.dtype} {list(entry.shape)}"
            raise ModelError(f"{self._files.origin(entry.file)}: {scale_name} is {found}, which does not fit {name}")
        for place, matrix in enumerate(matrices):
            self.entries[matrix] = entry
            self._places[matrix] = place * entry.shape[0] // len(matrices)

    def applied(self, name: str, tensor: Tensor) -> Tensor:
        """To a tensor as `read_blocks` gives it."""
        if (entry := self.entries.get(name)) is None:
            return tensor
        place = self._places[name]
        scale = entry.lines(self._files, range(place, place + 1)).view(np.float32).item()
        plane = scales_plane(scale, len(tensor.planes["codes"]), self._files.origin(entry.file), name)
        return dataclasses.replace(tensor, planes={**tensor.planes, "scales": plane})
