"""The head being taught: its loss, one step of Optax, and how often it agrees with the trunk."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from engine.training.recipe import TrainingConfig
from engine.training.rollout import Tensors
from engine.training.store import StateStore
from engine.training.teacher import LENGTH, STEPS, Teacher, TrainingBatch

BATCHES = (4, 1, 1)  # Stretches at each step: the first guess matters most, and the others only if it is right.
STEP_WEIGHTS = (1.0, 0.4, 0.3)
SHARPNESS = 1.5  # Multiplies the teacher's logits. A draft counts only when it is the very token.
STATE_WEIGHT = 1.0  # Of matching the trunk's state, which is a far richer signal than its token.
LONGEST_GAP = 4096


class Student:
    def __init__(self, recipe: TrainingConfig, teacher: Teacher, tokens: np.ndarray) -> None:
        """`tokens` are those that the head learns to choose among."""
        self._recipe = recipe
        self._teacher = teacher
        self._fixed = recipe.frozen, jnp.asarray(teacher.head[tokens].astype(np.float32))
        self.optimiser = optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.scale_by_adam(b2=0.95),
            optax.add_decayed_weights(0.1, mask=lambda tensors: {name: x.ndim > 1 for name, x in tensors.items()}),
        )
        self._update = jax.jit(self._updated, donate_argnums=(0, 1))
        self._guess = jax.jit(functools.partial(self._rollout, batches=(BATCHES[0],) * STEPS))

    def step(
        self, tensors: Tensors, moments: Any, store: StateStore, seed: int, rate: float
    ) -> tuple[Tensors, Any, Array]:
        choose = np.random.default_rng(seed)
        starts = choose.integers(0, max(store.size - LENGTH, 1), BATCHES[0]).tolist()
        # Half the stretches jump ahead part-way, so that the head meets the distances of a long context.
        jumps = choose.integers(0, LONGEST_GAP, (BATCHES[0], 1)) * choose.integers(0, 2, (BATCHES[0], 1))
        gaps = jumps * (np.arange(LENGTH) >= choose.integers(0, LENGTH, (BATCHES[0], 1)))
        batch = self._teacher.batch(store.read(starts, LENGTH + STEPS), gaps)
        result: tuple[Tensors, Any, Array] = self._update(tensors, moments, self._fixed, batch, rate)
        return result

    def examiner(self, store: StateStore, tokens: np.ndarray, most: int) -> "Examiner":
        stride = BATCHES[0] * LENGTH
        starts = [range(start, start + stride, LENGTH) for start in range(0, store.size, stride)][: -(-most // stride)]
        batches = [self._teacher.batch(store.read(list(run), LENGTH + STEPS)) for run in starts]
        return Examiner(
            lambda tensors, batch: self._guess(tensors, self._fixed[0], batch), batches, self._teacher, tokens
        )

    def _rollout(self, tensors: Tensors, frozen: Tensors, batch: TrainingBatch, batches: Sequence[int]) -> list[Array]:
        return self._recipe.rollout({**frozen, **tensors}, batch, batches)

    def _loss(self, tensors: Tensors, fixed: tuple[Tensors, Array], batch: TrainingBatch) -> Array:
        frozen, head = fixed
        wanted = jax.nn.softmax(SHARPNESS * batch.states[:, 1:] @ head.T)
        total = jnp.float32(0)
        for step, guessed in enumerate(self._rollout(tensors, frozen, batch, BATCHES)):
            own = slice(len(guessed)), slice(step, step + LENGTH)
            states = batch.states[:, 1:][own]
            counted = batch.counted[step, : len(guessed)]
            choice = optax.softmax_cross_entropy(guessed @ head.T, wanted[own])
            distance = jnp.square(guessed - states).mean(axis=-1) / (batch.states.var(axis=(0, 1)).mean() + 1e-9)
            total += STEP_WEIGHTS[step] * ((choice + STATE_WEIGHT * distance) * counted).sum() / (counted.sum() + 1)
        return total

    def _updated(
        self, tensors: Tensors, moments: Any, fixed: tuple[Tensors, Array], batch: TrainingBatch, rate: Array
    ) -> tuple[Tensors, Any, Array]:
        loss, gradients = jax.value_and_grad(self._loss)(tensors, fixed, batch)
        directions, moments = self.optimiser.update(gradients, moments, tensors)
        return {name: x - rate * directions[name] for name, x in tensors.items()}, moments, loss


class Examiner:
    """By depth: how often the head's first choice is the trunk's, on held-out text, given the true tokens before."""

    def __init__(self, guess: Any, batches: list[TrainingBatch], teacher: Teacher, tokens: np.ndarray) -> None:
        self._guess = guess
        self._batches = batches
        self._tokens = tokens
        self._head = jnp.asarray(teacher.head[tokens].astype(np.float32))
        whole = jnp.asarray(teacher.head.astype(np.float32))
        self._right = [np.asarray(_first_choices(batch.states[:, 1:], whole)) for batch in batches]

    def agreement(self, tensors: Tensors) -> list[float]:
        hits = np.zeros(STEPS)
        counts = np.zeros(STEPS)
        for batch, right in zip(self._batches, self._right, strict=True):
            for step, guessed in enumerate(self._guess(tensors, batch)):
                agrees = self._tokens[np.asarray(_first_choices(guessed, self._head))] == right[:, step : step + LENGTH]
                hits[step] += (agrees & np.asarray(batch.counted[step])).sum()
                counts[step] += np.asarray(batch.counted[step]).sum()
        return [round(float(share), 4) for share in hits / counts] if counts.all() else []


@jax.jit
def _first_choices(states: Float[Array, "... hidden"], head: Float[Array, "vocab hidden"]) -> Int[Array, "..."]:
    return jnp.argmax(states @ head.T, axis=-1)
