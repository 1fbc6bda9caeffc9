"""What a training run needs of a kind of head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Array, Float

from engine.training.rollout import Tensors
from engine.training.teacher import TrainingBatch


class TrainingConfig(Protocol):
    is_new: bool  # Or else it tunes a head that has been trained before.
    peak_rate: float  # Of learning, at a hidden size of 512.
    tensors: Tensors  # To be trained, as they start.
    frozen: Tensors

    def rollout(
        self, tensors: Tensors, batch: TrainingBatch, batches: Sequence[int]
    ) -> list[Float[Array, "_ length hidden"]]:
        """After each step, the state that stands for the trunk's final one. Step k runs on `batches[k]` stretches.

        `tensors` has the frozen ones too.
        """

    def save(self, out: Path, tensors: Tensors, drafted: np.ndarray, agreement: list[float]) -> None:
        """Writes a head that guesses among the `drafted` tokens, in place of any that was there."""
