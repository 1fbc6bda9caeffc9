"""A few of a checkpoint's values, by which two hosts tell whether they hold the same weights.

Values are hashed, not bytes, so any lossless copy gives the same hashes. Packages store them under their keys.
"""

import collections
import hashlib
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from models.checkpoint.checkpoint import DIGESTED_VALUES, Checkpoint, digest_of
from models.checkpoint.package import Package
from models.checkpoint.store import Store
from models.quant.formats import Format

EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
KEY = re.compile(r"(.*?)(?:@(\d{1,9}))?", re.DOTALL)
LAYER_KEY = re.compile(r"layer (\d{1,9})")  # Stands for `Checkpoint.layer_digest`, which every package has.


class Sample(NamedTuple):
    name: str
    zeroed_row: int | None = None  # A row in which some host has zeros. Without it, the sample is of the middle.

    @staticmethod
    def of(key: str) -> "Sample":
        parts = KEY.fullmatch(key)
        assert parts
        return Sample(parts[1], int(parts[2]) if parts[2] else None)

    @property
    def key(self) -> str:
        return self.name if self.zeroed_row is None else f"{self.name}@{self.zeroed_row}"

    def hash_in(self, store: Store, converted_to: Format | None = None) -> str:
        """An embedding's first rows are special tokens, which training may never touch; hence the middle."""
        outputs, *rest = store.describe(self.name)[1]
        inputs = math.prod(rest)
        count = min(outputs, math.ceil(DIGESTED_VALUES / inputs))
        first = (outputs - count) // 2 if self.zeroed_row is None else min(self.zeroed_row, outputs - count)
        if self.zeroed_row is None and not converted_to:
            inputs = min(inputs, DIGESTED_VALUES)  # Where a file is laid out by inputs, the rest would be downloaded.
        tensor = store.read(self.name, range(first, first + count), range(inputs))
        values = (tensor.convert(converted_to) if converted_to else tensor).values()
        if self.zeroed_row is None:
            return digest_of(values)
        return hashlib.sha256(values.astype(np.float32).tobytes()).hexdigest()[:16]


def choose_samples(names: Iterable[str]) -> list[str]:
    """Every tensor but the experts', and of those the first and the last of each kind in each layer."""
    kinds = collections.defaultdict(list)
    for name in sorted(names, key=lambda name: [int(number) for number in EXPERT.findall(name)]):
        kinds[EXPERT.sub("N", name)].append(name)
    return sorted({name for members in kinds.values() for name in (members[0], members[-1])})


def is_known(checkpoint: Checkpoint, key: str) -> bool:
    """Copies in different formats may divide some matrices differently."""
    if layer := LAYER_KEY.fullmatch(key):
        return int(layer[1]) < checkpoint.config.num_hidden_layers
    return checkpoint.tensors.has(Sample.of(key).name)


def hash_of(checkpoint: Checkpoint, key: str) -> str:
    """Raises ModelError if the values are not on this machine, and cannot be downloaded alone."""
    if layer := LAYER_KEY.fullmatch(key):
        return checkpoint.layer_digest(int(layer[1]))
    store = checkpoint.tensors
    sample = Sample.of(key)
    if isinstance(store, Package):
        if key in store.manifest.samples:
            return store.manifest.samples[key]
        store.check_present(sample.name)  # A part cannot be downloaded in part.
    return sample.hash_in(store)
