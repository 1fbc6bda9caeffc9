"""The trunk's states on disk, in TensorStore: sequences end to end, one line for each token."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tensorstore
from jaxtyping import Bool, Int, Shaped

CHUNK = 256  # Lines in a file.
CAPACITY = 1 << 40  # Only the chunks that are written exist.
CACHE_BYTES = 1 << 30


class StateLines(NamedTuple):
    states: Shaped[np.ndarray, "... width"]  # bfloat16: the final state at this token, and then any at boundaries.
    tokens: Int[np.ndarray, "..."]
    positions: Int[np.ndarray, "..."]
    replied: Bool[np.ndarray, "..."]  # This token is part of a reply.


class StateStore:
    """`size` is how many lines are whole. The caller records it, so lines past it are just overwritten."""

    def __init__(self, folder: Path, width: int, size: int) -> None:
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": CACHE_BYTES}, "file_io_sync": False})

        def opened(name: str, columns: int, dtype: type) -> tensorstore.TensorStore:
            spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder.resolve() / name}/"}}
            layout = tensorstore.ChunkLayout(chunk_shape=[CHUNK, columns])
            options: dict[str, Any] = {
                "dtype": dtype,
                "shape": [CAPACITY, columns],
                "chunk_layout": layout,
                "context": context,
            }
            return tensorstore.open(spec | {"recheck_cached_data": False}, create=True, open=True, **options).result()

        self._states = opened("states", width, ml_dtypes.bfloat16)
        self._facts = opened("tokens", 3, np.int32)
        self.size = size
        self.width = width

    def append(self, tokens: Sequence[int], prompt_length: int, states: np.ndarray) -> None:
        positions = np.arange(len(tokens))
        facts = np.stack([tokens, positions, positions >= prompt_length], axis=1).astype(np.int32)
        place = slice(self.size, self.size + len(tokens))
        for write in self._states[place].write(states), self._facts[place].write(facts):
            write.result()
        self.size += len(tokens)

    def facts(self) -> StateLines:
        """Every line, without its state."""
        tokens, positions, replied = self._facts[: self.size].read().result().T
        return StateLines(np.empty(0), tokens, positions, replied > 0)

    def commonest_tokens(self, vocabulary: int) -> np.ndarray:
        """Every token, commonest first. Among equals the lower id leads: tokenizers merge in order of frequency."""
        return np.argsort(-np.bincount(self.facts().tokens, minlength=vocabulary), kind="stable").astype(np.int32)

    def read(self, starts: Sequence[int], length: int) -> StateLines:
        """A batch of runs of lines. Past the end they are zeros, which no one replied."""
        reads = [[array[start : start + length].read() for start in starts] for array in (self._states, self._facts)]
        states, facts = (np.stack([read.result() for read in column]) for column in reads)
        whole = np.add.outer(starts, np.arange(length)) < self.size
        return StateLines(states, facts[..., 0], facts[..., 1], (facts[..., 2] > 0) & whole)
