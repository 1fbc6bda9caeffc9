"""The trunk's two ends, and the batches of its stored states from which a head learns."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from engine.training.least_squares import normalised
from engine.training.store import StateLines
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.quant.policy import Shape

LENGTH = 128  # Origins in a stretch.
STEPS = 3


class TrainingBatch(NamedTuple):
    embedded: Float[Array, "batch length+steps-1 hidden"]
    states: Float[Array, "batch length+steps hidden"]  # From the line before the first origin.
    boundary_states: Float[Array, "batch length+steps boundaries*hidden"]  # Of the same lines, if any were stored.
    positions: Int[Array, "batch length"]
    visible: Bool[Array, "batch length length"]
    counted: Bool[Array, "steps batch length"]  # The step stays within its origin's reply.


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The trunk's two ends, which are all of it that training needs."""

    embedding: np.ndarray
    head: np.ndarray
    final_gain: np.ndarray  # Of the norm before the head.

    def ungained(self, states: np.ndarray) -> np.ndarray:
        """Final states as they were before that gain."""
        return normalised(states / np.where(np.abs(self.final_gain) > 1e-3, self.final_gain, np.inf))

    def batch(self, lines: StateLines, gaps: np.ndarray | int = 0) -> TrainingBatch:
        positions = lines.positions[:, 1 : 1 + LENGTH]
        offsets = positions - np.arange(LENGTH)  # Equal along one sequence.
        same_sequence = offsets[:, :, None] == offsets[:, None]
        has_state_before = (positions > 0)[:, None]
        visible = (np.tril(same_sequence) & has_state_before) | np.eye(LENGTH, dtype=bool)
        spans = [slice(1 + step, 1 + step + LENGTH) for step in range(STEPS)]
        counted = [
            lines.replied[:, span] & (lines.positions[:, span] == positions + step) for step, span in enumerate(spans)
        ]
        states, boundary_states = np.split(lines.states.astype(np.float32), [len(self.final_gain)], axis=-1)
        return TrainingBatch(
            embedded=jax.device_put(self.embedding[lines.tokens[:, 1:]].astype(np.float32)),
            states=jax.device_put(states),
            boundary_states=jax.device_put(boundary_states),
            positions=jax.device_put((positions + gaps).astype(np.int32)),
            visible=jax.device_put(visible),
            counted=jax.device_put(np.stack(counted)),
        )


def read_teacher(trunk: Checkpoint, progress: Progress) -> Teacher:
    config = trunk.config
    names = ["model.embed_tokens.weight"]
    if not config.tie_word_embeddings:
        names.append("lm_head.weight")
    matrices = list(
        read_tensors(trunk, dict.fromkeys(names, (config.vocab_size, config.hidden_size)), progress).values()
    )
    (gain,) = read_tensors(trunk, {"model.norm.weight": (config.hidden_size,)}, progress).values()
    scales = config.scales
    return Teacher(matrices[0], matrices[-1], (gain.astype(np.float32) + scales.final_gain_offset) * scales.final_state)


def read_tensors(checkpoint: Checkpoint, shapes: Mapping[str, Shape], progress: Progress) -> dict[str, np.ndarray]:
    """Quantised tensors come as bfloat16."""
    store = checkpoint.tensors
    formats = {name: store.format(name, shape) for name, shape in shapes.items()}
    store.fetch(shapes, progress)
    return {
        name: store.values(name).astype(jnp.bfloat16) if form.quantised else store.values(name)
        for name, form in formats.items()
    }
