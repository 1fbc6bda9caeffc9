"""A new head starts from the best linear maps between the stored states: seconds to solve, and minutes to learn."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from engine.training.store import StateLines, StateStore

RUN = 2048  # Lines that are read at once.
MOST_RUNS = 64
RIDGE = 0.01


class LeastSquares:
    def __init__(self) -> None:
        self._gram: Any = 0.0
        self._cross: Any = 0.0

    def add(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        self._gram += (inputs.T @ inputs).astype(np.float64)
        self._cross += (inputs.T @ outputs).astype(np.float64)

    def solve(self) -> np.ndarray:
        """The matrix, as [outputs, inputs]."""
        size = len(self._gram)
        ridge = RIDGE * np.trace(self._gram) / size + 1e-6
        return np.linalg.solve(self._gram + ridge * np.eye(size), self._cross).T.astype(np.float32)


def sample_lines(store: StateStore) -> Iterator[StateLines]:
    """Runs from all over the store, each with some replied line, and with its states in float32."""
    for start in range(0, store.size, max(RUN, store.size // MOST_RUNS)):
        lines = StateLines(*(column[0] for column in store.read([start], RUN + 1)))
        if lines.replied.any():
            yield lines._replace(states=lines.states.astype(np.float32))


def normalised(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-9)
