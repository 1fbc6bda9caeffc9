"""Random weights at the released models' dimensions."""

import functools
import math
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from bench.released import fields_of
from models.checkpoint.assumed import Assumed
from models.checkpoint.files import Progress
from models.checkpoint.holding import Shape, is_routed
from models.checkpoint.store import Store
from models.checkpoint.tensor import Tensor
from models.config import ModelConfig
from models.families import parse_config
from models.kernels.checks import random_planes
from models.kernels.formats import FORMATS, NUMBERS, Format


def config_of(model: str, experts: int | None = None, **changes: Any) -> ModelConfig:
    return parse_config(fields_of(model, experts, **changes), model)


class RandomStore(Store):
    """Any tensor that is asked for, with layers' matrices in one format. Experts repeat, each in memory of its own."""

    def __init__(self, form: str) -> None:
        self._assumed, self._formats = Assumed(FORMATS[form]), dict[str, tuple[Format, Shape]]()
        self._drawn = functools.lru_cache(16)(_drawn)

    def has(self, name: str) -> bool:
        return False

    def format(self, name: str, shape: Shape) -> Format:
        routes = name.endswith(".gate.weight")
        self._formats[name] = self._assumed.floats if routes else self._assumed.format(name, shape), shape
        return self._formats[name][0]

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        return *self._formats[name], "the random weights"

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        form, shape = self._formats[name]
        if len(shape) == 1:
            return Tensor.of(np.full(len(rows), "norm" in name, np.float32))
        seed = zlib.crc32(name.encode()) + rows.start if name.endswith(".gate.weight") else is_routed(name)
        return self._drawn(form, len(rows), shape[1], seed).columns(columns)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        """There is nothing to bring."""


def _drawn(form: Format, outputs: int, inputs: int, seed: int) -> Tensor:
    """Scaled so that a layer adds little to the residual stream, and rows that differ choose different experts."""
    planes = random_planes(form, outputs, inputs, np.random.default_rng(seed))
    sample = Tensor(form, inputs, {name: plane[:16] for name, plane in planes.items()}).values().astype(np.float32)
    factor = 0.5 / math.sqrt(inputs) / float(sample.std())
    number = NUMBERS.get(form.kind) or np.dtype(np.float32 if form.kind == "fp8" else np.float16)
    for name in planes.keys() & ({"scales", "minimums"} if form.quantised else {"codes"}):
        planes[name] = (planes[name].view(number).astype(np.float32) * factor).astype(number).view(planes[name].dtype)
    return Tensor(form, inputs, planes)
