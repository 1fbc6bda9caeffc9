"""A published head's tensors, under one set of names, whichever format they came in."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np

from models.checkpoint.files import Progress
from models.checkpoint.store import Arrays, Store
from models.quant.formats import F32, Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor

MINIMAX_PREFIX = "model.dspark."  # The store has already dropped the `language_model.` before it.
FLATTENED = ".base_kernel"


class HeadStore(Store):
    """The names are z-lab's, and a convolution's `base_kernel` is one vector."""

    def __init__(self, tensors: Store, derived: Mapping[str, np.ndarray]) -> None:
        """`derived` are vectors that were made from other files or tensors."""
        self._tensors = tensors
        self._derived = Arrays({name: values.astype(np.float32) for name, values in derived.items()}, "the head")

    def has(self, name: str) -> bool:
        return self._derived.has(name) or self._tensors.has(self._stored(name))

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        if self._derived.has(name):
            return self._derived.describe(name)
        form, shape, origin = self._tensors.describe(self._stored(name))
        return (F32, (math.prod(shape),), origin) if name.endswith(FLATTENED) else (form, shape, origin)

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        if self._derived.has(name):
            return self._derived.read(name, rows, columns)
        if not name.endswith(FLATTENED):
            return self._tensors.read(self._stored(name), rows, columns)
        return Tensor.of(self._tensors.values(self._stored(name)).astype(np.float32).ravel()[rows.start : rows.stop])

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        self._tensors.fetch([self._stored(name) for name in names if not self._derived.has(name)], progress)

    def _stored(self, name: str) -> str:
        in_minimax = re.sub(r"^layers\.\d+\.", r"\g<0>decoder_layer.", re.sub(r"^norm\.", "final_norm.", name))
        spellings = (
            name.replace("layers.0.", "midlayer."),  # SpecForge's EAGLE-3.
            name.replace("markov_head.", "logit_head.markov_head."),  # SpecForge's early DSpark.
            name.replace("_codebook.weight", "_codebook"),
            MINIMAX_PREFIX + in_minimax,
        )
        return next((other for other in spellings if other != name and self._tensors.has(other)), name)
